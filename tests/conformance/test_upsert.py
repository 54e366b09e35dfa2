import pytest

from airflow_incload import Upsert
from airflow_incload.core.errors import ConfigError, DataError, RefusedError, SchemaError
from tests.support.databases import at
from tests.support.harness import counts


@pytest.fixture(params=["load", "in_steps"])
def load(request, jobs):
    return getattr(jobs, request.param)


def test_first_load_then_changes_then_nothing(load, shop, warehouse, source, target):
    first = load(source, target)
    assert counts(first) == {"read": 3, "inserted": 3}
    assert first.state.position.watermark == at(120)

    shop.sql(f"update orders set status = 'paid', updated_at = '{at(180)}' where id = 1")
    shop.insert("orders", (4, None, at(181)))
    second = load(source, target)
    assert (second.counts.inserted, second.counts.updated) == (1, 1)
    assert warehouse.rows("orders", "id, status") == [(1, "paid"), (2, "new"), (3, "new"), (4, None)]

    third = load(source, target)
    assert (third.counts.changed, third.load_id, third.state) == (0, None, second.state)
    assert warehouse.loads() == 2


def test_the_table_is_made_with_the_key(jobs, warehouse, source, target):
    jobs.load(source, target)
    with pytest.raises(Exception, match=r"(?i)unique|duplicate"):
        warehouse.sql("insert into orders (id) values (1)")


def test_an_empty_source_makes_an_empty_table(load, shop, warehouse, source, target):
    shop.sql("delete from orders")
    assert counts(load(source, target)) == {}
    assert warehouse.rows("orders") == []


def test_a_key_twice_in_a_batch_keeps_the_latest(load, shop, warehouse):
    shop.sql("create table log (id bigint, status text, updated_at <timestamp>)")
    shop.insert("log", (1, "b", at(2)), (1, "a", at(1)), (1, "unstamped", None), (2, "x", at(1)))
    source, target = shop.source("log", cursor="updated_at"), warehouse.target(keys=["id"])
    load(source, target)
    assert warehouse.rows("orders", "id, status") == [(1, "b"), (2, "x")]

    shop.sql("delete from log where updated_at is null")
    shop.insert("log", (2, "z", at(9)), (2, "y", at(8)))
    load(source, target)
    assert warehouse.rows("orders", "id, status") == [(1, "b"), (2, "z")]


def test_repeats_are_counted(jobs, shop, warehouse):
    source = shop.source(query="select * from orders union all select * from orders where id = 1", cursor="updated_at")
    assert counts(jobs.load(source, warehouse.target(keys="id"))) == {"read": 4, "inserted": 3, "duplicates": 1}


def test_without_any_key_nothing_is_written(load, shop, warehouse, target):
    with pytest.raises(SchemaError, match="primary key"):
        load(shop.source(query="select * from orders"), target)
    assert warehouse.tables() == set()


def test_a_key_that_is_not_a_column_is_named(jobs, source, warehouse):
    with pytest.raises(ConfigError, match="order_id is not among the columns: id, status, updated_at"):
        jobs.load(source, warehouse.target(keys=["order_id"]))


def test_the_targets_key_comes_before_the_sources(jobs, warehouse, source, target):
    warehouse.sql("create table orders (id bigint, status <key> primary key, updated_at <timestamp>)")
    with pytest.raises(RefusedError, match="set keys to status"):
        jobs.load(source, target)
    jobs.load(source, warehouse.target(keys=["status"]))
    assert warehouse.rows("orders", "id, status") == [(3, "new")]


def test_a_null_in_a_key_is_refused_by_name(load, shop, warehouse):
    shop.sql("create table pairs (a <key>, b bigint)", "insert into pairs values ('a', 1), ('b', null)")
    with pytest.raises(DataError, match="row 2, column b: NULL"):
        load(shop.source("pairs"), warehouse.target(keys=["a", "b"]))
    assert "orders" not in warehouse.tables() or warehouse.rows("orders") == []


def test_keys_that_differ_by_case_or_a_space_stay_apart(load, shop, warehouse, target):
    shop.sql("create table words (word <key> primary key, n bigint)")
    shop.insert("words", ("abc", 1), ("ABC", 2), ("abc ", 3))
    warehouse.with_exact_keys("orders", "word <key> primary key, n bigint")
    load(shop.source("words"), target)
    shop.sql("update words set n = n + 10")
    assert load(shop.source("words"), target).counts.updated == 3
    assert warehouse.rows("orders") == [("ABC", 12), ("abc", 11), ("abc ", 13)]


def test_a_change_of_case_alone_is_a_change(jobs, shop, warehouse, source, target):
    loose = {"sqlite": "collate nocase", "duckdb": "collate nocase"}.get(warehouse.engine, "")
    warehouse.sql(f"create table orders (id bigint primary key, status text {loose}, updated_at <timestamp>)")
    jobs.load(source, target)
    shop.sql("update orders set status = 'NEW' where id = 3")
    assert jobs.load(source, target).counts.updated == 1


