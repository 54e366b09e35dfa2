from datetime import timedelta

import pytest

from tests.support.databases import utc_now


@pytest.fixture
def engine():
    return "sqlite"


@pytest.fixture
def connected(airflow, shop, warehouse):
    """The connections ``shop`` and ``warehouse``, with recent orders in the first."""
    shop.sql("delete from orders")
    shop.insert("orders", *((n, "new", utc_now() - timedelta(hours=4 - n)) for n in (1, 2, 3)))
    airflow.connect("shop", shop)
    airflow.connect("warehouse", warehouse)
