"""Correct cells by hand. Trigger it with {"edits": [{"key": 1, "column": "status", "value": "refunded"}]}."""

from airflow.sdk import DAG, task

from airflow_incload import SqlTarget, list_edits
from airflow_incload.operators import SaveEditsOperator

target = SqlTarget(conn_id="warehouse", table="orders")


@task
def conflicts():
    return [(edit.key, edit.column, edit.value, edit.source_value) for edit in list_edits(target) if edit.conflict]


with DAG("save_edits"):
    SaveEditsOperator(task_id="save", target=target) >> conflicts()
