"""A new table that could uncover a hidden value is held until the author decides."""

import json

import pytest

from tests.pipeline.test_database import by_name, copies
from tests.support.databases import ENGINES, LAKES

PEOPLE = '- "*"\n- {name: people, mask: {email: redact}, exclude_columns: [password]}\n'


@pytest.fixture(autouse=True)
def people(shop):
    shop.sql("create table people (id bigint primary key, email text, password text, city text)")
    shop.insert("people", (1, "secret-email", "secret-password", "Oslo"))


def shadow(shop, name="_people_new", columns="*"):
    shop.sql(f"create table {name} as select {columns} from people")


@pytest.mark.parametrize("engine", ENGINES)
def test_a_shadow_table_is_held_and_named_by_every_command(incload, pipeline, shop, warehouse):
    incload("run", file := pipeline(PEOPLE))
    shadow(shop)
    shadow(shop, "cities", "id, city")
    for command in (["run", "--dry-run"], ["run"], ["status"], ["check"], ["run", "--table", "_people_new"]):
        report = by_name(incload(command[0], file, *command[1:], "--json"))["_people_new"]
        assert report["status"] == "held"
        assert "it has a column email, which is hidden by the entry of people" in report["reason"]
    assert copies(warehouse) == {"orders", "people", "cities"}


@pytest.mark.parametrize("lake", LAKES)
def test_it_is_held_from_a_lake_on_the_first_run_too(incload, pipeline, shop, new_db, lake):
    shadow(shop)
    file = pipeline(PEOPLE, target=json.dumps(new_db(lake).block))
    for _ in range(2):
        report = by_name(incload("run", file, "--json"))
        assert {name for name, table in report.items() if table.get("status") == "held"} == {"_people_new"}


@pytest.mark.parametrize(
    ("more", "row"),
    [
        ("- _people_new", (1, "secret-email", "secret-password", "Oslo")),
        ("new_tables: add", (1, "secret-email", "secret-password", "Oslo")),
        ("defaults: {mask: {email: redact}, exclude_columns: password}", (1, "***", "Oslo")),
        ("- {name: '_p*', mask: {'*mail': redact}, allow_columns: password}", (1, "***", "secret-password", "Oslo")),
        ("defaults: {mask: {email: redact}}", None),
        ("exclude_tables: _people_new", None),
    ],
)
def test_the_ways_to_settle_it(incload, pipeline, shop, warehouse, more, row):
    shadow(shop)
    incload("run", pipeline(PEOPLE + more))
    assert (warehouse.rows("_people_new")[0] if "_people_new" in warehouse.tables() else None) == row


@pytest.mark.parametrize(
    ("entry", "columns"),
    [
        ("rename: {email: contact}, mask: {contact: redact}", "id, email"),
        ("mask: {email: redact}", "id, email as EMAIL"),
        ("mask: {'*mail*': redact}", "id, email as mail_backup"),
        ("source: {exclude_columns: password}", "password"),
        ("columns: [id, city]", "*"),
    ],
)
def test_a_column_counts_however_it_is_hidden(incload, pipeline, shop, warehouse, entry, columns):
    shadow(shop, columns=columns)
    assert "_people_new: held" in incload("run", pipeline(f'- "*"\n- {{name: people, {entry}}}'))
    assert copies(warehouse) == {"orders", "people"}


def test_a_held_column_holds_a_table_that_has_it(incload, pipeline, shop, warehouse):
    incload("run", file := pipeline('- "*"\ndefaults: {mask: {email: redact}}'))
    shop.sql("alter table people add address text", "update people set address = email")
    shadow(shop)
    assert "address, which is held in people" in incload("run", file)
    assert copies(warehouse) == {"orders", "people"}
    assert "address" not in warehouse.columns("people")


def test_a_table_that_gains_a_column_of_a_hidden_name_holds_it(incload, pipeline, shop, warehouse):
    incload("run", file := pipeline(PEOPLE))
    shop.sql("alter table orders add email text", "alter table orders add note text")
    assert by_name(incload("run", file, "--json"))["orders"]["held_columns"] == ["email"]
    assert warehouse.columns("orders")[-1:] == ["note"]
    assert "The new column email is held" in incload("run", file, "--dry-run")
    assert by_name(incload("status", file, "--json"))["orders"]["status"] == "held"


def test_a_table_that_was_copied_before_goes_on_and_is_pointed_out(incload, pipeline, shop, warehouse):
    shadow(shop)
    incload("run", pipeline(PEOPLE + "new_tables: add"))
    assert "hidden by the entry of people, but it is copied as before" in incload("run", pipeline(PEOPLE))


def test_new_tables_can_all_be_held(incload, pipeline, shop, warehouse):
    incload("run", pipeline('- "*"'))
    shop.sql("create table later (id bigint primary key)")
    assert "later: held" in incload("run", pipeline('- "*"\nnew_tables: hold'))
    assert copies(warehouse) == {"orders", "people"}


@pytest.mark.parametrize("engine", ["postgres"])
@pytest.mark.parametrize("entry", ["", "- staff"])
def test_a_child_table_has_its_parents_rules(incload, pipeline, shop, warehouse, entry):
    shop.sql("create table members () inherits (people)", "create table staff (desk text) inherits (members)")
    shop.insert("staff", (2, "secret-email", "secret-password", "Rome", "A1"))
    incload("run", pipeline(PEOPLE + entry))
    assert warehouse.rows("staff") == [(2, "***", "Rome", "A1")]


