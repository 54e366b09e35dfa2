"""Retries, overlapping runs, the Variable, and targets that change behind the ledger's back."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_incload import Append, Upsert
from airflow_incload.core.errors import ConfigError, TransientError
from airflow_incload.jobs import maintain
from tests.support.databases import at
from tests.support.harness import counts

BOTH_MODES = pytest.mark.parametrize("mode", [Upsert(), Append()], ids=["upsert", "append"])


def edit_watermark(jobs, value):
    [(key, text)] = jobs.variables.items()
    checkpoint = json.loads(text)
    checkpoint["watermark"]["value"] = value
    jobs.variables[key] = json.dumps(checkpoint)


def shown_watermark(jobs):
    [text] = jobs.variables.values()
    return json.loads(text)["watermark"]["value"]


@BOTH_MODES
def test_a_batch_that_is_loaded_twice_is_there_once(jobs, warehouse, source, target, mode):
    batch = jobs.extract(source, target)
    jobs.commit(batch, target, mode=mode)
    jobs.variables.clear()  # the worker died before it could set the Variable
    assert jobs.commit(batch, target, mode=mode).load_id is None
    assert (len(warehouse.rows("orders")), warehouse.loads()) == (3, 1)
    assert shown_watermark(jobs) == "2024-03-01T12:00:00"


@pytest.mark.parametrize("stamp", [at(120), at(130)], ids=["tie", "later"])
def test_an_earlier_read_that_commits_last_changes_nothing(jobs, shop, warehouse, source, target, stamp):
    jobs.load(source, target)
    shop.sql("update orders set status = 'earlier' where id = 3")
    earlier = jobs.extract(source, target)
    shop.sql(f"update orders set status = 'later', updated_at = '{stamp}' where id = 3")
    jobs.load(source, target)
    assert jobs.commit(earlier, target).state.position.watermark == stamp
    assert warehouse.one("select status from orders where id = 3") == "later"


@BOTH_MODES
def test_overlapping_reads_in_either_order(jobs, shop, warehouse, source, target, mode):
    first = jobs.extract(source, target)
    shop.insert("orders", (4, "new", at(200)))
    second = jobs.extract(source, target)
    shop.insert("orders", (5, "new", at(300)))
    third = jobs.extract(source, target)
    watermarks = [jobs.commit(batch, target, mode=mode).state.position.watermark for batch in (second, third, first)]
    assert watermarks == [at(200), at(300), at(300)]
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,), (4,), (5,)]


@BOTH_MODES
def test_runs_at_the_same_time(jobs, shop, warehouse, source, target, mode):
    if warehouse.portable:  # it has no lock to keep two first loads from both making the table
        jobs.load(source, target, mode=mode)
    shop.insert("orders", *((n, "new", at(200)) for n in range(10, 300)))

    def load(_):
        try:
            jobs.load(source, target, mode=mode)
        except TransientError:
            jobs.load(source, target, mode=mode)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(load, range(3)))
    assert warehouse.one("select count(*) from orders where id >= 10") == 290


def test_rows_that_a_dedupe_dropped_are_checked_again(jobs, shop, warehouse, source, target):
    shop.insert("orders", (4, "new", at(119, 30)))
    jobs.load(source, target)
    shop.insert("orders", (5, "new", at(120)))
    batch = jobs.dedupe(jobs.extract(source, target), target)
    assert (batch.rows, batch.counts) == (1, {"read": 3, "duplicates": 0, "unchanged": 2})
    warehouse.sql("delete from orders where id = 4")
    assert counts(jobs.commit(batch, target)) == {"read": 2, "inserted": 2}


def test_dedupe_on_keys_keeps_only_unseen_keys(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    shop.sql(f"update orders set status = 'paid', updated_at = '{at(130)}'")
    shop.insert("orders", (4, "new", at(130)))
    jobs.commit(jobs.dedupe(jobs.extract(source, target), target, on="keys"), target)
    assert warehouse.rows("orders", "status") == [("new",)] * 4


def test_a_batch_goes_only_to_its_own_target(jobs, warehouse, source, target):
    with pytest.raises(ConfigError, match="same target"):
        jobs.commit(jobs.extract(source, target), warehouse.target("another"))


@BOTH_MODES
@pytest.mark.parametrize("loss", ["drop table orders", "delete from orders", "delete from orders where id = 4"])
@pytest.mark.parametrize("ledger", ["kept", "lost"])
def test_rows_that_the_target_lost_come_back(jobs, shop, warehouse, source, target, mode, loss, ledger):
    jobs.load(source, target, mode=mode)
    shop.insert("orders", (4, "new", at(200)))
    jobs.load(source, target, mode=mode)
    warehouse.sql(loss, *["drop table _incload_streams"] * (ledger == "lost"))
    shop.insert("orders", (5, "new", at(300)))
    jobs.load(source, target, mode=mode)
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,), (4,), (5,)]


def test_a_table_restored_to_before_an_update(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    for id_, minute in ((1, 200), (2, 300)):
        shop.sql(f"update orders set status = 'paid', updated_at = '{at(minute)}' where id = {id_}")
        jobs.load(source, target)
    warehouse.sql(f"update orders set status = 'new', updated_at = '{at(0)}' where id < 3")
    assert jobs.load(source, target).counts.updated == 2


def test_a_target_restored_with_its_ledger_goes_on_from_the_ledger(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    warehouse.sql("create table backup as select * from _incload_streams")
    shop.insert("orders", (4, "new", at(200)), (5, "new", at(300)))
    jobs.load(source, target)
    warehouse.sql("delete from orders where id > 3", "delete from _incload_streams")
    warehouse.sql("insert into _incload_streams select * from backup")
    result = jobs.load(source, target)
    assert (result.range, result.counts.inserted) == (f"updated_at >= {at(119)}", 2)


def test_a_truncate_between_extract_and_load_leaves_no_gap(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    batch = jobs.extract(source, target)
    warehouse.sql("delete from orders")
    jobs.commit(batch, target)
    jobs.load(source, target)
    assert len(warehouse.rows("orders")) == 3


@pytest.mark.parametrize("variable", ["missing", "earlier"])
def test_the_variable_is_repaired_without_a_reload(jobs, shop, source, target, variable):
    jobs.load(source, target)
    earlier = dict(jobs.variables)
    shop.insert("orders", (4, "new", at(200)))
    jobs.load(source, target)
    right = dict(jobs.variables)
    jobs.variables.clear()
    jobs.variables.update(earlier if variable == "earlier" else {})
    assert jobs.load(source, target).range == f"updated_at >= {at(199)}"
    assert jobs.variables == right


@BOTH_MODES
def test_an_edited_variable_replays_once(jobs, warehouse, source, target, mode):
    jobs.load(source, target, mode=mode)
    edit_watermark(jobs, "2024-03-01 11:00")
    replay = jobs.load(source, target, mode=mode)
    assert counts(replay) == {"read": 2, "unchanged": 2}
    assert "was edited" in replay.notes[0]
    assert jobs.load(source, target, mode=mode).range == f"updated_at >= {at(119)}"


def test_an_edit_during_a_run_waits_for_the_next(jobs, shop, source, target):
    jobs.load(source, target)
    shop.insert("orders", (4, "new", at(200)))
    batch = jobs.extract(source, target)
    edit_watermark(jobs, "2024-03-01")
    jobs.commit(batch, target)
    assert jobs.load(source, target).counts.read == 4


@pytest.mark.parametrize(
    "text", ["2024-03-01", "[]", '{"watermark": {"type": "timestamp", "value": "x"}, "load_id": "1"}']
)
def test_an_unreadable_variable_shows_the_expected_form(jobs, source, target, text):
    jobs.variables[jobs.load(source, target).state.stream.variable] = text
    with pytest.raises(ConfigError, match=r'unreadable.*"watermark": \{"type": "timestamptz"'):
        jobs.load(source, target)


def test_a_reset_outlasts_a_batch_that_was_under_way(jobs, shop, source, target):
    stream = jobs.load(source, target).state.stream
    batch = jobs.extract(source, target)
    maintain.reset(jobs.run(), target, stream, "2024-03-01 11:00")
    jobs.commit(batch, target)
    assert jobs.load(source, target).counts.read == 2
    maintain.reset(jobs.run(), target, stream)
    assert jobs.load(source, target).counts.read == 3


def test_a_failure_is_recorded_apart_from_the_loads(jobs, warehouse, source, target):
    jobs.load(source, target)
    with pytest.raises(ConfigError):
        jobs.load(source, warehouse.target(keys=["nope"]))
    assert "nope" in warehouse.one("select detail from _incload_events where kind = 'failure'")
    assert warehouse.loads() == 1
