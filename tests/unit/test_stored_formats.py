"""The JSON form of stored values. Whatever a release stored must open in every later one."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

from airflow_incload.core import stored
from airflow_incload.core.errors import RefusedError
from airflow_incload.core.watermark import Checkpoint

VALUES = [
    True,
    2**64,
    0.1,
    Decimal("1.10"),
    "007",
    b"\0",
    date(2024, 3, 1),
    time(1, 2, 3, 4),
    datetime(2024, 3, 1, 0, 0, 0, 1),
    datetime(2024, 3, 1, tzinfo=UTC),
    None,
]


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_a_value_comes_back_as_it_was(value):
    assert repr(stored.parse(Checkpoint, stored.dump(Checkpoint(value, "load"))).watermark) == repr(value)


def test_the_variable():
    assert json.loads(stored.dump(Checkpoint(Decimal("1.10"), "abc", "amount"))) == {
        "format": 2,
        "watermark": {"type": "decimal", "value": "1.10"},
        "load_id": "abc",
        "cursor": "amount",
        "held": None,
    }


def test_a_later_format_is_refused_rather_than_misread():
    with pytest.raises(RefusedError, match="Upgrade airflow-incload"):
        stored.parse(Checkpoint, '{"format": 3, "watermark": null, "load_id": "abc"}')
