"""Targets that change, hide or refuse what is written to them, and sources that commit out of order."""

from contextlib import closing

import pytest

from airflow_incload import Append, History, SqlTarget, Upsert
from airflow_incload.core.errors import PermanentError, RefusedError
from tests.support.databases import PORTABLE, PORTABLE_MYSQL, at

TRIGGERS = pytest.mark.parametrize("engine", ["sqlite", "postgres", "mysql", PORTABLE, PORTABLE_MYSQL])
POSTGRES = pytest.mark.parametrize("engine", ["postgres", PORTABLE])
ORDERS = "create table orders (id bigint, status text, updated_at <timestamp>)"
EFFECTS = {"upper": ("status", "upper(new.status)"), "touch": ("updated_at", "<now>")}


@TRIGGERS
@pytest.mark.parametrize("effect", EFFECTS)
@pytest.mark.parametrize("keyed", [True, False])
def test_an_append_through_a_trigger_has_each_row_once(jobs, shop, warehouse, target, effect, keyed):
    warehouse.sql(ORDERS)
    warehouse.trigger(*EFFECTS[effect], ["insert"])
    shop.sql("create table keyless as select * from orders")
    source = shop.source("orders" if keyed else "keyless", cursor="updated_at")
    for id_ in (4, 5, 6):
        shop.insert(source.table, (id_, "tie", at(120)))
        notes = jobs.load(source, target, mode=Append()).notes
        assert any(f"computes {EFFECTS[effect][0]} itself" in note for note in notes) == (id_ == 4)
    jobs.rewind(source, target)
    jobs.load(source, target, mode=Append())
    assert warehouse.rows("orders", "id") == shop.rows(source.table, "id")


@TRIGGERS
@pytest.mark.parametrize("mode", [Upsert(), History()], ids=lambda mode: mode.name)
def test_updates_arrive_through_a_touch_trigger_on_insert(jobs, shop, warehouse, source, target, mode):
    jobs.load(shop.source(cursor="updated_at", where="id < 0"), target, mode=mode)
    warehouse.trigger(*EFFECTS["touch"], ["insert"])
    for status, minute in (("new", 120), ("paid", 130), ("sent", 140)):
        shop.sql(f"update orders set status = '{status}', updated_at = '{at(minute)}' where id = 3")
        jobs.load(source, target, mode=mode)
    wanted = [("new",), ("paid",), ("sent",)] if mode == History() else [("sent",)]
    assert warehouse.rows("orders where id = 3", "status") == wanted


def under_policies(warehouse, *policies):
    user = warehouse.user("all on orders", "create on schema public")
    warehouse.sql("alter table orders enable row level security")
    warehouse.sql(*(f"create policy p{number} on orders {policy}" for number, policy in enumerate(policies)))
    return SqlTarget(url=warehouse.url_as(user), table="orders", portable=warehouse.portable)


@POSTGRES
@pytest.mark.parametrize("mode", [Upsert(), Append()], ids=lambda mode: mode.name)
def test_a_policy_that_hides_a_row_doubles_none(jobs, warehouse, source, mode):
    warehouse.sql(ORDERS)
    target = under_policies(warehouse, "for select using (id < 3)", "for insert with check (true)")
    with pytest.raises(RefusedError, match="hides them"):
        jobs.load(source, target, mode=mode)
    assert warehouse.rows("orders") == []


@POSTGRES
def test_a_policy_that_forbids_deletes_fails_for_good(jobs, shop, warehouse, source):
    warehouse.sql(ORDERS)
    target = under_policies(warehouse, "for select using (true)", "for insert with check (true)")
    jobs.load(source, target, deletes="hard")
    shop.sql("delete from orders where id = 1")
    with pytest.raises(PermanentError, match="the database deleted 0 rows, but the load planned 1"):
        jobs.load(source, target, deletes="hard")


@pytest.mark.parametrize("engine", ["sqlite", "duckdb", "postgres", "mysql", PORTABLE])
def test_a_column_that_the_target_computes_is_named_once(jobs, shop, warehouse, target):
    stored = "virtual" if warehouse.engine == "duckdb" else "stored"
    warehouse.sql(f"create table orders (id bigint primary key, total bigint generated always as (id * 4) {stored})")
    shop.sql("create table totals (id bigint primary key, total bigint)")
    notes = []
    for id_ in (1, 2):
        shop.insert("totals", (id_, 999))
        notes += jobs.load(shop.source("totals", cursor="id"), target).notes
    assert notes == ["the target computes total itself, so the source's values there are not kept"]
    assert "the columns total not compared" in str(jobs.reconcile(shop.source("totals", cursor="id"), target))


