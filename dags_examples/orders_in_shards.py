"""Read a large table in four tasks at once, and commit all their rows together."""

from airflow.sdk import DAG

from airflow_incload import SqlSource, SqlTarget
from airflow_incload.operators import IncrementalExtractOperator, UpsertLoadOperator

source = SqlSource(conn_id="shop", table="orders", cursor="updated_at")
target = SqlTarget(conn_id="warehouse", table="orders")

with DAG("orders_in_shards", schedule="@hourly", default_args={"retries": 2}):
    extract = IncrementalExtractOperator(task_id="extract", source=source, target=target, shards=4)
    UpsertLoadOperator(task_id="load", batch=extract.output, target=target)
