"""Features used together, and streams that share a table."""

import pytest

from airflow_incload import Append, Edit, History, Replace, Upsert, list_edits, list_partitions, save_edits
from airflow_incload.core.cursor import Window
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.partition import IntoPartition
from airflow_incload.jobs.repair import replay_rejects
from tests.support.databases import at


@pytest.fixture
def more(shop):
    """A second source, whose newest row has the same cursor as the first's."""
    shop.sql("create table more (id bigint primary key, status text, updated_at <timestamp>)")
    shop.insert("more", (11, "new", at(0)), (12, "new", at(120)))
    return shop.source("more", cursor="updated_at")


def test_history_takes_backfills_in_any_order(jobs, warehouse, source, target):
    early, late = (jobs.extract(source, target, window=Window(at(a), at(b))) for a, b in ((0, 100), (100, 200)))
    for batch in (late, early):
        jobs.commit(batch, target, mode=History())
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,)]


def test_a_dedupe_knows_historys_current_versions(jobs, shop, warehouse, source, target):
    for status in ("a", "b", "b"):
        shop.sql(f"update orders set status = '{status}' where id = 3")
        jobs.in_steps(source, target, mode=History())
    assert warehouse.rows("orders", "id, status") == [(1, "new"), (2, "new"), (3, "a"), (3, "b")]


@pytest.mark.parametrize("edit", [{"query": "select * from orders"}, {"where": "id > 0"}], ids=["query", "where"])
def test_editing_an_appends_source_doubles_nothing(jobs, shop, warehouse, source, more, target, edit):
    jobs.load(source, target, mode=Append())
    if "where" in edit:
        jobs.load(more, target, mode=Append(), task="more")
    shop.sql("alter table orders add column n bigint default 7")
    jobs.load(source, target, mode=Append())
    assert jobs.load(shop.source(cursor="updated_at", **edit), target, mode=Append()).counts.inserted == 0


def test_each_days_query_appends_its_rows_though_they_are_equal(jobs, shop, warehouse, target):
    for day in (1, 2):
        jobs.load(shop.source(query=f"select status from orders where id = {day}"), target, mode=Append())
    assert len(warehouse.rows("orders")) == 2


@pytest.mark.parametrize("loss", ["delete from orders", "delete from orders where id in (3, 11, 12)"])
def test_both_streams_of_a_table_get_their_rows_back(jobs, warehouse, source, more, target, loss):
    for statement in ("select 1", loss):
        warehouse.sql(statement)
        for each in (source, more):
            jobs.load(each, target, mode=Append(), task=each.table)
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,), (11,), (12,)]


def test_a_corrected_future_cursor_arrives_in_a_shared_table(jobs, shop, source, more, target):
    shop.sql("update orders set updated_at = '2999-01-01 00:00:00' where id = 1")
    jobs.load(source, target)
    jobs.load(more, target)
    shop.sql(f"update orders set updated_at = '{at(200)}' where id = 1")
    assert jobs.load(source, target).counts.updated == 1


def test_two_filters_do_not_keep_restarting_each_other(jobs, shop, target):
    for where in ("id < 3", "id = 3"):
        jobs.load(shop.source(cursor="updated_at", where=where), target)
    shop.sql(f"update orders set updated_at = '{at(200)}'")
    jobs.load(shop.source(cursor="id", where="id < 3"), target)
    assert jobs.load(shop.source(cursor="updated_at", where="id = 3"), target).range != "all rows"


def test_deletes_go_on_after_the_query_is_edited(jobs, shop, warehouse):
    target = warehouse.target(keys=["id"])
    jobs.load(shop.source(query="select * from orders"), target, deletes="hard")
    shop.sql("delete from orders where id = 1")
    assert jobs.load(shop.source(query="select * from orders o"), target, deletes="hard").counts.deleted == 1


def test_a_unique_value_passes_from_a_deleted_row_to_a_new_one(jobs, shop, warehouse, source, target):
    warehouse.sql("create table orders (id bigint primary key, status <key> unique, updated_at <timestamp>)")
    shop.sql("update orders set status = cast(id as char(1))")
    jobs.load(source, target)
    shop.sql("delete from orders where id = 1", f"insert into orders values (4, '1', '{at(200)}')")
    jobs.load(source, target, deletes="hard")
    assert warehouse.rows("orders", "id") == [(2,), (3,), (4,)]


def test_a_row_deleted_after_it_was_read_is_not_loaded(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    shop.sql(f"update orders set status = 'paid', updated_at = '{at(200)}' where id = 1")
    batch = jobs.extract(source, target)
    shop.sql("delete from orders where id = 1")
    jobs.commit(batch, target, deletes="hard")
    assert warehouse.rows("orders", "id") == [(2,), (3,)]


def test_a_hard_delete_takes_the_rows_edits(jobs, shop, source, target):
    jobs.load(source, target)
    save_edits(target, [Edit(1, "status", "fixed"), Edit(2, "status", "fixed")])
    shop.sql("delete from orders where id = 1")
    jobs.load(source, target, deletes="hard")
    assert [edit.key for edit in list_edits(target)] == [{"id": "2"}]


@pytest.mark.parametrize("mode", [Upsert(), History(), Replace()], ids=lambda mode: mode.name)
def test_a_row_fixed_in_the_source_is_no_longer_replayed(jobs, shop, warehouse, target, mode):
    warehouse.sql("create table orders (id bigint, status text not null, updated_at <timestamp>)")
    for status in ("null", "'mended'"):
        shop.sql(f"update orders set status = {status} where id = 1")
        stream = jobs.load(shop.source(), target, mode=mode, max_rejects=1).state.stream
    assert replay_rejects(jobs.run(), target, stream) == []


def test_a_backfill_does_not_make_a_registered_stream_count_twice(jobs, source, target):
    mode = IntoPartition(action="append", partition="p", level="registered")
    jobs.load(source, target, mode=mode)
    jobs.load(source, target, mode=mode, window=Window(at(10), at(20)))
    jobs.load(source, target, mode=mode)
    assert list_partitions(target)[0].rows == 3


def test_a_reconcile_knows_what_a_last_run_filter_is_yet_to_load(jobs, shop, target):
    source = shop.source(where="updated_at > $LastRunTime")
    jobs.load(source, target)
    shop.insert("orders", (4, "new", at(0).replace(year=2999)), (5, "missed", at(0)))
    result = jobs.reconcile(source, target)
    assert (result.missing.keys, result.pending) == (({"id": "5"},), 1)


def test_a_stream_that_was_only_backfilled_is_checked(jobs, source, target):
    jobs.load(source, target, window=Window(at(60), at(200)))
    assert jobs.reconcile(source, target).missing.keys == ({"id": "1"},)


def test_a_reconcile_with_another_source_than_the_loads_is_refused(jobs, source, more, target):
    jobs.load(source, target, mode=Append())
    with pytest.raises(ConfigError, match="same source, target and stream"):
        jobs.reconcile(more, target, repair=True)