@pytest.mark.parametrize(
    ("engine", "declared"),
    [
        ("postgres", "bigint generated always as identity"),
        ("postgres", "bigserial"),
        ("mysql", "bigint auto_increment"),
        ("sqlite", "integer"),
        ("duckdb", "bigint default nextval('ids')"),
    ],
)
def test_a_plain_insert_after_a_load_gets_a_free_id(jobs, warehouse, source, target, declared):
    sequence = ["create sequence ids"] * (warehouse.engine == "duckdb")
    warehouse.sql(*sequence, f"create table orders (id {declared} primary key, status text, updated_at <timestamp>)")
    jobs.load(source, target)
    warehouse.sql("insert into orders (status) values ('by hand')")
    assert warehouse.one("select id from orders where status = 'by hand'") > 3


@pytest.mark.parametrize("declared", ["<key>", "<key> not null", "bigint not null"])
def test_rows_swap_a_unique_value(jobs, shop, warehouse, target, declared):
    table = f"create table orders (id bigint primary key, seat {declared} unique)"
    shop.sql("drop table orders", table, "insert into orders values (1, '1'), (2, '2'), (3, '3')")
    warehouse.sql(table)
    jobs.load(shop.source(), target)
    shop.sql("delete from orders", "insert into orders values (1, '2'), (2, '3'), (3, '1'), (4, '4')")
    assert jobs.load(shop.source(), target).counts.updated == 3
    assert warehouse.rows("orders") == shop.rows("orders")


@pytest.mark.parametrize(("origin", "engine"), [("postgres", "mysql"), ("mysql", "postgres"), ("mysql", "sqlite")])
def test_deletes_follow_the_filter_as_the_source_reads_it(jobs, new_db, warehouse, target, origin):
    shop = new_db(origin)
    shop.sql("create table orders (id bigint primary key, region varchar(9))")
    shop.insert("orders", (1, "eu"), (2, "EU"), (3, "eu"), (4, "eu"), (5, "eu"))
    warehouse.sql(
        "create table orders (id bigint primary key, region varchar(9))", "insert into orders values (9, 'Eu')"
    )
    source = shop.source(where="region = 'eu'")
    jobs.load(source, target)
    shop.sql("delete from orders where id < 3")
    jobs.load(source, target, deletes="hard")
    assert warehouse.rows("orders", "id") == [(3,), (4,), (5,), *[(9,)] * (origin == "postgres")]


@POSTGRES
def test_ids_from_a_cached_sequence_arrive(jobs, shop, warehouse, target):
    shop.sql("create table events (id bigint generated always as identity (cache 20) primary key)")
    with closing(shop.connect()) as first, closing(shop.connect()) as second:
        for session in (first, second, first, second, first):
            session.cursor().execute("insert into events default values")
            jobs.load(shop.source("events", cursor="id"), target, mode=Append())
    assert warehouse.rows("orders") == [(1,), (2,), (3,), (21,), (22,)]


@pytest.mark.parametrize("engine", ["sqlite"])
def test_ids_that_sqlite_uses_again_arrive(jobs, shop, warehouse, target):
    shop.sql("create table events (id integer primary key, what text)")
    source = shop.source("events", cursor="id")
    for what in ("first", "second"):
        shop.sql("delete from events where id > 1", *[f"insert into events (what) values ('{what}')"] * 4)
        jobs.load(source, target)
    assert warehouse.rows("orders") == shop.rows("events")


@pytest.mark.parametrize("engine", ["postgres"])
def test_an_append_by_xmin_without_a_key_is_refused_at_once(jobs, shop, warehouse, target):
    shop.sql("create table keyless as select * from orders")
    with pytest.raises(RefusedError, match="read the source's primary key too"):
        jobs.load(shop.source("keyless", cursor="xmin"), target, mode=Append())
    assert "orders" not in warehouse.tables()


@pytest.mark.parametrize("engine", ["postgres", "sqlite"])
def test_a_flag_moves_under_a_partial_unique_index(jobs, shop, warehouse, target):
    table = "create table orders (id bigint primary key, customer bigint not null check (customer = 1), main boolean)"
    shop.sql("drop table orders", table, "insert into orders values (1, 1, false), (2, 1, true)")
    warehouse.sql(table, "create unique index one_main on orders (customer) where main")
    for _ in range(3):
        jobs.load(shop.source(), target)
        assert warehouse.rows("orders") == shop.rows("orders")
        shop.sql("update orders set main = not main")


def test_a_wider_primary_key_keeps_regions_apart(jobs, shop, warehouse, target):
    for region in ("eu", "us"):
        shop.sql(f"create table {region} (id bigint primary key, region varchar(9), stamp <timestamp>)")
        shop.insert(region, (1, region, at(0)), (3, region, at(90)))
    warehouse.sql("create table orders (id bigint, region <key>, stamp <timestamp>, primary key (region, id))")
    warehouse.insert("orders", (1, "eu", at(0)))
    with pytest.raises(RefusedError, match="if that tells rows apart"):
        jobs.load(shop.source("us", cursor="stamp"), target)
    for late in ("eu", "us"):
        shop.insert(late, (2, late, at(30)))
        for region in ("eu", "us"):
            jobs.load(shop.source(region, cursor="stamp"), target, task=region)
    assert warehouse.rows("orders", "region, id") == [(region, id_) for region in ("eu", "us") for id_ in (1, 2, 3)]
