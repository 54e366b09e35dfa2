import json
import logging
import re
from itertools import permutations

import pytest

from airflow_incload import Append, PythonSource
from airflow_incload.core.errors import DataError
from tests.sources.files.test_formats import parquet, workbook
from tests.support.databases import ENGINES

LONG = "how_likely_are_you_to_recommend_our_delivery_service_to_a_friend_or_"
TOWNS = [("Ayr", 4, "x"), ("Ely", 6, "y"), ("Rye", 8, "z")]


def table(form, *rows):
    if form == "xlsx":
        return workbook(towns=[[cell if cell != "" else None for cell in row] for row in rows])
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("form", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("above", "header", "names"),
    [
        ([], ["", "n"], ["column_1", "n"]),
        ([], ["", "n", "note"], ["column_1", "n", "note"]),
        ([], ["", "", "note"], ["column_1", "column_2", "note"]),
        ([], ["town", ""], ["town", "column_2"]),
        ([], ["town", "", ""], ["town", "column_2", "column_3"]),
        ([], ["town", "", "note"], ["town", "column_2", "note"]),
        ([], ["", "n", ""], ["column_1", "n", "column_3"]),
        ([["Towns", ""]], ["", "n"], ["column_1", "n"]),
        ([["Towns", "", ""]], ["town", "n", "note"], ["town", "n", "note"]),
        ([["", "2024", ""]], ["town", "n", "note"], ["town", "n", "note"]),
        ([["Towns", "", ""], []], ["town", "2023", "2024"], ["town", "2023", "2024"]),
        ([], ["", "2023", "2024"], ["column_1", "2023", "2024"]),
        ([], ["", "0"], ["column_1", "0"]),
        ([["Towns", "", ""]], ["town", "# of inns", "note"], ["town", "# of inns", "note"]),
        ([], ["a", "a", "a_2"], ["a", "a_3", "a_2"]),
        ([], ["", "column_1"], ["column_1_", "column_1"]),
    ],
    ids=str,
)
def test_no_row_is_taken_for_the_header(read, form, above, header, names):
    rows = [row[: len(header)] for row in TOWNS]
    found = read(table(form, *above, header, *rows), f"a.{form}")
    assert (list(found.types), found.rows, found.bad) == (names, rows, {})


@pytest.mark.parametrize("form", ["csv", "xlsx"])
def test_a_table_of_words(read, form):
    rows = [("a", "Ayr"), ("b", "Ely"), ("c", "Rye")]
    assert read(table(form, ["", "town"], *rows), f"a.{form}").rows == rows
    with pytest.raises(DataError, match=r"the header may be line 1, with blank names, or line 2.* Set header"):
        read(table(form, ["code", ""], *rows), f"a.{form}")
    assert (read(header=1).rows, read(header=2).rows) == (rows, rows[1:])


@pytest.mark.parametrize("first", ["unknown", ""])
def test_the_first_row_may_look_like_a_header_or_a_title(read, first):
    assert [town for town, _ in read(f",n\nAyr,{first}\nEly,6\nRye,8\n").rows] == ["Ayr", "Ely", "Rye"]


@pytest.mark.parametrize("text", ["town,\n\nAyr,4\nEly,6\nRye,8\n", "a,b\nc,d,e\nf,g,h\n", ",,p\na,b,c\nd,e,5\n"])
def test_where_either_row_may_be_the_header(read, text):
    with pytest.raises(DataError, match="Set header to its line"):
        read(text)


@pytest.mark.parametrize("header", ['"","n","note"', '"n","note"'])
def test_r_writes_the_names_of_its_rows(read, header):
    found = read(header + "\n" + "".join(f'"{town}",{n},"{note}"\n' for town, n, note in TOWNS))
    assert (list(found.types), found.rows) == (["column_1", "n", "note"], TOWNS)


