"""Values, and tables that someone else made."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from deltalake import DeltaTable, Field, Schema, TableFeatures, write_deltalake

from airflow_incload import Append, PythonSource, Replace, list_partitions
from airflow_incload.core.errors import DataError, RefusedError, TransientError
from airflow_incload.core.partition import IntoPartition
from airflow_incload.jobs import maintain
from airflow_incload.targets.delta import scan
from tests.support.databases import at
from tests.support.delta import read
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
    ("integer[]", "[1, null]", "string", "[1, NULL]"),
]


@pytest.fixture
def duck(new_db):
    return new_db("duckdb")


def theirs(warehouse, rows, **options):
    write_deltalake(warehouse.path / "orders", pa.table(rows), **options)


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
    assert tuple(field.type.type for field in warehouse.table().schema().fields[2:]) == types
    full, empty, _ = (tuple(row.values()) for row in read(warehouse.table()).sort_by("id").to_pylist())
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
    duck.sql("create table t (file_index int primary key, filename text, c0 int)", "insert into t values (7, 'a', 1)")
    jobs.load(duck.source("t"), target)
    duck.sql("update t set c0 = 2")
    jobs.load(duck.source("t"), target)
    assert warehouse.rows("orders") == [(7, "a", 2)]


@pytest.mark.parametrize("change", ["add column v timestamp", "alter d type timestamp"])
def test_the_first_timestamp_without_a_zone_may_come_later(jobs, duck, warehouse, target, change):
    duck.sql("create table t (id int primary key, d date)", "insert into t values (1, '2024-03-01')")
    jobs.load(duck.source("t"), target)
    warehouse.table().alter.set_table_properties({"delta.logRetentionDuration": "interval 90 days"})
    duck.sql(f"alter table t {change}", "insert into t (id) values (2)")
    jobs.load(duck.source("t"), target)
    assert warehouse.rows("orders") == duck.rows("t")
    assert warehouse.table().metadata().configuration == {"delta.logRetentionDuration": "interval 90 days"}
    assert jobs.load(duck.source("t"), target).load_id is None


def test_a_table_with_folders_for_partitions_keeps_them(jobs, shop, warehouse, source, target):
    odd = "a b/%41:é'*"
    rows = {"id": [1, 2, 9], "status": [odd, None, odd], "updated_at": [at(0)] * 3}
    theirs(warehouse, rows, partition_by=["status", "updated_at"])
    assert counts(jobs.load(source, target)) == {"read": 3, "inserted": 1, "updated": 2}
    assert warehouse.rows("orders") == [(1, "new", at(0)), (2, "new", at(60)), (3, "new", at(120)), (9, odd, at(0))]
    assert warehouse.table().metadata().partition_columns == ["status", "updated_at"]
    assert jobs.expire(target, "updated_at", at(1)).expired == 2
    assert warehouse.rows("orders", "id") == [(2,), (3,)]

    shop.sql("update orders set status = ''")
    with pytest.raises(DataError, match=r"orders\.status partitions the table"):
        jobs.load(source, target)


def test_nested_columns_of_the_tables_own_survive_a_rewrite(jobs, warehouse, source, target):
    own = {"tags": [["a", None]], "box": [{"w": 1, "in side": [{"h": 2.5}]}]}
    theirs(warehouse, {"id": [1], **own, "m": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int64()))})
    assert jobs.load(source, target).counts.updated == 1
    first = read(warehouse.table()).sort_by("id").to_pylist()[0]
    assert [first[name] for name in ("status", "tags", "box", "m")] == ["new", *own["tags"], *own["box"], [("k", 1)]]


def test_a_required_column_of_the_tables_own_is_named(jobs, warehouse, source, target):
    DeltaTable.create(warehouse.path / "orders", Schema([Field("id", "long"), Field("owner", "string", False)]))
    with pytest.raises(DataError, match="owner"):
        jobs.load(source, target)
    assert warehouse.table().version() == 0


@pytest.mark.parametrize(
    ("named", "enable"),
    [
        ("deletionVectors", lambda alter: alter.add_feature(TableFeatures.DeletionVectors, True)),
        ("changeDataFeed", lambda alter: alter.set_table_properties({"delta.enableChangeDataFeed": "true"})),
        ("delta.constraints.small", lambda alter: alter.add_constraint({"small": "id < 3"})),
    ],
    ids=["deletion vectors", "change feed", "constraint"],
)
def test_features_that_would_not_be_honoured_are_refused_by_name(jobs, warehouse, source, target, named, enable):
    theirs(warehouse, {"id": [1]})
    enable(warehouse.table().alter)
    with pytest.raises(RefusedError, match=named):
        jobs.load(source, target)
    assert warehouse.table().version() == 1


@pytest.mark.parametrize(
    ("named", "metadata", "settings"),
    [
        ("generationExpression on twice", {"delta.generationExpression": "id * 2"}, {}),
        ("columnMapping", {}, {"delta.columnMapping.mode": "name"}),
    ],
    ids=["generated", "mapped"],
)
def test_such_columns_are_refused_too(jobs, warehouse, source, target, named, metadata, settings):
    schema = Schema([Field("id", "long"), Field("twice", "long", metadata=metadata)])
    DeltaTable.create(warehouse.path / "orders", schema, configuration=settings)
    with pytest.raises(RefusedError, match=named):
        jobs.load(source, target)


def test_an_append_only_table_takes_only_new_rows(jobs, warehouse, source, target):
    theirs(warehouse, {"id": [9]}, configuration={"delta.appendOnly": "true"})
    jobs.load(source, target, mode=Append())
    with pytest.raises(RefusedError, match="appendOnly"):
        jobs.load(source, target, mode=Replace())
    assert len(warehouse.rows("orders")) == 4


def test_a_missing_data_file_is_named(jobs, warehouse, source, target):
    jobs.load(source, target)
    [file] = (warehouse.path / "orders").glob("*.parquet")
    file.unlink()
    with pytest.raises(TransientError, match=file.name):
        jobs.load(source, target)


@pytest.mark.parametrize(("level", "rows"), [("registered", 3), ("addressed", 0)])
def test_partitions_that_store_no_rows_have_an_empty_table(jobs, warehouse, source, target, level, rows):
    jobs.load(source, target, mode=IntoPartition(partition="p", level=level))
    assert [(partition.name, partition.rows) for partition in list_partitions(target)] == [("p", rows)]
    assert (read(warehouse.table()).column_names, warehouse.rows("orders")) == (["id", "status", "updated_at"], [])


def test_the_keys_of_earlier_loads_come_before_the_sources(jobs, shop, warehouse, source, target):
    jobs.load(source, warehouse.target(keys=["status"]))
    shop.insert("orders", (4, "new", at(200)))
    jobs.load(source, target)
    assert warehouse.rows("orders", "id") == [(4,)]


def test_a_source_that_has_had_no_record_makes_no_table_and_fails_no_task(jobs, warehouse):
    records = []
    source, target = PythonSource(function=lambda since: records, name="feed"), warehouse.target(keys=["id"])
    jobs.load(source, target)
    assert jobs.expire(target, "updated_at", at(0)).expired == 0
    assert maintain.compact(jobs.run(), target).skipped
    assert warehouse.tables() == set()
    records.append({"id": 1})
    jobs.load(source, target)
    assert warehouse.rows("orders") == [(1,)]


def test_a_small_change_reads_a_small_part_of_a_large_table(jobs, duck, target, monkeypatch):
    duck.sql("create table t (id int primary key, digest text)")
    duck.sql("insert into t select range, md5(range::text) from range(600000)")
    source, sizes = duck.source("t", cursor="id"), []
    jobs.load(source, target)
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
        "create table t (id int primary key, n numeric, m mood, a int[], i interval, d numeric(9,2))",
        "insert into t values (1, '0.1234567890123456789', 'fine', '{{1},{2}}', '1 mon', 1.5)",
    )
    jobs.load(shop.source("t"), target)
    assert warehouse.rows("orders") == [(1, "0.1234567890123456789", "fine", "{{1},{2}}", "1 mon", Decimal("1.50"))]
    assert jobs.load(shop.source("t"), target).load_id is None
    shop.sql("update t set d = 'NaN'")
    with pytest.raises(DataError, match="column d: 'NaN'"):
        jobs.load(shop.source("t"), target)
