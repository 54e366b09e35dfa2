"""A transaction stamps a row, stays open while later rows are loaded, and commits below the watermark."""

import logging
from contextlib import closing, contextmanager

import pytest

from airflow_incload import Append, SqlSource, Upsert
from airflow_incload.core.errors import ConfigError
from airflow_incload.engines.postgres import fence
from tests.support import servers
from tests.support.databases import at

SERVERS = pytest.mark.parametrize("engine", ["postgres", "mysql"])
POSTGRES = pytest.mark.parametrize("engine", ["postgres"])


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr(fence, "WAIT_SECONDS", 0.2)


@contextmanager
def transaction(db, *statements):
    with closing(db.connect()) as connection:
        cursor = connection.cursor()
        for statement in ("begin", *statements):
            cursor.execute(statement)
        yield cursor
        cursor.execute("commit")


def late(id_, minute):
    return f"insert into orders values ({id_}, 'late', '{at(minute)}')"


def ids(db):
    return [id_ for (id_,) in db.rows("orders", "id")]


@SERVERS
@pytest.mark.parametrize("cursor", ["updated_at", "id"])
@pytest.mark.parametrize("mode", [Upsert(), Append()], ids=["upsert", "append"])
@pytest.mark.parametrize("loaded_before", [True, False])
def test_a_late_commit_arrives_once_for_a_role_that_only_selects(
    jobs, shop, warehouse, target, cursor, mode, loaded_before, caplog
):
    source = SqlSource(url=shop.url_as(shop.user("select on orders")), table="orders", cursor=cursor)
    if loaded_before:
        jobs.load(source, target, mode=mode)
    with transaction(shop, late(4, 150)):
        shop.insert("orders", (5, "early", at(400)))
        for _ in range(2):
            assert jobs.load(source, target, mode=mode).state.position.held
        assert ids(warehouse) == [1, 2, 3, 5]
    assert any(
        "is held at" in record.message and "s so far" in record.message
        for record in caplog.records
        if record.levelno == logging.WARNING
    )
    position = jobs.load(source, target, mode=mode).state.position
    assert (position.watermark, position.held) == (5 if cursor == "id" else at(400), None)
    assert ids(warehouse) == [1, 2, 3, 4, 5]


@SERVERS
def test_a_late_update(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    with transaction(shop, f"update orders set status = 'late', updated_at = '{at(150)}' where id = 1"):
        shop.insert("orders", (5, "early", at(400)))
        jobs.load(source, target)
    jobs.load(source, target)
    assert warehouse.one("select status from orders where id = 1") == "late"


@POSTGRES
def test_a_transaction_that_has_not_written_yet_holds_the_watermark(jobs, shop, warehouse, source, target):
    with transaction(shop, "select now()") as writer:
        shop.insert("orders", (5, "early", at(400)))
        jobs.load(source, target)
        writer.execute(late(4, 150))
    jobs.load(source, target)
    assert ids(warehouse) == [1, 2, 3, 4, 5]


@POSTGRES
def test_a_prepared_transaction_holds_it_too(jobs, shop, warehouse, source, target):
    shop.sql("begin", late(4, 150), f"prepare transaction '{shop.name}'")
    shop.insert("orders", (5, "early", at(400)))
    jobs.load(source, target)
    shop.sql(f"commit prepared '{shop.name}'")
    jobs.load(source, target)
    assert ids(warehouse) == [1, 2, 3, 4, 5]


@POSTGRES
def test_the_watermark_advances_although_some_transaction_is_always_open(jobs, shop, source, target):
    watermarks = []
    for minute in (200, 300, 400):
        with transaction(shop, "select 1"):
            shop.insert("orders", (minute, "new", at(minute)))
            watermarks.append(jobs.load(source, target).state.position.watermark)
    assert watermarks == [None, at(200), at(300)]


@POSTGRES
def test_our_own_reads_hold_nothing(jobs, source, target):
    with source.open(jobs.run()) as other:
        other.read_all()
        assert jobs.load(source, target).state.position.held is None


@POSTGRES
@pytest.mark.parametrize("mode", [Upsert(), Append()], ids=["upsert", "append"])
def test_xmin_is_a_cursor(jobs, shop, warehouse, target, mode):
    source = shop.source(cursor="xmin", columns=["id", "status"])
    jobs.load(source, target, mode=mode)
    with transaction(shop, "savepoint s", late(4, 0)):
        shop.insert("orders", (5, "early", None))
        jobs.load(source, target, mode=mode)
    assert jobs.load(source, target, mode=mode).counts.read <= 2
    assert ids(warehouse) == [1, 2, 3, 4, 5]


@pytest.fixture(scope="module")
def replica(postgres_server):
    with servers.running(servers.Postgres, copy_of=postgres_server) as server:
        yield server


@POSTGRES
@pytest.mark.parametrize("how", ["primary", "xmin", "query"])
def test_a_replica_loses_nothing(jobs, shop, warehouse, replica, how):
    def load():
        position = shop.one("select pg_current_wal_lsn()")
        with closing(replica.connect()) as connection, connection.cursor() as cursor:
            caught_up = f"select pg_last_wal_replay_lsn() >= '{position}'"
            servers.wait_until(lambda: cursor.execute(caught_up) or cursor.fetchone()[0], "the replica")
        return jobs.load(source, warehouse.target(keys=["id"]))

    options = {"query": "select * from orders"} if how == "query" else {"table": "orders"}
    source = SqlSource(
        url=replica.url(shop.name),
        cursor="updated_at",
        primary_conn_id=shop.url if how == "primary" else None,
        **options,
    )
    load()
    with transaction(shop, late(4, 150)):
        shop.insert("orders", (5, "early", at(400)))
        load()
    last = load()
    assert ids(warehouse) == [1, 2, 3, 4, 5]
    assert ("primary_conn_id" in last.state.position.held) if how == "query" else last.counts.read < 5

    if how == "primary":
        source.primary_conn_id = warehouse.url
        with pytest.raises(ConfigError, match="does not lead to the primary"):
            load()
