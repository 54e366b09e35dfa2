"""A table that follows its log, and whose key changes in the source."""

import pytest


@pytest.mark.parametrize(
    ("new_key", "reason"),
    [(", add primary key (id, status)", "primary key is id, status"), ("", "several rows with the same id")],
    ids=["widened", "dropped"],
)
def test_a_changed_key_stops_only_its_table(incload, pipeline, shop, warehouse, new_key, reason):
    shop.sql("create table prices (id bigint primary key, status varchar(9))", "insert into prices values (1, 'a')")
    incload("run", file := pipeline())
    old_key = "constraint prices_pkey" if shop.engine == "postgres" else "primary key"
    shop.sql(f"alter table prices drop {old_key}{new_key}", "insert into prices values (1, 'b')")
    shop.insert("orders", (4, "new"))
    assert reason in incload("run", file, status=1)
    assert (warehouse.rows("prices"), len(warehouse.rows("orders"))) == ([(1, "a")], 4)
    assert "1 missing (id=1)" in incload("check", file, status=1)

    warehouse.sql("drop table prices")
    incload("run", file)
    assert warehouse.rows("prices") == [(1, "a"), (1, "b")]
    incload("check", file)
