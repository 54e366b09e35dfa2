"""No load passes a change that it has not read: the read was cut short, or the binlog never had the change."""

from contextlib import contextmanager
from itertools import islice

import pytest

from airflow_incload.core.errors import TransientError
from airflow_incload.engines.mysql.log import changelog
from tests.log.test_mysql import CHANGES, EXPECTED
from tests.support.harness import counts


@pytest.fixture(params=["mysql"])
def engine(request):
    return request.param


def disturb(monkeypatch, name, through):
    """Pass the events of each dump through a function."""
    dump = getattr(changelog, name)

    @contextmanager
    def disturbed(*arguments):
        with dump(*arguments) as events:
            yield through(events)

    monkeypatch.setattr(changelog, name, disturbed)


def test_a_sender_that_is_killed_in_mid_read(shop, load, monkeypatch):
    load()
    # More than the sockets hold, so that the server cannot have sent the changes yet.
    filler = ["insert into filler values (repeat('x', 1000000))"] * 30
    shop.sql("create table filler (body longblob)", *filler, *CHANGES)

    def killing(events):
        yield next(events)
        for (sender,) in shop.sql("select max(id) from information_schema.processlist where command = 'Binlog Dump'"):
            shop.sql(f"kill query {sender}")
        yield from events

    with monkeypatch.context() as patch:
        disturb(patch, "dump", killing)
        with pytest.raises(TransientError):
            load()
    assert counts(load()) == EXPECTED


def test_a_read_that_ends_after_any_event(shop, load, monkeypatch):
    load()
    shop.sql(*CHANGES[:2], "flush binary logs", *CHANGES[2:])
    for sent in range(100):
        with monkeypatch.context() as patch:
            disturb(patch, "dump", lambda events, sent=sent: islice(events, sent))
            try:
                result = load()
                break
            except TransientError as error:
                assert "stopped sending its binlog" in str(error)
    assert sent > 15
    assert counts(result) == EXPECTED
