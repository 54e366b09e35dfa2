"""Converts and masks a column's values."""

from __future__ import annotations

import hmac
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

from airflow_incload.core import money
from airflow_incload.core.lazy import pa, pc
from airflow_incload.core.registry import MASK
from airflow_incload.core.schema import TEXT, Column, ColumnType, Kind
from airflow_incload.core.treatments import Treatment
from airflow_incload.core.values import array_to_text, as_text, convert_or_null, each

_MASKED = {"hash": ColumnType(Kind.TEXT, 64), "redact": TEXT}
_PADDED = re.compile(r"(n?char|character|bpchar)(\(|$)", re.IGNORECASE)


def key_fingerprint(key: bytes) -> str:
    """A fingerprint of the mask key. The ledger stores this, and never the key itself."""
    return hmac.digest(key, b"\0fingerprint", "sha256").hex()[:16] if key else ""


def treated_column(column: Column, treatment: Treatment, converts: bool) -> Column:
    """The column after the rules. ``converts`` is False if the source already read it as the declared type."""
    type_ = column.type
    if treatment.mask:
        type_ = _MASKED[treatment.mask]
    elif converts and treatment.type:
        type_ = treatment.type
    return replace(column, name=treatment.name or "", type=type_)


def treated(array: pa.Array, type_: ColumnType, treatment: Treatment, converts: bool, key: bytes) -> pa.Array:
    if treatment.mask == "redact":
        return pc.if_else(array.is_valid(), MASK, pa.scalar(None, pa.string()))
    if converts and treatment.type:
        array = _converted(array, type_, treatment.type)
        type_ = treatment.type
    return _hashed(array, type_, key) if treatment.mask else array


def _converted(array: pa.Array, source: ColumnType, wanted: ColumnType) -> pa.Array:
    """Convert to the declared type. A value that the conversion would change stays text, for the target to reject."""
    if wanted.kind is Kind.TEXT:
        return array_to_text(array)
    if source.amount:
        array = money.as_number(array, source.scale or 0)
    converted = convert_or_null(array, wanted)
    is_whole = converted.null_count == array.null_count
    return converted if is_whole else pc.coalesce(as_text(converted), array_to_text(array))


def _hashed(array: pa.Array, type_: ColumnType, key: bytes) -> pa.Array:
    """Hash the normalised text of each value. Stored hashes depend on that text, so its form must never change."""
    keyed = hmac.new(key, digestmod="sha256")

    def digest(value: bytes) -> str:
        hasher = keyed.copy()
        hasher.update(value)
        return hasher.hexdigest()

    if not pa.types.is_binary(array.type):
        normalise = str.rstrip if _PADDED.match(type_.native) else _NORMALISERS.get(type_.kind)
        text = as_text(array)
        if normalise:
            text = each(text, normalise, pa.string())
        array = text.cast(pa.binary())
    return each(array, digest, pa.string())


def hash_of(text: str, kind: Kind, key: bytes) -> str:
    """The hash that one value would have in a column of that kind."""
    normalised = _NORMALISERS[kind](text) if kind in _NORMALISERS else text
    return hmac.digest(key, normalised.encode(), "sha256").hex()


def _number(text: str) -> str:
    with suppress(ArithmeticError):
        if not (number := Decimal(text)):
            return "0"
        # 1e999999999 would be written out as a billion digits
        if abs(number.adjusted()) < 1000:
            text = format(number, "f")
            return text.rstrip("0").rstrip(".") if "." in text else text
    return text


def _moment(text: str) -> str:
    text = text.removesuffix("+00:00").removesuffix("Z").replace("T", " ")
    if "." in text:
        text = text.rstrip("0").rstrip(".")
    return text.removesuffix(" 00:00:00")


def _document(text: str) -> str:
    with suppress(ValueError, RecursionError):
        return json.dumps(json.loads(text), sort_keys=True, separators=(",", ":"))
    return text


_NORMALISERS: dict[Kind, Callable[[str], str]] = {
    Kind.BOOLEAN: lambda text: {"true": "1", "false": "0"}.get(text, text),
    Kind.FLOAT: _number,
    Kind.DECIMAL: _number,
    Kind.TIME: _moment,
    Kind.TIMESTAMP: _moment,
    Kind.TIMESTAMPTZ: _moment,
    Kind.UUID: str.lower,
    Kind.JSON: _document,
}
