"""The docs say what the code does. Their examples are excerpts of the example DAGs, which other tests run."""

import argparse
import inspect
import json
import re
import textwrap
from pathlib import Path

import pytest

from airflow_incload import HttpSource, operators
from airflow_incload.cli.main import parser
from airflow_incload.core import stored
from airflow_incload.core.schema import BIGINT, DOUBLE, TEXT, TIMESTAMP, TIMESTAMPTZ, ColumnType, Kind
from airflow_incload.core.watermark import Checkpoint
from airflow_incload.engines.duckdb import types as duckdb
from airflow_incload.engines.mysql import types as mysql
from airflow_incload.engines.postgres import types as postgres
from airflow_incload.engines.sqlite import types as sqlite
from airflow_incload.ledger.tables import ALL
from airflow_incload.pipeline.model import PipelineFile, TableBlock
from airflow_incload.sources.http.paging import Paging
from tests.support.airflow import EXAMPLES

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
TYPES = {
    "boolean": ColumnType(Kind.BOOLEAN),
    "32-bit integer": ColumnType(Kind.INTEGER, 32),
    "64-bit integer": BIGINT,
    "unsigned 64-bit integer": ColumnType(Kind.INTEGER, 64, unsigned=True),
    "double": DOUBLE,
    "decimal(12,2)": ColumnType(Kind.DECIMAL, 12, 2),
    "decimal(38,18)": ColumnType(Kind.DECIMAL, 38, 18),
    "decimal without limits": ColumnType(Kind.DECIMAL),
    "varchar(20)": ColumnType(Kind.TEXT, 20),
    "text, enum": TEXT,
    "bytes": ColumnType(Kind.BINARY),
    "date": ColumnType(Kind.DATE),
    "time": ColumnType(Kind.TIME, scale=6),
    "timestamp": TIMESTAMP,
    "timestamp with a zone": TIMESTAMPTZ,
    "timestamp in nanoseconds": ColumnType(Kind.TIMESTAMP, scale=9),
    "uuid": ColumnType(Kind.UUID),
    "json": ColumnType(Kind.JSON),
    "array, interval, anything else": ColumnType(Kind.OTHER),
}


def text(page):
    return PAGES[page].read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.DOTALL)


def type_table():
    for name, type_ in TYPES.items():
        natives = (postgres.store(type_), mysql.store(type_, 0), sqlite.store(type_), duckdb.store(type_))
        yield f"| {name} | {' | '.join(map(str, natives))} |"


@pytest.mark.parametrize("page", sorted(PAGES))
def test_examples_are_excerpts_and_links_lead_somewhere(page):
    examples = "".join(path.read_text() for path in EXAMPLES.rglob("*") if path.suffix in (".py", ".yaml"))
    for block in [*blocks(page, "python"), *blocks(page, "yaml")]:
        assert any(textwrap.indent(block, " " * depth) in examples for depth in (0, 4, 8)), block
    for link in re.findall(r"\]\((?!http)([^)#]+)", text(page)):
        assert (PAGES[page].parent / link).exists(), link


def test_every_example_is_run_by_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [path.stem for path in EXAMPLES.glob("*.py") if f'example("{path.stem}"' not in tests] == []


def test_everything_public_is_documented():
    [commands] = [action.choices for action in parser()._actions if isinstance(action, argparse._SubParsersAction)]
    expected = {
        "README.md": [f"docs/{page}" for page in PAGES if page != "README.md"],
        "operators.md": [name for name in operators.__all__ if name != "BatchRef"],
        "command.md": [f"incload {name}" for name in commands],
        "pipelines.md": [
            f"`{name}`" for name in [*PipelineFile.model_fields, *TableBlock.model_fields] if name != "keys"
        ],
        "http.md": [
            f"`{name}`"
            for name in [*inspect.signature(HttpSource).parameters, *Paging.__annotations__]
            if name not in text("python.md") and f"`{name}`" not in text("columns.md")
        ],
        "ledger.md": [table.name for table in ALL],
        "types.md": list(type_table()),
    }
    assert [(page, name) for page, names in expected.items() for name in names if name not in text(page)] == []


def test_the_pagings_in_the_docs_are_valid():
    pagings = list(map(json.loads, re.findall(r'`(\{"type": .*?\})`', text("http.md"))))
    assert pagings
    assert [Paging.of(paging).options for paging in pagings] == pagings


def test_the_variable_in_the_docs_is_readable():
    assert stored.parse(Checkpoint, blocks("watermarks.md", "json")[0]).watermark.hour == 10
