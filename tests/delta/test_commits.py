"""Exactly once, when workers die, runs race and the table changes behind the ledger's back."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from airflow_incload import Append, Upsert
from airflow_incload.core.errors import CancelledError, RefusedError, TransientError
from airflow_incload.core.modes import LoadOptions
from airflow_incload.jobs import extract, load, maintain
from airflow_incload.targets.delta import commit, ledger, maintenance, session
from tests.support.databases import at
from tests.support.harness import counts

BOTH_MODES = pytest.mark.parametrize("mode", [Upsert(), Append()], ids=["upsert", "append"])
DYING_WORKER = """
import os, signal, sys
from airflow_incload import Append, DeltaTarget, SqlSource
from airflow_incload.targets.delta import commit, ledger
from tests.support.harness import Harness

url, lake, step = sys.argv[1:]
setattr(commit.Commit if step == "_commit" else ledger, step, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
Harness(None).load(SqlSource(url=url, table="orders"), DeltaTarget(uri=lake, table="orders"), mode=Append(), run_id="2")
"""


@pytest.fixture
def just_before(monkeypatch):
    """Runs an action once, just before a step of the product's."""

    def arrange(owner, name, action):
        step = getattr(owner, name)

        def interrupted(*arguments):
            monkeypatch.setattr(owner, name, step)
            action()
            return step(*arguments)

        monkeypatch.setattr(owner, name, interrupted)

    return arrange


def two_files(jobs, shop, source, target, **options):
    jobs.load(source, target, **options)
    shop.insert("orders", (4, "new", at(200)))
    jobs.load(source, target, **options)


def age(folder, days):
    for file in folder.rglob("*"):
        os.utime(file, (then := time.time() - days * 86400, then))


def test_a_load_is_one_version_and_an_idle_run_is_none(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    shop.sql(f"update orders set status = 'paid', updated_at = '{at(200)}' where id = 1")
    shop.sql("delete from orders where id = 2")
    shop.insert("orders", (4, "new", at(200)))
    assert jobs.load(source, target, deletes="hard").counts.changed == 3
    jobs.load(source, target, deletes="hard")
    assert warehouse.table().version() == 1


def test_only_the_files_with_changed_rows_are_rewritten(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    [first] = warehouse.table().file_uris()
    for change in (f"insert into orders values (4, 'new', '{at(200)}')", "update orders set status = 'x' where id = 4"):
        shop.sql(change)
        jobs.load(source, target)
    assert first in warehouse.table().file_uris()
    assert warehouse.rows("orders", "status") == [("new",), ("new",), ("new",), ("x",)]


@pytest.mark.parametrize(("step", "rows_then"), [("write", 3), ("_commit", 3), ("sweep", 6)])
def test_a_killed_worker_leaves_all_or_nothing(jobs, shop, warehouse, target, tmp_path, step, rows_then):
    jobs.load(shop.source(), target, mode=Append(), run_id="1")
    worker = [sys.executable, "-c", DYING_WORKER, shop.url, str(warehouse.path), step]
    assert subprocess.run(worker, env={**os.environ, "TMPDIR": str(tmp_path)}).returncode == -9
    assert len(warehouse.rows("orders")) == rows_then
    jobs.load(shop.source(), target, mode=Append(), run_id="2")
    assert (len(warehouse.rows("orders")), warehouse.loads()) == (6, 2)


def test_a_commit_whose_answer_is_lost_counts_once(jobs, shop, warehouse, target, monkeypatch):
    def unanswered(*arguments, made=commit.Commit._commit):
        made(*arguments)
        raise OSError("timed out")

    monkeypatch.setattr(commit.Commit, "_commit", unanswered)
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
    jobs, shop, warehouse, source, target, just_before, mode, table
):
    def overtake():
        shop.insert("orders", (5, "new", at(300)))
        jobs.load(source, target, mode=mode)

    if table == "existing":
        jobs.load(source, target, mode=mode)
    shop.insert("orders", (4, "new", at(200)))
    just_before(commit.Commit, "_commit", overtake)
    loser = jobs.load(source, target, mode=mode)
    assert (loser.counts.inserted, loser.state.position.watermark) == (0, at(300))
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,), (4,), (5,)]


