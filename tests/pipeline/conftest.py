import json
import subprocess
import sys
import textwrap

import pytest

from airflow_incload.cli.main import main


def run_elsewhere(file):
    """Run the pipeline in another process, as a run that overlaps this one would."""
    command = [sys.executable, "-c", "from airflow_incload.cli.main import main; exit(main())", "run", file]
    subprocess.run(command, check=True, capture_output=True)


@pytest.fixture
def engine():
    return "sqlite"


@pytest.fixture
def pipeline(tmp_path, shop, warehouse, monkeypatch):
    """Writes a pipeline file. With ``tables`` alone, it goes from ``shop`` to ``warehouse``."""
    monkeypatch.setenv("SHOP", shop.url)

    def write(
        tables="- {name: orders, replication_key: updated_at}", source="{url: '${SHOP}'}", target=None, name="shop"
    ):
        head = f"name: {name}\nsource: {source}\ntarget: {target or json.dumps({'url': warehouse.url})}\ntables:\n"
        (path := tmp_path / f"{name}.yaml").write_text(head + textwrap.dedent(tables))
        return path

    return write


@pytest.fixture
def incload(capsys):
    def call(*arguments, status=0):
        found = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert found == status, out + err
        return json.loads(out) if "--json" in arguments else out + err

    return call
