"""The benchmarks and proofs take too long to run here. Importing them shows a name that has moved."""

import pkgutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
RUN_BY_SPARK = "lake_spark"


def test_every_benchmark_imports():
    names = [module.name for module in pkgutil.iter_modules([str(ROOT / "benchmarks")]) if module.name != RUN_BY_SPARK]
    assert "speed" in names
    code = "\n".join(f"import benchmarks.{name}" for name in names)
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
