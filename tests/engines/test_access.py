"""Privileges, lost connections and what errors say."""

import threading
from contextlib import closing

import pytest

from airflow_incload import Append, FileSource, SqlSource, SqlTarget, list_edits, list_partitions
from airflow_incload.core.errors import CancelledError, ConfigError, PrivilegeError, RefusedError, TransientError
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.jobs import maintain
from airflow_incload.jobs.extract import StreamConfig
from airflow_incload.jobs.load import load_source
from airflow_incload.jobs.supervise import supervise
from tests.support import servers
from tests.support.databases import ENGINES, at

SERVERS = pytest.mark.parametrize("engine", ["postgres", "mysql"])


@SERVERS
def test_a_missing_privilege_is_named(jobs, shop, warehouse, source, target):
    with pytest.raises(PrivilegeError, match="CREATE"):
        jobs.load(source, SqlTarget(url=warehouse.url_as(warehouse.user(database="select")), table="orders"))
    jobs.load(source, target)
    shop.sql("update orders set status = 'paid'")
    almost = warehouse.user(
        "select, insert on orders",
        *(f"all on {name}" for name in warehouse.tables() - {"orders"}),
        database="create temporary tables",
    )
    with pytest.raises(PrivilegeError, match="UPDATE"):
        jobs.load(source, SqlTarget(url=warehouse.url_as(almost), table="orders"))
    with pytest.raises(PrivilegeError, match=r"own the table|ALTER"):
        maintain.compact(jobs.run(), SqlTarget(url=warehouse.url_as(almost), table="orders"))


@pytest.mark.parametrize("engine", ["postgres", "mysql", "duckdb"])
def test_the_ledger_can_sit_in_another_schema(jobs, warehouse, source):
    schema = f"{warehouse.name}_ledger"
    warehouse.sql(f"create schema {schema}")
    for read in (3, 0):
        assert jobs.load(source, warehouse.target(ledger_schema=schema)).counts.read == read
    assert (warehouse.tables(), warehouse.one(f"select count(*) from {schema}._incload_loads")) == ({"orders"}, 1)


@SERVERS
def test_a_stream_survives_another_host_name(jobs, shop, source, target):
    jobs.load(source, target)
    moved = SqlSource(url=shop.url.replace("127.0.0.1", "localhost"), table="orders", cursor="updated_at")
    assert jobs.load(moved, target).load_id is None


@SERVERS
def test_a_connection_that_leads_to_another_database_starts_again(jobs, shop, new_db, engine, target):
    other = new_db(engine)
    other.sql("create table orders (id bigint primary key, status text, updated_at <timestamp>)")
    other.insert("orders", (9, "new", at(0)))
    for db in (shop, other):
        assert jobs.load(db.source(cursor="updated_at"), target, stream="orders").counts.inserted


@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
def test_an_unreachable_server_is_worth_a_retry_and_shows_no_password(jobs, new_db, scheme):
    source = SqlSource(url=f"{scheme}://me:s3cret@127.0.0.1:{servers.free_port()}/shop", table="orders")
    with pytest.raises(TransientError) as raised:
        jobs.load(source, new_db("sqlite").target())
    assert "s3cret" not in f"{raised.value} {source!r}"
    assert source.declaration() is None


@pytest.mark.parametrize("url", ["sqlite://", "duckdb:///:memory:", "sqlite:////no/such/folder/x.db", "me:s3cret"])
def test_a_target_that_would_vanish_is_refused(jobs, new_db, url):
    with pytest.raises(ConfigError) as raised:
        jobs.load(new_db("sqlite").source(query="select 1 as id"), SqlTarget(url=url, table="t", keys=["id"]))
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("scheme", ["sqlite", "duckdb"])
def test_a_missing_source_file_is_not_created(jobs, new_db, tmp_path, scheme):
    with pytest.raises(ConfigError, match="no database file"):
        jobs.load(SqlSource(url=f"{scheme}:///{tmp_path}/typo.db", table="t"), new_db("sqlite").target())
    assert not (tmp_path / "typo.db").exists()


@pytest.mark.parametrize("scheme", ["sqlite", "duckdb", "chdb"])
def test_listing_creates_no_target(tmp_path, scheme):
    target = SqlTarget(url=f"{scheme}:///{tmp_path}/new", table="raw.t" if scheme == "chdb" else "t")
    assert (list_edits(target), list_partitions(target)) == ([], [])
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("engine", ["mysql"])
def test_a_table_without_transactions_is_refused(jobs, warehouse, source, target):
    warehouse.sql("create table orders (id bigint primary key, status text, updated_at datetime) engine=MyISAM")
    with pytest.raises(RefusedError, match="ENGINE=InnoDB"):
        jobs.load(source, target)


