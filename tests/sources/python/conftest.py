import pytest

from airflow_incload import PythonSource


class Feed:
    """Gives what a test has put into ``items``, and notes what it was asked for."""

    def __init__(self):
        self.items, self.asked = [], []

    def __call__(self, since):
        self.asked.append(since)
        yield from self.items

    def source(self, *items, cursor="at", **options):
        self.items = items
        return PythonSource(function=self, name="feed", cursor=cursor, **options)


@pytest.fixture
def feed():
    return Feed()


@pytest.fixture
def target(warehouse):
    return warehouse.target(keys=["id"])
