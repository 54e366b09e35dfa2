"""Other engines skip and delete whole files by their statistics, so each must be true or absent."""

import json
import math
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake
from pyiceberg.conversions import from_bytes

from airflow_incload import Append
from airflow_incload.jobs import maintain

ICEBERG = pytest.mark.parametrize("warehouse", ["iceberg"], indirect=True)
DELTA = pytest.mark.parametrize("warehouse", ["delta"], indirect=True)
NAN = float("nan")
REFUNDS = """create table t as select range as id, 'paid' as note, 'paid'::blob as data, '"paid"'::json as document,
    'short' as other from range(135000)
    union all values (135000, 'refund', 'refund'::blob, '"refund"'::json, 'short'), (135001, null, null, null, null),
    (135002, repeat('z', 5000), repeat('z', 5000)::blob, to_json(repeat('z', 5000)), 'short')"""
AWKWARD = {
    "nan": pa.array([1.0, NAN, None]),
    "single_nan": pa.array([1.0, NAN, 2.0], pa.float32()),
    "infinite": pa.array([-math.inf, 0.0, math.inf]),
    "wide": pa.array([Decimal("1234567890123456.41"), Decimal("1234567890123456.61"), None], pa.decimal128(18, 2)),
    "widest": pa.array([Decimal("10000000000000000000.123456789")] * 3, pa.decimal128(38, 9)),
    "before_the_surrogates": pa.array(["a", "\ud7ff" * 100, None]),
    "last_character": pa.array(["a", "\U0010ffff" * 100, None]),
}
ORDINARY = {
    "id": pa.array([1, 2, 3]),
    "price": pa.array([Decimal("0.07"), Decimal("19.99"), None], pa.decimal128(9, 2)),
    "weight": pa.array([0.1, 0.7, None], pa.float32()),
    "name": pa.array(["a", "b" * 100, None]),
}


def iceberg_statistics(warehouse):
    table = warehouse.table()
    for task in table.scan().plan_files():
        file, columns = task.file, {}
        for field in table.schema().fields:
            bounds = [each.get(field.field_id) for each in (file.lower_bounds, file.upper_bounds)]
            low, high = (None if bound is None else from_bytes(field.field_type, bound) for bound in bounds)
            columns[field.name] = (low, high, file.null_value_counts.get(field.field_id))
        yield file.file_path.removeprefix("file://"), columns


def delta_actions(warehouse):
    entries = sorted(warehouse.path.glob("orders/_delta_log/*.json"))
    return [json.loads(line) for entry in entries for line in entry.read_text().splitlines()]


def delta_statistics(warehouse):
    """From the log's own text, since deltalake rounds what it reads there."""
    added = {action["add"]["path"]: action["add"]["stats"] for action in delta_actions(warehouse) if "add" in action}
    for path in warehouse.files():
        logged = json.loads(added[path.rpartition("/")[2]], parse_float=Decimal)
        kinds = [logged[kind] for kind in ("minValues", "maxValues", "nullCount")]
        yield path, {name: tuple(kind.get(name) for kind in kinds) for name in warehouse.columns("orders")}


def statistics(warehouse):
    """For each file, each column's lower bound, upper bound and number of NULLs."""
    read = iceberg_statistics if warehouse.engine == "iceberg" else delta_statistics
    return dict(read(warehouse))


def is_true(column, low, high, nulls):
    values = column.drop_null().to_pylist()
    if nulls not in (None, column.null_count):
        return False
    if pa.types.is_floating(column.type):
        if any(map(math.isnan, values)):
            return low is None and high is None
        low, high = (None if bound is None else float(bound) for bound in (low, high))
    return (low is None or low <= min(values)) and (high is None or max(values) <= high)


def misdescribed(warehouse):
    names = set()
    for path, columns in statistics(warehouse).items():
        rows = pq.read_table(path)
        names.update(name for name, stated in columns.items() if not is_true(rows[name], *stated))
    return names


def bounded(warehouse):
    [columns] = statistics(warehouse).values()
    return {name for name, (low, high, _) in columns.items() if low is not None and high is not None}


def load_rows(jobs, duck, warehouse, columns):
    with duck.connect() as connection:
        connection.from_arrow(pa.table(columns)).create("t")
    jobs.load(duck.source("t"), warehouse.target(), mode=Append())


