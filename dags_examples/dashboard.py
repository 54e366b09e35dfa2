"""Refresh a dashboard's table whenever a load changes orders, from just the rows that changed."""

from airflow.sdk import DAG

from airflow_incload import SqlSource, SqlTarget, asset_of
from airflow_incload.operators import IncrementalLoadOperator

orders = SqlTarget(conn_id="warehouse", table="orders", track_changes=True)

with DAG("orders_tracked", schedule="@hourly"):
    source = SqlSource(conn_id="shop", table="orders", cursor="updated_at")
    IncrementalLoadOperator(task_id="load", source=source, target=orders)

with DAG("dashboard", schedule=[asset_of(orders)]):
    changed_orders = SqlSource(
        conn_id="warehouse",
        query="SELECT id, status = 'paid' AS is_paid, _incload_load FROM orders",
        cursor="_incload_load",
    )
    board = SqlTarget(conn_id="warehouse", table="order_board", keys=["id"])
    IncrementalLoadOperator(task_id="refresh", source=changed_orders, target=board)
