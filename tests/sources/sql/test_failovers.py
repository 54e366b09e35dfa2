"""A source by cursor that has lost changes which were loaded, and has made others under the same cursors."""

import shutil
import time
from contextlib import closing

import pytest

from airflow_incload import Append, History, Upsert
from tests.support import servers
from tests.support.databases import ENGINES, Db, at

MODES = {"upserted": Upsert(), "versions": History(), "appended": Append()}


class Copies:
    """One source table, loaded in each mode."""

    def __init__(self, jobs, shop, warehouse):
        self.jobs, self.shop, self.warehouse = jobs, shop, warehouse
        shop.sql("create table orders (id bigint primary key, status text, updated_at <timestamp>)")
        shop.insert("orders", (1, "new", at(0)), (2, "new", at(60)))
        self.source = shop.source(cursor="updated_at", recheck=False)
        self.user = shop.user("select on orders")

    def load(self):
        self.source.url = self.shop.url_as(self.user)
        return [self.jobs.load(self.source, self.warehouse.target(name), mode=mode) for name, mode in MODES.items()]

    def load_changes_that_will_be_lost(self):
        self.load()
        self.shop.sql(f"update orders set status = 'undone', updated_at = '{at(120)}' where id = 1")
        self.shop.insert("orders", (3, "lost", at(180)), (4, "lost", at(400)))
        self.load()

    def check_recovery(self, why):
        self.shop.insert("orders", (3, "real", at(170)), (4, "real", at(400)), (5, "real", at(500)))
        assert all(why in result.notes[0] for result in self.load())
        rows, warehouse = self.shop.rows("orders", "id, status"), self.warehouse
        assert warehouse.rows("upserted", "id, status") == rows
        assert warehouse.rows("versions where valid_to is null", "id, status") == rows
        assert warehouse.rows("appended", "id, status") == sorted([*rows, (1, "undone"), (3, "lost"), (4, "lost")])
        assert [(result.counts.read, result.notes) for result in self.load()] == [(0, ())] * 3


@pytest.mark.parametrize("engine", ["postgres"])
def test_a_promoted_standby_is_read_from_the_beginning(jobs, new_server, new_db, tmp_path, engine):
    primary = new_server(servers.Postgres)
    copies = Copies(jobs, shop := Db(engine, tmp_path, primary), new_db("sqlite"))
    standby = new_server(servers.Postgres, copy_of=primary)
    copies.load()
    primary.restart()
    shop.server = standby
    assert not any(result.notes for result in copies.load())

    with closing(standby.connect()) as connection:
        connection.cursor().execute("select pg_promote()")
    shop.server = primary
    copies.load_changes_that_will_be_lost()
    shop.server = standby
    copies.check_recovery("failed over")


@pytest.mark.parametrize("engine", ["postgres", "mysql"])
def test_restored_files_are_read_from_the_beginning(jobs, new_server, new_db, tmp_path, engine):
    kind = servers.Postgres if engine == "postgres" else servers.MariaDB
    if servers.under_test(kind) is servers.MySQL:
        pytest.skip("MySQL does not show a plain reader that its own files were put back")
    server = new_server(kind, logged=True)
    copies, data = Copies(jobs, shop := Db(engine, tmp_path, server), new_db("sqlite")), server.home / "data"
    server.stop(cleanly=True)
    if engine == "mysql":
        time.sleep(1)  # a table's creation time is that of its file, to the second, so a restored table looks rewritten
    server.run("cp", "-a", data, server.home / "copy")
    server.restart()
    shop.sql("create table other (n int)", *["insert into other values (1)"] * 5)
    copies.load_changes_that_will_be_lost()

    server.stop()
    shutil.rmtree(data)
    (server.home / "copy").rename(data)
    server.restart()
    copies.check_recovery("restored to a time before")


@pytest.mark.parametrize("engine", ["mysql"])
@pytest.mark.parametrize("into", ENGINES)
def test_another_server_id_is_another_server(jobs, logged_server, new_db, tmp_path, engine, into):
    shop = Db(engine, tmp_path, logged_server(engine))
    copies, server_id = Copies(jobs, shop, new_db(into)), shop.one("select @@server_id")
    copies.load_changes_that_will_be_lost()
    shop.sql(
        "delete from orders where id > 2", f"update orders set status = 'new', updated_at = '{at(0)}' where id = 1"
    )
    try:
        shop.sql(f"set global server_id = {server_id + 1}")
        copies.check_recovery("failed over")
    finally:
        shop.sql(f"set global server_id = {server_id}")
        shop.drop()


@pytest.mark.parametrize("engine", ["mysql"])
def test_an_append_by_id_gains_the_reused_ids_but_no_row_that_was_only_updated(jobs, shop, new_db):
    source, warehouse, server_id = shop.source(cursor="id"), new_db("sqlite"), shop.one("select @@server_id")
    jobs.load(source, warehouse.target(), mode=Append())
    shop.sql("update orders set status = 'updated' where id = 1", "update orders set status = 'reused' where id = 3")
    try:
        shop.sql(f"set global server_id = {server_id + 1}")
        jobs.load(source, warehouse.target(), mode=Append())
    finally:
        shop.sql(f"set global server_id = {server_id}")
    assert warehouse.rows("orders", "id, status") == [(1, "new"), (2, "new"), (3, "new"), (3, "reused")]
