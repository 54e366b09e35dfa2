"""Runs the commands of each how-to page in order, on the example pipelines that it shows."""

import os
import shlex
import subprocess
from datetime import datetime

import pytest

from tests.log.conftest import incload  # noqa: F401
from tests.support.airflow import EXAMPLES
from tests.support.databases import Db
from tests.support.manual import blocks

MARCH = datetime(2026, 3, 1)


@pytest.fixture
def shop(logged_server, tmp_path):
    db = Db("postgres", tmp_path, logged_server("postgres"))
    db.sql(
        "create table orders (id bigint primary key, status text, updated_at timestamp)",
        "create table countries (code text primary key)",
        "create table customers (id bigint primary key, email text, phone text, password text, zip int, e_mail_opt_in boolean, updated_at timestamp)",
    )
    db.insert("orders", (1, "new", datetime(2026, 2, 1)), (2, "new", MARCH), (3, "new", MARCH))
    db.insert("countries", ("NO",))
    db.insert("customers", (1, "ann@example.com", "555", "hunter2", 1234, True, MARCH))
    yield db
    db.drop()


@pytest.fixture
def engine():
    return "postgres"


@pytest.fixture
def steps(airflow, shop, warehouse, incload, tmp_path, monkeypatch):  # noqa: F811
    """Gives a page's shell blocks, each as a function that runs it."""
    airflow.connect("shop", shop)
    airflow.connect("warehouse", warehouse)
    monkeypatch.chdir(tmp_path)

    def run(line):
        program, *arguments = shlex.split(line)
        if program != "incload":
            return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout
        if arguments[0] != "init" and not os.path.exists(arguments[1]):  # noqa: PTH110
            arguments[1] = EXAMPLES / "pipelines" / arguments[1]
        return incload(*arguments)

    return lambda page: [
        lambda block=block: "".join(map(run, block.splitlines())) for block in blocks(f"how-to/{page}.md", "sh")
    ]


def test_replicate_a_database(steps, shop, warehouse, tmp_path):
    for step in steps("replicate-a-database"):
        step()
    assert "replication_key: updated_at" in (tmp_path / "shop.yaml").read_text()
    assert warehouse.rows("raw.orders") == shop.rows("orders")
    assert warehouse.rows("raw.countries") == [("NO",)]
    assert "password" not in warehouse.columns("raw.customers")


def test_follow_deletes(steps, shop, warehouse):
    first, again, drop = steps("follow-deletes")
    first()
    shop.sql("delete from orders where id = 2")
    assert "deleted 1" in again()
    assert warehouse.rows("raw.orders", "id") == [(1,), (3,)]
    drop()
    assert shop.sql("select 1 from pg_replication_slots where database = current_database()") == []


def test_take_over_a_table(steps, shop, warehouse):
    warehouse.sql("create table fact_orders (id int primary key, status varchar(9), updated_at timestamp, note text)")
    warehouse.insert("fact_orders", (2, "stale", MARCH, "ours"), (3, "new", MARCH, None), (9, "gone", MARCH, None))
    dry_run, load, repair = steps("take-over-a-table")
    dry_run()
    assert "inserted 1, updated 1, unchanged 1" in load()
    assert "no difference" in repair()
    assert warehouse.rows("fact_orders", "id, status, note") == [(1, "new", None), (2, "new", "ours"), (3, "new", None)]


def test_backfill_or_replay(steps, shop, warehouse, incload):  # noqa: F811
    backfill, rewind, repair = steps("backfill-or-replay")
    backfill()
    assert warehouse.rows("orders", "id") == [(2,), (3,)]
    incload("run", EXAMPLES / "pipelines/shop.yaml")
    shop.sql("update orders set status = 'paid'")
    rewind()
    assert warehouse.rows("orders", "status") == [("new",), ("paid",), ("paid",)]
    repair()
    assert warehouse.rows("orders") == shop.rows("orders")


def test_keep_personal_data_out(steps, warehouse):
    for step in steps("keep-personal-data-out"):
        step()
    [(email, phone)] = warehouse.rows("customers", "email, phone")
    assert (len(bytes.fromhex(email)), phone) == (32, "***")
    assert "password" not in warehouse.columns("customers")


def test_load_files(steps, warehouse, tmp_path, monkeypatch):
    monkeypatch.setenv("DROP_FOLDER", str(tmp_path))
    (tmp_path / "orders").mkdir()
    (tmp_path / "orders/monday.csv").write_text("id;zip;day\n1;10115;01/03/2026\n2;broken\n3;20095;01/03/2026\n")
    [load] = steps("load-files-or-an-api")
    assert "rejected 1" in load()
    assert warehouse.rows("orders") == [(1, "10115", MARCH.date()), (3, "20095", MARCH.date())]


def test_upgrade(steps, incload):  # noqa: F811
    incload("run", EXAMPLES / "pipelines/shop.yaml")
    before, after = steps("upgrade")
    before()
    assert after().count("no difference") == 2
