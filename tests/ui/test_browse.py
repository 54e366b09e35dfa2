"""The pages' queries, on every engine."""

import pytest

from airflow_incload.core.edits import Edit
from airflow_incload.core.errors import IncloadError
from airflow_incload.core.modes import Append
from airflow_incload.core.partition import IntoPartition
from airflow_incload.jobs import repair
from airflow_incload.targets.sql.browse import View, browse, summaries
from tests.support.databases import at


def opened(jobs, target, result):
    return browse(jobs.run(), target, result.state.stream.name)


def test_rows_are_searched_sorted_and_paged(jobs, shop, source, target):
    shop.insert("orders", (4, "50% Off", at(130)), (5, "a_b/c", at(140)), (50, "it's 4", at(150)))
    with opened(jobs, target, jobs.load(source, target)) as browser:

        def ids(limit=10, offset=0, **view):
            return [int(row.cells["id"]) for row in browser.grid(View(**view), limit, offset).rows]

        assert ids(2, 2) == [3, 4]
        assert ids(3, sort="updated_at", descending=True) == [50, 5, 4]
        assert ids(search="new", sort="status", descending=True) == [3, 2, 1]
        assert [ids(search=text) for text in ("%", "_", "/", "oFF", "'", "\\")] == [[4], [5], [5], [4], [50], []]
        assert ids(search="4") == [4, 50]
        assert ids(search="4", column="id") == [4]
        assert ids(search="11:00", column="updated_at") == [2]
        assert [ids(search=text) for text in ("9" * 30, "9" * 300, "-1", "4.5", "٤", "1 or 1=1")] == [[]] * 6


def test_edits_are_marked_and_conflicts_come_first(jobs, shop, source, target):
    jobs.load(source, target)
    repair.save_edits(jobs.run(), target, [Edit(1, "status", "mine")])
    repair.save_edits(jobs.run(), target, [Edit(2, "status", None, "ada")])
    shop.sql(f"update orders set status = 'NEW', updated_at = '{at(200)}' where id = 1")
    with opened(jobs, target, jobs.load(source, target)) as browser:
        grid = browser.grid(View(), 10)
        assert grid.editable == {"status"}
        marks = [[(name, edit.conflict) for name, edit in row.edits.items()] for row in grid.rows]
        assert marks == [[("status", True)], [("status", False)], []]
        assert browser.edits(10) == browser.session.edits()[::-1]


def test_a_rows_key_as_shown_names_it_in_an_edit(jobs, shop, target):
    shop.sql("create table visits (who <key>, seen <timestamp>, note text, primary key (who, seen))")
    shop.insert("visits", ("é", at(0, 1, 500), "a"), ("É", at(0, 1, 500), "b"))
    result = jobs.load(shop.source("visits"), target)
    with opened(jobs, target, result) as browser:
        [row] = browser.grid(View("a", "note"), 10).rows
    repair.save_edits(jobs.run(), target, [Edit(row.key, "note", "c", seen="")])
    with opened(jobs, target, result) as browser:
        assert [(row.cells["note"], bool(row.edits)) for row in browser.grid(View(sort="note"), 10).rows] == [
            ("b", False),
            ("c", True),
        ]


def test_only_the_streams_own_table_is_shown(jobs, warehouse, source, target):
    appended = jobs.load(source, target, mode=Append())
    other = jobs.load(source, warehouse.target("other"))
    with opened(jobs, target, appended) as browser:
        assert browser.grid(View(), 10).editable == set()
    with opened(jobs, target, other) as browser:
        assert (browser.grid(View(), 10), browser.loads(10)) == (None, [])
    assert summaries(jobs.run(), {other.state.stream.name: target}) == {}


def test_summaries_and_logs_have_the_latest_news(jobs, shop, warehouse, source, target):
    warehouse.sql("create table orders (id bigint primary key, status text not null, updated_at <timestamp>)")
    assert summaries(jobs.run(), {"orders": target}) == {}
    jobs.load(source, target, stream="orders")
    jobs.load(source, warehouse.target("copy"), stream="copy")
    jobs.reconcile(source, target, stream="orders")
    shop.sql("alter table orders add note text")
    shop.insert("orders", (4, None, at(200), None), (5, "new", at(210), None))
    with pytest.raises(IncloadError):
        jobs.load(source, target, stream="orders")
    last = jobs.load(source, target, stream="orders", max_rejects=1)

    found = summaries(
        jobs.run(), {"never": warehouse.target("never"), "orders": target, "copy": warehouse.target("copy")}
    )
    assert list(found) == ["orders", "copy"]
    assert (found["orders"].load["load_id"], found["orders"].rejects) == (last.load_id, 1)
    assert found["orders"].failure["detail"]["class"] == "DataError"
    assert (found["copy"].load["rows_inserted"], found["copy"].failure) == (3, None)
    with opened(jobs, target, last) as browser:
        newer, older = browser.loads(10)
        assert browser.loads(10, before=newer["finished_at"]) == [older]
        assert [each["kind"] for each in browser.events(["failure", "reconciliation"], 10)] == [
            "failure",
            "reconciliation",
        ]
        assert [tuple(each) for each in browser.reject_counts()] == [("ugly", "status", 1)]
        assert [row["column_name"] for row in browser.rejects()] == ["status"]
        assert len(browser.schema_changes(10)) == 1


def test_partitions_come_with_their_last_loads(jobs, shop, source, target):
    for n, (action, name) in enumerate([("new", "a"), ("append", "a"), ("append", "a"), ("new", "b")]):
        shop.insert("orders", (10 + n, "new", at(200 + 10 * n)))
        result = jobs.load(source, target, mode=IntoPartition(action=action, partition=name))
    with opened(jobs, target, result) as browser:
        assert [(each.name, each.rows) for each in browser.partitions(10)] == [("b", 1), ("a", 6)]
        loads = sorted((each["partition_name"], each["mode"]) for each in browser.loads_into(["a", "b"], 2))
        assert loads == [("a", "partition_append"), ("a", "partition_append"), ("b", "partition_new")]
