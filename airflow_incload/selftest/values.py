"""The cases for types. An ordinary value must arrive exactly. An edge value must arrive exactly or be rejected."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from airflow_incload.selftest.trial import Trial, WrongResultError, expect_equal


@dataclass(frozen=True)
class Samples:
    """A column of the source. Its values are in DuckDB's text form, each with what a reader must get."""

    name: str
    type: str
    ordinary: dict[str, Any]
    edges: dict[str, Any]


@dataclass(frozen=True)
class _Value:
    column: str
    text: str
    expected: Any
    may_be_rejected: bool

    def __str__(self) -> str:
        return f"{self.column} {_short(self.text)}"


_DIGITS = "12345678901234567890.123456789012345678"
_LONG_TEXT = "é" * 70_000
_AWKWARD_TEXT = 'it\'s "x", \\N; -- %s ? :a {b}\t\r\n'

NUMBERS = [
    Samples("flag", "BOOLEAN", {"true": True, "false": False}, {}),
    Samples("small", "SMALLINT", {"-32768": -32768, "32767": 32767}, {}),
    Samples("big", "BIGINT", {"9007199254740993": 2**53 + 1}, {str(-(2**63)): -(2**63), str(2**63 - 1): 2**63 - 1}),
    Samples("huge", "UBIGINT", {"1": 1}, {str(2**64 - 1): 2**64 - 1}),
    Samples("single", "FLOAT", {"1.5": 1.5}, {"16777215": 16777215.0}),
    Samples(
        "ratio",
        "DOUBLE",
        {"0.1": 0.1, "0.30000000000000004": 0.30000000000000004},
        {"1.7976931348623157e308": 1.7976931348623157e308, "5e-324": 5e-324, "nan": math.nan, "-inf": -math.inf},
    ),
    Samples("price", "DECIMAL(12,2)", {"-0.01": Decimal("-0.01"), "9999999999.99": Decimal("9999999999.99")}, {}),
    Samples("long_price", "DECIMAL(38,18)", {"1.5": Decimal("1.5")}, {_DIGITS: Decimal(_DIGITS)}),
]
TEXTS = [
    Samples(
        "words",
        "TEXT",
        {text: text for text in ("NULL", " padded ", "Ünï 日本語 🙂", _AWKWARD_TEXT)},
        {text: text for text in ("", "a\0b", _LONG_TEXT)},
    ),
    Samples("label", "ENUM('sad', 'glad')", {"glad": "glad"}, {}),
    Samples("bytes", "BLOB", {r"\x00\xFF\x27": b"\x00\xff'"}, {"": b""}),
]
TIMES = [
    Samples(
        "on_day",
        "DATE",
        {"2024-02-29": date(2024, 2, 29)},
        {"0001-01-01": date(1, 1, 1), "1582-10-10": date(1582, 10, 10), "9999-12-31": date(9999, 12, 31)},
    ),
    Samples("at_time", "TIME", {"00:00:00": time(0)}, {"23:59:59.999999": time(23, 59, 59, 999999)}),
    Samples(
        "local_at",
        "TIMESTAMP",
        {"2024-03-31 02:30:00": datetime(2024, 3, 31, 2, 30)},  # a time that clocks in Europe skipped
        {
            "1969-12-31 23:59:59.999999": datetime(1969, 12, 31, 23, 59, 59, 999999),
            "0001-01-01 00:00:00": datetime(1, 1, 1),
            "9999-12-31 23:59:59.999999": datetime(9999, 12, 31, 23, 59, 59, 999999),
        },
    ),
    Samples(
        "zoned_at",
        "TIMESTAMPTZ",
        {"2024-03-01 10:00:00+05:30": datetime(2024, 3, 1, 4, 30, tzinfo=UTC)},
        {"2038-01-19 03:14:08.000001+00": datetime(2038, 1, 19, 3, 14, 8, 1, tzinfo=UTC)},
    ),
    Samples("nano_at", "TIMESTAMP_NS", {}, {"2024-03-01 10:00:00.123456789": "2024-03-01 10:00:00.123456789"}),
]
_UUID = "0a1b2c3d-4e5f-4a6b-8c7d-9e0f1a2b3c4d"
OTHERS = [
    Samples("token", "UUID", {_UUID: UUID(_UUID)}, {}),
    Samples(
        "document",
        "JSON",
        {'{"a": [1, null, "é"], "b": {"c": true}}': {"a": [1, None, "é"], "b": {"c": True}}},
        {'{"n": 123456789012345678901234567890}': {"n": 123456789012345678901234567890}, "{}": {}},
    ),
    Samples("numbers", "INTEGER[]", {"[1, 2]": [1, 2]}, {"[]": [], "[1, NULL]": [1, None]}),
    Samples("span", "INTERVAL", {"1 day 02:00:00": "1 day 02:00:00"}, {}),
]


