"""Exactly once, when workers die, runs race and the table changes behind the ledger's back."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from airflow_incload import Append, Upsert
from airflow_incload.core.errors import CancelledError, RefusedError, TransientError
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.jobs import extract, load, maintain
from airflow_incload.targets.lake import ledger
from airflow_incload.targets.lake.commit import PendingCommit
from airflow_incload.targets.working_copy import session
from tests.support.databases import at
from tests.support.harness import counts

DYING_WORKER = """
import json, os, signal, sys
from airflow_incload import Append, SqlSource
from airflow_incload.core.registry import load, rebuild
from tests.support.harness import Harness

url, target, step = sys.argv[1:]
owner, _, name = step.rpartition(".")
setattr(load(owner), name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
Harness(None).load(SqlSource(url=url, table="orders"), rebuild("target", json.loads(target)), mode=Append(), run_id="2")
"""
BOTH_MODES = pytest.mark.parametrize("mode", [Upsert(), Append()], ids=["upsert", "append"])


def two_files(jobs, shop, source, target, **options):
    jobs.load(source, target, **options)
    shop.insert("orders", (4, "new", at(200)))
    jobs.load(source, target, **options)


def test_a_load_is_one_version_and_an_idle_run_is_none(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    shop.sql(f"update orders set status = 'paid', updated_at = '{at(200)}' where id = 1")
    shop.sql("delete from orders where id = 2")
    shop.insert("orders", (4, "new", at(200)))
    assert jobs.load(source, target, deletes="hard").counts.changed == 3
    jobs.load(source, target, deletes="hard")
    assert warehouse.commits() == 2


def test_only_the_files_with_changed_rows_are_rewritten(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    [first] = warehouse.files()
    for change in (f"insert into orders values (4, 'new', '{at(200)}')", "update orders set status = 'x' where id = 4"):
        shop.sql(change)
        jobs.load(source, target)
    assert first in warehouse.files()
    assert warehouse.rows("orders", "status") == [("new",), ("new",), ("new",), ("x",)]


def test_a_commit_whose_answer_is_lost_counts_once(jobs, change, shop, warehouse, target, monkeypatch):
    def unanswered(*arguments, made=change._commit):
        made(*arguments)
        raise OSError("timed out")

    monkeypatch.setattr(change, "_commit", unanswered)
    assert jobs.load(shop.source(), target, mode=Append()).counts.inserted == 3
    assert len(warehouse.rows("orders")) == 3


def test_a_cancelled_load_commits_nothing(jobs, warehouse, source, target, just_before):
    run = jobs.run()
    just_before(ledger, "write", run.cancel)
    with pytest.raises(CancelledError):
        load.load_source(run, extract.StreamConfig(source, target), LoadOptions())
    assert warehouse.tables() == set()


@BOTH_MODES
@pytest.mark.parametrize("table", ["new", "existing"])
def test_a_load_that_loses_the_race_goes_on_from_the_winner(
    jobs, change, shop, warehouse, source, target, just_before, mode, table
):
    def overtake():
        shop.insert("orders", (5, "new", at(300)))
        jobs.load(source, target, mode=mode)

    if table == "existing":
        jobs.load(source, target, mode=mode)
    shop.insert("orders", (4, "new", at(200)))
    just_before(change, "_commit", overtake)
    loser = jobs.load(source, target, mode=mode)
    assert (loser.counts.inserted, loser.state.position.watermark) == (0, at(300))
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,), (4,), (5,)]


def test_first_loads_that_commit_at_the_same_instant(jobs, change, shop, warehouse, target, monkeypatch):
    together = Barrier(3)

    def at_once(self, *arguments, made=change._commit):
        if self.table is None:
            together.wait(30)
        made(self, *arguments)

    monkeypatch.setattr(change, "_commit", at_once)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: jobs.load(shop.source(where=f"id = {n}"), target, mode=Append()), (1, 2, 3)))
    assert (warehouse.rows("orders", "id"), warehouse.loads()) == ([(1,), (2,), (3,)], 3)


def test_a_compaction_during_an_upsert(jobs, change, shop, warehouse, source, target, just_before):
    two_files(jobs, shop, source, target)
    shop.sql("update orders set status = 'paid' where id = 4")
    just_before(change, "_commit", lambda: maintain.compact(jobs.run(), target))
    assert counts(jobs.load(source, target)) == {"read": 1, "updated": 1}
    assert warehouse.rows("orders", "id, status") == shop.rows("orders", "id, status")


def test_an_upsert_during_a_compaction(jobs, change, shop, warehouse, source, target, just_before):
    two_files(jobs, shop, source, target)
    shop.sql("update orders set status = 'paid' where id = 4")
    just_before(change, "_commit", lambda: jobs.load(source, target))
    assert maintain.compact(jobs.run(), target).method == "OPTIMIZE from 2 to 1 file"
    assert warehouse.rows("orders", "id, status") == shop.rows("orders", "id, status")


def test_a_load_during_retention_brings_no_old_row_back(jobs, change, shop, warehouse, source, target, just_before):
    jobs.load(source, target)
    shop.insert("orders", (4, "old", at(1)))
    just_before(change, "_commit", lambda: jobs.load(shop.source(), target))
    assert jobs.expire(target, "updated_at", at(61)).expired == 3
    assert warehouse.rows("orders", "id") == [(3,)]


def test_a_load_that_never_wins_gives_up(jobs, change, shop, warehouse, source, target, monkeypatch):
    def beaten(*arguments, made=change._commit):
        warehouse.sql("insert into orders (id) select max(id) + 10 from orders")
        made(*arguments)

    jobs.load(source, target)
    shop.insert("orders", (4, "new", at(200)))
    monkeypatch.setattr(session, "TRIES", 2)
    monkeypatch.setattr(change, "_commit", beaten)
    with pytest.raises(TransientError, match="committed first 2 times"):
        jobs.load(source, target)
    assert (4,) not in warehouse.rows("orders", "id")


@BOTH_MODES
def test_a_deleted_ledger_doubles_nothing(jobs, warehouse, source, target, mode):
    jobs.load(source, target, mode=mode)
    warehouse.ledger_file().unlink()
    assert counts(jobs.load(source, target, mode=mode)) == {"read": 3, "unchanged": 3}


def test_a_ledger_of_a_later_format_is_refused(jobs, warehouse, source, target, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("airflow_incload.core.stored.FORMAT", 99)
        jobs.load(source, target)
    with pytest.raises(RefusedError, match="format 99"):
        jobs.load(source, target)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_killed_worker_leaves_all_or_nothing(jobs, change, shop, warehouse, target, tmp_path, when):
    jobs.load(shop.source(), target, mode=Append(), run_id="1")
    step = f"{change.__module__}.{change.__name__}._commit"
    step = step if when == "before" else "airflow_incload.jobs.checkpoints.publish"
    worker = [sys.executable, "-c", DYING_WORKER, shop.url, json.dumps(target.serialize()), step]
    assert subprocess.run(worker, env={**os.environ, "TMPDIR": str(tmp_path)}).returncode == -9
    assert len(warehouse.rows("orders")) == (3 if when == "before" else 6)
    jobs.load(shop.source(), target, mode=Append(), run_id="2")
    assert (len(warehouse.rows("orders")), warehouse.loads()) == (6, 2)


def test_a_load_that_fails_leaves_no_data_file(jobs, duck, warehouse, target, monkeypatch):
    monkeypatch.setattr(PendingCommit, "make", lambda *_: 1 / 0)
    duck.sql("create table t as select range as id from range(10)")
    with pytest.raises(ZeroDivisionError):
        jobs.load(duck.source("t"), target, mode=Append())
    assert list(warehouse.path.rglob("*.parquet")) == []


def test_a_change_rewrites_its_own_files_of_many(jobs, duck, warehouse, target, monkeypatch):
    for format_ in ("delta", "iceberg"):
        monkeypatch.setattr(f"airflow_incload.targets.{format_}.commit.FILE_BYTES", 2**21)
    duck.sql("create table t (id int primary key, digest text, stamp int)")
    duck.sql("insert into t select range, md5(range::text), 0 from range(400000)")
    jobs.load(source := duck.source("t", cursor="stamp"), target)
    before = set(warehouse.files())
    duck.sql("update t set digest = 'new', stamp = 1 where id in (7, 8)", "delete from t where id = 9")
    assert jobs.load(source, target, deletes="hard").counts.changed == 3
    assert (len(before) > 2, len(before - set(warehouse.files()))) == (True, 1)
    sums = "select count(*), count(distinct id), sum(length(digest)) from {}".format
    assert warehouse.sql(sums("orders")) == duck.sql(sums("t"))