def write_as_the_library_does(warehouse, rows):
    """Release 6fe10f7 recorded the statistics that these libraries gave it."""
    if warehouse.engine == "delta":
        write_deltalake(warehouse.path / "orders", rows)
        return
    properties = {"write.parquet.row-group-limit": "2"}
    warehouse.catalog.create_table(("raw", "orders"), rows.schema, properties=properties).append(rows)


def test_a_long_value_does_not_hide_its_neighbours(jobs, duck, warehouse, target):
    duck.sql(REFUNDS)
    jobs.load(duck.source("t"), target, mode=Append())
    assert misdescribed(warehouse) == set()
    assert {"id", "other"} <= bounded(warehouse)
    if warehouse.engine == "iceberg":
        assert warehouse.table().scan("note = 'refund'").to_arrow()["id"].to_pylist() == [135000]
        warehouse.table().delete("note = 'paid'")
        assert warehouse.rows("orders", "id") == [(135000,), (135001,), (135002,)]


def test_awkward_values_get_true_bounds_or_none_in_a_load_and_in_a_compaction(jobs, duck, warehouse, target):
    load_rows(jobs, duck, warehouse, AWKWARD | ORDINARY)
    assert misdescribed(warehouse) == set()
    assert set(ORDINARY) <= bounded(warehouse)
    jobs.load(duck.source("t"), target, mode=Append())
    assert maintain.compact(jobs.run(), target).method == "OPTIMIZE from 2 to 1 file"
    assert misdescribed(warehouse) == set()
    assert set(ORDINARY) <= bounded(warehouse)


def test_a_table_without_any_bounds(jobs, duck, warehouse, target):
    load_rows(jobs, duck, warehouse, {"data": [b"z" * 5000]})
    maintain.compact(jobs.run(), target)
    assert (bounded(warehouse), warehouse.rows("orders")) == (set(), [(b"z" * 5000,)])


def test_no_row_group_has_bounds_that_leave_nan_out(jobs, duck, warehouse):
    load_rows(jobs, duck, warehouse, {"with nan": [1.0, NAN], "without nan": [1.0, 2.0]})
    group = pq.read_metadata(*warehouse.files()).row_group(0)
    assert [group.column(index).is_stats_set for index in range(2)] == [False, True]


@ICEBERG
def test_nans_are_counted(jobs, duck, warehouse):
    load_rows(jobs, duck, warehouse, {"some": [1.0, NAN, NAN], "none": [1.0, 2.0, None]})
    [task] = warehouse.table().scan().plan_files()
    assert dict(task.file.nan_value_counts) == {1: 2, 2: 0}


@pytest.mark.parametrize(
    ("warehouse", "values"),
    [
        ("iceberg", ["paid", "paid", "refund", "z" * 5000]),
        ("iceberg", [b"paid", b"paid", b"refund", b"z" * 5000]),
        ("iceberg", AWKWARD["nan"]),
        ("delta", AWKWARD["nan"]),
    ],
    indirect=["warehouse"],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_compaction_mends_a_file_with_false_bounds_once(jobs, warehouse, target, values, caplog):
    write_as_the_library_does(warehouse, pa.table({"value": values}))
    before = repr(warehouse.read().to_pylist())
    assert misdescribed(warehouse) == {"value"}
    maintain.compact(jobs.run(), target)
    assert (misdescribed(warehouse), repr(warehouse.read().to_pylist())) == (set(), before)
    assert "false statistics for value" in caplog.text
    mended = warehouse.files()
    maintain.compact(jobs.run(), target)
    assert warehouse.files() == mended


def test_a_compaction_leaves_a_file_with_true_bounds(jobs, warehouse, target):
    write_as_the_library_does(warehouse, pa.table(ORDINARY | {"nothing": pa.array([None] * 3, pa.decimal128(9, 2))}))
    before = warehouse.files()
    maintain.compact(jobs.run(), target)
    assert warehouse.files() == before


@DELTA
def test_a_compaction_mends_a_nested_field_in_an_append_only_table_and_changes_no_data(jobs, warehouse, target):
    write_as_the_library_does(warehouse, pa.table({"box": [{"weight": 1.0}, {"weight": NAN}, None]}))
    warehouse.table().alter.set_table_properties({"delta.appendOnly": "true"})
    earlier = len(delta_actions(warehouse))
    maintain.compact(jobs.run(), target)
    actions = delta_actions(warehouse)[earlier:]
    assert [action[kind]["dataChange"] for action in actions for kind in {"add", "remove"} & {*action}] == [False] * 2
    assert list(statistics(warehouse).values()) == [{"box": (None, None, {"weight": 1})}]
