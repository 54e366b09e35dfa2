import pytest

from airflow_incload.core.errors import ConfigError, DataError
from airflow_incload.sources.flatten import Flatten, Flattener

RECORD = {"id": 1, "a": {"b": {"c": 2}, "list": [{"d": 3}]}, "Region__c": "x"}


def flat(option, *records, known=()):
    return list(map(Flattener(Flatten.of(option), known), records))


@pytest.mark.parametrize(
    ("option", "nested"),
    [
        (1, {"a__b": {"c": 2}, "a__list": [{"d": 3}]}),
        (2, {"a__b__c": 2, "a__list": [{"d": 3}]}),
        (True, {"a__b__c": 2, "a__list": [{"d": 3}]}),
        ({"separator": "."}, {"a.b.c": 2, "a.list": [{"d": 3}]}),
    ],
)
def test_objects_become_columns_in_their_place(option, nested):
    [row] = flat(option, RECORD)
    assert list(row.items()) == [("id", 1), *nested.items(), ("Region__c", "x")]


@pytest.mark.parametrize("emptied", [None, {}, [], {"zip": "1"}])
def test_what_a_field_no_longer_has_is_cleared(emptied):
    assert flat(1, {"to": emptied}, known=["to__city"])[0]["to__city"] is None
    assert flat(1, {"to": {"city": "Oslo"}}, {"to": emptied})[1]["to__city"] is None


def test_an_omitted_field_stays_omitted():
    assert flat(1, {"id": 1}, known=["to__city"]) == [{"id": 1}]
    assert flat(1, {"a": 1, "a__c": 2}, {"a": 3}, known=["a", "a__c"])[1] == {"a": 3}


@pytest.mark.parametrize("records", [[{"a": {"b": 1}, "a__b": 2}], [{"a__b": 2}, {"a": {"b": 1}}]])
def test_two_fields_never_share_a_column(records):
    with pytest.raises(DataError, match=r"'a > b' and 'a__b' into one column.*'separator': '\.'"):
        flat(1, *records)
    assert {name for row in flat({"separator": "."}, *records) for name in row} == {"a.b", "a__b"}


@pytest.mark.parametrize("option", [None, False, 0])
def test_off(option):
    assert Flatten.of(option) is None


@pytest.mark.parametrize("option", [-1, "all", 1.5, {"levels": 1}, {"separator": ""}])
def test_bad_options(option):
    with pytest.raises(ConfigError, match="flatten"):
        Flatten.of(option)
