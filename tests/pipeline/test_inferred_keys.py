"""Keys that a pipeline finds or inherits are not declared for the table, so they merge no rows."""

import json

import pytest


@pytest.mark.parametrize(
    ("into", "defaults"), [("delta", "cursor: n"), ("sqlite", "cursor: n, keys: sku")], ids=["unique index", "default"]
)
def test_a_table_whose_unique_index_is_dropped_stops(incload, pipeline, shop, new_db, into, defaults):
    shop.sql("create table prices (sku text not null, n integer)", "create unique index by_sku on prices (sku)")
    shop.insert("prices", ("a", 1), ("b", 2))
    warehouse = new_db(into)

    def file(entry):
        return pipeline(f"- {entry}\ndefaults: {{{defaults}}}", target=json.dumps(warehouse.block))

    incload("run", file("prices"))
    shop.sql("drop index by_sku", "insert into prices values ('a', 3)")
    assert "several rows with the same sku" in incload("run", file("prices"), status=1)
    assert "1 missing (sku=a)" in incload("check", file("prices"), status=1)
    assert warehouse.rows("prices") == [("a", 1), ("b", 2)]

    incload("run", file("{name: prices, keys: sku}"))
    assert warehouse.rows("prices") == [("a", 3), ("b", 2)]