def test_first_loads_that_commit_at_the_same_instant(jobs, shop, warehouse, target, monkeypatch):
    together = Barrier(3)

    def at_once(self, *arguments, made=commit.Commit._commit):
        if self.table is None:
            together.wait(30)
        made(self, *arguments)

    monkeypatch.setattr(commit.Commit, "_commit", at_once)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: jobs.load(shop.source(where=f"id = {n}"), target, mode=Append()), (1, 2, 3)))
    assert (warehouse.rows("orders", "id"), warehouse.loads()) == ([(1,), (2,), (3,)], 3)


def test_a_compaction_during_an_upsert(jobs, shop, warehouse, source, target, just_before):
    two_files(jobs, shop, source, target)
    shop.sql("update orders set status = 'paid' where id = 4")
    just_before(commit.Commit, "_commit", lambda: warehouse.table().optimize.compact())
    assert counts(jobs.load(source, target)) == {"read": 1, "updated": 1}
    assert warehouse.rows("orders", "id, status") == shop.rows("orders", "id, status")


def test_an_upsert_during_a_compaction(jobs, shop, warehouse, source, target, just_before):
    two_files(jobs, shop, source, target)
    shop.sql("update orders set status = 'paid' where id = 4")
    just_before(maintenance, "optimize", lambda: jobs.load(source, target))
    assert maintain.compact(jobs.run(), target).method == "OPTIMIZE from 2 to 1 files"
    assert warehouse.rows("orders", "id, status") == shop.rows("orders", "id, status")


def test_a_load_during_retention_brings_no_old_row_back(jobs, shop, warehouse, source, target, just_before):
    jobs.load(source, target)
    shop.insert("orders", (4, "old", at(1)))
    just_before(commit.Commit, "_commit", lambda: jobs.load(shop.source(), target))
    assert jobs.expire(target, "updated_at", at(61)).expired == 3
    assert warehouse.rows("orders", "id") == [(3,)]


def test_a_load_that_never_wins_gives_up(jobs, shop, warehouse, source, target, monkeypatch):
    def beaten(*arguments, made=commit.Commit._commit):
        write_deltalake(warehouse.path / "orders", pa.table({"id": [9]}), mode="append", schema_mode="merge")
        made(*arguments)

    jobs.load(source, target)
    shop.insert("orders", (4, "new", at(200)))
    monkeypatch.setattr(session, "TRIES", 2)
    monkeypatch.setattr(commit.Commit, "_commit", beaten)
    with pytest.raises(TransientError, match="committed first 2 times"):
        jobs.load(source, target)
    assert (4,) not in warehouse.rows("orders", "id")


def test_the_watermark_outlives_log_clean_up(jobs, shop, warehouse, source, target):
    two_files(jobs, shop, source, target)
    shop.sql("create table more (id bigint primary key)", "insert into more values (9)")
    jobs.load(shop.source("more"), target)
    warehouse.table().create_checkpoint()
    age(log := warehouse.path / "orders" / "_delta_log", days=40)
    warehouse.table().cleanup_metadata()
    assert not (log / f"{1:020}.json").exists()
    jobs.variables.clear()
    assert counts(jobs.load(source, target)) == {}


@pytest.mark.parametrize("log", ["kept", "cleaned"])
def test_rows_come_back_after_a_restore_that_spares_the_last_one_loaded(jobs, shop, warehouse, source, target, log):
    jobs.load(source, target, mode=Append())
    shop.insert("orders", (4, "backdated", at(1)))
    maintain.reset(jobs.run(), target, extract.StreamConfig(source, target).stream)
    jobs.load(source, target, mode=Append())
    shop.insert("orders", (5, "tie", at(120)))
    jobs.load(source, target, mode=Append())
    warehouse.table().restore(0)
    if log == "cleaned":
        warehouse.table().alter.set_table_description("restored")
        warehouse.table().create_checkpoint()
        age(warehouse.path / "orders" / "_delta_log", days=40)
        warehouse.table().cleanup_metadata()
    maintain.compact(jobs.run(), target)  # a commit of ours in between must not hide the restore
    assert jobs.load(source, target, mode=Append()).counts.inserted == 2
    assert jobs.load(source, target, mode=Append()).counts.read == 0


