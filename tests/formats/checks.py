"""What the tests of each format do to a restored installation, and expect of it."""

import json
from collections import Counter

from airflow_incload import list_edits, list_partitions
from tests.formats.installation import FEEDS
from tests.support.databases import LAKES, at

EDITS = [("1", "status", "geändert", "new", "ada", False), ("3", "status", "mine", "paid", "ada", True)]


def contents(site, name):
    """The rows that the stream's table holds or, if it stores none, their count."""
    if name == "registered":
        return Counter(rows=sum(partition.rows for partition in list_partitions(site.by_url(name))))
    return Counter(site.rows(name))


def add_news(site, name, watermark, minute):
    """Ties at the watermark, a NULL cursor and later rows. Returns what ``contents`` is to gain."""
    id_ = minute * 10
    rows = [(id_, f"tie of {name}", at(watermark)), (id_ + 1, f"undated of {name}", None)]
    rows += [(id_ + 2, "new", at(minute - 5)), (id_ + 3, "new", at(minute))]
    if not FEEDS[name].keyed:
        rows += [rows[0], rows[-1]]
    # Format 1 cannot tell whose row it is, where two sources have equal ones below their watermarks.
    if not FEEDS[name].keyed and FEEDS[name].table != "visits":
        rows += [(3, "new", at(120))] * (watermark == 120) + [(6, "undated", None)]
    site.add(name, *rows)
    return Counter(rows=len(rows)) if name == "registered" else Counter(rows)


def go_on(site, name):
    result = site.load(name)
    assert result.range.startswith("updated_at"), (name, result.range, result.notes)
    assert not [note for note in result.notes if "lost rows" in note or "Variable" in note or "later read" in note]
    checkpoint = json.loads(site.variables[f"incload.{result.state.stream.name}"])
    assert checkpoint["load_id"] == result.state.load_id
    return result


def loads_news_once(site, name, watermark, *minutes):
    expected = contents(site, name)
    for minute in minutes:
        expected += (news := add_news(site, name, watermark, minute))
        result = go_on(site, name)
        assert (contents(site, name), result.counts.inserted) == (expected, news.total())
        assert result.state.position.watermark == at(minute)
        watermark = minute
    assert (go_on(site, name).counts.changed, contents(site, name)) == (0, expected)


def edits(site):
    found = list_edits(site.by_url("upsert"))
    return sorted((e.key["id"], e.column, e.value, e.source_value, e.by, e.conflict) for e in found)


def rejected(site):
    return sorted(json.loads(record)["id"] for (record,) in site.warehouse.sql("select record from _incload_rejects"))


def sizes(site, name):
    return {partition.name: partition.rows for partition in list_partitions(site.by_url(name))}


def everything(site):
    db = site.warehouse
    if site.engine in LAKES:
        return dict(site.variables), {file: file.read_bytes() for file in db.path.rglob("*") if file.is_file()}
    return dict(site.variables), {table: Counter(db.sql(f"select * from {table}")) for table in db.tables()}


def check_partitions(site):
    assert sizes(site, "managed") == {"tuesday": 7, "wednesday": 1}
    tuesday, monday = list_partitions(site.by_url("registered"))
    stamps = tuesday.profile["updated_at"]
    assert (tuesday.rows, stamps.nulls, stamps.min, stamps.max, stamps.distinct) == (7, 2, at(60), at(120), 3)
    assert (monday.name, [row["id"] for row in monday.sample]) == ("monday", ["1", "2"])


def check_pages(site, names):
    summaries = site.summaries(names)
    assert all(summary.state and summary.load["task_id"] == name for name, summary in summaries.items())
    assert (summaries["upsert"].rejects, summaries["upsert"].events["failure"]["detail"]["class"]) == (2, "DataError")
    with site.browse("upsert") as browser:
        assert browser.counts() == {"partitions": 0, "rejects": 2, "edits": 2}
        assert [load["rows_inserted"] for load in browser.loads(10)] == [0, 4, 2]
        assert [tuple(count) for count in browser.reject_counts()] == [("ugly", "status", 2)]
        assert sorted(json.loads(reject["record"])["id"] for reject in browser.rejects()) == ["7", "8"]
        assert [edit.conflict for edit in browser.edits(10)] == [True, False]
        assert (browser.dags(), browser.schema_changes(10)) == ({"dag"}, [])
    with site.browse("managed") as browser:
        assert [partition.name for partition in browser.partitions(10)] == ["wednesday", "tuesday"]
        assert [load["rows_inserted"] for load in browser.loads_into(["tuesday"], 10)] == [7]
        assert len(browser.events(["retention"], 10)) == 1
    grid = site.grid("upsert")
    assert (grid.editable, [row.cells["id"] for row in grid.rows if row.edits]) == ({"status"}, ["1", "3"])
    assert len(site.grid("second_of_two").rows) == 18
