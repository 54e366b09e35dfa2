"""A small load uses the indexes that there are. The databases count the work, so nothing here is timed."""

import sqlite3

import pytest

from airflow_incload import Append
from airflow_incload.engines.mysql.connection import MySQLConnection

ROWS = 5000


@pytest.fixture
def shop(new_db):
    shop = new_db("sqlite")
    shop.sql(
        "create table orders (id integer primary key, status text, updated_at timestamp, version integer)",
        "create index by_time on orders (updated_at)",
        "create index by_version on orders (version)",
        f"""insert into orders with recursive n(i) as (select 1 union all select i + 1 from n where i < {ROWS})
        select i, 'new', datetime('2020-01-01', i || ' hours'), i from n""",
    )
    return shop


def add_a_tie(shop):
    shop.sql("insert into orders select max(id) + 1, 'tie', max(updated_at), max(version) from orders")


@pytest.fixture
def sqlite_steps(monkeypatch):
    """An entry for each hundred steps of SQLite's virtual machine, which takes several for a row."""
    steps, connect = [], sqlite3.connect

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 100)
        return connection

    monkeypatch.setattr(sqlite3, "connect", counting)
    return steps


@pytest.mark.parametrize("cursor", ["updated_at", "version"])
def test_sqlite_reads_from_a_cursor_by_its_index(jobs, shop, new_db, sqlite_steps, cursor):
    source, target = shop.source(cursor=cursor, recheck=False), new_db("duckdb").target()
    jobs.load(source, target)
    add_a_tie(shop)
    sqlite_steps.clear()
    assert jobs.load(source, target).counts.inserted == 1
    assert 0 < len(sqlite_steps) * 100 < 2 * ROWS


@pytest.mark.parametrize("engine", ["mysql"])
@pytest.mark.parametrize("index", ["primary key (id)", "index (id)", "index (updated_at)"])
def test_an_append_looks_a_row_up_by_the_index_that_mysql_has(jobs, shop, warehouse, target, monkeypatch, index):
    warehouse.sql(f"create table orders (id bigint, status text, updated_at datetime(6), version bigint, {index})")
    source = shop.source(cursor="updated_at", recheck=False)
    jobs.load(source, target, mode=Append())
    warehouse.sql("analyze table orders")
    warehouse.trigger("status", "new.status", ["insert"])  # so that each row is looked up once it is written
    add_a_tie(shop)
    reads, close = [], MySQLConnection.close

    def counting(self):
        reads.extend(int(count) for _, count in self.rows("show session status like 'Handler_read%'"))
        close(self)

    monkeypatch.setattr(MySQLConnection, "close", counting)
    assert jobs.load(source, target, mode=Append()).counts.inserted == 1
    assert 0 < sum(reads) < ROWS
