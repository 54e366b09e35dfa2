"""Values and names."""

import math
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pytest
import sqlalchemy as sa

from airflow_incload import PythonSource, list_partitions
from airflow_incload.core.errors import DataError, RefusedError, TransientError
from airflow_incload.core.partition import IntoPartition
from airflow_incload.engines import statements
from airflow_incload.jobs import maintain
from airflow_incload.targets.lake import scan
from tests.support.databases import at
from tests.support.harness import counts

VALUES = [
    ("bigint", "1582218195625938945", "long", 1582218195625938945),
    ("ubigint", str(2**64 - 1), "decimal(20,0)", Decimal(2**64 - 1)),
    ("utinyint", "255", "short", 255),
    ("hugeint", str(2**127 - 1), "string", str(2**127 - 1)),
    ("decimal(38,18)", f"'{'9' * 20}.{'1' * 18}'", "decimal(38,18)", Decimal(f"{'9' * 20}.{'1' * 18}")),
    ("double", "'-inf'", "double", float("-inf")),
    ("float", "0.5", "float", 0.5),
    ("boolean", "true", "boolean", True),
    ("text", "''", "string", ""),
    ("text", "'a''\"\t\n' || chr(0)", "string", "a'\"\t\n\0"),
    ("blob", r"'\x00\xff'", "binary", b"\0\xff"),
    ("date", "'0001-01-01'", "date", date(1, 1, 1)),
    ("timestamp", "'9999-12-31 23:59:59.999999'", "timestamp_ntz", datetime.max),
    ("timestamptz", "'2024-03-01 10:00:00.000001+01'", "timestamp", datetime(2024, 3, 1, 9, 0, 0, 1, UTC)),
    ("timestamp_ns", "'2024-03-01 10:00:00.123456789'", "string", "2024-03-01 10:00:00.123456789"),
    ("time", "'10:00:00.000001'", "string", "10:00:00.000001"),
    ("uuid", "'00000000-0000-0000-0000-00000000000a'", "string", "00000000-0000-0000-0000-00000000000a"),
    ("json", "'{\"n\": 12345678901234567890123}'", "string", '{"n": 12345678901234567890123}'),
    ("integer[]", "[1, null]", "array", [1, None]),
    ("text[]", "['NULL', null, '', ' a''b, [c]\\']", "array", ["NULL", None, "", " a'b, [c]\\"]),
    ("blob[]", r"['\x00\xff'::blob]", "array", [b"\0\xff"]),
    ("integer[][]", "[[1], [2]]", "string", "[[1], [2]]"),
]


def test_values_stay_exact_through_a_rewrite_and_a_compaction(jobs, duck, warehouse, target):
    declared, literals, types, values = zip(*VALUES, strict=True)
    columns = ", ".join(f"c{n} {type_}" for n, type_ in enumerate(declared))
    duck.sql(f"create table t (id int primary key, n double, {columns})")
    for change, changed in [
        (f"insert into t values (1, 0, {', '.join(literals)}), (2, 'nan'{', null' * len(values)})", 2),
        ("update t set n = 1 where id = 1", 1),
        ("insert into t (id) values (3)", 1),
    ]:
        duck.sql(change)
        assert jobs.load(duck.source("t"), target).counts.changed == changed
    maintain.compact(jobs.run(), target)
    assert jobs.load(duck.source("t"), target).load_id is None
    if warehouse.engine == "delta":
        assert tuple(field.type.type for field in warehouse.table().schema().fields[2:]) == types
    full, empty, _ = (tuple(row.values()) for row in warehouse.read().sort_by("id").to_pylist())
    assert (full[2:], str(empty[1]), set(empty[2:])) == (values, "nan", {None})


def test_nan_is_found_among_numbers(jobs, duck, warehouse):
    duck.sql("create table t (x double)", "insert into t values (1), ('nan')")
    for _ in range(2):
        jobs.load(duck.source("t"), warehouse.target(keys=["x"]))
    assert jobs.load(duck.source("t", where="isnan(x)"), warehouse.target(keys=["x"])).counts.inserted == 0
    assert len(warehouse.rows("orders")) == 2


@pytest.mark.parametrize("type_", ["date", "timestamp", "timestamptz"])
def test_an_infinite_time_is_refused_by_column(jobs, duck, warehouse, target, type_):
    duck.sql(f"create table t (id int primary key, until {type_})", "insert into t values (1, 'infinity')")
    with pytest.raises(DataError, match="column until: 'infinity'"):
        jobs.load(duck.source("t"), target)
    assert warehouse.tables() == set()


def test_names_that_duckdb_gives_its_own_columns(jobs, duck, warehouse, target):
    duck.sql(
        "create table t (file_index int primary key, filename text, c0 int, file_row_number int, file int)",
        "insert into t values (7, 'a', 1, 5, 6)",
    )
    jobs.load(duck.source("t"), target)
    duck.sql("update t set c0 = 2")
    jobs.load(duck.source("t"), target)
    assert warehouse.rows("orders") == [(7, "a", 2, 5, 6)]


