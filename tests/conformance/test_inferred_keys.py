"""No row is merged into another, unless the author declared the keys that they share."""

import pytest

from airflow_incload.core.errors import RefusedError
from tests.support.databases import at

COLUMNS = "sku <key> not null, currency <key> not null, updated_at <timestamp>"
BOTH = [("a", "EUR"), ("a", "USD"), ("b", "EUR")]


def remake_prices(shop, key):
    """Gives the table another key, in a way that every engine has."""
    shop.sql("drop table if exists prices", f"create table prices ({COLUMNS}{key})")
    shop.insert("prices", ("a", "EUR", at(0)), ("b", "EUR", at(60)))


@pytest.fixture
def source(shop):
    remake_prices(shop, ", primary key (sku)")
    return shop.source("prices", cursor="updated_at")


def prices(warehouse, table="orders"):
    return warehouse.rows(table, "sku, currency")


def test_a_widened_key_stops_a_table_that_was_taken_over(jobs, shop, warehouse, source, target):
    warehouse.sql(f"create table orders ({COLUMNS}, primary key (sku))")
    warehouse.insert("orders", ("a", "EUR", at(0)))
    jobs.in_steps(source, target)
    remake_prices(shop, ", primary key (sku, currency)")
    shop.insert("prices", ("a", "USD", at(200)))
    with pytest.raises(RefusedError, match=r"matched by sku, but the source's primary key is sku, currency"):
        jobs.in_steps(source, target)
    assert prices(warehouse) == [("a", "EUR"), ("b", "EUR")]
    jobs.in_steps(source, warehouse.target("anew"))
    assert prices(warehouse, "anew") == BOTH


def test_a_dropped_key_stops_the_table_once_it_repeats(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    remake_prices(shop, "")
    shop.insert("prices", ("c", "EUR", at(100)))
    assert jobs.load(source, target).counts.inserted == 1
    shop.insert("prices", ("a", "USD", at(200)))
    with pytest.raises(RefusedError, match="several rows with the same sku"):
        jobs.load(source, target)
    assert prices(warehouse) == [("a", "EUR"), ("b", "EUR"), ("c", "EUR")]
    assert jobs.load(source, warehouse.target(keys=["sku"])).counts.inserted == 0


@pytest.mark.parametrize("engine", ["sqlite"])
def test_a_check_counts_the_rows_that_the_keys_would_merge(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    remake_prices(shop, ", primary key (sku, currency)")
    shop.insert("prices", ("a", "USD", at(200)))
    jobs.load(source, declared := warehouse.target(keys=["sku"]))

    found = jobs.reconcile(source, target)
    assert (found.agrees, found.missing.rows, found.missing.keys) == (False, 1, ({"sku": "a"},))
    with pytest.raises(RefusedError, match="the source's primary key is sku, currency"):
        jobs.reconcile(source, target, repair=True)
    with pytest.raises(RefusedError, match="the source's primary key is sku, currency"):
        jobs.load(source, target)  # although it has nothing new
    found = jobs.reconcile(source, declared)
    assert (found.agrees, found.not_compared) == (True, ("1 row that repeats the declared keys",))
