"""A real Airflow, with its API server, scheduler and DAG processor, in a throwaway home."""

import tempfile
import textwrap
from contextlib import contextmanager
from pathlib import Path

from airflow_incload.ui.demo.local import COMPONENTS, LocalAirflow


class Cluster(LocalAirflow):
    """See LocalAirflow for ``url``, ``api``, ``rest``, ``client``, ``trigger``, ``outcome``, ``wait`` and ``cli``."""

    def run(self, dag_id, expect="success", **body):
        """Trigger the DAG and wait for it. Returns the run's id."""
        run_id = self.trigger(dag_id, **body)
        state = self.outcome(dag_id, run_id)
        assert state == expect, "\n".join(
            f"{task_id}: {ti['state']}\n{self.log(dag_id, run_id, ti['task_id'], map_index=ti['map_index'])[-3000:]}"
            for task_id, ti in self.tasks(dag_id, run_id).items()
        )
        return run_id

    def tasks(self, dag_id, run_id):
        """The run's task instances as the REST API gives them, by task id or, if mapped, by id and index."""
        found = self.rest("GET", f"dags/{dag_id}/dagRuns/{run_id}/taskInstances")["task_instances"]
        return {ti["task_id"] if ti["map_index"] < 0 else (ti["task_id"], ti["map_index"]): ti for ti in found}

    def log(self, dag_id, run_id, task_id, attempt="*", map_index=-1):
        """As written, a JSON object to a line. By default of all attempts."""
        folder = self.home / "logs" / f"dag_id={dag_id}" / f"run_id={run_id}" / f"task_id={task_id}"
        folder = folder if map_index < 0 else folder / f"map_index={map_index}"
        return "".join(path.read_text() for path in sorted(folder.glob(f"attempt={attempt}.log")))


@contextmanager
def cluster(dags, env=None, *, triggerer=False, **options):
    """``dags`` is a list of files, or maps file names to their text. ``options`` are LocalAirflow's."""
    texts = dags if isinstance(dags, dict) else {Path(path).name: Path(path).read_text() for path in dags}
    with tempfile.TemporaryDirectory(prefix="incload-cluster-", ignore_cleanup_errors=True) as home:
        airflow = Cluster(Path(home), {"AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "0", **(env or {})}, **options)
        for name, text in texts.items():
            (airflow.dags / name).write_text(textwrap.dedent(text))
        with airflow.running([*COMPONENTS, *(["triggerer"] if triggerer else [])]):
            yield airflow
