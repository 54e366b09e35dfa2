"""The jobs of the three operators, one after another: ``python -m benchmarks.steps PIPELINE_FILE``."""

import sys
from pathlib import Path

from airflow_incload.pipeline.plan import load_pipeline
from tests.support.harness import Harness

if __name__ == "__main__":
    file = Path(sys.argv[1])
    [table] = load_pipeline(file).tables
    Harness(file.parent / "staging").in_steps(table.source, table.target)
