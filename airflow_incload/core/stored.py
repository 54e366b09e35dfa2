"""The JSON form of everything that outlives a process: ledger entries, Variables and staged batches."""

from __future__ import annotations

import json
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from airflow_incload.core.errors import RefusedError
from airflow_incload.core.migrations import converted

FORMAT = 3
T = TypeVar("T")


def in_utc(moment: datetime) -> datetime:
    """The same instant as a plain datetime in UTC. One without a zone is taken as UTC."""
    if moment.tzinfo:
        moment = moment.astimezone(UTC)
    return datetime.combine(moment.date(), moment.time(), UTC)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "boolean": lambda text: text == "True",
    "integer": int,
    "float": float,
    "decimal": Decimal,
    "text": str,
    "binary": bytes.fromhex,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "timestamp": datetime.fromisoformat,
    "timestamptz": lambda text: in_utc(datetime.fromisoformat(text)),
}
_TAGS = {bool: "boolean", int: "integer", float: "float", Decimal: "decimal", date: "date", time: "time"}


def tag(value: Any) -> dict[str, str] | None:
    """A value as text with the name of its type, because JSON and XCom round decimals and refuse timestamps."""
    if value is None:
        return None
    if isinstance(value, datetime):
        return {"type": "timestamptz" if value.tzinfo else "timestamp", "value": value.isoformat()}
    if isinstance(value, bytes):
        return {"type": "binary", "value": value.hex()}
    return {"type": _TAGS.get(type(value), "text"), "value": str(value)}


def untag(tagged: Any) -> Any:
    if tagged is None:
        return None
    try:
        return None if tagged["value"] is None else _PARSERS[tagged["type"]](str(tagged["value"]))
    except (KeyError, TypeError, ValueError, ArithmeticError):
        raise ValueError(f"{json.dumps(tagged)} is not a value of that type") from None


Value = Annotated[Any, PlainSerializer(tag), PlainValidator(untag)]
"""A single cell, such as a watermark, in a stored dataclass."""


@cache
def _adapter(cls: type) -> TypeAdapter[Any]:
    return TypeAdapter(cls)


def dump(record: Any, indent: int | None = None) -> str:
    cls: type = type(record)
    return json.dumps({"format": FORMAT, **_adapter(cls).dump_python(record, mode="json")}, indent=indent)


def parse(cls: type[T], text: str | bytes) -> T:
    """Read what ``dump`` wrote. Raises ValueError for anything else."""
    fields = json.loads(text)
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    found = fields.pop("format", FORMAT)
    check_format(found)
    fields = converted(cls.__name__, fields, found)
    record: T = _adapter(cls).validate_python(fields)  # type: ignore[arg-type]
    return record


def check_format(found: object) -> None:
    if found not in range(1, FORMAT + 1):
        raise RefusedError(
            f"Found stored data in format {found}, but this release reads formats up to {FORMAT}. "
            "Upgrade airflow-incload on this machine."
        )
