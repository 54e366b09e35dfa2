"""A choice that the author did not write removes no row that earlier loads kept."""

import pytest

from tests.support.databases import ENGINES, LAKES, at

ARCHIVE = '- "*"\ndefaults: {load_method: append, cursor: updated_at}'


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("has_key", [True, False])
def test_an_archive_stops_when_its_cursor_is_renamed(incload, pipeline, shop, warehouse, has_key):
    shop.sql(f"create table events (id bigint {'primary key' if has_key else ''}, updated_at <timestamp>)")
    shop.insert("events", *((number, at(number)) for number in range(10)))
    incload("run", file := pipeline(ARCHIVE))
    shop.sql("delete from events where id < 8", "alter table events rename column updated_at to changed")
    shop.insert("events", (10, at(10)))
    shop.insert("orders", (4, "new", at(200)))
    said = incload("run", file, status=1)
    assert "events was loaded with append, but now it has no column updated_at" in said
    assert (len(warehouse.rows("events")), len(warehouse.rows("orders"))) == (10, 4)

    incload("run", pipeline("- {name: events, replication_key: changed}\n" + ARCHIVE))
    assert warehouse.rows("events", "id") == [(number,) for number in range(11)]
    incload("run", pipeline("- {name: events, load_method: replace}\n" + ARCHIVE))
    assert warehouse.rows("events", "id") == [(8,), (9,), (10,)]


@pytest.mark.parametrize("lake", LAKES)
def test_an_archive_in_a_lake_stops_too(incload, pipeline, shop, new_db, lake):
    shop.sql("create table notes as select * from orders")
    target = new_db(lake)
    incload("run", file := pipeline(ARCHIVE, target=str(target.block)))
    shop.sql("delete from orders where id < 3", "alter table orders rename column updated_at to changed")
    assert "orders was loaded with append" in incload("run", file, status=1)
    assert len(target.rows("orders")) == 3


def test_a_history_that_loses_its_key_keeps_its_rows(incload, pipeline, shop, warehouse):
    incload("run", file := pipeline('- "*"\nload_method: history'))
    shop.sql("create table copy as select * from orders where id = 3", "drop table orders")
    shop.sql("alter table copy rename to orders")
    assert "orders was loaded with history, but now it has no primary key" in incload("run", file, status=1)
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,)]


@pytest.mark.parametrize("choice", ["load_method: history", "load_method: append", "deletes: soft", "deletes: keep"])
def test_a_replaced_table_loses_no_row_where_the_author_keeps_them(incload, pipeline, shop, warehouse, choice):
    shop.sql("create table hits (page text)", "insert into hits values ('/a'), ('/a')")
    incload("run", file := pipeline(f'- "*"\ndefaults: {{{choice}, cursor: updated_at}}'))
    shop.sql("insert into hits values ('/b')")
    incload("run", file)
    shop.sql("delete from hits where rowid = 1")
    said = incload("run", file, status=1)
    assert "hits has 1 row that the source lacks" in said
    assert f"in spite of {choice}" in said
    assert warehouse.rows("hits") == [("/a",), ("/a",), ("/b",)]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_table_that_was_taken_over_is_replaced_only_if_it_loses_nothing(incload, pipeline, shop, warehouse):
    shop.sql("create table hits (page text)", "insert into hits values ('/a'), ('/b')")
    warehouse.sql("create table hits (page text)", "insert into hits values ('/a'), ('/old')")
    file = pipeline('- "*"')
    assert "hits has 1 row that the source lacks" in incload("run", file, status=1)
    warehouse.sql("delete from hits where page = '/old'")
    incload("run", file)
    shop.sql("delete from hits where page = '/a'")
    incload("run", file)
    assert warehouse.rows("hits") == [("/b",)]


def test_two_tables_without_keys_do_not_replace_each_other(incload, pipeline, shop, warehouse):
    for name in ("eu", "us"):
        shop.sql(f"create table {name} (page text)", f"insert into {name} values ('{name}')")
    file = pipeline("- {name: eu, target_table: hits}\n- {name: us, target_table: hits}")
    assert "us failed: hits has 1 row that the source lacks" in incload("run", file, status=1)
    assert warehouse.rows("hits", "page") == [("eu",)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "tables",
    [
        "- orders",
        '- "*"',
        "- {name: orders, replication_method: FULL_TABLE}\ndefaults: {cursor: updated_at}",
        "- {name: orders, query: select * from orders, keys: id}",
    ],
)
def test_a_table_that_is_read_in_full_loses_a_deleted_row(incload, pipeline, shop, warehouse, tables):
    incload("run", file := pipeline(tables))
    shop.sql("delete from orders where id = 2")
    incload("run", file)
    assert warehouse.rows("orders", "id") == [(1,), (3,)]