def test_parquet_may_repeat_a_name(read):
    assert list(read(parquet(**{"": [1], "a": [2], "A": [3]}), "a.parquet").types)[:2] == ["column_1", "a"]
    assert read().rows == [(1, 2, 3)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", ["csv", "jsonl", "python"])
def test_any_name_loads_and_keeps_its_column(jobs, folder, warehouse, caplog, kind):
    odd = [f"{LONG}a", f"{LONG}b", "é" * 40, "xmin", "CTID", "_incload_origin", "code", "Code", "CODE", "😀"]

    def load(id_, names):
        record = {"id": id_} | {name: f"{id_}/{odd.index(name)}" for name in names}
        text = json.dumps(record) + "\n" if kind == "jsonl" else table("csv", record, record.values())
        folder.write(f"{id_}.{kind}", text)
        source = PythonSource(function=lambda since: [record], name="odd") if kind == "python" else folder.source()
        jobs.load(source, warehouse.target(keys=["id"]))

    with caplog.at_level(logging.INFO):
        load(1, odd)
    assert "'xmin' is xmin_" in caplog.text
    assert all(
        re.search(rf"'{name}' is \w+_[0-9a-f]{{6}}", caplog.text) for name in (odd[0], "_incload_origin", "CODE")
    )
    load(2, odd[::-1])
    load(3, [odd[1], "Code"])
    full = [(id_, *(f"{id_}/{at}" for at in range(len(odd)))) for id_ in (1, 2)]
    assert warehouse.rows("orders") == [*full, (3, None, "3/1", *[None] * 5, "3/7", None, None)]


@pytest.mark.parametrize("cells", [1, 1000])
def test_names_do_not_depend_on_the_order_of_the_records(read, monkeypatch, cells):
    monkeypatch.setattr("airflow_incload.sources.records._MOST_CELLS", cells)
    records, results = [{"n": 1, "Id": "a"}, {"N": 2, "id": 5, "Id": "b"}, {"n": 3, "id": 6}], []
    for order in permutations(records):
        found = read("".join(json.dumps(record) + "\n" for record in order), "a.jsonl")
        results.append(sorted(str(sorted(zip(found.types.items(), row, strict=True))) for row in found.rows))
    assert (len(found.types), found.types["n"], found.types["id"]) == (3, "integer", "integer")
    assert results == results[:1] * 6


def test_options_know_a_column_by_either_name(read):
    assert read("xmin,xmax\n1,2\n", types={"xmin": "text", "xmax_": "text"}, cursor="xmin").rows == [("1", "2")]


def test_a_name_that_the_table_has_stays(jobs, folder, warehouse, target):
    warehouse.sql(f"create table orders (xmin int, {LONG}a text)")
    folder.write("a.csv", f"xmin,{LONG}a\n1,x\n")
    jobs.load(folder.source(), target, mode=Append())
    assert warehouse.rows("orders", f"xmin, {LONG}a") == [(1, "x")]


def test_file_column_may_not_hide_a_column(read):
    with pytest.raises(DataError, match="Set file_column to another name"):
        read("id,File\n1,a\n", file_column="file")


def test_what_other_programs_leave_in_a_folder_is_skipped(read, folder):
    for name in ["_committed_81", "_started_81", "_SUCCESS", "_metadata", "_common_metadata", "Thumbs.db", ".a.crc"]:
        folder.write(name, '{"added": []}')
    assert read("id\n1\n", "_orders.csv").rows == [(1,)]


@pytest.mark.parametrize("form", ["csv", "xlsx"])
@pytest.mark.parametrize(
    "values",
    [
        (30, 41.5, 7),
        (1990, 1985, 2001),
        ("2024-03-01", "2024-03-02", "2024-03-03"),
        ("1 Mar 2024", "2 Mar 2024", "3 Mar 2024"),
        (True, False, True),
        ("a@example.com", "b@example.com", "c@example.com"),
    ],
    ids=str,
)
def test_a_first_row_like_those_below_is_no_header(read, form, values):
    rows = list(zip(("Ayr", "Ely", "Rye"), values, strict=True))
    for step in (1, -1):
        with pytest.raises(DataError, match=r"line 1 has .* looks like a value .* Set header"):
            read(table(form, *rows[::step]), f"a.{form}")
    assert len(read(header=["town", "v"]).rows) == 3


@pytest.mark.parametrize("header", ["town,2023,2024", "town,2024-01-01,2024-02-01", "town,n,100"])
def test_a_value_may_name_a_column(read, header):
    found = read(f"{header}\nAyr,2010,5\nEly,6,7\nRye,8,9\n")
    assert (list(found.types), len(found.rows)) == (header.split(","), 3)


def test_a_column_of_lists_is_not_taken_for_a_table_below_a_title(read):
    with pytest.raises(DataError, match="Set header to its line"):
        read("tags\nred;big\nblue;small\n")
    assert read(header=1).rows == [("red;big",), ("blue;small",)]
