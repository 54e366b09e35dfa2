"""Nested objects as columns: ``{"address": {"city": "Oslo"}}`` becomes ``{"address__city": "Oslo"}``."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

from airflow_incload.core.errors import ConfigError, DataError

FlattenOption: TypeAlias = bool | int | Mapping[str, Any] | None
MOST_LEVELS = 100
_SHORTENED_BYTES = 60
_MOST_BLANK_ROWS = 64

_Path: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class Flatten:
    """How many levels of objects become columns. Lists, and objects below that depth, stay JSON."""

    depth: int = MOST_LEVELS
    separator: str = "__"

    @classmethod
    def of(cls, option: FlattenOption) -> Flatten | None:
        """A source's ``flatten``: a depth, True for every level, or ``{"depth": 2, "separator": "_"}``."""
        if option is None or isinstance(option, bool):
            return cls() if option else None
        given = dict(option) if isinstance(option, Mapping) else {"depth": option}
        depth = given.pop("depth", cls.depth)
        separator = given.pop("separator", cls.separator)
        if given:
            raise ConfigError(f"flatten has no option {next(iter(given))}. It has: depth, separator.")
        if type(depth) is not int or not 0 <= depth <= MOST_LEVELS:
            raise ConfigError(f"flatten's depth is {depth!r}. Give a whole number up to {MOST_LEVELS}, or True.")
        if not (isinstance(separator, str) and separator):
            raise ConfigError(f"flatten's separator is {separator!r}. Give text, such as '__'.")
        return cls(depth, separator) if depth else None


class Flattener:
    """Flattens the records of one read.

    When a record has an object, the columns of any fields that the object lacks are set to NULL. Otherwise an upsert
    would keep their old values, as it does for omitted fields.

    :param known: The names of the columns that earlier reads gave.
    """

    def __init__(self, options: Flatten, known: Iterable[str] = ()) -> None:
        self.options = options
        self._known = dict.fromkeys(known)
        self._paths: dict[str, _Path] = {}
        self._nulls: dict[str, dict[str, None]] = {}
        """For each top-level field, a row in which all of its columns are NULL."""
        self._names: defaultdict[_Path, dict[str, str]] = defaultdict(dict)
        """For each object's path, the column of each of its fields."""
        self._blank_rows: dict[_Path, dict[str, None]] = {}
        """For each combination of top-level fields, a row in which all of their columns are NULL."""
        self._flat_fields: set[str] = set()
        """The top-level fields that give a single column of the same name."""

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        """A record that is flat already may be returned as it is."""
        if self._flat_fields.issuperset(record) and dict not in map(type, record.values()):
            return record
        row: dict[str, Any] = {}
        self._collect(record, (), row)
        return self._blank_row(tuple(record)) | row

    def all(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Flatten each record. If none contains an object, one quick check of them all is enough."""
        values = chain.from_iterable(map(dict.values, records))
        if self._flat_fields.issuperset(chain.from_iterable(records)) and dict not in set(map(type, values)):
            return records
        return list(map(self, records))

    def _collect(self, fields: dict[str, Any], path: _Path, row: dict[str, Any]) -> None:
        names = self._names[path]
        may_descend = len(path) < self.options.depth
        for field, value in fields.items():
            if may_descend and type(value) is dict:
                self._collect(value, (*path, field), row)
                continue
            if field not in names:
                names[field] = self._name((*path, field))
            row[names[field]] = value

    def _blank_row(self, fields: _Path) -> dict[str, None]:
        if fields not in self._blank_rows:
            if len(self._blank_rows) >= _MOST_BLANK_ROWS:
                self._blank_rows.clear()
            self._blank_rows[fields] = {name: None for field in fields for name in self._columns_of(field)}
            self._flat_fields.update(
                field for field in fields if field in self._names[()] and len(self._columns_of(field)) == 1
            )
        return self._blank_rows[fields]

    def _name(self, path: _Path) -> str:
        name = self.options.separator.join(path)
        if name not in self._paths:
            self._paths[name] = path
            self._blank_rows.clear()
            self._flat_fields.clear()
            for columns in self._nulls.values():  # a known column may have been put under another field by its name
                columns.pop(name, None)
            self._columns_of(path[0])[name] = None
        elif self._paths[name] != path:
            # A numbered name would depend on which records a read happens to have, and so change between runs.
            first, second = sorted(" > ".join(each) for each in (self._paths[name], path))
            other = "." if self.options.separator != "." else "__"
            raise DataError(
                f"flatten would put the fields '{first}' and '{second}' into one column, {name}. Choose another "
                f"separator, as in flatten={{'depth': {self.options.depth}, 'separator': '{other}'}}."
            )
        return name

    def _columns_of(self, field: str) -> dict[str, None]:
        if field not in self._nulls:
            prefix = field + self.options.separator
            under = (name for name in self._known if name == field or _begins(name, prefix))
            self._nulls[field] = dict.fromkeys(name for name in under if name not in self._paths)
        return self._nulls[field]


def _begins(column: str, prefix: str) -> bool:
    """Whether the column's name begins with the prefix, allowing for a long name that ``column_names`` shortened."""
    if len(column.encode()) >= _SHORTENED_BYTES and (shortened := re.fullmatch(r"(?s)(.*)_[0-9a-f]{6}", column)):
        start = shortened[1]
        return start.startswith(prefix.lstrip("_")[: len(start)])
    return column.startswith(prefix)
