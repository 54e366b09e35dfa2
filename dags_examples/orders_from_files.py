"""Load the CSV files that arrive in a folder, each of them once."""

from airflow.sdk import DAG

from airflow_incload import FileSource, SqlTarget
from airflow_incload.operators import IncrementalLoadOperator

with DAG("orders_from_files", schedule="@hourly", default_args={"retries": 2}):
    IncrementalLoadOperator(
        task_id="orders",
        source=FileSource(
            path="{{ var.value.drop_folder }}/orders/*.csv",
            cursor="updated_at",
            types={"zip": "text"},
            day_first=True,
        ),
        target=SqlTarget(conn_id="warehouse", table="orders", keys=["id"]),
        max_rejects=10,
    )
