"""One source table, kept in six ways."""

from airflow.sdk import DAG

from airflow_incload import Append, AppendHigher, AppendNew, History, Replace, SqlSource, SqlTarget
from airflow_incload.operators import IncrementalLoadOperator

modes = {
    "orders_snapshot": Replace(),
    "orders_log": Append(),
    "orders_as_first_seen": AppendNew(),
    "orders_rising": AppendHigher(fields=["id", "updated_at"]),
    "orders_history": History(),
}

with DAG("refill_modes", schedule="@daily"):
    source = SqlSource(conn_id="shop", table="orders", cursor="updated_at")
    for table, mode in modes.items():
        target = SqlTarget(conn_id="warehouse", table=table)
        IncrementalLoadOperator(task_id=table, source=source, target=target, mode=mode)

    IncrementalLoadOperator(
        task_id="orders_since_last_run",
        source=SqlSource(conn_id="shop", table="orders", where="updated_at > $LastRunDate"),
        target=SqlTarget(conn_id="warehouse", table="orders"),
    )
