"""Append each run's new orders to the day's partition, and keep the last 30 partitions."""

from airflow.sdk import DAG, task

from airflow_incload import SqlSource, SqlTarget, list_partitions
from airflow_incload.operators import IncrementalExtractOperator, PartitionLoadOperator, RetentionOperator

source = SqlSource(conn_id="shop", table="orders", cursor="updated_at")
target = SqlTarget(conn_id="warehouse", table="orders")


@task
def describe():
    latest = list_partitions(target)[0]
    return {"name": latest.name, "rows": latest.rows, "statuses": latest.profile["status"].distinct}


with DAG("orders_in_partitions", schedule="@hourly"):
    extract = IncrementalExtractOperator(task_id="extract", source=source, target=target)
    load = PartitionLoadOperator(
        task_id="load", batch=extract.output, target=target, mode="append", name="{{ dag_run.run_after | ds }}"
    )
    load >> RetentionOperator(task_id="expire", target=target, keep_partitions=30) >> describe()