@pytest.mark.parametrize(
    "tables",
    [
        "- {name: orders, deletes: keep}",
        "- orders\ndefaults: {deletes: keep}",
        "- {name: orders, load_method: upsert}",
        "- orders\nload_method: upsert",
        "- orders\nload_method: history",
        "- {name: orders, cursor: updated_at}",
        "- {name: orders, query: \"select * from orders where '{{ ds }}' > ''\", keys: id}",
    ],
)
def test_it_keeps_the_row_if_the_author_chose(incload, pipeline, shop, warehouse, tables):
    incload("run", file := pipeline(tables))
    shop.sql("delete from orders where id = 2")
    incload("run", file)
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,)]


@pytest.mark.parametrize(("answer", "ids"), [("keep", [1, 2, 3, 4]), ("hard", [1, 3, 4])])
@pytest.mark.parametrize("earlier", ["{name: orders, mode: upsert}", "{name: orders, cursor: updated_at}", None])
def test_rows_that_were_kept_stop_it_until_the_author_answers(incload, pipeline, shop, warehouse, earlier, answer, ids):
    if earlier:
        incload("run", pipeline(f"- {earlier}"))
    else:
        warehouse.sql("create table orders (id bigint primary key)", "insert into orders values (1), (2), (3)")
    shop.sql("delete from orders where id = 2")
    shop.insert("orders", (4, "new", at(200)))
    said = incload("run", pipeline("- orders"), status=1)
    assert "To keep them, set deletes: keep. To remove them, set deletes: hard" in said
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,)]
    incload("run", file := pipeline(f"- {{name: orders, deletes: {answer}}}"))
    assert warehouse.rows("orders", "id") == [(each,) for each in ids]
    assert incload("check", file, "--json")["ok"]


def test_it_goes_on_unasked_where_no_row_was_kept(incload, pipeline, shop, warehouse):
    incload("run", pipeline("- {name: orders, mode: upsert}"))
    incload("run", file := pipeline("- orders"))
    shop.sql("delete from orders where id = 2")
    incload("run", file)
    shop.sql("delete from orders")
    assert "the source has no rows at all" in incload("run", file, status=1)
    assert warehouse.rows("orders", "id") == [(1,), (3,)]
    incload("run", pipeline("- {name: orders, allow_empty: true}"))
    assert warehouse.rows("orders") == []


def test_a_table_that_lost_its_cursor_does_not_start_to_follow_deletes(incload, pipeline, shop, warehouse):
    incload("run", file := pipeline("- orders\ndefaults: {cursor: updated_at}"))
    shop.sql("alter table orders rename updated_at to changed")
    incload("run", file)
    shop.sql("delete from orders where id = 2")
    assert "in spite of replication_key: updated_at" in incload("run", file, status=1)
    assert len(warehouse.rows("orders")) == 3


def test_an_edited_query_does_not_remove_the_rows_of_the_last_one(incload, pipeline, warehouse):
    incload("run", pipeline("- {name: orders, keys: id, query: select * from orders where id < 3}"))
    file = pipeline("- {name: orders, keys: id, query: select * from orders where id > 1}")
    assert "To keep them, set deletes: keep" in incload("run", file, status=1)
    assert warehouse.rows("orders", "id") == [(1,), (2,)]


@pytest.mark.parametrize("engine", ["postgres", "mysql"])
@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ("- orders\n- {name: notes, load_method: append, cursor: id}", "notes refers to rows that are gone"),
        ("- orders", "notes refers to rows that are gone"),
        ("- {name: orders, deletes: hard}\n- {name: notes, deletes: keep}", "notes has deletes: keep"),
    ],
)
def test_a_delete_does_not_cascade_into_a_table_that_keeps_rows(incload, pipeline, shop, warehouse, tables, message):
    shop.sql("create table notes (id bigint primary key, about bigint)", "insert into notes values (1, 2)")
    incload("run", pipeline("- orders\n- {name: notes, cursor: id}"))
    warehouse.sql("alter table notes add foreign key (about) references orders (id) on delete cascade")
    shop.sql("delete from notes", "delete from orders where id = 2")
    assert message in incload("run", pipeline(tables), status=1)
    assert warehouse.rows("notes") == [(1, 2)]
    incload("run", pipeline("- orders\n- {name: notes, deletes: hard, max_delete_share: 1}"))
    assert (warehouse.rows("orders", "id"), warehouse.rows("notes")) == ([(1,), (3,)], [])


def test_a_history_whose_key_gains_a_column_is_told_what_a_reload_costs(incload, pipeline, shop):
    incload("run", file := pipeline("- {name: orders, load_method: history}"))
    shop.sql("drop table orders", "create table orders (id bigint, era int, primary key (id, era))")
    assert "To end those versions" in incload("run", file, status=1)
    assert "Both remove its old versions" in incload("check", file, status=1)
