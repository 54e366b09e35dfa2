"""Dotted paths into JSON, such as ``meta.next``, ``data.-1.id``, ``edges.*.node`` or ``links.rel=next.href``."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

MISSING: Any = object()


def value_at(value: Any, path: str) -> Any:
    """The value at a path, or ``MISSING``. A field's name may itself contain dots, as ``@odata.nextLink`` does."""
    if isinstance(value, dict) and path in value:
        return value[path]
    step, _, rest = path.partition(".")
    if isinstance(value, list) and step == "*":
        found = [value_at(item, rest) if rest and item is not None else item for item in value]
        return MISSING if any(item is MISSING for item in found) else found
    value = _item(value, step) if isinstance(value, list) else _field(value, step)
    return value_at(value, rest) if rest and value is not None else value


def _field(value: Any, name: str) -> Any:
    return value.get(name, MISSING) if isinstance(value, dict) else MISSING


def _item(items: list[Any], step: str) -> Any:
    if re.fullmatch(r"-?\d+", step):
        return items[int(step)] if -len(items) <= int(step) < len(items) else MISSING
    name, _, wanted = step.partition("=")
    return next((item for item in items if _field(item, name) == wanted), MISSING)


def with_value_at(into: Any, path: str, value: Any) -> dict[str, Any]:
    """A copy of the object in which the path leads to the value."""
    into = into if isinstance(into, dict) else {}
    step, _, rest = path.partition(".")
    return {**into, step: with_value_at(into.get(step), rest, value) if rest else value}


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The path and value of each field that is not itself an object. Lists are not entered."""
    if not isinstance(value, dict):
        yield path, value
        return
    for name, item in value.items():
        yield from leaves(item, f"{path}.{name}" if path else name)