@pytest.mark.parametrize("engine", ["postgres"])
def test_a_partition_with_an_entry_has_its_parents_rules(incload, pipeline, shop, warehouse):
    shop.sql("create table visits (id int primary key, ip text) partition by range (id)")
    shop.sql("create table recent partition of visits default", "insert into visits values (1, 'secret-ip')")
    incload("run", pipeline("- {name: visits, rename: {ip: address}, mask: {address: redact}}\n- recent"))
    assert warehouse.rows("recent") == [(1, "***")]


@pytest.mark.parametrize("rule", ["mask: {email: redact}", "exclude_columns: email"])
def test_a_rule_whose_column_has_gone_stops_no_other_table(incload, pipeline, shop, warehouse, rule):
    incload("run", file := pipeline(f'- "*"\ndefaults: {{{rule}}}'))
    shop.sql("alter table people add address text", "update people set address = email")
    shop.sql("alter table people drop email")
    for _ in range(3):
        assert by_name(incload("run", file, "--json"))["people"]["held_columns"] == ["address"]
    report = by_name(incload("run", pipeline(f'- "*"\n- {{name: people, {rule}}}'), "--json", status=1))
    assert {name: table["ok"] for name, table in report.items()} == {"orders": True, "people": False}
    assert "address" not in warehouse.columns("people")


@pytest.mark.parametrize("to", ["sqlite", *LAKES])
def test_a_table_that_is_renamed_as_it_gains_a_column_is_held(incload, pipeline, shop, new_db, to):
    incload("run", file := pipeline('- "*"\ndefaults: {mask: {email: redact}}', target=json.dumps(new_db(to).block)))
    shop.sql("alter table people rename email to address", "alter table people rename to clients")
    assert "a copy of people, which hides columns, and address is not copied from there" in incload("run", file)
    shop.sql("drop table clients")
    assert list(by_name(incload("run", file, "--json"))) == ["orders"]


@pytest.mark.parametrize("then", ["- {name: people, exclude_columns: password}", "exclude_tables: people"])
def test_a_backup_stays_held_once_the_rule_has_gone(incload, pipeline, shop, warehouse, then):
    incload("run", pipeline(PEOPLE))
    shadow(shop, "backup", "id, email")
    shop.sql("alter table people drop email")
    for _ in range(2):
        assert "email, which is hidden in people" in incload("run", pipeline(f'- "*"\n{then}'))
    assert copies(warehouse) == {"orders", "people"}


@pytest.mark.parametrize(
    ("rules", "columns"),
    [
        ("- {name: people, mask: {email: redact}}", "id, email as address, password, city"),
        ("defaults: {mask: {email: redact}}", "*, email as contact"),
        ("- {name: people, columns: [id, city]}", "id, email, city"),
    ],
)
def test_a_shadow_table_is_held_when_the_migration_moves_the_hidden_values(
    incload, pipeline, shop, warehouse, rules, columns
):
    shadow(shop, columns=columns)
    shadow(shop, "cities", "id, city, 'north' as region")
    assert "may be a copy of people" in incload("run", pipeline(f'- "*"\n{rules}'))
    assert copies(warehouse) == {"orders", "people", "cities"}


@pytest.mark.parametrize("engine", ["postgres"])
def test_a_copy_of_the_same_name_in_another_schema_is_held(incload, pipeline, shop, warehouse):
    shop.sql("create schema archive")
    shadow(shop, "archive.people", "id, email as address, password, city")
    tables = '- {name: people, target_table: persons, mask: {email: redact}}\n- "archive.*"'
    assert "may be a copy of people" in incload("run", pipeline(tables))
    assert copies(warehouse) == {"persons"}


def test_a_renamed_table_does_not_show_what_its_entry_left_unselected(incload, pipeline, shop, warehouse):
    incload("run", file := pipeline('- "*"\n- {name: people, columns: [id, city]}'))
    shop.sql("alter table people rename to persons")
    assert "persons: held" in incload("run", file)


@pytest.mark.parametrize("engine", ["postgres"])
@pytest.mark.parametrize("keys", ["exclude_columns: [email, password]", "columns: [id, city]"])
def test_a_child_does_not_show_what_its_parent_holds_or_leaves_unselected(incload, pipeline, shop, warehouse, keys):
    incload("run", pipeline(f"- {{name: people, {keys}}}"))
    shop.sql("alter table people add contact text", "create table staff (desk text) inherits (people)")
    for _ in range(2):
        incload("run", pipeline(f"- {{name: people, {keys}}}\n- staff"))
    assert warehouse.columns("staff") == ["id", "city", "desk"]


def test_a_held_column_of_the_primary_key_stops_its_table(incload, pipeline, shop, warehouse):
    incload("run", file := pipeline(PEOPLE))
    shop.sql(
        "drop table people",
        "create table people (id bigint, email text, password text, city text, era int, primary key (id, era))",
    )
    shop.insert("people", (1, None, None, "Rome", 2))
    assert "its primary key has the new column era, which is held" in incload("run", file, status=1)
    assert warehouse.rows("people") == [(1, "***", "Oslo")]


def test_a_rule_that_the_source_calls_optional_may_suit_no_table(incload, pipeline, warehouse):
    incload("run", pipeline('- "*"', source="{url: '${SHOP}', exclude_columns: '*ssn*', optional_columns: '*ssn*'}"))
    assert copies(warehouse) == {"orders", "people"}
