import pytest

from airflow_incload.core.errors import DataError, described, headline_of
from airflow_incload.engines.postgres.log.stream import StuckSlotError
from airflow_incload.sources.cells import TooDeepError


@pytest.mark.parametrize(
    ("error", "headline"),
    [
        (DataError("x"), "Some rows could not be loaded."),
        (TooDeepError(), "Some rows could not be loaded."),
        (StuckSlotError("x"), "A connection was lost, or a lock was not granted."),
        (KeyError("x"), "The task failed."),
    ],
)
def test_an_error_has_the_headline_of_its_kind(error, headline):
    assert headline_of(described(error)["class"]) == headline


def test_another_packages_message_is_left_out():
    assert described(OSError("password=hunter2")) == {"error": "OSError", "class": "OSError"}
