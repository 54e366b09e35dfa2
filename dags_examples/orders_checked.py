"""Wait for new orders, load them, follow the source's deletes, and prove that the tables agree."""

from airflow.sdk import DAG

from airflow_incload import SqlSource, SqlTarget
from airflow_incload.operators import IncrementalLoadOperator, NewRowsSensor, ReconcileOperator

source = SqlSource(conn_id="shop", table="orders", cursor="updated_at")
target = SqlTarget(conn_id="warehouse", table="orders")

with DAG("orders_checked", schedule="@daily"):
    wait = NewRowsSensor(task_id="wait", source=source, target=target, deferrable=True, poke_interval=5)
    load = IncrementalLoadOperator(task_id="load", source=source, target=target, deletes="soft")
    wait >> load >> ReconcileOperator(task_id="check", source=source, target=target)
