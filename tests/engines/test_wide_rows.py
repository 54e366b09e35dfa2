"""Chunks stay small in bytes, whatever the order of small and large rows."""

import json

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_incload import SqlSource, SqlTarget
from airflow_incload.core import chunks
from airflow_incload.core.batch import CHUNK_BYTES
from airflow_incload.core.errors import DataError, PermanentError
from airflow_incload.core.schema import BIGINT, TEXT, Column
from airflow_incload.engines.duckdb import sizes, slices
from airflow_incload.engines.duckdb.connection import DuckDBConnection
from airflow_incload.jobs import repair
from airflow_incload.jobs.extract import StreamConfig
from airflow_incload.jobs.staging import Staging
from airflow_incload.jobs.transform import transformed
from tests.support.harness import counts
from tests.support.lakes import DeltaDb

SMALL, LARGE, LENGTH = 600, 24, 10**6


def fill(db, small=SMALL, large=LARGE, length=LENGTH):
    """Small rows, then large ones, then a NULL."""
    db.sql(f"create table wide (id bigint primary key, body {'longtext' if db.engine == 'mysql' else 'text'})")
    db.sql(f"insert into wide values {', '.join(f'({n}, {str(n)!r})' for n in range(small))}")
    body = "printf('%.*c', {}, 'x')" if db.engine == "sqlite" else "repeat('x', {})"
    db.sql(f"insert into wide select id + {small}, {body.format(length)} from wide where id < {large}")
    db.sql(f"insert into wide values ({small + large}, null)")


def assert_bounded(pieces, rows=SMALL + LARGE + 1):
    pieces = list(pieces)
    assert max(piece.nbytes for piece in pieces) <= 2 * CHUNK_BYTES
    assert sorted(id_ for piece in pieces for id_ in piece["id"].to_pylist()) == list(range(rows))
    assert sum(piece.nbytes for piece in pieces) > LARGE * LENGTH


def test_a_read_of_large_rows_after_small_ones(jobs, shop):
    fill(shop)
    for source in (shop.source("wide"), shop.source(query="select * from wide")):
        with source.open(jobs.run()) as reader:
            assert_bounded(reader.read_all().chunks)


def test_a_drivers_rows_are_taken_no_further_than_the_chunk():
    rows = iter([*((n, None) for n in range(5000)), *((n, "x" * LENGTH) for n in range(100))])
    first = next(chunks.grouped(rows, [Column("id", BIGINT), Column("body", TEXT)]))
    assert (len(first), len(list(rows))) == (5004, 96)


@pytest.mark.parametrize("engine", ["sqlite"])
def test_staged_and_transformed_chunks(jobs, shop):
    fill(shop, SMALL + LARGE, 0)
    staging = Staging(jobs.run())
    batch = staging.batch(jobs.extract(shop.source("wide")))

    def inflate(frame):
        return frame.assign(body=["x" * LENGTH * (n > SMALL - 1) for n in frame["id"]])

    assert_bounded(pieces := list(transformed(jobs.run(), batch, inflate).chunks))
    assert_bounded(staging.chunks(staging.write(staging.new_folder(), [pa.concat_batches(pieces)])))


@pytest.mark.parametrize("engine", ["duckdb"])
@pytest.mark.parametrize("compression", ["uncompressed", "zstd"])
def test_duckdb_is_asked_for_few_long_values_at_a_time(jobs, shop, monkeypatch, compression):
    shop.path.unlink()
    with duckdb.connect(shop.path, config={"storage_compatibility_version": "v1.5.0"}) as connection:
        connection.execute(f"create table wide (id bigint, body text using compression {compression})")
        connection.execute(f"insert into wide select n, repeat('x', if(n < {SMALL}, 1, {LENGTH})) from range(700) t(n)")
        connection.execute("delete from wide where id in (0, 650)")
    fetched, fetch = [], slices.Slices._fetch
    monkeypatch.setattr(slices.Slices, "_fetch", lambda *given: fetched.append((rows := fetch(*given)).nbytes) or rows)
    with shop.source("wide", where="id <> 690 or id = 1").open(jobs.run()) as reader:
        ids = [id_ for chunk in reader.read_all().chunks for id_ in chunk["id"].to_pylist()]
    assert ids == [n for n in range(700) if n not in (0, 650, 690)]
    assert max(fetched) < (2 if compression == "uncompressed" else 5) * CHUNK_BYTES


