"""Tables that are renamed, swapped, dropped or moved to another database, under a pipeline."""

import pytest

from airflow_incload.core.edits import Edit
from airflow_incload.jobs import repair
from airflow_incload.jobs.extract import StreamConfig
from tests.support.databases import IMITATIONS, at
from tests.write.migrations.conftest import LATER, statuses

SWAP = ("alter table orders rename to orders_old", "alter table orders_new rename to orders")


def copies(warehouse):
    return {name for name in warehouse.tables() if not name.startswith("_incload")}


@pytest.mark.parametrize("into", ["postgres", "mysql", "sqlite", "duckdb", "chdb", *IMITATIONS])
def test_a_renamed_table_takes_its_copy_along(jobs, incload, write_file, shop, new_db, into):
    warehouse = new_db(into)
    incload("run", file := write_file(target=warehouse))
    repair.save_edits(jobs.run(), warehouse.target(), [Edit(2, "status", "edited")])
    shop.sql("delete from orders where id = 1", "alter table orders rename to sales")
    shop.sql(f"update sales set status = 'paid', updated_at = {LATER}")
    assert "table orders renamed to sales" in incload("run", file, "--dry-run")
    report = incload("run", file, "--json")
    assert (report["warnings"], copies(warehouse)) == ([], {"sales"})
    assert warehouse.rows("sales", "id, status") == [(1, "new"), (2, "edited"), (3, "paid")]
    assert statuses(incload, file) == {"sales": "fresh"}


def test_a_rename_is_followed_after_an_edit_of_the_filter(jobs, incload, write_file, shop, warehouse):
    incload("run", write_file(max_rejects=1))
    warehouse.sql("alter table orders alter status set not null")
    shop.insert("orders", (4, None, at(200)))
    incload("run", write_file(max_rejects=1))
    stream = StreamConfig(shop.source(cursor="updated_at"), warehouse.target()).stream
    reject_id = warehouse.one("select reject_id from _incload_rejects")
    repair.dismiss_reject(jobs.run(), warehouse.target(), stream, reject_id, "ada")
    incload("run", file := write_file(where="id < 4"))
    shop.sql("alter table orders rename to sales")
    incload("run", file)
    assert copies(warehouse) == {"sales"}
    assert warehouse.sql("select target_table from _incload_edits") == [("sales",)]


def test_a_renamed_table_whose_load_failed_can_be_swapped(incload, write_file, shop, warehouse):
    shop.sql("alter table orders add n int")
    incload("run", file := write_file())
    warehouse.sql("alter table orders add check (status <> 'bad')")
    shop.sql("alter table orders rename to sales", f"update sales set status = 'bad', updated_at = {LATER}")
    incload("run", file, status=1)
    shop.sql(
        "create table shadow (like sales including all)", "insert into shadow select id, 'ok', updated_at from sales"
    )
    shop.sql("drop table sales", "alter table shadow rename to sales", "alter table sales drop n")
    incload("run", file)
    assert warehouse.rows("sales", "id, status, updated_at") == shop.rows("sales")


def test_a_history_leaves_its_name_free_when_it_is_renamed(incload, write_file, shop, warehouse):
    incload("run", file := write_file(load_method="history"))
    shop.sql("alter table orders rename to sales")
    incload("run", file)
    shop.sql("create table orders (like sales including all)", f"insert into orders values (9, 'new', {LATER})")
    incload("run", file)
    assert [len(warehouse.rows(name)) for name in ("sales", "orders")] == [3, 1]


def test_a_swap_is_no_rename(incload, write_file, shop, warehouse):
    incload("run", file := write_file(deletes="hard"))
    shop.sql("create table orders_new (like orders including all)")
    shop.sql("insert into orders_new select id, 'migrated', updated_at from orders where id > 1", *SWAP)
    assert "another table has taken the source's place" in incload("run", file)
    for name in ("orders", "orders_old"):
        assert warehouse.rows(name) == shop.rows(name)


def test_a_renamed_table_that_hid_a_column_is_held(incload, write_file, shop, warehouse):
    shop.sql("create table other (id int primary key, updated_at timestamp)")
    incload("run", file := write_file("*", {"name": "ord*", "exclude_columns": ["status"]}))
    shop.sql("alter table orders rename to sales", "create table orders_2 (like sales including all)")
    incload("run", file)
    assert "sales" not in copies(warehouse)
    assert statuses(incload, file)["sales"] == "held"


@pytest.mark.parametrize("engine", ["mysql"])
def test_a_table_that_is_renamed_with_its_hidden_column_and_another_is_held(incload, write_file, shop, warehouse):
    shop.sql("create table other (id int primary key, updated_at datetime, pin text)")
    shop.sql("alter table orders add pin text default 'secret'")
    incload("run", file := write_file("*", exclude_columns=["pin"]))
    shop.sql("alter table orders rename to sales, rename column pin to code, rename column id to number")
    incload("run", file)
    assert "sales" not in copies(warehouse)
    assert statuses(incload, file)["sales"] == "held"


