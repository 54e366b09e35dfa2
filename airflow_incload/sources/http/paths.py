"""Dotted paths into JSON, such as ``meta.next`` or ``data.-1.id``."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

MISSING: Any = object()


def dig(value: Any, path: str) -> Any:
    """A name may have dots of its own, as ``@odata.nextLink`` has."""
    if isinstance(value, dict) and path in value:
        return value[path]
    step, _, rest = path.partition(".")
    if isinstance(value, list) and re.fullmatch(r"-?\d+", step) and -len(value) <= int(step) < len(value):
        value = value[int(step)]
    elif isinstance(value, dict) and step in value:
        value = value[step]
    else:
        return MISSING
    return dig(value, rest) if rest and value is not None else value


def planted(into: Any, path: str, value: Any) -> dict[str, Any]:
    """A copy of an object, with the value at that path."""
    into = into if isinstance(into, dict) else {}
    step, _, rest = path.partition(".")
    return {**into, step: planted(into.get(step), rest, value) if rest else value}


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every path that leads through objects alone, and what is at its end."""
    if not isinstance(value, dict):
        yield path, value
        return
    for name, item in value.items():
        yield from leaves(item, f"{path}.{name}" if path else name)
