"""Upsert orders into a Delta table, then expire and compact it. The Variable ``lake`` names the folder."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_incload import DeltaTarget, SqlSource
from airflow_incload.operators import CompactOperator, IncrementalLoadOperator, RetentionOperator

source = SqlSource(conn_id="shop", table="orders", cursor="updated_at")
target = DeltaTarget(uri="{{ var.value.lake }}", table="orders", keys=["id"])

with DAG("orders_to_delta", schedule="@hourly", default_args={"retries": 2}):
    load = IncrementalLoadOperator(task_id="load", source=source, target=target)
    expire = RetentionOperator(task_id="expire", target=target, column="updated_at", keep=timedelta(days=365))
    load >> expire >> CompactOperator(task_id="compact", target=target, min_interval=timedelta(days=1))
