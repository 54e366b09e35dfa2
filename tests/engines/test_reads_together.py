"""Reads of many tables that are sent together, and still stand or fall alone."""

import threading
from contextlib import closing

import pytest

from airflow_incload.core.errors import LockTimeoutError, PermanentError
from airflow_incload.engines import connection
from airflow_incload.engines.registry import connect
from airflow_incload.jobs import checkpoints
from tests.pipeline.conftest import incload, pipeline, run_elsewhere  # noqa: F401
from tests.support.databases import at
from tests.support.servers import wait_until

TABLES = ["a", "b", "c", "d", "e", "f"]


@pytest.fixture(params=["postgres", "mysql"])
def engine(request):
    return request.param


@pytest.fixture
def shop(new_db, engine):
    db = new_db(engine)
    for table in TABLES:
        db.sql(f"create table {table} (id int primary key, updated_at <timestamp>)")
        db.insert(table, (1, at(0)))
    return db


@pytest.fixture
def sql(jobs, shop):
    with connect(jobs.services.database(shop.url), jobs.run(), writable=False) as db:
        yield db.sql


def lock(db, session, table):
    cursor = session.cursor()
    cursor.execute(f"begin; lock table {table}" if db.engine == "postgres" else f"lock tables {table} write")


@pytest.mark.parametrize("broken", ["select * from missing", "select from from", "select id from c where ("])
def test_a_read_that_fails_fails_alone(sql, broken):
    queries = [f"select id, '{table}%' from {table}" for table in TABLES]
    before = [sql.queue_read(query) for query in queries[:3]]
    failing = sql.queue_read(broken)
    after = [sql.queue_read(query) for query in queries[3:]]

    assert [answer.get() for answer in (*after, *before)] == [[(1, f"{table}%")] for table in "defabc"]
    with pytest.raises(PermanentError):
        failing.get()


def test_a_read_that_waits_for_a_lock_holds_no_other_table(sql, shop):
    waiting = {
        "postgres": "select 1 from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'",
        "mysql": "select 1 from information_schema.processlist where db = database() and state like '%metadata lock'",
    }
    with closing(shop.connect()) as migration:
        lock(shop, migration, "e")
        answers = [sql.queue_read(f"select id from {table}") for table in TABLES]
        reader = threading.Thread(target=answers[-1].get)
        reader.start()
        wait_until(lambda: shop.sql(waiting[shop.engine]), "the read to wait")
        impatient = "set lock_timeout = '5s'" if shop.engine == "postgres" else "set lock_wait_timeout = 5"
        shop.sql(impatient, "alter table a add note text")
    reader.join()
    assert [answer.get() for answer in answers] == [[(1,)]] * len(TABLES)


def test_a_read_gives_up_on_a_lock_and_the_others_go_on(sql, shop, monkeypatch):
    monkeypatch.setattr(connection, "GIVE_WAY_SECONDS", 0.2)
    with closing(shop.connect()) as migration, sql.run.giving_way():
        lock(shop, migration, "b")
        answers = {table: sql.queue_read(f"select id from {table}") for table in TABLES}
        with pytest.raises(LockTimeoutError):
            answers.pop("b").get()
        assert [answer.get() for answer in answers.values()] == [[(1,)]] * len(answers)


@pytest.mark.parametrize("engine", ["mysql"])
def test_a_session_takes_one_statement_at_a_time_afterwards(sql):
    for answer in [sql.queue_read(f"select id from {table}") for table in TABLES]:
        answer.get()
    with pytest.raises(PermanentError, match="syntax"):
        sql.execute("select 1; select 2")


def test_tables_that_fail_their_idle_check_stop_no_other(shop, warehouse, pipeline, incload):  # noqa: F811
    shop.sql("create table allowed (id int)", "insert into allowed values (1)")
    entries = {table: f"- {{name: {table}, replication_key: updated_at}}" for table in TABLES}
    for table in "be":
        entries[table] = f"- {{name: {table}, replication_key: updated_at, where: 'id in (select id from allowed)'}}"
    file = pipeline("\n".join(entries.values()))
    incload("run", file)
    shop.sql("drop table allowed")
    for table in "af":
        shop.insert(table, (2, at(60)))
    warehouse.sql("delete from d")

    report = incload("run", file, "--json", status=1)

    assert [table["name"] for table in report["tables"] if not table["ok"]] == ["b", "e"]
    for table in TABLES:
        assert warehouse.rows(table) == shop.rows(table)


@pytest.mark.parametrize("engine", ["mysql"])
def test_a_binary_key_can_be_looked_for(shop, warehouse, pipeline, incload):  # noqa: F811
    shop.sql("create table tokens (id binary(2) primary key, updated_at <timestamp>)")
    shop.insert("tokens", (b"\xff\x01", at(0)))
    incload("run", file := pipeline("- tokens\ndefaults: {cursor: updated_at}"))
    [report] = incload("run", file, "--json")["tables"]
    assert (report["read"], warehouse.rows("tokens")) == (0, shop.rows("tokens"))


def test_a_first_load_that_commits_meanwhile_is_no_loss(shop, warehouse, pipeline, incload, monkeypatch):  # noqa: F811
    file, read = pipeline("- a\ndefaults: {cursor: updated_at}"), checkpoints.read

    def overtaken(run, stream):
        monkeypatch.setattr(checkpoints, "read", read)
        run_elsewhere(file)
        return read(run, stream)

    monkeypatch.setattr(checkpoints, "read", overtaken)
    assert "lost rows" not in incload("run", file)
    assert warehouse.one("select sum(rows_inserted) from _incload_loads") == 1
