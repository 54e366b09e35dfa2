"""Every table of a database, new ones too, and then a task that uses them."""

from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_incload import History
from airflow_incload.operators import ReplicateOperator

with DAG("whole_database", schedule="@hourly", max_active_runs=1):
    replicate = ReplicateOperator(
        task_id="replicate",
        source={"conn_id": "shop"},
        target={"conn_id": "warehouse", "schema": "raw"},
        defaults={"cursor": "updated_at"},
        tables=["*", {"name": "orders", "mode": History(), "lookback": timedelta(minutes=5)}],
        exclude_tables=["*_tmp"],
    )

    @task
    def count_new_rows(loads):
        return sum(table["inserted"] for tables in loads for table in tables)

    count_new_rows(replicate.output)