@pytest.fixture
def always_bulky(monkeypatch):
    monkeypatch.setattr(sizes, "_BULKY_BYTES", -(10**9))


@pytest.mark.parametrize("engine", ["duckdb"])
@pytest.mark.parametrize("key", ["primary key", ""])
@pytest.mark.parametrize("has_children", [False, True])
def test_duckdb_updates_wide_rows_and_keeps_the_rest(jobs, shop, warehouse, always_bulky, key, has_children):
    warehouse.sql(
        f"create table orders (mine text default 'new', id bigint {key or 'unique' * has_children}, twice as (id * 2), status text, updated_at timestamp)",
        "insert into orders (mine, id, status) values ('kept', 1, 'old'), ('kept', 9, 'other')",
        *["create table lines (id bigint references orders (id))", "insert into lines values (1)"] * has_children,
    )
    result = jobs.load(shop.source(), warehouse.target(keys=["id"]))
    assert counts(result) == {"read": 3, "inserted": 2, "updated": 1}
    expected = [(1, 2, "kept", "new"), (2, 4, "new", "new"), (3, 6, "new", "new"), (9, 18, "kept", "other")]
    assert warehouse.rows("orders", "id, twice, mine, status") == expected


@pytest.mark.parametrize("engine", ["sqlite"])
def test_delta_keeps_row_groups_small_and_updates_wide_rows(jobs, shop, tmp_path, always_bulky):
    fill(shop)
    jobs.load(shop.source("wide"), target := (lake := DeltaDb(tmp_path)).target("wide"))
    shop.sql(f"update wide set body = 'y' || substr(body, 2) where id in (0, {SMALL})")
    assert counts(jobs.load(shop.source("wide"), target))["updated"] == 2
    assert lake.sql("select id, length(body) from wide where body like 'y%' order by 1") == [(0, 1), (SMALL, LENGTH)]
    files = [pq.ParquetFile(uri) for uri in lake.table("wide").file_uris()]
    groups = [file.read_row_group(n) for file in files for n in range(file.num_row_groups)]
    assert sum(map(len, groups)) == SMALL + LARGE + 1
    assert max(group.nbytes for group in groups) <= 3 * CHUNK_BYTES


@pytest.mark.parametrize("engine", ["sqlite"])
def test_duckdb_gets_more_memory_unless_its_limit_is_set(jobs, shop, new_db, monkeypatch, caplog):
    monkeypatch.setattr(DuckDBConnection, "default_memory", 20 * 10**6)
    fill(shop)
    source, warehouse = SqlSource(url=shop.url, table="wide"), new_db("duckdb")
    with pytest.raises(PermanentError, match="Raise memory_limit"):
        jobs.load(source, SqlTarget(url=f"{warehouse.url}?memory_limit=20MB", table="wide"))
    with caplog.at_level("INFO", "airflow_incload"):
        assert jobs.load(source, warehouse.target("wide")).counts.inserted == SMALL + LARGE + 1
    assert "need more memory" in caplog.text


def test_a_value_beyond_the_limit_is_rejected_without_being_stored(jobs, new_db, warehouse, monkeypatch):
    monkeypatch.setattr(chunks, "LARGEST_VALUE_BYTES", 2**16)
    fill(shop := new_db("sqlite"), 3, 1, 2**16 + 1)
    shop.sql(f"update wide set body = printf('%.*c', {2**16}, 'y') where id = 0")
    warehouse.sql(
        f"create table wide (id bigint primary key, body {'longtext' if warehouse.engine == 'mysql' else 'text'})"
    )
    source, target = shop.source("wide"), warehouse.target("wide")
    with pytest.raises(DataError, match=r"row 4, column body: 'xxx.* is larger than 0.0625 MiB"):
        jobs.load(source, target)
    assert counts(jobs.load(source, target, max_rejects=1)) == {"read": 5, "inserted": 4, "rejected": 1}
    repair.replay_rejects(jobs.run(), target, StreamConfig(source, target).stream)
    assert json.loads(warehouse.one("select record from _incload_rejects")) == {
        "id": "3",
        "_incload_left_out": ["body"],
    }
    assert warehouse.rows("wide", "id, length(body)") == [(0, 2**16), (1, 1), (2, 1), (4, None)]
