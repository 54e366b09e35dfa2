"""Load new and changed orders from a function of your own."""

from datetime import UTC, datetime
from decimal import Decimal

from airflow.sdk import DAG

from airflow_incload import PythonSource, SqlTarget
from airflow_incload.operators import IncrementalLoadOperator

ORDERS = [  # stands for a client library
    {"id": 1, "total": Decimal("19.90"), "updated_at": datetime(2024, 3, 1, 10, tzinfo=UTC)},
    {"id": 2, "total": Decimal("5.00"), "updated_at": datetime(2024, 3, 1, 11, tzinfo=UTC)},
]


def orders(since):
    for order in ORDERS:
        if since is None or order["updated_at"] >= since:
            yield order


with DAG("orders_from_python", schedule="@hourly", default_args={"retries": 2}):
    IncrementalLoadOperator(
        task_id="orders",
        source=PythonSource(function=orders, name="shop.orders", cursor="updated_at"),
        target=SqlTarget(conn_id="warehouse", table="orders", keys=["id"]),
    )
