"""What MySQL's json type would alter or refuse in a document. MariaDB keeps documents as text."""

from __future__ import annotations

import json
from decimal import Decimal
from typing import Any

_DEEPEST = 100


def is_kept(text: str) -> bool:
    try:
        document = json.loads(
            text, parse_int=_integer, parse_float=_double, parse_constant=_no_constant, object_pairs_hook=_members
        )
        if "\\ud" in text or "\\uD" in text:
            json.dumps(document, ensure_ascii=False).encode()  # fails on half of a surrogate pair
        return text.count("[") + text.count("{") <= _DEEPEST or _depth(document) <= _DEEPEST
    except (ValueError, OverflowError, RecursionError):
        return False


def _integer(text: str) -> None:
    if not -(2**63) <= int(text) < 2**64:
        _double(text)


def _double(text: str) -> None:
    is_short = len(text) <= 15 and "e" not in text and "E" not in text
    if not is_short and Decimal(repr(_as_parsed(text.lstrip("-").lower()))) != Decimal(text).copy_abs():
        raise ValueError("the number would be rounded")


def _as_parsed(number: str) -> float:
    """MySQL's parser, RapidJSON at normal precision, rounds more than once. It misses one in ten 17-digit doubles."""
    mantissa, _, exponent = number.partition("e")
    whole, _, fraction = mantissa.partition(".")
    value: float = 0
    for digit in map(int, whole):
        if value * 10 + digit >= 2**64:
            value = float(value)
        value = value * 10 + digit
    power = int(exponent or 0)
    significant = len(whole) - 1
    for digit in map(int, fraction):
        if value >= 2**53:
            if significant >= 17:
                break
            value = float(value)
        value = value * 10 + digit
        power -= 1
        if value:
            significant += 1
    if power < -308:
        value = float(value) / 1e308
        power += 308
    if power >= 0:
        return float(value) * float(f"1e{power}")
    return float(value) / float(f"1e{-power}")


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a repeated name would lose a value")
    return members


def _depth(document: Any) -> int:
    if not isinstance(document, dict | list):
        return 0
    children = document.values() if isinstance(document, dict) else document
    return 1 + max(map(_depth, children), default=0)
