"""Refuses an inherited key that suits no table. It is probably misspelt, and would silently do nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.modes import Replace
from airflow_incload.pipeline.build import mode_class
from airflow_incload.pipeline.facts import TableFacts, source_column
from airflow_incload.pipeline.layers import Layer, TableSettings, column_rules, renames_in, spellings
from airflow_incload.pipeline.settings import will_have_column

_BY_MODE = ("deletes", "ignore_case", "keep_duplicates", "replication_method")


@dataclass(frozen=True)
class _Use:
    """An inherited key, or one column that it names."""

    layer: str
    key: str
    value: str


_Test = Callable[[], bool]


def check_keys_suit(tables: Sequence[tuple[TableSettings, TableFacts]]) -> None:
    """Raise if an inherited key suits none of the tables.

    A key is accepted if it suited a table in earlier loads, so that one table's migration does not stop the others.
    """
    tests: dict[_Use, list[_Test]] = {}
    written: dict[_Use, None] = {}
    for settings, facts in tables:
        for layer in settings.layers:
            if layer.is_own:
                continue
            for use, test in _uses(layer, settings, facts):
                tests.setdefault(use, []).append(test)
                if not layer.is_borrowed:
                    written[use] = None
    for use in written:
        if not any(test() for test in tests[use]):
            raise ConfigError(f"{_problem(use)}; nothing was loaded.")


def _problem(use: _Use) -> str:
    if use.key == "rule":
        return (
            f"A column rule names {use.value}, which none of the source's tables has. Check its spelling, or move it "
            "to the entry of the query or file that it is for"
        )
    if use.key in _BY_MODE:
        return f"{use.key}: {use.value}, from {use.layer}, suits none of its tables. Remove it, or change their mode"
    return f"{use.key}, from {use.layer}, names {use.value}, which none of its tables has. Correct or remove it"


def _uses(layer: Layer, settings: TableSettings, facts: TableFacts) -> Iterator[tuple[_Use, _Test]]:
    def use(key: str, value: Any, test: Callable[..., bool]) -> tuple[_Use, _Test]:
        shown = ", ".join(value) if isinstance(value, list) else str(value)
        place = "" if key == "rule" else layer.name  # a rule may be repeated in a layer that has no table for it
        return _Use(place, key, shown), lambda: test(settings, facts, key, value)

    keys = layer.keys
    for key in _BY_MODE:
        if keys.get(key):
            yield use(key, keys[key], _mode_takes)
    if not facts.is_inspected:
        return
    for name in layer.ruled_columns:
        if name in settings.optional_columns and name not in settings.may_be_missing:
            yield use("rule", name, _rule_applies)
        else:  # the author allows it to be missing, or the entry names it too and its own load checks it
            yield use("rule", name, lambda *_: True)
    if keys.get("replication_key") not in (None, "xmin"):
        yield use("replication_key", [keys["replication_key"]], _has_columns)
    if keys.get("keys"):
        yield use("keys", keys["keys"], _has_columns)
    if keys.get("retention") and keys["retention"].column:
        yield use("retention", keys["retention"].column, _has_retention_column)


def _mode_takes(settings: TableSettings, facts: TableFacts, key: str, value: Any) -> bool:
    if key in settings.given_by or value in ("incremental", "keep"):
        return True
    if key == "replication_method":
        return settings.is_own("replication_key")
    return value == "hard" and mode_class(settings.block) is Replace


def _rule_applies(settings: TableSettings, facts: TableFacts, key: str, name: str) -> bool:
    rules = column_rules(settings.block)
    names = spellings(name, renames_in(settings.layers))
    return bool(rules.covered(names, facts.column_names()) or rules.covered(names, facts.earlier_column_names()))


def _has_columns(settings: TableSettings, facts: TableFacts, key: str, names: Sequence[str]) -> bool:
    if (schema := facts.schema()) is None:
        return True
    if all(source_column(settings.block, schema, name) for name in names):
        return True
    rules = column_rules(settings.block)
    return all(rules.find(name, facts.earlier_column_names()) for name in names)


def _has_retention_column(settings: TableSettings, facts: TableFacts, key: str, column: str) -> bool:
    schema = facts.schema()
    if schema is None or settings.block.transform:  # only a load shows its columns
        return True
    return will_have_column(settings.block, schema, facts, column)
