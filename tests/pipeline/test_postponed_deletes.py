"""DuckDB deletes a parent in a later commit than its children. A busy source must not keep a run going."""

import itertools

import pytest

from airflow_incload.targets.sql.commit import SqlCommit
from tests.pipeline.test_foreign_keys import NAMES, TABLES, add_family, family, rows


@pytest.fixture
def warehouse(new_db):
    return new_db("duckdb")


@pytest.mark.parametrize(
    ("command", "status", "notice"),
    [(["run"], 0, "some deletes wait for the next run"), (["check", "--repair"], 1, "extra rows are left")],
)
def test_a_source_that_never_rests(incload, pipeline, shop, warehouse, monkeypatch, command, status, notice):
    family(shop, with_keys=False)
    family(warehouse)
    add_family(shop, 1, 100)
    add_family(shop, 2, 0)
    incload("run", file := pipeline(TABLES))
    numbers, apply = itertools.count(3), SqlCommit.apply

    def replace_a_family():
        number = next(numbers)
        assert number < 10, "the run does not end"
        shop.sql(*(f"delete from {name} where id > 1" for name in NAMES))
        add_family(shop, number, 100 + number if command == ["run"] else number)

    def apply_while_the_source_changes(commit, *arguments):
        results = apply(commit, *arguments)
        replace_a_family()
        return results

    replace_a_family()
    with monkeypatch.context() as patched:
        patched.setattr(SqlCommit, "apply", apply_while_the_source_changes)
        assert notice in incload(command[0], file, *command[1:], status=status)

    assert notice not in incload(command[0], file, *command[1:])
    assert rows(warehouse) == rows(shop)
