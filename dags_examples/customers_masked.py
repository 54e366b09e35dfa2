"""Load customers without their passwords, and with their addresses and phone numbers masked."""

from airflow.sdk import DAG

from airflow_incload import SqlSource, SqlTarget
from airflow_incload.operators import IncrementalLoadOperator

with DAG("customers_masked", schedule="@hourly"):
    IncrementalLoadOperator(
        task_id="customers",
        source=SqlSource(
            conn_id="shop",
            table="customers",
            cursor="updated_at",
            exclude_columns=["password"],
            mask={"email": "hash", "phone": "redact"},
            mask_conn_id="mask_key",
        ),
        target=SqlTarget(conn_id="warehouse", table="customers", loaded_at=True),
    )
