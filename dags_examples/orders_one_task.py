"""Load new and changed orders in one task that streams."""

from airflow.sdk import DAG

from airflow_incload import SqlSource, SqlTarget
from airflow_incload.operators import IncrementalLoadOperator

with DAG("orders_one_task", schedule="@hourly", default_args={"retries": 2}):
    IncrementalLoadOperator(
        task_id="orders",
        source=SqlSource(conn_id="shop", table="orders", cursor="updated_at"),
        target=SqlTarget(conn_id="warehouse", table="orders"),
    )
