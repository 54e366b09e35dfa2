"""Every source, target, engine and warehouse by name, and the JSON form in which sources and targets are stored.

A type name is one of ours, or else an installed entry point's. So a stored declaration cannot name any other class.
"""

from __future__ import annotations

import importlib
import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, Literal, TypeAlias, cast

from airflow_incload.core.entry_points import installed, installed_as, load_installed
from airflow_incload.core.errors import ConfigError

Category = Literal["source", "target", "engine", "warehouse"]

# Import paths rather than classes, so that each is imported on first use. A source or a target goes by its type name,
# and the package exports its class. An engine or a warehouse goes by its URL's scheme.
TYPES: dict[Category, dict[str, str]] = {
    "source": {
        "sql": "airflow_incload.sources.sql.source.SqlSource",
        "file": "airflow_incload.sources.files.source.FileSource",
        "http": "airflow_incload.sources.http.source.HttpSource",
        "python": "airflow_incload.sources.python.source.PythonSource",
    },
    "target": {
        "sql": "airflow_incload.targets.sql.target.SqlTarget",
        "delta": "airflow_incload.targets.delta.target.DeltaTarget",
        "iceberg": "airflow_incload.targets.iceberg.target.IcebergTarget",
    },
    "engine": {
        "postgresql": "airflow_incload.engines.postgres.engine.Postgres",
        "mysql": "airflow_incload.engines.mysql.engine.MySQL",
        "sqlite": "airflow_incload.engines.sqlite.engine.SQLite",
        "duckdb": "airflow_incload.engines.duckdb.engine.DuckDB",
        "portable": "airflow_incload.engines.portable.engine.Portable",
    },
    "warehouse": {
        "chdb": "airflow_incload.targets.clickhouse.warehouse.ClickHouse",
        "clickhouse": "airflow_incload.targets.clickhouse.warehouse.ClickHouse",
        "clickhousedb": "airflow_incload.targets.clickhouse.warehouse.ClickHouse",
        "snowflake": "airflow_incload.targets.snowflake.warehouse.Snowflake",
        "bigquery": "airflow_incload.targets.bigquery.warehouse.BigQuery",
    },
}
_NAMES = {path: name for paths in TYPES.values() for name, path in paths.items()}
_BASES = {"source": "airflow_incload.core.ports.Source", "target": "airflow_incload.core.destination.Target"}

Declaration: TypeAlias = dict[str, Any]
"""A source or a target as JSON: ``{"type": "sql", "arguments": {"conn_id": "shop", "table": "orders"}}``."""

MASK = "***"
"""Stands for whatever is left out of a declaration, such as a credential. Airflow masks with the same text."""


def lookup(kind: Category, name: str) -> type[Any]:
    """The class that has this type name."""
    if name in TYPES[kind]:
        found: type[Any] = load(TYPES[kind][name])
        return found
    if name in installed(kind):
        return load_installed(kind, name, load(_BASES[kind]))
    choices = ", ".join(dict.fromkeys([*TYPES[kind], *installed(kind)]))
    raise ConfigError(f"There is no {kind} of type {name!r}. Choose one of: {choices}, or install its package.")


def load(path: str) -> Any:
    """Import the object that has this dotted path."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def arguments_of(connector: object) -> dict[str, Any]:
    """The connector's arguments that differ from their defaults, credentials included.

    Arguments that an author's subclass adds are left out, since there is no way to tell which of them are secret.
    Those that another package's class adds are masked, unless they are templated or are flags. Our own classes mask
    their credentials themselves, in ``shown``.
    """
    listed = next((cls for cls in type(connector).__mro__ if _name_of(cls)), None)
    if listed is None:
        return {}
    parameters = parameters_of(listed)
    unknown = _unknown_parameters(listed)
    arguments = {}
    for name, value in vars(connector).items():
        if name in parameters and not _is_default(value, parameters[name].default):
            may_be_secret = name in unknown and not isinstance(value, bool)
            arguments[name] = MASK if may_be_secret else value
    return arguments


def parameters_of(cls: type) -> Mapping[str, inspect.Parameter]:
    """The parameters of the class's constructor, including those that it passes to a base class as ``**options``."""
    return _parameters_of(cls)


@cache
def _parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    by_name: dict[str, inspect.Parameter] = {}
    for owner in cls.__mro__[:-1]:
        if "__init__" not in vars(owner):
            continue
        _, *parameters = inspect.signature(vars(owner)["__init__"]).parameters.values()
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                by_name.setdefault(parameter.name, parameter)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return by_name


def _unknown_parameters(cls: type[Any]) -> set[str]:
    """The arguments that another package adds, and that Airflow does not show as templated fields anyway."""
    ours = next(base for base in cls.__mro__ if base.__module__.startswith("airflow_incload."))
    return parameters_of(cls).keys() - parameters_of(ours).keys() - set(cls.template_fields)


def declare(connector: object, arguments: Mapping[str, Any]) -> Declaration:
    """The connector as JSON.

    An author's own class gets a type name that ``rebuild`` refuses, even if it extends a listed one.
    """
    cls = type(connector)
    return {"type": _name_of(cls) or f"custom:{cls.__name__}", "arguments": _as_json(arguments)}


def rebuild(kind: Category, declaration: object) -> Any:
    """Build the source or target from its declaration. Raises ConfigError if that is not valid."""
    match declaration:
        case {"type": str(name), "arguments": dict(arguments)}:
            cls = lookup(kind, name)
            try:
                return cls(**arguments)
            except (AttributeError, TypeError, ValueError):
                raise ConfigError(f"The stored {kind} has arguments that {cls.__name__} does not take.") from None
    raise ConfigError(f"The stored {kind} has no type and arguments.")


def _name_of(cls: type) -> str | None:
    if cls.__module__.startswith("airflow_incload."):
        return _NAMES.get(f"{cls.__module__}.{cls.__qualname__}")
    for kind, name in installed_as(cls):
        with suppress(ConfigError):
            if lookup(cast("Category", kind), name) is cls:
                return name
    return None


def _is_default(value: Any, default: Any) -> bool:
    """An empty list or dict counts as the default, since constructors turn None into one."""
    if isinstance(value, list | dict):
        return not value
    return bool(value == default)


def _as_json(value: Any) -> Any:
    """A time or a duration becomes the text that an author may give in its place."""
    match value:
        case None | str() | int():
            return value
        case float():
            return value if math.isfinite(value) else str(value)
        case timedelta():
            return f"{value.total_seconds()}s"
        case Mapping():
            return {str(name): _as_json(item) for name, item in value.items()}
        case list() | tuple():
            return [_as_json(item) for item in value]
    # Python's default text holds an address, which would make a new version of the DAG at every parse.
    cls: Any = type(value)
    return MASK if cls.__str__ is object.__str__ else str(value)


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text
