"""Patterns and defaults: a whole database from a few lines."""

import json

import pytest

from tests.support.databases import ENGINES, PORTABLE, at

EVERYTHING = '- "*"\ndefaults: {replication_key: updated_at}\n'
SERVERS = pytest.mark.parametrize("engine", ["postgres", "mysql"])


def by_name(report):
    return {table["name"]: table for table in report["tables"]}


def copies(warehouse):
    return {name for name in warehouse.tables() if not name.startswith("_incload")}


@pytest.mark.parametrize("engine", [*ENGINES, PORTABLE])
def test_each_table_is_loaded_in_the_way_that_suits_it(incload, pipeline, shop, warehouse):
    shop.sql("create table countries (code varchar(2) primary key, name text)", "create table hits (page text)")
    shop.sql("create view paid as select * from orders", "create table orders_tmp (id bigint)")
    shop.insert("countries", ("nl", "Netherlands"))
    shop.insert("hits", ("/",), ("/",))
    file = pipeline(EVERYTHING + 'exclude_tables: ["*_TMP"]')
    said = incload("run", file)
    assert "it has no column updated_at, so it is read in full" in said
    assert "it has no primary key, so it is read in full and replaced" in said
    assert copies(warehouse) == {"orders", "countries", "hits"}

    shop.sql(
        "update countries set name = 'NL'", "create table later (id bigint primary key)", "insert into later values (1)"
    )
    tables = by_name(incload("run", file, "--json"))
    assert tables["orders"]["read"] < 3
    assert tables["countries"]["updated"] == 1
    assert tables["later"]["inserted"] == 1
    assert warehouse.rows("hits") == [("/",), ("/",)]
    assert incload("check", file, "--json")["ok"]

    shop.sql("drop table later")
    [warning] = incload("run", file, "--json")["warnings"]
    assert "later is gone from the source" in warning
    assert warehouse.rows("later") == [(1,)]


def test_an_entry_overrides_a_pattern_and_keeps_its_stream(incload, pipeline, shop, warehouse):
    shop.sql("create view paid as select * from orders")
    incload("run", pipeline(EVERYTHING))
    tables = '- {name: "*", track_changes: true}\n- {name: orders, deletes: hard}\n- {name: paid, keys: [id], mode: append_new}\n'
    shop.sql("delete from orders where id = 1")
    report = by_name(incload("run", pipeline(tables + "defaults: {cursor: updated_at}"), "--json"))
    assert (report["orders"]["read"], report["orders"]["deleted"], report["paid"]["inserted"]) == (0, 1, 2)
    assert "_incload_load" in warehouse.columns("orders")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ('- "sales_*"', r"The pattern sales_* matches no table"),
        ('- "*"\n- {name: ordrs, columns: [id]}', "no table ordrs, so nothing was loaded. Did you mean orders?"),
        ('- "*"\n- {name: other, query: select 1, target_table: ORDERS}', "would be loaded into one table"),
        ('- {name: "*", target_table: all}', "target_table is for one table"),
        ('- "*"\ndefaults: {query: select 1}', "cannot be a default"),
    ],
)
def test_a_mistake_stops_the_run_before_any_load(incload, pipeline, warehouse, tables, message):
    assert message in incload("run", pipeline(tables), status=2)
    assert warehouse.tables() == set()


def test_a_named_table_that_has_gone_is_reported_too(incload, pipeline, shop):
    shop.sql("create table notes (id bigint primary key)", "insert into notes values (1)")
    incload("run", file := pipeline('- "*"\n- {name: notes, deletes: hard}'))
    shop.sql("drop table notes")
    assert "notes is gone from the source" in incload("run", file)


def test_an_entrys_own_choice_is_never_replaced(incload, pipeline, shop):
    shop.sql("create table hits (page text, updated_at timestamp)")
    assert "has a primary key to match rows on" in incload("run", pipeline("- {name: hits, mode: upsert}"), status=1)
    assert "is not among the columns" in incload("run", pipeline("- {name: orders, cursor: changed}"), status=1)


def test_an_append_without_its_cursor_does_not_add_every_row_again(incload, pipeline, shop, warehouse):
    shop.sql("create table hits (page text)", "insert into hits values ('/')")
    for _ in range(2):
        incload("run", pipeline(EVERYTHING + "load_method: append"))
    assert (len(warehouse.rows("hits")), len(warehouse.rows("orders"))) == (1, 3)


@pytest.mark.parametrize("engine", ["postgres", "mysql", "duckdb"])
def test_the_targets_schema_is_made(incload, pipeline, warehouse):
    schema = f"{warehouse.name}_raw"
    file = pipeline(EVERYTHING, target=json.dumps({"url": warehouse.url, "schema": schema}))
    incload("run", file, "--dry-run")
    assert warehouse.sql(f"select 1 from information_schema.schemata where schema_name = '{schema}'") == []
    incload("run", file)
    assert len(warehouse.rows(f"{schema}.orders", "id")) == 3


