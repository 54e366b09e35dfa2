"""Inserts, updates and deletes from the source's change log: of one table, and of a whole database."""

from airflow.sdk import DAG

from airflow_incload import SqlSource, SqlTarget
from airflow_incload.operators import IncrementalLoadOperator, ReplicateOperator

with DAG("changes_from_the_log", schedule="*/15 * * * *", max_active_runs=1):
    IncrementalLoadOperator(
        task_id="orders",
        source=SqlSource(conn_id="shop", table="orders", replication_method="LOG_BASED"),
        target=SqlTarget(conn_id="warehouse", table="orders"),
        deletes="soft",
    )
    ReplicateOperator(
        task_id="replicate",
        source={"conn_id": "shop"},
        target={"conn_id": "warehouse", "schema": "raw"},
        tables="*",
        replication_method="LOG_BASED",
    )
