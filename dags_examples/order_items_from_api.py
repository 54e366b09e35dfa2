"""Load orders and their items from an API that needs OAuth 2 and limits its callers' rate.

The connection shop_api has the client's id and secret as its login and password, and the extra
{"oauth2": {"token_url": "https://auth.example.com/oauth/token", "scope": "orders:read"}}.
"""

from airflow.sdk import DAG

from airflow_incload import HttpSource, SqlTarget
from airflow_incload.operators import IncrementalLoadOperator

orders = HttpSource(
    conn_id="shop_api",
    endpoint="/v1/orders",
    records="data",
    paging={"type": "token", "path": "meta.next", "param": "after"},
    cursor="updated_at",
    cursor_param="since",
    flatten=1,
    rate_limit=20,
)
items = HttpSource(parent=orders, endpoint="/v1/orders/{id}/items", records="data", parent_prefix="order_")

with DAG("order_items_from_api", schedule="@hourly", default_args={"retries": 2}):
    load_orders = IncrementalLoadOperator(
        task_id="orders", source=orders, target=SqlTarget(conn_id="warehouse", table="orders", keys=["id"])
    )
    load_items = IncrementalLoadOperator(
        task_id="items",
        source=items,
        target=SqlTarget(conn_id="warehouse", table="order_items", keys=["order_id", "line"]),
    )
    load_orders >> load_items  # one after the other, since each task has the rate limit to itself