def test_a_folder_restored_from_a_backup_goes_on_from_there(jobs, shop, warehouse, source, target, tmp_path):
    jobs.load(source, target)
    shutil.copytree(warehouse.path, tmp_path / "backup")
    shop.insert("orders", (4, "new", at(200)), (5, "new", at(300)))
    jobs.load(source, target)
    warehouse.drop()
    shutil.copytree(tmp_path / "backup", warehouse.path)
    assert counts(jobs.load(source, target)) == {"read": 2, "inserted": 2}


def test_a_table_deleted_under_a_load_is_made_again(jobs, shop, warehouse, source, target, just_before):
    jobs.load(source, target)
    shop.insert("orders", (4, "new", at(200)))
    just_before(commit.Commit, "make", warehouse.drop)
    for _ in range(2):
        jobs.load(source, target)
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,), (4,)]


@BOTH_MODES
def test_a_deleted_ledger_doubles_nothing(jobs, warehouse, source, target, mode):
    jobs.load(source, target, mode=mode)
    shutil.rmtree(warehouse.path / "orders" / "_incload")
    assert counts(jobs.load(source, target, mode=mode)) == {"read": 3, "unchanged": 3}


def test_old_ledger_files_go(jobs, shop, warehouse, target):
    for _ in range(4):
        jobs.load(shop.source(), target, mode=Append())
    assert len(list((warehouse.path / "orders" / "_incload").iterdir())) == 2
    assert warehouse.loads() == 4


def test_a_ledger_of_a_later_format_is_refused(jobs, warehouse, source, target, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("airflow_incload.core.stored.FORMAT", 3)
        jobs.load(source, target)
    with pytest.raises(RefusedError, match="format 3"):
        jobs.load(source, target)


def test_retention_is_one_commit_and_keeps_a_week_of_files(jobs, shop, warehouse, source, target):
    two_files(jobs, shop, source, target)
    warehouse.table().alter.set_table_properties({"delta.deletedFileRetentionDuration": "interval 0 hours"})
    assert jobs.expire(target, "updated_at", at(121), chunk_rows=1).expired == 3
    assert [entry["operation"] for entry in warehouse.table().history(2)] == ["WRITE", "SET TBLPROPERTIES"]
    assert DeltaTable(warehouse.path / "orders", version=1).scan().read_all().num_rows == 4


@pytest.mark.parametrize(("setting", "left"), [(None, ["fresh"]), ("interval 30 days", ["fresh", "old"])])
def test_the_vacuum_takes_old_strays_only(jobs, warehouse, source, target, setting, left):
    jobs.load(source, target)
    if setting:
        warehouse.table().alter.set_table_properties({"delta.deletedFileRetentionDuration": setting})
    folder = warehouse.path / "orders"
    (folder / "old.stray.parquet").touch()
    age(folder, days=8)
    (folder / "fresh.stray.parquet").touch()
    jobs.expire(target, "updated_at", at(0))
    assert sorted(file.name.partition(".")[0] for file in folder.glob("*.stray.parquet")) == left
    assert counts(jobs.load(source, target)) == {}


def test_expired_rows_leave_the_disk_after_a_week(jobs, warehouse, source, target, monkeypatch):
    jobs.load(source, target)
    [with_old_rows] = warehouse.table().file_uris()
    age(warehouse.path, days=9)
    with monkeypatch.context() as patch:
        patch.setattr(commit, "_now", lambda: int((time.time() - 8 * 86400) * 1000))
        jobs.expire(target, "updated_at", at(61))
    assert with_old_rows not in map(str, warehouse.path.rglob("*"))
    assert warehouse.rows("orders", "id") == [(3,)]
