"""Masks and excludes the fields inside JSON values, before those values reach a checksum or a temporary file."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa

from airflow_incload.core.masking import hash_of
from airflow_incload.core.naming import is_pattern
from airflow_incload.core.registry import MASK
from airflow_incload.core.schema import Kind
from airflow_incload.core.values import each
from airflow_incload.sources.cells import Digits, from_json, to_json
from airflow_incload.sources.column_rules import paths
from airflow_incload.sources.column_rules.rules import ColumnRules

_MOST_PATHS = 20
"""How many paths are recorded for one rule in one column. An object's keys may be data, so they have no limit."""


@dataclass(frozen=True)
class _Verdict:
    rule: str
    mask: str | None = None
    """None leaves the field out."""


class InnerRules:
    def __init__(self, rules: ColumnRules, key: bytes) -> None:
        self.rules = rules
        self._key = key
        self.found: dict[str, tuple[str, str]] = {}
        """For each hidden field's path, the path of the column that contains it and the rule that hides it."""
        self._counts: Counter[tuple[str, str]] = Counter()
        self._changes = 0
        self._verdict = lru_cache(maxsize=2**14)(self._find_verdict)

    def applied(self, place: str, documents: pa.Array) -> pa.Array:
        """The JSON values of the column at this path, with the hidden fields inside them masked or removed."""
        if not self.rules.hidden or self.rules.hides(place):  # a rule already hides the whole column
            return documents
        return each(documents, lambda text: self._document(place, text), pa.string())

    def _document(self, column: str, text: str) -> str:
        changes = self._changes
        try:
            value = self._walk(from_json(text), column, column)
        except (ValueError, RecursionError):  # text that was declared as JSON, and that the target will reject
            return MASK
        return text if changes == self._changes else to_json(value)

    def _walk(self, value: Any, place: str, column: str) -> Any:
        if isinstance(value, list):
            return [self._walk(item, place, column) for item in value]
        if not isinstance(value, dict):
            return value
        kept = {}
        for name, item in value.items():
            path = f"{place}.{name}"
            verdict = self._verdict(path)
            if verdict is None:
                kept[name] = self._walk(item, path, column)
                continue
            self._record_hidden(path, column, verdict.rule)
            if verdict.mask:
                kept[name] = self._masked(item, verdict.mask)
        return kept

    def _find_verdict(self, path: str) -> _Verdict | None:
        rules = self.rules
        for rule in rules.exclude_columns:
            if paths.covers(rule, path, rules.separator):
                return _Verdict(rule)
        for rule in sorted(rules.mask, key=is_pattern):
            if paths.covers(rule, path, rules.separator):
                return _Verdict(rule, rules.mask[rule])
        rule_of_namesake = rules.rule_of_namesake(path)
        return _Verdict(rule_of_namesake) if rule_of_namesake else None

    def _record_hidden(self, path: str, column: str, rule: str) -> None:
        self._changes += 1
        if path in self.found:
            return
        if (column, rule) not in self._counts:
            earlier = self.rules.earlier
            known = [other for other in (*earlier.seen, *earlier.held) if other.startswith(f"{column}.")]
            same_rule = [other for other in known if self._verdict(other) == self._verdict(path)]
            self.found |= dict.fromkeys(same_rule, (column, rule))
            self._counts[column, rule] = len(same_rule)
        if path not in self.found and self._counts[column, rule] < _MOST_PATHS:
            self._counts[column, rule] += 1
            self.found[path] = column, rule

    def _masked(self, value: Any, mask: str) -> str | None:
        """A value gets the hash that it would get in a column of its own."""
        if value is None:
            return None
        if mask == "redact":
            return MASK
        if isinstance(value, Digits | float):
            return hash_of(str(value), Kind.DECIMAL, self._key)
        if isinstance(value, str):
            return hash_of(value, Kind.TEXT, self._key)
        return hash_of(to_json(value), Kind.BOOLEAN if isinstance(value, bool) else Kind.JSON, self._key)