@pytest.mark.parametrize("engine", ["postgres"])
def test_schemas_partitions_and_odd_names(incload, pipeline, shop):
    shop.sql("create schema sales", "create table sales.parts (id int primary key) partition by range (id)")
    shop.sql("create table sales.low partition of sales.parts default", "insert into sales.parts values (1)")
    shop.sql('create table "v1.Items" (id int primary key)', 'insert into "v1.Items" values (2)')
    file = pipeline('- "*.*"', target=json.dumps({"url": shop.url, "schema": "raw"}))
    for _ in range(2):
        assert set(by_name(incload("run", file, "--json"))) == {"public.orders", "public.v1.Items", "sales.parts"}
    assert (shop.rows("raw.parts"), shop.rows('raw."v1.Items"')) == ([(1,)], [(2,)])
    shop.sql("create table sales.orders (id int)")
    assert "sales.orders and public.orders would be loaded into one table" in incload("run", file, status=2)


@SERVERS
def test_tables_take_turns_on_the_same_connections(incload, pipeline, shop, warehouse):
    own_id = "pg_backend_pid()" if shop.engine == "postgres" else "connection_id()"
    tables = [
        {
            "name": f"t{n}",
            "query": f"select {own_id} as id",
            "keys": "id",
            "post_sql": f"insert into seen select {own_id}",
        }
        for n in range(5)
    ]
    warehouse.sql("create table seen (id bigint)")
    incload("run", pipeline("\n".join(f"- {json.dumps(table)}" for table in tables)))
    if shop.server.direct is shop.server:
        assert len({warehouse.one(f"select id from t{n}") for n in range(5)}) == len(set(warehouse.rows("seen"))) == 1


@pytest.mark.parametrize("engine", ENGINES)
def test_a_table_that_fails_in_mid_read_leaves_the_others_whole(incload, pipeline, shop, warehouse):
    shop.sql(*(f"create table {name} as select * from orders" for name in ("a", "z")))
    warehouse.sql("create table orders (id bigint primary key, status varchar(2) not null check (status = 'no'))")
    report = incload("run", pipeline(EVERYTHING), "--json", status=1)
    assert {name: table["ok"] for name, table in by_name(report).items()} == {"a": True, "orders": False, "z": True}
    assert len(warehouse.rows("z")) == 3


@pytest.mark.parametrize("engine", ["postgres"])
def test_all_tables_wait_once_for_an_open_transaction_and_lose_none_of_its_rows(
    incload, pipeline, shop, warehouse, monkeypatch
):
    from airflow_incload.engines.postgres import fence

    waits, waited_for = [], fence._wait_for_open
    monkeypatch.setattr(fence, "WAIT_SECONDS", 0.1)
    monkeypatch.setattr(fence, "_wait_for_open", lambda *arguments: waits.append(1) or waited_for(*arguments))
    names = [f"t{n}" for n in range(4)]
    shop.sql(*(f"create table {name} (like orders including all); insert into {name} table orders" for name in names))
    file = pipeline('- "t*"\ndefaults: {cursor: updated_at, recheck: false}')
    cursor = (connection := shop.connect()).cursor()
    cursor.execute("begin;" + "".join(f"insert into {name} values (4, 'late', '{at(30)}');" for name in names))
    incload("run", file)
    assert len(waits) == 1
    cursor.execute("commit")
    connection.close()
    incload("run", file)
    assert [len(warehouse.rows(name)) for name in names] == [4] * 4


@pytest.mark.parametrize("engine", ENGINES)
def test_an_authors_statements_commit_with_the_load(incload, pipeline, warehouse):
    warehouse.sql("create table audit (what text)")
    entry = {"name": "orders", "pre_sql": "insert into audit values ('100% before')"}
    entry["post_sql"] = ["insert into audit select count(*) from orders", "select nonsense"]
    assert "Statement 2 of post_sql failed" in incload("run", pipeline(f"- {json.dumps(entry)}"), status=1)
    assert "orders" not in warehouse.tables() or warehouse.rows("orders") == []
    warehouse.sql("delete from audit")  # on MySQL, making the table committed the first
    entry["post_sql"].pop()
    for _ in range(2):
        incload("run", pipeline(f"- {json.dumps(entry)}"))
    assert warehouse.rows("audit") == [("100% before",)] * 2 + [("3",)] * 2


def test_a_transform_is_named_by_its_import_path(incload, pipeline, warehouse, tmp_path):
    (tmp_path / "shouting.py").write_text("def shout(frame):\n    return frame.assign(status=frame.status.str.upper())")
    incload("run", pipeline("- {name: orders, transform: shouting.shout}"))
    assert warehouse.rows("orders", "status") == [("NEW",)] * 3
    assert "cannot be imported" in incload("run", pipeline("- {name: orders, transform: 'shouting:no'}"), status=1)


