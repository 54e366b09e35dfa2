"""No row is merged into another, unless the author declared the keys that they share."""

import pytest

from airflow_incload import AppendNew, History, Replace, Upsert
from airflow_incload.core.errors import RefusedError
from tests.support.databases import LAKES, at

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


@pytest.mark.parametrize("how", ["load", "in_steps"])
def test_a_widened_key_stops_the_table(jobs, shop, warehouse, source, target, how):
    load = getattr(jobs, how)
    load(source, target)
    remake_prices(shop, ", primary key (sku, currency)")
    shop.insert("prices", ("a", "USD", at(200)))
    with pytest.raises(RefusedError, match=r"matched by sku, but the source's primary key is sku, currency"):
        load(source, target)
    assert prices(warehouse) == [("a", "EUR"), ("b", "EUR")]
    load(source, warehouse.target("anew"))
    assert prices(warehouse, "anew") == BOTH


@pytest.mark.parametrize("mode", [Upsert(), AppendNew()], ids=lambda mode: mode.name)
def test_a_dropped_key_stops_the_table_once_it_repeats(jobs, shop, warehouse, source, target, mode):
    jobs.load(source, target, mode=mode)
    remake_prices(shop, "")
    shop.insert("prices", ("c", "EUR", at(100)))
    assert jobs.load(source, target, mode=mode).counts.inserted == 1
    shop.insert("prices", ("a", "USD", at(200)))
    with pytest.raises(RefusedError, match="several rows with the same sku"):
        jobs.load(source, target, mode=mode)
    assert prices(warehouse) == [("a", "EUR"), ("b", "EUR"), ("c", "EUR")]
    assert jobs.load(source, warehouse.target(keys=["sku"]), mode=mode).counts.inserted == 0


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
    assert (found.agrees, found.not_compared) == (True, ("1 rows that repeat the declared keys",))


def test_a_history_takes_a_widened_key(jobs, shop, warehouse, source, target):
    jobs.load(source, target, mode=History())
    remake_prices(shop, ", primary key (sku, currency)")
    shop.insert("prices", ("a", "USD", at(200)))
    jobs.load(source, target, mode=History())
    assert prices(warehouse, "orders where valid_to is null") == BOTH


def test_a_replace_merges_no_rows(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    remake_prices(shop, "")
    shop.insert("prices", ("a", "USD", at(200)))
    if warehouse.engine not in LAKES:  # a lake table has no primary key
        with pytest.raises(RefusedError, match="several rows with the same sku"):
            jobs.load(source, target, mode=Replace())
        warehouse.sql("drop table orders")
    jobs.load(source, target, mode=Replace())
    assert prices(warehouse) == BOTH
    assert jobs.reconcile(source, target).agrees
