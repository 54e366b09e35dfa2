"""Hand new orders to a task of your own. The watermark moves only once that has succeeded."""

from airflow.sdk import DAG, task

from airflow_incload import SqlSource
from airflow_incload.operators import CommitWatermarkOperator, IncrementalExtractOperator


@task
def announce(batch):
    orders = batch.to_pandas()
    print(f"{len(orders)} new or changed orders")
    return orders["id"].tolist()


with DAG("orders_to_own_tasks", schedule="@hourly", max_active_runs=1):
    source = SqlSource(conn_id="shop", table="orders", cursor="updated_at")
    extract = IncrementalExtractOperator(task_id="extract", source=source)
    announce(extract.output) >> CommitWatermarkOperator(task_id="commit", batch=extract.output)
