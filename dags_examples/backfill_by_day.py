"""Each run replaces one day of orders, so that any day can be cleared or backfilled."""

from airflow.sdk import DAG, CronDataIntervalTimetable

from airflow_incload import SqlSource, SqlTarget
from airflow_incload.operators import IncrementalExtractOperator, PartitionLoadOperator

source = SqlSource(conn_id="shop", table="orders", cursor="updated_at")
target = SqlTarget(conn_id="warehouse", table="orders")

with DAG("backfill_by_day", schedule=CronDataIntervalTimetable("@daily", timezone="UTC")):
    extract = IncrementalExtractOperator(task_id="extract", source=source, target=target, backfill="data_interval")
    PartitionLoadOperator(
        task_id="load",
        batch=extract.output,
        target=target,
        mode="overwrite",
        column="updated_at",
        range=("{{ data_interval_start }}", "{{ data_interval_end }}"),
    )
