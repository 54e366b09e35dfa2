"""Runs DAG files through ``dag.test()`` in this process's throwaway Airflow home."""

import base64
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "dags_examples"
_IMPORTS = """
from datetime import *
from airflow.sdk import DAG, Asset, task
from airflow_incload import Append, AppendHigher, AppendNew, History, Replace, SqlSource, SqlTarget, Upsert
from airflow_incload.operators import *
"""


def environment(home):
    return {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__FERNET_KEY": base64.urlsafe_b64encode(bytes(32)).decode(),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
        "AIRFLOW__OPENLINEAGE__DISABLED": "True",
        "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "0",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }


def cli(*arguments, env=None):
    done = subprocess.run([sys.executable, "-m", "airflow", *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class DagRun:
    def __init__(self, run):
        self.run, self.state = run, str(run.state)
        self.tasks = {
            ti.task_id if ti.map_index < 0 else (ti.task_id, ti.map_index): ti for ti in run.get_task_instances()
        }

    def xcom(self, task_id, map_index=-1, key="return_value"):
        """As stored. For a batch reference, its fields."""
        from airflow.models.xcom import XComModel
        from airflow.utils.session import create_session

        with create_session() as session:
            which = {"dag_id": self.run.dag_id, "run_id": self.run.run_id, "task_id": task_id, "map_index": map_index}
            value = session.query(XComModel.value).filter_by(**which, key=key).scalar()
        value = json.loads(value) if isinstance(value, str) and value[:1] in "{[" else value
        return value.get("__data__", value) if isinstance(value, dict) else value

    def asset_events(self):
        from airflow.models.asset import AssetEvent
        from airflow.utils.session import create_session

        with create_session() as session:
            events = session.query(AssetEvent).filter_by(source_dag_id=self.run.dag_id, source_run_id=self.run.run_id)
            return [(event.asset.uri, event.extra) for event in events]


class Airflow:
    def __init__(self, monkeypatch):
        from airflow.models import Variable
        from airflow.utils.session import create_session

        self.monkeypatch, self.variables = monkeypatch, Variable
        self.home = Path(os.environ["AIRFLOW_HOME"])
        self.dags = self.home / "dags"
        self.dags.mkdir(exist_ok=True)
        with create_session() as session:
            session.query(Variable).delete()

    def connect(self, conn_id, db=None, **fields):
        if db is not None and db.server:
            login = {"postgres": "postgres", "mysql": "root"}[db.engine]
            fields = {"host": "127.0.0.1", "port": db.server.port, "login": login, "schema": db.name, **fields}
        elif db is not None:
            fields = {"host": str(db.path), **fields}
        self.monkeypatch.setenv(
            f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps({"conn_type": db and db.engine, **fields})
        )

    def dag(self, body, options=""):
        """A DAG whose tasks ``body`` makes, with the operators, modes, SqlSource and SqlTarget imported."""
        dag_id = f"dag_{uuid.uuid4().hex[:8]}"
        body = textwrap.indent(textwrap.dedent(body), "    ")
        return self._install(dag_id, f"{_IMPORTS}\nwith DAG({dag_id!r}, {options}) as dag:\n{body}")[0]

    def example(self, name, dag_id=None):
        shutil.copytree(EXAMPLES / "pipelines", self.dags / "pipelines", dirs_exist_ok=True)
        found = self._install(name, (EXAMPLES / f"{name}.py").read_text())
        return next(dag for dag in found if dag.dag_id == (dag_id or name))

    def _install(self, name, text):
        from airflow.sdk import DAG
        from airflow.sdk.definitions._internal.contextmanager import DagContext

        for old in self.dags.glob("*.py"):  # dag.test() parses the whole folder
            old.unlink()
        (path := self.dags / f"{name}.py").write_text(text)
        DagContext.current_autoregister_module_name = __name__
        try:
            names = runpy.run_path(str(path))
            return [
                *(dag for dag, _ in DagContext.autoregistered_dags),
                *(v for v in names.values() if isinstance(v, DAG)),
            ]
        finally:
            DagContext.autoregistered_dags.clear()
            DagContext.current_autoregister_module_name = None

    def run(self, dag, expect="success", **options):
        """``dag.test()`` returns a failed run without raising."""
        run = DagRun(dag.test(**options))
        assert run.state == expect, {name: ti.state for name, ti in run.tasks.items()}
        return run

    def checkpoint(self):
        """The key and content of the only watermark Variable."""
        from airflow.utils.session import create_session

        with create_session() as session:
            [key] = [row.key for row in session.query(self.variables) if re.match(r"incload\.", row.key)]
        return key, json.loads(self.variables.get(key))
