"""``incload demo``: the step-by-step example DAG, run three times in a throwaway Airflow on SQLite."""

from __future__ import annotations

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any, TextIO

from airflow_incload.core.errors import PermanentError

DAG_ID = "orders_step_by_step"
_NOW = "strftime('%Y-%m-%d %H:%M:%S', 'now', {})"
RUNS = {
    "first load": f"""
        CREATE TABLE orders (id INTEGER PRIMARY KEY, status TEXT, amount NUMERIC(10,2), updated_at TIMESTAMP);
        WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 1000)
        INSERT INTO orders SELECT id, 'new', id * 1.25, {_NOW.format("((id - 1001) * 9) || ' hours'")} FROM n;
    """,
    "after changes": f"""
        UPDATE orders SET status = 'paid', updated_at = {_NOW.format("(id - 1000) || ' minutes'")}
        WHERE id BETWEEN 901 AND 930;
        INSERT INTO orders SELECT id + 1000, 'new', 9.99, {_NOW.format("(2 * id - 42) || ' minutes'")}
        FROM orders WHERE id <= 20;
    """,
    "nothing new": "",
}
"""What happens in the shop before each run."""
_ROW = "{:<15}{:>7}{:>10}{:>9}{:>11}{:>9}  {}"


def examples() -> Path:
    """The example DAGs' folder, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return next(folder for folder in (package / "dags_examples", package.parent / "dags_examples") if folder.is_dir())


def demo() -> int:
    print(f"Running the DAG {DAG_ID} three times in a throwaway Airflow, on SQLite.\n", flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="incload-demo-") as folder,
        tempfile.NamedTemporaryFile("w", prefix="incload-demo-", suffix=".log", delete=False) as log,
    ):
        home = Path(folder)
        (home / "dags").mkdir()
        shutil.copy(examples() / f"{DAG_ID}.py", home / "dags")
        _python(home, log, "-m", "airflow", "db", "migrate")  # type: ignore[arg-type]
        _python(home, log, "-m", __name__)  # type: ignore[arg-type]
        print(_ROW.format("run", "read", "inserted", "updated", "unchanged", "expired", "watermark"))
        for row in json.loads((home / "rows.json").read_text()):
            print(_ROW.format(*row))
    print("\nEach run reads only what changed since the one before.")
    print(f"The DAG: {examples() / DAG_ID}.py\nAirflow's log: {log.name}")
    return 0


def _python(home: Path, log: TextIO, *arguments: str) -> None:
    # Drop the user's own Airflow settings, which could point to a real database.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "OPENLINEAGE"))}
    env |= {"AIRFLOW_HOME": str(home), "AIRFLOW__CORE__LOAD_EXAMPLES": "False"}
    for name in ("shop", "warehouse"):
        env[f"AIRFLOW_CONN_{name.upper()}"] = json.dumps({"conn_type": "sqlite", "host": str(home / f"{name}.db")})
    if subprocess.run([sys.executable, *arguments], env=env, stdout=log, stderr=log, check=False).returncode:
        raise PermanentError(f"The demo failed. Airflow's log: {log.name}")


def _run_three_times(home: Path) -> None:
    """Runs in a process of its own, since Airflow reads AIRFLOW_HOME when it is imported."""
    from airflow.dag_processing.dagbag import DagBag

    dag: Any = DagBag(home / "dags").dags[DAG_ID]
    for task in dag.tasks:
        task.retries = 0
    rows = []
    for name, changes in RUNS.items():
        with closing(sqlite3.connect(home / "shop.db")) as shop:
            shop.executescript(changes)
        run = dag.test()
        if run.state != "success":
            sys.exit(f"The run '{name}' ended as {run.state}.")
        load, expire, dedupe = (_result(home, run.run_id, task) for task in ("load", "expire", "dedupe"))
        counts = (dedupe["read"], load["inserted"], load["updated"], dedupe["unchanged"], expire["deleted"])
        rows.append([name, *(f"{count:,}" for count in counts), load["watermark"]["value"]])
    (home / "rows.json").write_text(json.dumps(rows))


def _result(home: Path, run_id: str, task_id: str) -> Any:
    with closing(sqlite3.connect(home / "airflow.db")) as airflow:
        wanted = "SELECT value FROM xcom WHERE run_id = ? AND task_id = ? AND key = 'return_value'"
        value = json.loads(airflow.execute(wanted, (run_id, task_id)).fetchone()[0])
    return value.get("__data__", value)


if __name__ == "__main__":
    _run_three_times(Path(os.environ["AIRFLOW_HOME"]))