ENDLESS = {
    "postgres": "select id, pg_sleep(600)::text as status, updated_at from orders",
    "mysql": "select id, concat(sleep(600)) as status, updated_at from orders",
    "sqlite": "select * from orders where (with recursive n(i) as (select 1 union all select i + 1 from n) select max(i) from n)",
    "duckdb": "select * from orders where (select sum(hash(i) % 7) from range(100000000000000) t(i)) > id",
}


def in_background(jobs, source, target):
    run, errors = jobs.run(), []

    def work():
        try:
            supervise(run, lambda: load_source(run, StreamConfig(source, target), LoadOptions()))
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    servers.wait_until(lambda: run.activity.startswith(("reading rows", "merging")) or errors, "the read")
    return run, lambda: thread.join() or errors[0]


@pytest.mark.parametrize("engine", ENGINES)
def test_cancelling_stops_the_databases_work_and_commits_nothing(jobs, shop, warehouse, engine):
    run, outcome = in_background(jobs, shop.source(query=ENDLESS[engine]), warehouse.target(keys=["id"]))
    if shop.server:
        servers.wait_until(shop.sleepers, "the query")
    run.cancel()
    assert isinstance(outcome(), CancelledError)
    assert warehouse.tables() == set()
    if shop.server:
        servers.wait_until(lambda: not shop.sleepers(), "the query to end", seconds=5)


@SERVERS
def test_a_source_connection_that_drops_is_worth_a_retry(jobs, shop, warehouse, engine):
    _, outcome = in_background(jobs, shop.source(query=ENDLESS[engine]), warehouse.target(keys=["id"]))
    shop.disconnect(servers.wait_until(shop.sleepers, "the query")[0])
    assert isinstance(outcome(), TransientError)
    assert warehouse.tables() == set()


@SERVERS
def test_readers_see_nothing_of_a_load_whose_connection_drops(jobs, shop, warehouse, source, target, engine):
    jobs.load(source, target)
    shop.sql(f"update orders set status = 'paid', updated_at = '{at(200)}'")
    shop.insert("orders", (4, "new", at(200)))
    if engine == "postgres":
        warehouse.sql(
            "create function nap() returns trigger language plpgsql as 'begin perform pg_sleep(600); return new; end'"
        )
    nap = "execute function nap()" if engine == "postgres" else "set @slept = sleep(600)"
    warehouse.sql(f"create trigger nap before insert on _incload_loads for each row {nap}")
    _, outcome = in_background(jobs, source, target)
    sleeper = servers.wait_until(warehouse.sleepers, "the last write")[0]
    assert warehouse.rows("orders", "status") == [("new",)] * 3
    warehouse.disconnect(sleeper)
    assert isinstance(outcome(), TransientError)
    assert warehouse.rows("orders", "status") == [("new",)] * 3


@pytest.mark.parametrize("engine", ["postgres", "mysql", "duckdb"])
def test_rows_that_change_during_the_read_disturb_no_other(jobs, shop, engine):
    shop.sql(f"create table wide (id bigint primary key, v {'longtext' if engine == 'mysql' else 'text'})")
    shop.insert("wide", *((n, "x" * 200_000) for n in range(60)))
    with closing(shop.connect()), shop.source("wide", cursor="id").open(jobs.run()) as reader:
        chunks = iter(reader.read_all().chunks)
        seen = next(chunks)["id"].to_pylist()
        shop.sql("delete from wide where id in (0, 59)")
        seen += [id_ for chunk in chunks for id_ in chunk["id"].to_pylist()]
    assert sorted(seen) == list(range(60))


@pytest.mark.parametrize("engine", ENGINES)
def test_compaction_gives_space_back(jobs, new_db, warehouse, engine):
    rows = "select i as id, md5(i::text) || md5((-i)::text) as v, date '2020-01-01' + (i // 10000)::int as day from range(50000) t(i)"
    target = warehouse.target(keys=["id"])
    jobs.load(new_db("duckdb").source(query=rows), target)
    jobs.expire(target, "day", "2020-01-05")
    result = maintain.compact(jobs.run(), target, full=engine in ("postgres", "duckdb"))
    assert result.bytes_after < result.bytes_before or (engine == "duckdb" and result.bytes_after < 2_000_000)


@pytest.mark.parametrize("engine", ["postgres"])
def test_a_column_that_the_role_cannot_add_is_named(jobs, warehouse, tmp_path):
    warehouse.sql("create table orders (id bigint)")
    user = warehouse.user("select, insert, update, delete on orders", "create on schema public")
    (file := tmp_path / "a.csv").write_text("id\n1\n")
    source, target = FileSource(path=str(file)), SqlTarget(url=warehouse.url_as(user), table="orders")
    with pytest.raises(PrivilegeError, match="needs a new column _incload_file"):
        jobs.load(source, target, mode=Append())
    warehouse.sql("alter table orders add _incload_file varchar(16)")
    assert jobs.load(source, target, mode=Append()).counts.inserted == 1
