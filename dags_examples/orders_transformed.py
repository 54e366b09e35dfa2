"""Pass orders through a pandas function: in a task of its own, and inside the one task that streams."""

from airflow.sdk import DAG

from airflow_incload import SqlSource, SqlTarget
from airflow_incload.operators import (
    IncrementalExtractOperator,
    IncrementalLoadOperator,
    TransformOperator,
    UpsertLoadOperator,
)


def tidy(orders):
    orders = orders[orders["status"].fillna("") != "test"]
    return orders.assign(is_paid=orders["status"] == "paid")


source = SqlSource(conn_id="shop", table="orders", cursor="updated_at")
target = SqlTarget(conn_id="warehouse", table="orders")

with DAG("orders_transformed", schedule="@hourly", default_args={"retries": 2}):
    extract = IncrementalExtractOperator(task_id="extract", source=source, target=target)
    tidied = TransformOperator(task_id="tidy", batch=extract.output, transform=tidy)
    UpsertLoadOperator(task_id="load", batch=tidied.output, target=target)

    copy = SqlTarget(conn_id="warehouse", table="orders_copy")
    IncrementalLoadOperator(task_id="at_once", source=source, target=copy, transform=tidy)
