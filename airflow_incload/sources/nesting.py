"""The ``child_tables`` option, and how its lists are found in a record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_incload.core.children import INDEX, ChildTable, within_name_limit
from airflow_incload.core.errors import ConfigError
from airflow_incload.sources.flatten import Flatten


def parse_child_tables(option: str | Sequence[str] | None) -> list[str]:
    listed = [option] if isinstance(option, str) else option or []
    if not isinstance(listed, list | tuple):
        raise ConfigError(f"child_tables is {option!r}. Give a list of fields, such as ['line_items'].")
    tables: dict[str, str] = {}
    for path in listed:
        if not (isinstance(path, str) and all(path.split("."))):
            raise ConfigError(f"child_tables has {path!r}. Give a field or a path, such as 'line_items.discounts'.")
        other = tables.setdefault(table_name_of(path).lower(), path)
        if other != path:
            raise ConfigError(f"child_tables has {other} and {path}, whose tables would have one name. Drop one.")
    return list(tables.values())


def table_name_of(path: str) -> str:
    return path.replace(".", "__")


@dataclass(frozen=True)
class ListField:
    """A list that becomes a child table."""

    path: str
    """The list's path from the top of the record."""
    name: str
    """The list's path within the record or the list item that contains it."""
    inside: tuple[ListField, ...]

    @property
    def index_column(self) -> str:
        """The name that this list's ``INDEX`` has in the tables of the lists inside it."""
        return within_name_limit(f"{INDEX}_{table_name_of(self.path).lower()}")


@dataclass(frozen=True, kw_only=True)
class Nesting:
    """What a source does with the objects and lists in its records."""

    child_tables: Sequence[str] = ()
    flatten: Flatten | None = None
    earlier: Sequence[ChildTable] = ()
    """The child tables of earlier loads."""
    mask_key: bytes = field(default=b"", repr=False)

    @property
    def lists(self) -> tuple[ListField, ...]:
        """The outermost lists."""
        return _lists_under("", self.child_tables)


def _lists_under(prefix: str, paths: Sequence[str]) -> tuple[ListField, ...]:
    below = [path for path in paths if path.startswith(prefix)]
    outermost = [path for path in below if not any(path.startswith(f"{other}.") for other in below)]
    return tuple(ListField(path, path.removeprefix(prefix), _lists_under(f"{path}.", below)) for path in outermost)


def lifted(record: dict[str, Any], lists: Sequence[ListField]) -> dict[str, Any]:
    """The record with each of these lists moved to its top level, under the list's ``name``.

    ``flatten`` leaves them unchanged there. The record is copied if it must change.
    """
    for wanted in lists:
        if type(record.get(wanted.name)) is list:
            continue
        head, *steps = wanted.name.split(".")
        if (name := field_named(wanted.name, record)) is not None:
            record = dict(record)
            record[wanted.name] = _as_list(record.pop(name))
        elif steps and (name := field_named(head, record)) is not None:
            rest, value = _without(record[name], steps, wanted)
            record = record | {name: rest, wanted.name: _as_list(value)}
    return record


def field_named(name: str, fields: Mapping[Any, Any]) -> Any:
    """The field of this name. Like a column, it may be in another letter case."""
    if name in fields:
        return name
    return next((field for field in fields if str(field).lower() == name.lower()), None)


def _without(value: Any, steps: Sequence[str], wanted: ListField) -> tuple[Any, Any]:
    """Remove the field at the path ``steps``. Returns the rest of the value, and the removed field's value."""
    if isinstance(value, list | tuple) and value:
        around = wanted.path.rsplit(".", len(steps))[0]
        raise ConfigError(
            f"child_tables has {wanted.path}, and {around} is a list itself. Add {around} to child_tables too; "
            "nothing was loaded."
        )
    name = field_named(steps[0], value) if isinstance(value, Mapping) else None
    if name is None:
        return value, None
    rest = dict(value)
    if len(steps) == 1:
        removed = rest.pop(name)
    else:
        rest[name], removed = _without(rest[name], steps[1:], wanted)
    return rest, removed


def _as_list(value: Any) -> list[Any]:
    """The value as a list.

    Some APIs give a single item without its list, and an empty list as null or an empty object.
    """
    if value is None or (isinstance(value, Mapping | str) and not value):
        return []
    is_sequence = isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))
    return list(value) if is_sequence else [value]