def arrive_exactly(columns: Sequence[Samples], trial: Trial) -> None:
    """Each value has a row of its own, and is loaded twice: a first load and a later one take different paths."""
    values = [
        _Value(column.name, text, expected, may_be_rejected=text in column.edges)
        for column in columns
        for text, expected in (column.ordinary | column.edges).items()
    ]
    trial.create(", ".join(f"{column.name} {column.type}" for column in columns))
    sent: dict[int, _Value] = {}
    rejected = 0
    for day in (1, 2):
        for id_, value in enumerate(values, start=1000 * day):
            insert = f"INSERT INTO {{table}} (id, {value.column}, changed) VALUES (?, ?, ?)"
            trial.sql(insert, id_, value.text, datetime(2024, 3, day, 0, 0, id_ % 1000))
            sent[id_] = value
        trial.sql("INSERT INTO {table} (id, changed) VALUES (?, ?)", day, datetime(2024, 3, day, 1))
        rejected += trial.load(max_rejects=len(sent)).rejected

    records = trial.records()
    arrived = {record["id"]: record for record in records}
    expect_equal("the count of rows, against that of their keys", len(records), len(arrived))
    problems = []
    for id_, value in sent.items():
        problems += _problems(value, arrived.get(id_), columns)
    if problems:
        raise WrongResultError("; ".join(dict.fromkeys(problems)))
    missing = [str(value) for id_, value in sent.items() if id_ not in arrived]
    expect_equal("the count of missing rows, against that of rejected ones", len(missing), rejected)
    if missing:
        trial.notes.append(f"rejects {', '.join(dict.fromkeys(missing))}")


def _problems(value: _Value, record: dict[str, Any] | None, columns: Sequence[Samples]) -> list[str]:
    if record is None:
        return [] if value.may_be_rejected else [f"{value} did not arrive"]
    problems = []
    for name in (column.name for column in columns):
        found = record.get(name)
        if name != value.column and found is not None:
            problems.append(f"{name} NULL arrived as {_short(found)}")
        if name == value.column and not is_exactly(value.expected, found):
            problems.append(f"{value} arrived as {_short(found)}")
    return problems


def is_exactly(expected: Any, found: Any) -> bool:
    """Whether a value arrived unchanged.

    A target that lacks the type may store the value as text, a boolean as a number, and an instant in UTC.
    """
    if found is None:
        return False
    try:
        found = _as_type_of(expected, found)
    except (ValueError, TypeError, ArithmeticError):
        return False
    if isinstance(expected, float) and math.isnan(expected):
        return math.isnan(found)
    return bool(found == expected)


def _as_type_of(expected: Any, found: Any) -> Any:
    match expected:
        case bool() | bytes():
            return found
        case int() | Decimal():
            return Decimal(str(found))
        case float():
            return float(found)
        case datetime():
            moment = datetime.fromisoformat(str(found))
            return moment.replace(tzinfo=moment.tzinfo or expected.tzinfo)
        case date() | time():
            return type(expected).fromisoformat(str(found))
        case UUID():
            return UUID(bytes=found) if isinstance(found, bytes) else UUID(str(found))
        case dict() | list() if isinstance(found, str):
            return json.loads(found.replace("NULL", "null"))
        case str() if isinstance(found, datetime):  # Python's own times have no nanoseconds
            return str(found)
    return found


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 50 else f"{text[:40]}... ({len(str(value)):,} characters)"
