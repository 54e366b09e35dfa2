"""One rule for every format: a stated type is kept, no value changes, and the order of the rows does not matter."""

import io
import json
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import permutations

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_incload import HttpSource, PythonSource
from airflow_incload.core.errors import DataError
from tests.sources.files.conftest import Read
from tests.sources.files.test_formats import parquet, workbook
from tests.sources.files.test_types import column
from tests.sources.http.conftest import Api


def values(found):
    return [row[-1] for row in found.rows]


def sheet(*cells):
    return workbook(orders=[["id", "v"], *enumerate(cells)])


def with_xml(*cells):
    """A sheet whose second column is as other programs than openpyxl write it."""
    rows = "".join(f'<row r="{n}"><c><v>{n}</v></c>{cell}</row>' for n, cell in enumerate(cells, 2))
    with zipfile.ZipFile(io.BytesIO(sheet())) as book, zipfile.ZipFile(saved := io.BytesIO(), "w") as copy:
        for name in book.namelist():
            copy.writestr(name, book.read(name).replace(b"</sheetData>", f"{rows}</sheetData>".encode()))
    return saved.getvalue()


@pytest.mark.parametrize(
    ("cells", "kind", "expected"),
    [
        (["2.1", "2.10"], "text", None),
        (["4e2", "7e1"], "text", None),
        (["10115", "20095"], "text", None),
        (["true", "false"], "text", None),
        ([2.2, "2.10"], "text", ["2.2", "2.10"]),
        ([3, "4", "#N/A"], "integer", [3, 4, None]),
        ([3, "#DIV/0!"], "text", ["3", "#DIV/0!"]),
        ([True, False], "boolean", None),
        ([1 / 3, 1], "float", None),
        ([time(9, 30), time(0)], "time", None),
        ([date(2024, 3, 1), datetime(2024, 3, 1, 9)], "timestamp", [datetime(2024, 3, 1), datetime(2024, 3, 1, 9)]),
        ([date(2024, 3, 1), "25.03.2024"], "date", [date(2024, 3, 1), date(2024, 3, 25)]),
        ([datetime(2024, 3, 1, 9), "soon"], "text", ["2024-03-01 09:00:00", "soon"]),
        (["2.345,60", "8,25"], "decimal(12,2)", [Decimal("2345.60"), Decimal("8.25")]),
    ],
    ids=str,
)
def test_a_cell_has_its_own_type(read, cells, kind, expected):
    for step in (1, -1):
        found = read(sheet(*cells[::step]), "a.xlsx")
        assert (found.types["v"], values(found)) == (kind, (expected or cells)[::step])


def test_text_among_a_sheets_numbers(read):
    with pytest.raises(DataError, match=r"a\.xlsx row 3: '2\.500' may mean .* Set decimal"):
        read(sheet(1.25, "2.500"), "a.xlsx")
    assert values(read(decimal=",")) == [Decimal("1.25"), 2500]
    assert values(read(workbook(orders=[["sum", "v"], ["2.345,60", 3], ["1,5", "2.500"]]), "a.xlsx")) == [3, 2500]


def test_sheets_as_other_programs_write_them(read):
    assert read(with_xml("<c><v>75.0</v></c>", '<c s="9"><v>1E+3</v></c>'), "a.xlsx").types["v"] == "integer"
    assert values(read()) == [75, 1000]
    texts = ["a_x000D_\nb_x0009_", "_x005F_x000D_", "first_x0020_name"]
    found = read(with_xml(*(f'<c t="inlineStr"><is><t>{text}</t></is></c>' for text in texts)), "a.xlsx")
    assert values(found) == ["a\r\nb\t", "_x000D_", "first_x0020_name"]


def test_a_formula_without_a_result_is_a_bad_row(read):
    found = read(with_xml("<c><f>A2*2</f><v>4</v></c>", "<c><f>A3*2</f></c>", '<c t="str"><f>""</f><v/></c>'), "a.xlsx")
    assert (found.rows, list(found.bad), found.raw) == ([(2, 4), (4, None)], ["a.xlsx row 3"], ["3,=A3*2"])
    assert "without a result in B3" in found.bad["a.xlsx row 3"]


def int96(**columns):
    pq.write_table(pa.table(columns), saved := io.BytesIO(), use_deprecated_int96_timestamps=True, store_schema=False)
    return saved.getvalue()


def test_int96_times_keep_their_years_and_their_nanoseconds(read):
    far = [datetime(9999, 12, 31, 23, 59, 59, 999_999), datetime(1, 1, 1), None]
    assert values(read(int96(id=[1, 2, 3], at=far), "a.parquet")) == far
    found = read(int96(at=pa.array([10**18 + 7, -1], pa.timestamp("ns"))), "a.parquet")
    assert [moment.value for moment in values(found)] == [10**18 + 7, -1]


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_nanoseconds_load_where_no_digit_is_lost(jobs, folder, warehouse, zone):
    folder.write("a.parquet", parquet(id=[1, 2], at=pa.array([10**18 + 1000, 10**18 + 1], pa.timestamp("ns", zone))))
    source = folder.source(types={"at": "timestamptz" if zone else "timestamp"})
    assert jobs.load(source, warehouse.target(keys=["id"]), max_rejects=1).counts.rejected == 1
    assert str(warehouse.one("select at from orders where id = 1")).startswith("2001-09-09 01:46:40.000001")


def test_a_duration_is_text(read):
    found = read(parquet(nested=[[timedelta(hours=1)]], v=[timedelta(hours=25)]), "a.parquet")
    assert found.rows == [('["1:00:00"]', "1 day, 1:00:00")]