def test_a_rule_for_a_former_name_stops_no_table_once_the_table_is_renamed_too(incload, write_file, shop, warehouse):
    incload("run", write_file({"name": "ord*", "mask": {"status": "hash"}}))
    shop.sql("alter table orders rename status to state", "alter table orders rename to orders_2")
    file = write_file({"name": "ord*", "mask": {"status": "hash", "state": "hash"}})
    for _ in range(2):
        incload("run", file)
    assert statuses(incload, file) == {"orders_2": "fresh"}


def test_dbt_sources_names_the_tables_that_it_leaves_out(incload, write_file, shop):
    shop.sql("create table notes as select * from orders")
    incload("run", write_file())
    shop.sql("create table newer as select * from orders", "drop table notes")
    said = incload("dbt-sources", write_file("*", {"name": "orders", "exclude_columns": ["status"]}))
    assert "notes is left out, as it is gone from the source." in said
    assert "newer is left out, as it is held." in said


@pytest.mark.parametrize("into", ["sqlite", "delta"])
def test_a_dropped_table_is_gone(incload, write_file, shop, new_db, into):
    shop.sql("create table other (id int primary key, updated_at timestamp)")
    incload("run", file := write_file(target=new_db(into)))
    shop.sql("drop table orders")
    assert "orders is gone from the source" in incload("run", file)
    assert statuses(incload, file) == {"other": "fresh", "orders": "gone"}


@pytest.fixture
def green(new_db, engine):
    db = new_db(engine)
    db.sql("create table orders (id bigint primary key, status text, updated_at <timestamp>)")
    return db


@pytest.mark.parametrize("engine", ["postgres", "mysql"])
@pytest.mark.parametrize("options", [{"deletes": "hard"}, {"load_method": "append"}], ids=["deletes", "append"])
def test_an_entry_that_is_pointed_elsewhere_is_the_same_source(incload, write_file, green, warehouse, options):
    incload("run", write_file("orders", **options))
    green.insert("orders", (2, "new", at(60)), (3, "new", at(120)), (4, "new", at(30)))
    for _ in range(2):
        incload("run", write_file("orders", source=green, **options))
    kept = [] if "deletes" in options else [(1,)]
    assert warehouse.rows("orders", "id") == [*kept, (2,), (3,), (4,)]
    assert "_incload_stream" not in warehouse.columns("orders")


def test_a_database_without_the_loaded_rows_may_be_the_wrong_one(incload, write_file, green, warehouse):
    incload("run", write_file("orders"))
    green.insert("orders", (11, "other", at(0)))
    file = write_file("orders", source=green)
    assert "It may be the wrong database" in incload("run", file, status=1)
    assert len(warehouse.rows("orders")) == 3
    incload("resync", file, "orders")
    assert len(warehouse.rows("orders")) == 4


@pytest.mark.parametrize("deleted", [1, 3])
@pytest.mark.parametrize("past", ["no cursor", "a new key", "deletes"])
def test_one_deleted_row_does_not_make_a_moved_source_the_wrong_one(
    incload, write_file, shop, green, warehouse, past, deleted
):
    options = {"cursor": None, "load_method": "upsert"} if past == "no cursor" else {}
    shop.sql("alter table orders add code bigint", "update orders set code = id")
    green.sql("alter table orders add code bigint")
    if past == "deletes":
        shop.insert("orders", (4, "new", at(130), 4), (5, "new", at(140), 5))
    incload("run", file := write_file("orders", deletes="hard", max_delete_share=1, **options))
    if past == "a new key":
        for db in (shop, green):
            db.sql("alter table orders drop constraint orders_pkey, add primary key (code)")
    shop.sql("delete from orders where id > 3")
    incload("run", file)
    green.insert("orders", *shop.sql(f"select * from orders where id <> {deleted}"))
    incload("run", write_file("orders", source=green, deletes="hard", **options))
    assert warehouse.rows("orders") == green.rows("orders")


def test_a_resync_settles_a_migration_that_came_with_a_new_filter(incload, write_file, shop, warehouse):
    incload("run", write_file("orders"))
    shop.sql("delete from orders where id = 1", "alter table orders alter status type int using id")
    file = write_file({"name": "orders", "where": "id > 0"})
    assert "run incload resync" in incload("run", file, status=1)
    incload("resync", file, "orders")
    assert warehouse.rows("orders", "id, status, status_before_1") == [(1, None, "new"), (2, 2, "new"), (3, 3, "new")]


@pytest.mark.parametrize("engine", ["mysql"])
def test_a_mysql_table_that_is_swapped_in_is_swept(jobs, shop, new_db):
    source, warehouse = shop.source(cursor="updated_at"), new_db("sqlite")
    jobs.load(source, warehouse.target())
    shop.sql(
        "do sleep(1)",  # only its creation time, to the second, tells it from the old table
        "create table orders_new like orders",
        "insert into orders_new select id, upper(status), updated_at from orders",
        *SWAP,
    )
    assert jobs.load(source, warehouse.target()).notes == ("the source was rewritten",)
    assert warehouse.rows("orders", "status") == [("NEW",)] * 3
