"""One DAG for each pipeline file in the folder beside this one."""

from airflow_incload import build_dags

build_dags("pipelines")