def test_a_nested_time_may_be_in_any_year(read):
    times = pa.array([[{"t": 2**58}, {"t": 0}]], pa.list_(pa.struct({"t": pa.timestamp("us")})))
    [text] = values(read(parquet(v=times), "a.parquet"))
    assert json.loads(text) == [{"t": "11103-08-29T17:22:31.711744"}, {"t": "1970-01-01T00:00:00"}]


@pytest.mark.parametrize("delimiter", ",\t|")
def test_a_list_is_not_taken_for_a_number(read, delimiter):
    with pytest.raises(DataError, match=r"line 4: '3,4' may mean .* a list.* Set decimal"):
        read(column("1", "7", "3,4", delimiter=delimiter))
    assert values(read(decimal=".")) == ["1", "7", "3,4"]
    assert values(read(decimal=",")) == [1, 7, Decimal("3.4")]
    assert values(read('x,v\n0.5,1\n0.25,"3,4"\n')) == ["1", "3,4"]
    assert values(read(column("3,4", "2,05", delimiter=delimiter))) == [Decimal("3.4"), Decimal("2.05")]


def test_commas_in_a_file_of_commas_mark_thousands(read):
    assert values(read(column("4,210", "93", "51,007"))) == [4210, 93, 51007]


def test_a_year_of_two_digits_is_not_put_in_the_future(read):
    with pytest.raises(DataError, match=r"line 3: '7/14/61' may mean .* Set earliest_year"):
        read(column("7/14/92", "7/14/61"))
    assert values(read(earliest_year=1930)) == [date(1992, 7, 14), date(1961, 7, 14)]
    assert values(read(earliest_year=2000)) == [date(2092, 7, 14), date(2061, 7, 14)]
    assert values(read(column("7/14/2061", "7/14/92"))) == [date(2061, 7, 14), date(1992, 7, 14)]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "written",
    [
        ["#REF!", "0.5", "2.75"],
        ["tbc", "2024-03-01", "2024-03-02"],
        ["1,250", "7", "1,250,000"],
        ["1.250", "NA", "0,05"],
        ["02/03/2024", "25/03/2024", "2024-03-01 10:00"],
        ["2024-03-01 10:00:00", "2024-03-01 10:00:00Z", "-"],
        ["true", "1", "0"],
    ],
    ids=str,
)
def test_the_order_of_the_rows_does_not_matter(read, caplog, written):
    results = set()
    for order in permutations(written):
        caplog.clear()
        found = read("id,padding,v\n" + "".join(f'1,{"x" * 30},"{value}"\n' for value in order))
        results.add((found.types["v"], frozenset(zip(order, values(found), strict=True)), "v is text" in caplog.text))
    [(kind, _, warned)] = results
    assert warned == (kind == "text")


RECORDS = """
{"n": 1, "big": 123456789012345678901, "price": 1.50, "ratio": 0.30000000000000004, "tiny": 1e-7, "ok": true}
{"zip": "10115", "day": "2024-03-01", "at": "2024-03-01T10:00:00+02:00", "local": "2024-03-01 10:00:00"}
{"spelt": "25.03.2024", "no_day": "2024-02-30", "fine": "2024-03-01T10:00:00.123456789Z", "mixed": 7, "any": "x"}
{"mixed": "8", "any": {"a": [1.10]}, "nothing": null, "price": 2, "XMIN": 1}
"""


@pytest.fixture(params=["api", "function"])
def same_records(request):
    body = f"[{','.join(RECORDS.strip().splitlines())}]"
    if request.param == "function":
        yield PythonSource(function=lambda since: json.loads(body, parse_float=Decimal), name="records")
        return
    (api := Api()).answers((200, {}, body.encode()))
    yield HttpSource(url=api.url)
    api.server.shutdown()
    api.server.server_close()


def test_a_record_gets_the_same_columns_from_any_source(read, jobs, same_records):
    with same_records.open(jobs.run()) as reader:
        given = Read(reader.read_all())
    found = read(RECORDS, "a.jsonl")
    assert (given.types, given.rows) == (found.types, found.rows)
    assert " ".join(found.types.values()) == (
        "integer decimal(21,0) decimal(12,2) float decimal(17,7) boolean text date timestamptz timestamp "
        "text text text text json text integer"
    )
    assert found.rows[1][8] == datetime(2024, 3, 1, 8, tzinfo=UTC)


def test_json_strings_are_normalised_where_an_option_says_so(read):
    assert values(read('{"v": "01/02/2024"}\n', "a.jsonl")) == ["01/02/2024"]
    assert values(read(day_first=True)) == [date(2024, 2, 1)]


@pytest.mark.parametrize("name", ["jsonl", "json"])
def test_flatten(jobs, folder, warehouse, name):
    source, long = folder.source(flatten=1), "x" * 70
    folder.write(f"a.{name}", json.dumps({"id": 1, "to": {"city": "Oslo", long: 5, "geo": {"lat": 59.9}}}))
    jobs.load(source, warehouse.target(keys=["id"]))
    folder.write(f"b.{name}", json.dumps({"id": 2, "to": {long: 6}}))
    jobs.load(source, warehouse.target(keys=["id"]))
    assert warehouse.rows("orders") == [(1, "Oslo", 5, '{"lat":59.9}'), (2, None, 6, None)]
    folder.write(f"c.{name}", json.dumps({"id": 1, "to": None}))
    jobs.load(source, warehouse.target(keys=["id"]))
    assert warehouse.rows("orders")[0] == (1, None, None, None)
    assert warehouse.one("select count(to__city) from orders") == 0
