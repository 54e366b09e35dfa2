"""Statements that are queued, and may reach the server together."""

import pytest

from airflow_incload.core.errors import DataError, PrivilegeError
from airflow_incload.core.schema import TableName
from airflow_incload.engines.registry import connect

NOTES = TableName("notes")


@pytest.fixture
def connected(jobs):
    return lambda url: connect(jobs.services.database(url), jobs.run(), writable=True, portable=False)


@pytest.mark.parametrize("engine", ["postgres", "sqlite"])
def test_queued_statements_run_in_order(engine, new_db, connected):
    db = new_db(engine)
    db.sql("create table notes (id int primary key, note text)")
    with connected(db.url) as opened:
        sql = opened.sql
        sql.begin_write(NOTES)
        inserted = sql.queue("insert into notes values (1, '50%'), (2, 'b') -- a comment")
        seen = sql.queue_rows("select note from notes order by id")
        deleted = sql.queue("delete from notes where id = 2")
        sql.commit()
    assert (inserted.get(), seen.get(), deleted.get()) == (2, [("50%",), ("b",)], 1)
    assert db.rows("notes") == [(1, "50%")]


def test_a_queued_statement_that_fails_stops_the_commit(new_db, connected):
    db = new_db("postgres")
    db.sql("create table notes (id int primary key)")
    with connected(db.url) as opened:
        sql = opened.sql
        sql.begin_write(NOTES)
        sql.queue("insert into notes values (1)")
        sql.queue("insert into notes values (1)")
        with pytest.raises(DataError, match="duplicate key"):
            sql.commit()
        sql.rollback()
        assert sql.scalar("select count(*) from notes") == 0


def test_an_error_is_explained_by_the_statement_that_caused_it(new_db, connected):
    db = new_db("postgres")
    db.sql("create table notes (id int)")
    with connected(db.url_as(db.user("select on notes"))) as opened:
        opened.sql.queue_rows("SELECT 1")
        opened.sql.queue("DELETE FROM notes")
        with pytest.raises(PrivilegeError, match="the DELETE privilege"):
            opened.sql.rows("SELECT 2")


def test_a_rollback_discards_the_queue(new_db, connected):
    db = new_db("postgres")
    db.sql("create table notes (id int)")
    with connected(db.url) as opened:
        opened.sql.begin_write(NOTES)
        opened.sql.queue("insert into notes values (1)")
        opened.sql.rollback()
        assert opened.sql.scalar("select count(*) from notes") == 0
