"""Records that omit fields, and their rejects."""

import pytest

from airflow_incload.core.errors import DataError
from airflow_incload.jobs.repair import replay_rejects


@pytest.fixture
def source(feed):
    return lambda *records: feed.source(*records, cursor="seq")


@pytest.fixture(autouse=True)
def stored(jobs, source, warehouse, target):
    warehouse.sql("create table orders (id bigint primary key, seq bigint, name text not null, size smallint)")
    jobs.load(source({"id": 1, "seq": 1, "name": "first", "size": 1}), target)


def correct_and_replay(jobs, warehouse, target, stream):
    if "_incload_rejects" in warehouse.tables():
        warehouse.sql("update _incload_rejects set record = replace(record, 'huge', '7')")
    replay_rejects(jobs.run(), target, stream)
    return warehouse.rows("orders", "id, name, size")


def test_a_stored_row_keeps_a_required_value_that_a_record_omits(jobs, source, warehouse, target):
    jobs.load(source({"id": 1, "seq": 2, "size": 2}, {"id": 2, "seq": 2, "name": "second"}), target)
    assert warehouse.rows("orders", "id, name, size") == [(1, "first", 2), (2, "second", None)]
    with pytest.raises(DataError, match="column name: NULL is not allowed"):
        jobs.load(source({"id": 3, "seq": 3}), target)


def test_a_replay_leaves_the_fields_that_its_record_omitted(jobs, source, warehouse, target):
    result = jobs.load(source({"id": 1, "seq": 2, "size": "huge"}), target, max_rejects=1)
    assert correct_and_replay(jobs, warehouse, target, result.state.stream) == [(1, "first", 7)]


def test_a_replay_puts_no_record_over_a_later_one_of_its_batch(jobs, source, warehouse, target):
    records = [{"id": 1, "seq": 2, "name": name, "size": size} for name, size in (("old", "huge"), ("new", 3))]
    result = jobs.load(source(*records), target, max_rejects=1)
    assert correct_and_replay(jobs, warehouse, target, result.state.stream) == [(1, "new", 3)]
