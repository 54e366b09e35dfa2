"""A whole database into Iceberg, and one large table with a partition spec of its own."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_incload import IcebergTarget, SqlSource
from airflow_incload.operators import CompactOperator, IncrementalLoadOperator, ReplicateOperator

source = SqlSource(conn_id="shop", table="orders", cursor="updated_at")
target = IcebergTarget(conn_id="lake", table="sales.orders", partition_by=["month(updated_at)"])

with DAG("database_to_iceberg", schedule="@hourly", default_args={"retries": 2}):
    load = IncrementalLoadOperator(task_id="load", source=source, target=target)
    load >> CompactOperator(task_id="compact", target=target, min_interval=timedelta(days=1))

    ReplicateOperator(
        task_id="replicate",
        source={"conn_id": "shop"},
        target={"iceberg": True, "conn_id": "lake", "schema": "raw"},
        tables="*",
        defaults={"cursor": "updated_at", "compact": {"min_interval": "1d"}},
    )
