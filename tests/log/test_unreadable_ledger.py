"""Tables that follow one log are inspected together, although their ledgers may be in several schemas."""

import pytest


@pytest.mark.parametrize("engine", ["postgres"])
def test_a_ledger_that_cannot_be_read_fails_only_its_own_tables(shop, new_db, pipeline, incload):
    warehouse = new_db("postgres")
    shop.sql("create table notes (id bigint primary key)", "insert into notes values (1)")
    file = pipeline("- orders\n- {name: notes, target_table: other.notes}", target={"url": warehouse.url})
    incload("run", file)
    warehouse.sql("alter table other._incload_streams rename state to lost")
    shop.insert("orders", (4, "new"))

    report = incload("run", file, "--json", status=1)

    assert {table["name"]: table["ok"] for table in report["tables"]} == {"orders": True, "notes": False}
    assert warehouse.rows("orders") == shop.rows("orders")
