"""Try the rejected rows again, then load, setting aside up to 100 rows that the target cannot hold."""

from airflow.sdk import DAG

from airflow_incload import SqlSource, SqlTarget
from airflow_incload.operators import IncrementalLoadOperator, ReplayRejectsOperator

source = SqlSource(conn_id="shop", table="orders", cursor="updated_at")
target = SqlTarget(conn_id="warehouse", table="orders")

with DAG("rejected_rows", schedule="@hourly"):
    replay = ReplayRejectsOperator(task_id="replay", source=source, target=target)
    replay >> IncrementalLoadOperator(task_id="load", source=source, target=target, max_rejects=100)
