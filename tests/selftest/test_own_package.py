"""The example package, installed into a folder of its own and used from outside the repository."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from mailbox import Maildir
from zipfile import ZipFile

import jsonschema
import pyarrow as pa
import pytest
import yaml

from airflow_incload.core import entry_points
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.registry import MASK, lookup, rebuild
from airflow_incload.extending import Identity, WholeTableTarget
from airflow_incload.pipeline.build import build_target
from airflow_incload.pipeline.model import InstalledTargetBlock, TableBlock
from airflow_incload.pipeline.parse import json_schema
from tests.pipeline.conftest import incload  # noqa: F401
from tests.support.airflow import EXAMPLES

PACKAGE = EXAMPLES / "own_package"
FILE = PACKAGE / "mail.yaml"


def declaring(groups):
    return "".join(
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in points.items())
        for group, points in groups.items()
    )


def built_wheel(folder):
    """From its pyproject.toml, without a build backend, which would need the network."""
    project = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
    path = folder / "incload_example-1.0-py3-none-any.whl"
    metadata = {
        "METADATA": f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": declaring(project["entry-points"]),
        "RECORD": "",
    }
    with ZipFile(path, "w") as wheel:
        for module in PACKAGE.glob("incload_example/*.py"):
            wheel.write(module, module.relative_to(PACKAGE))
        for name, text in metadata.items():
            wheel.writestr(f"incload_example-1.0.dist-info/{name}", text)
    return path


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_package")
    offline = ["--isolated", "--no-index", "--no-deps", "--disable-pip-version-check", "--quiet"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", built_wheel(folder)]
    subprocess.run(install, check=True, capture_output=True)
    return folder / "site"


@pytest.fixture
def installed(site, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep if os.environ.get("PYTHONPATH") else None)
    monkeypatch.setenv("MAIL_ROOT", str(tmp_path))
    monkeypatch.setenv("ARROW_FOLDER", str(tmp_path / "tables"))
    entry_points.installed.cache_clear()
    yield
    entry_points.installed.cache_clear()


@pytest.fixture
def declare(installed, tmp_path, monkeypatch):
    """Adds a package that has only entry points."""

    def call(**targets):
        info = tmp_path / "other" / "other-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Name: other\nVersion: 1\n")
        (info / "entry_points.txt").write_text(declaring({"airflow_incload.targets": targets}))
        monkeypatch.syspath_prepend(info.parent)

    return call


def python(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_its_own_tests_pass(request, installed, tmp_path):
    shutil.copy(PACKAGE / "test_conformance.py", tmp_path)
    some = [] if request.config.getoption("--every-variant") else ["-k", "source or upsert or renamed_column"]
    assert " passed" in python("-m", "pytest", "-q", *some, folder=tmp_path)


def test_a_pipeline_file_loads_from_its_source_into_its_target(installed, incload, tmp_path):  # noqa: F811
    box = Maildir(tmp_path / "support")
    assert incload("run", FILE, "--json")["tables"][0]["read"] == 0
    for subject in ("Help", "Thanks"):
        box.add(f"Subject: {subject}\n\n")
        assert incload("run", FILE, "--json")["tables"][0]["inserted"] == 1
    rows = pa.ipc.open_file(tmp_path / "tables/support.arrow").read_all()
    assert sorted(rows["subject"].to_pylist()) == ["Help", "Thanks"]
    assert "1 passed" in incload("selftest", FILE, "--case", "masks")


def test_an_operator_takes_them_and_renders_their_templates(installed, airflow, tmp_path):
    Maildir(tmp_path / "support").add("Subject: Help\n\n")
    dag = airflow.dag(f"""
        from incload_example.source import MaildirSource
        from incload_example.target import ArrowTarget

        source = MaildirSource(root="{tmp_path}", table="support", cursor="received")
        target = ArrowTarget(folder="{tmp_path}/{{{{ task.task_id }}}}", table="support", keys="id")
        IncrementalLoadOperator(task_id="mail", source=source, target=target)
    """)
    airflow.run(dag)
    assert pa.ipc.open_file(tmp_path / "mail/support.arrow").read_all()["subject"].to_pylist() == ["Help"]


def test_the_file_is_checked_against_the_class(installed, incload, tmp_path, monkeypatch):  # noqa: F811
    jsonschema.validate(yaml.safe_load(FILE.read_text()), json_schema())
    monkeypatch.delenv("ARROW_FOLDER")
    assert "Not set here, so not checked: ARROW_FOLDER" in incload("validate", FILE)
    (tmp_path / "bad.yaml").write_text(FILE.read_text().replace("folder:", "foldr:"))
    said = incload("validate", tmp_path / "bad.yaml", status=2)
    assert "a target of type arrow takes no foldr. Did you mean folder?" in said


def test_parsing_imports_no_data_library_and_no_type_that_is_not_used(installed, tmp_path):
    code = (
        "import sys; from airflow_incload import SqlTarget; from airflow_incload.core.registry import lookup\n"
        "SqlTarget(conn_id='dw', table='t').serialize()\n"
        "from airflow_incload.core.entry_points import installed; print(installed.cache_info().misses)\n"
        "target = lookup('target', 'arrow')(folder='/data', table='t'); target.serialize(); target.identity()\n"
        "print([name for name in ('airflow', 'pandas', 'pyarrow', 'duckdb', 'incload_example.source') if name in sys.modules])"
    )
    assert python("-c", code, folder=tmp_path) == "0\n[]\n"


def test_its_target_comes_back_from_what_airflow_stores(installed):
    target = lookup("target", "arrow")(folder="/data", table="t", keys=["id"], show_rows=True)
    stored = json.loads(json.dumps(target.serialize()))
    assert stored == {
        "type": "arrow",
        "arguments": {"folder": "/data", "table": "t", "keys": ["id"], "show_rows": True},
    }
    assert vars(rebuild("target", stored)) == vars(target)


@pytest.mark.parametrize(
    "name", ["incload_example.target:ArrowTarget", "incload_example.target.ArrowTarget", "maildir"]
)
def test_stored_data_cannot_name_a_class(installed, name):
    with pytest.raises(ConfigError, match=r"Choose one of: sql, .*arrow"):
        rebuild("target", {"type": name, "arguments": {"folder": "/data", "table": "t"}})


class Vault(WholeTableTarget):
    read_rows = read_ledger = commit = None

    def __init__(self, *, login, is_fast=False, **options):
        super().__init__(**options)
        self.login, self.is_fast = login, is_fast

    def identity(self):
        return Identity(self.table, self.table)


def test_an_argument_that_is_not_templated_is_masked(declare):
    declare(vault=f"{__name__}:Vault")
    target = Vault(table="t", login="hush", is_fast=True)
    assert target.serialize() == {"type": "vault", "arguments": {"table": "t", "login": MASK, "is_fast": True}}
    assert "hush" not in repr(target)


class Plain(Vault):
    def __init__(self, *, table, keys=None):
        super().__init__(login=None, table=table, keys=keys)


def test_a_target_needs_no_argument_that_the_file_does_not_give(declare):
    declare(plain=f"{__name__}:Plain")
    block = InstalledTargetBlock(type="plain")
    target = build_target(block, TableBlock(name="OrderLines", naming="snake_case"))
    assert (target.table, target.exclusive) == ("order_lines", True)


def test_bad_entry_points_are_explained_and_cannot_replace_our_types(declare):
    declare(sql="gone:Target", broken="gone:Target", other="json:JSONDecoder", arrow="json:JSONDecoder")
    assert lookup("target", "sql").__name__ == "SqlTarget"
    problems = {"broken": "No module named 'gone'", "other": "not a subclass of Target", "arrow": "declared twice"}
    for name, message in problems.items():
        with pytest.raises(ConfigError, match=message):
            lookup("target", name)