def test_a_missing_data_file_is_named(jobs, warehouse, source, target):
    jobs.load(source, target)
    [file] = map(Path, warehouse.files())
    file.unlink()
    with pytest.raises(TransientError, match=file.name):
        jobs.load(source, target)


@pytest.mark.parametrize(("level", "rows"), [("registered", 3), ("addressed", 0)])
def test_partitions_that_store_no_rows_have_an_empty_table(jobs, warehouse, source, target, level, rows):
    jobs.load(source, target, mode=IntoPartition(partition="p", level=level))
    assert [(partition.name, partition.rows) for partition in list_partitions(target)] == [("p", rows)]
    assert (warehouse.read().column_names, warehouse.rows("orders")) == (["id", "status", "updated_at"], [])


def test_the_keys_of_earlier_loads_come_before_the_sources(jobs, shop, warehouse, source, target):
    jobs.load(source, warehouse.target(keys=["status"]))
    shop.insert("orders", (4, "new", at(200)))
    with pytest.raises(RefusedError, match="its rows are matched by status, but the source's primary key is id"):
        jobs.load(source, target)
    jobs.load(source, warehouse.target(keys=["status"]))
    assert warehouse.rows("orders", "id") == [(4,)]


def test_a_source_that_has_had_no_record_makes_no_table_and_fails_no_task(jobs, warehouse):
    records = []
    source, target = PythonSource(function=lambda since: records, name="feed"), warehouse.target(keys=["id"])
    jobs.load(source, target)
    assert jobs.expire(target, "updated_at", at(0)).expired == 0
    assert maintain.compact(jobs.run(), target).skipped
    assert warehouse.engine == "iceberg" or warehouse.tables() == set()
    records.append({"id": 1})
    jobs.load(source, target)
    assert warehouse.rows("orders") == [(1,)]


@pytest.fixture
def large(jobs, duck, warehouse):
    """A loaded source and target. For the brackets in its name, the table is read as one in a bucket is."""
    duck.sql("create table t (id int primary key, digest text)")
    duck.sql("insert into t select range, md5(range::text) from range(600000)")
    jobs.load(source := duck.source("t", cursor="id"), target := warehouse.target("[read] through python"))
    return source, target


def filtered_rows(session):
    """The rows of a query that has a parameter."""
    schema = session.db.catalog.describe(session.name)
    table = statements.table(session.name, schema.names)
    return session.db.bulk.read(sa.select(table).where(table.c.id >= statements.bind(1)), schema.columns)


def test_a_large_read_ends_and_may_be_retried_if_the_store_breaks_off(jobs, large, monkeypatch):
    def count_rows():
        with large[1].open(jobs.run(), writable=False) as session:
            return sum(map(len, filtered_rows(session)))

    def limited(file, size, read=scan._SharedFile.read):
        sizes.append(size)
        if sum(sizes) > most:
            raise OSError("the store is down")
        return read(file, size)

    sizes, most = [], math.inf
    monkeypatch.setattr(scan._SharedFile, "read", limited)
    assert count_rows() == 599_999
    sizes, most = [], sum(sizes) * 0.9
    with pytest.raises(TransientError, match=r"the store is down|Interrupted") as raised:
        count_rows()
    assert __file__ not in str(raised.value)


def test_a_small_change_reads_a_small_part_of_a_large_table(jobs, duck, large, monkeypatch):
    (source, target), sizes = large, []
    duck.sql("insert into t values (600000, 'new')")

    def counted(file, size, read=scan._SharedFile.read):
        sizes.append(size)
        return read(file, size)

    monkeypatch.setattr(scan._SharedFile, "read", counted)
    assert counts(jobs.load(source, target)) == {"read": 1, "inserted": 1}
    assert 0 < sum(sizes) < maintain.compact(jobs.run(), target).bytes_before / 3


def test_postgresqls_own_types_arrive_as_its_text(jobs, new_db, warehouse, target):
    shop = new_db("postgres")
    shop.sql(
        "create type mood as enum ('fine')",
        "create table t (id int primary key, n numeric(50,19), m mood, a box[], i interval, d numeric(9,2))",
        "insert into t values (1, '0.1234567890123456789', 'fine', '{(1,1),(0,0)}', '1 mon', 1.5)",
    )
    jobs.load(shop.source("t"), target)
    assert warehouse.rows("orders") == [(1, "0.1234567890123456789", "fine", "{(1,1),(0,0)}", "1 mon", Decimal("1.50"))]
    assert jobs.load(shop.source("t"), target).load_id is None
    shop.sql("update t set d = 'NaN'")
    with pytest.raises(DataError, match="column d: 'NaN'"):
        jobs.load(shop.source("t"), target)
