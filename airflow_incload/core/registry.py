"""Every source, target and engine by its type name, and the JSON form in which sources and targets are stored."""

from __future__ import annotations

import importlib
import inspect
import math
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal, TypeAlias

from airflow_incload.core.errors import ConfigError

Category = Literal["source", "target", "engine"]

# Import paths rather than classes, so that each is imported on first use.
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
}
_NAMES = {path: name for paths in TYPES.values() for name, path in paths.items()}

Declaration: TypeAlias = dict[str, Any]
"""A source or a target as JSON: ``{"type": "sql", "arguments": {"conn_id": "shop", "table": "orders"}}``."""

MASK = "***"
"""Stands for whatever is left out of a declaration, such as a credential. Airflow masks with the same text."""


def lookup(kind: Category, name: str) -> type[Any]:
    """The class that has this type name."""
    if name not in TYPES[kind]:
        raise ConfigError(f"There is no {kind} of type {name!r}. Choose one of: {', '.join(TYPES[kind])}.")
    found: type[Any] = load(TYPES[kind][name])
    return found


def load(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def arguments_of(connector: object) -> dict[str, Any]:
    """The connector's arguments that differ from their defaults, credentials included.

    Arguments that an author's subclass adds are left out, since there is no way to tell which of them are secret.
    """
    listed = next((cls for cls in type(connector).__mro__ if _name_of(cls)), None)
    parameters = inspect.signature(listed).parameters if listed else {}
    return {
        name: value
        for name, value in vars(connector).items()
        if name in parameters and not _is_default(value, parameters[name].default)
    }


def declare(connector: object, arguments: Mapping[str, Any]) -> Declaration:
    """An author's own class gets a type name that ``rebuild`` refuses, even if it extends a listed one."""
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
    return _NAMES.get(f"{cls.__module__}.{cls.__qualname__}")


def _is_default(value: Any, default: Any) -> bool:
    """An empty list or dict counts as the default, since constructors turn None into one."""
    return not value if isinstance(value, list | dict) else bool(value == default)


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
