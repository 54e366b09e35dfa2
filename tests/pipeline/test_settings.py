"""Which inherited keys suit a table, and what the dry run says of them."""

import pytest

from tests.pipeline.test_database import by_name, copies
from tests.support.databases import at


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
@pytest.mark.parametrize(
    ("keys", "column"),
    [
        ("loaded_at: true", "_incload_loaded_at"),
        ("deletes: soft", "_incload_deleted_at"),
        ("load_method: history, deletes: hard", "valid_to"),
    ],
)
def test_rows_expire_by_a_column_that_the_load_adds(incload, pipeline, shop, warehouse, keys, column):
    file = pipeline(f'- "*"\ndefaults: {{{keys}, cursor: updated_at, retention: {{column: {column}, keep: 30d}}}}')
    incload("run", file)
    shop.sql("delete from orders where id = 1")
    incload("run", file)
    warehouse.sql(f"update orders set {column} = '2020-01-01 00:00:00' where id = 1")
    assert by_name(incload("run", file, "--json"))["orders"]["retention"]["deleted"] == 1
    assert warehouse.rows("orders", "id") == [(2,), (3,)]


def test_rows_expire_by_a_column_of_the_targets_own_and_other_tables_say_that_theirs_do_not(
    incload, pipeline, shop, warehouse
):
    shop.sql("create table countries (code text primary key)")
    warehouse.sql("create table orders (id bigint primary key, seen timestamp default current_timestamp)")
    warehouse.insert("orders", (1, at(0)))
    said = incload("run", pipeline('- "*"\ndefaults: {retention: {column: seen, keep: 30d}}'))
    assert "it has no column seen, so its rows do not expire" in said
    assert warehouse.rows("orders", "id") == [(2,), (3,)]


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ("retention: {column: updatd_at, keep: 30d}", "retention, from defaults, names updatd_at, which none"),
        ("retention: {column: _incload_loaded_at, keep: 30d}", "names _incload_loaded_at, which none"),
        ("cursor: updatd_at", "replication_key, from defaults, names updatd_at, which none"),
        ("primary_key: [uid]", "keys, from defaults, names uid, which none"),
        ("mask: {'*emial*': redact}", "A column rule names *emial*"),
        ("load_method: append, deletes: hard", "deletes: hard, from defaults, suits none of its tables"),
        ("load_method: append, replication_method: LOG_BASED", "log_based, from defaults, suits none of its tables"),
        ("load_method: history, ignore_case: true", "ignore_case: True, from defaults, suits none"),
    ],
)
@pytest.mark.parametrize("tables", ['- "*"', "- orders"])
def test_a_key_that_suits_no_table_is_an_error(incload, pipeline, warehouse, tables, defaults, message):
    assert message in incload("run", pipeline(f"{tables}\ndefaults: {{{defaults}}}"), status=2)
    assert copies(warehouse) == set()


def test_validate_finds_those_that_need_no_catalog(incload, pipeline):
    file = pipeline('- "*"\nload_method: append\ndefaults: {deletes: soft}')
    assert "line 7, defaults: deletes: soft, from defaults, suits none" in incload("validate", file, status=2)


def test_a_key_may_suit_only_a_table_that_this_run_leaves_alone(incload, pipeline, shop, warehouse):
    shop.sql("create table countries (code text primary key)")
    incload("run", pipeline('- "*"\ndefaults: {cursor: updated_at, mask: {status: redact}}'), "--table", "countries")
    assert copies(warehouse) == {"countries"}


def test_a_cursor_that_the_last_table_has_lost_is_no_typing_mistake(incload, pipeline, shop, warehouse):
    shop.sql("create table countries (code text primary key)")
    incload("run", file := pipeline('- "*"\ndefaults: {cursor: updated_at}'))
    shop.sql("alter table orders rename updated_at to changed")
    for _ in range(2):
        assert "it has no column updated_at, so it is read in full" in incload("run", file)


def test_the_dry_run_shows_each_setting_and_its_layer(incload, pipeline, shop, monkeypatch):
    shop.sql("create table hits (page text, ip text)")
    monkeypatch.setenv("TOKEN", "s3cret")
    tables = """
        - {name: "ord*", lookback: 5m, mask: {status: redact}}
        - {name: orders, keys: id, post_sql: "select '${TOKEN}'", source: {url: "${SHOP}"}}
        - "h*"
        defaults: {cursor: updated_at, lookback: 1m}
    """
    file = pipeline(tables, source="{url: '${SHOP}', exclude_columns: ip}")
    report = by_name(incload("run", file, "--dry-run", "--json"))
    assert {key: (each["value"], each["from"]) for key, each in report["orders"]["settings"].items()} == {
        "load_method": ("upsert", "the default"),
        "replication_key": ("updated_at", "defaults"),
        "keys": (["id"], "its entry"),
        "source.url": ("set", "its entry"),
        "exclude_columns.ip": (True, "source"),
        "mask.status": ("redact", "the pattern ord*"),
        "post_sql": ("1 statement", "its entry"),
        "lookback": ("5m", "the pattern ord*"),
    }
    said = incload("run", file, "--dry-run")
    assert "\n  load_method: replace  # from the default, since it has no primary key\n" in said
    assert "s3cret" not in said