@pytest.mark.parametrize("engine", ["postgres", "sqlite"])
def test_a_table_is_never_loaded_onto_itself(incload, pipeline, shop):
    target = json.dumps({"url": shop.url.replace("127.0.0.1", "localhost")})
    file = pipeline('- "*"\ndefaults: {mask: {status: redact}, load_method: replace}', target=target)
    assert "orders would be loaded onto itself" in incload("run", file, status=2)
    assert shop.rows("orders", "status") == [("new",)] * 3


def test_an_entry_with_a_query_overrides_the_table_of_its_name(incload, pipeline, warehouse):
    incload("run", pipeline('- "*"\n- {name: orders, query: select id from orders, keys: id}'))
    assert warehouse.columns("orders") == ["id"]


def test_an_entry_does_not_merge_into_a_matched_table(incload, pipeline, shop):
    shop.sql("create table staff (id bigint primary key)")
    assert "one table" in incload("run", pipeline('- "*"\n- {name: orders, target_table: staff}'), status=2)


def test_a_renamed_table_is_not_loaded_without_its_masks(incload, pipeline, shop, warehouse):
    shop.sql("create table other as select id from orders")
    incload("run", file := pipeline('- "*"\n- {name: orders, mask: {status: redact}}'))
    shop.sql("alter table orders rename to sales")
    said = incload("run", file)
    assert "orders is gone" in said
    assert "sales: held" in said
    assert copies(warehouse) == {"orders", "other"}


@pytest.mark.parametrize("rule", ["mask: {status: redact}", "exclude_columns: status"])
def test_a_renamed_column_is_not_loaded_without_its_inherited_rule(incload, pipeline, shop, warehouse, rule):
    shop.sql("create table other as select * from orders")
    incload("run", file := pipeline(f'- "*"\ndefaults: {{{rule}}}'))
    shop.sql("alter table orders rename status to state")
    assert "orders: The new column state is held" in incload("run", file)
    shop.sql("alter table orders drop state")
    incload("run", file)
    shop.sql("alter table orders add note text")
    incload("run", file)
    assert {"note", "state"} & {*warehouse.columns("orders")} == {"note"}


@pytest.mark.parametrize("engine", ["postgres", "sqlite"])
def test_a_replaced_table_may_run_empty_and_gain_a_key(incload, pipeline, shop, warehouse):
    shop.sql("create table hits (page text)", "insert into hits values ('/')")
    tables = '- "*"\n- {name: orders, load_method: replace}\ndefaults: {allow_empty: true, deletes: hard}'
    incload("run", file := pipeline(tables))
    shop.sql("delete from hits")
    incload("run", file)
    assert warehouse.rows("hits") == []
    shop.sql("insert into hits values ('/')")
    incload("run", file)
    shop.sql(
        "drop table hits", "create table hits (page text, id bigint primary key)", "insert into hits values ('/', 1)"
    )
    incload("run", file)
    assert by_name(incload("run", file, "--json"))["hits"]["unchanged"] == 1
    assert warehouse.rows("hits") == [("/", 1)]


@pytest.mark.parametrize("engine", ["postgres"])
def test_a_table_may_read_what_an_earlier_one_loaded(incload, pipeline, shop):
    tables = "- {name: orders, target_table: b}\n- {name: b, target_table: c}\ndefaults: {cursor: updated_at}"
    incload("run", file := pipeline(tables, target=json.dumps({"url": shop.url})))
    shop.insert("orders", (4, "new", at(200)))
    incload("run", file)
    assert len(shop.rows("c")) == 4


@pytest.mark.parametrize(("entry", "status"), [('"*"', 2), ("{name: q, query: select * from orders, keys: id}", 1)])
def test_a_misspelt_default_rule_loads_nothing(incload, pipeline, warehouse, entry, status):
    assert "stauts" in incload("run", pipeline(f"- {entry}\ndefaults: {{mask: {{stauts: redact}}}}"), status=status)
    assert copies(warehouse) == set()


def test_a_tables_own_key_comes_before_an_inherited_one(incload, pipeline, shop, warehouse):
    shop.sql('create table "order.lines" (id int, line int, primary key (id, line))', "create table hits (page text)")
    shop.insert('"order.lines"', (1, 1), (1, 2))
    incload("run", pipeline('- "*"\ndefaults: {primary_key: id, load_method: history}'))
    assert warehouse.rows("order_lines", "id, line") == [(1, 1), (1, 2)]


@pytest.mark.parametrize("engine", ["postgres"])
def test_a_child_table_is_copied_only_for_columns_of_its_own(incload, pipeline, shop, warehouse):
    shop.sql("create table gifts (card text) inherits (orders)", "create table archive () inherits (orders)")
    incload("run", pipeline('- "*"'))
    assert copies(warehouse) == {"orders", "gifts"}


@pytest.mark.parametrize("engine", ["postgres", "duckdb"])
def test_a_servers_error_quotes_no_masked_value(incload, pipeline):
    entry = "- {name: q, query: 'select id, status::int as code from orders', keys: id, mask: {code: redact}}"
    said = incload("run", pipeline(entry), status=1)
    assert "new" not in said
    assert "hidden by a column rule" in said
