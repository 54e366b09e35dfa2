"""Once a week, delete old rows and log entries from several tables, then give the space back."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_incload import SqlTarget
from airflow_incload.operators import CompactOperator, RetentionOperator

targets = [SqlTarget(conn_id="warehouse", table=table) for table in ("orders", "refunds")]

with DAG("weekly_maintenance", schedule="@weekly"):
    expire = RetentionOperator.partial(
        task_id="expire", column="updated_at", keep=timedelta(days=365), keep_log=timedelta(days=90)
    ).expand(target=targets)
    expire >> CompactOperator.partial(task_id="compact").expand(target=targets)