def test_ignore_case_keeps_the_stored_spelling(jobs, shop, warehouse, target):
    shop.sql("create table words (word <key> primary key, n bigint)")
    shop.insert("words", ("Straße", 1), ("ÉTÉ", 2))
    warehouse.with_exact_keys("orders", "word <key> primary key, n bigint")
    source, mode = shop.source("words", cursor="n"), Upsert(ignore_case=True)
    jobs.load(source, target, mode=mode)
    shop.insert("words", ("STRASSE", 3), ("été", 4), ("Été", 5), ("ete", 6))
    jobs.load(source, target, mode=mode)
    assert warehouse.rows("orders") == [("Straße", 3), ("ete", 6), ("ÉTÉ", 5)]


def test_own_columns_and_child_rows_are_left_alone(jobs, shop, warehouse, source, target):
    cascade = "" if warehouse.engine == "duckdb" else ", foreign key (id) references orders (id) on delete cascade"
    warehouse.sql(
        "create table orders (id bigint primary key, status text, updated_at <timestamp>, note char(4) default 'none')",
        f"create table lines_ (id bigint {cascade})",
    )
    jobs.load(source, target)
    warehouse.sql("update orders set note = 'mine' where id = 3", "insert into lines_ values (3)")
    shop.sql("update orders set status = 'paid' where id = 3")
    jobs.load(source, target)
    assert warehouse.rows("orders", "id, status, note")[1:] == [(2, "new", "none"), (3, "paid", "mine")]
    assert warehouse.rows("lines_") == [(3,)]


def test_a_table_without_a_unique_index(jobs, shop, warehouse, source, target):
    warehouse.sql("create table orders (id bigint, status text, updated_at <timestamp>)")
    warehouse.insert("orders", (1, "old", at(0)))
    assert counts(jobs.load(source, target)) == {"read": 3, "inserted": 2, "updated": 1}

    warehouse.insert("orders", (3, "again", at(0)))
    shop.sql("update orders set status = 'paid' where id = 3")
    with pytest.raises(DataError, match="more than one row with id = 3"):
        jobs.load(source, target)


def test_another_unique_index_fails_the_whole_load(jobs, warehouse, source, target):
    warehouse.sql("create table orders (id bigint primary key, status <key> unique, updated_at <timestamp>)")
    with pytest.raises(DataError, match=r"(?i)unique|duplicate"):
        jobs.load(source, target)
    assert warehouse.rows("orders") == []


def test_a_table_of_keys_alone(load, shop, warehouse, target):
    source = shop.source(columns=["id"])
    load(source, target)
    shop.insert("orders", (4, "new", at(0)))
    assert load(source, target).counts.inserted == 1
    assert warehouse.rows("orders") == [(1,), (2,), (3,), (4,)]


def test_source_and_target_in_one_database(load, shop, source):
    load(source, shop.target("copied"))
    shop.insert("orders", (4, "new", at(200)))
    load(source, shop.target("copied"))
    assert shop.rows("copied", "id") == [(1,), (2,), (3,), (4,)]


def test_odd_column_names_are_kept(load, shop, warehouse):
    names = '"userId", "user id", "order", "a""b", "50%", "a:b", "é?", "%(x)s", "rowid"'
    columns = ", ".join(f"{name} bigint" for name in names.split(", "))
    shop.sql(f'create table "odd %s" ({columns})', 'insert into "odd %s" values (1, 2, 3, 4, 5, 6, 7, 8, -1)')
    source, target = shop.source("odd %s", cursor="50%"), warehouse.target('my "t" 1%', keys=["a:b", 'a"b'])
    load(source, target)
    shop.sql('update "odd %s" set "order" = 30, "50%" = 50')
    load(source, target)
    assert warehouse.sql(f'select {names} from "my ""t"" 1%"') == [(1, 2, 30, 4, 50, 6, 7, 8, -1)]


def test_updates_arrive_although_the_targets_cursor_is_ahead(jobs, shop, warehouse, source, target):
    warehouse.sql("create table orders (id bigint primary key, status text, updated_at <timestamp>)")
    warehouse.insert("orders", (1, "old", at(600)), (2, "old", at(600)))
    jobs.load(source, target)
    warehouse.sql(f"update orders set updated_at = '{at(700)}'")
    shop.sql(f"update orders set status = 'paid', updated_at = '{at(130)}' where id = 1")
    jobs.load(source, target)
    assert warehouse.rows("orders", "id, status") == shop.rows("orders", "id, status")


def test_the_sources_key_identifies_a_row_under_a_wider_primary_key(jobs, shop, warehouse, source, target):
    warehouse.sql("create table orders (id bigint, status <key>, updated_at <timestamp>, primary key (id, status))")
    jobs.load(source, target)
    shop.sql(f"update orders set status = 'paid', updated_at = '{at(130)}' where id = 1")
    jobs.load(source, target)
    assert warehouse.rows("orders", "id, status") == shop.rows("orders", "id, status")


def test_keys_that_fold_distinct_rows_are_reported(jobs, warehouse, source):
    [note] = jobs.load(source, warehouse.target(keys=["status"])).notes
    assert note.startswith("folded 2 distinct rows of the source into others, because the keys (status)")
