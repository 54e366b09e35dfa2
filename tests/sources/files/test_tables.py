"""What stands above, below and beside a table is left out, in a CSV file as in a sheet."""

import csv
import io
import logging
from decimal import Decimal

import pytest

from airflow_incload import Append, Replace
from airflow_incload.core.errors import DataError
from tests.sources.files.test_formats import workbook

FORMS = ["ragged.csv", "padded.csv", "a.xlsx"]
BOOKINGS = [["Tag", "Text", "Betrag"], ["2024-05-02", "Miete", -700], ["2024-05-03", "Lohn", 2100], ["2024-05-06", "Bahn", -49]]  # fmt: skip
STOCK = [["fruit", "crates"], ["pears", 4], ["plums", 7], ["figs", 1]]
WORDS = [["who", "where"], ["Kim", "Ayr"], ["Orr", "Ely"], ["Poe", "Rye"]]


def saved(form, rows):
    if form == "a.xlsx":
        return workbook(data=[[None if cell == "" else cell for cell in row] for row in rows])
    if form == "padded.csv":
        width = max(map(len, rows))
        rows = [[*row, *[""] * (width - len(row))] for row in rows]
    csv.writer(text := io.StringIO(), delimiter=";").writerows(rows)
    return text.getvalue()


@pytest.fixture(params=FORMS)
def table(request, read):
    """Reads the rows, and returns the names and the rows that were found, as text."""

    def table(*rows, **options):
        found = read(saved(request.param, rows), request.param, **options)
        assert not found.bad
        return [list(found.types), *([str(cell) for cell in row] for row in found.rows)]

    return table


def as_text(rows):
    return [[str(cell) for cell in row] for row in rows]


ABOVE = {
    "captions": [["Konto:", "DE00 1234"], ["Saldo:", "1.351,00 EUR"], []],
    "captions without a gap": [["Konto:", "DE00 1234"], ["Von:", "01.05.2024"]],
    "a long letter": [[f"Clause {n} of the terms, which apply"] for n in range(40)],
    "a summary": [["Summary", "", "Amt."], ["Opening balance", "", 0], ["Credits", "", 2100], []],
    "a wider block": [["Inhaber", "IBAN", "Art", "Stand", "Ort"], ["Kim", "DE00", "Giro", 5, "Ulm"], []],
    "a wide title": [["Statement", "May", "EUR"], []],
}


@pytest.mark.parametrize("above", ABOVE)
def test_a_preamble_is_left_out(table, above):
    assert table(*ABOVE[above], *BOOKINGS) == as_text(BOOKINGS)


BELOW = {
    "a total": (BOOKINGS, [["Total", "", 1351]]),
    "a total in the second column": (BOOKINGS, [["", "Summe", 1351]]),
    "a dated balance": (BOOKINGS, [[], ["2024-05-31", "Endsaldo", ""]]),
    "remarks": (BOOKINGS, [[], ["All figures are provisional."], [], ["Printed by Kim", "2024-06-01"]]),
    "a count": (BOOKINGS, [["(3 rows)"]]),
    "a total under words": (STOCK, [["Grand Total", 12]]),
    "a total and its mean": (STOCK, [["TOTAL:", 12], ["Average", 4], [], ["Source: the shed"]]),
    "a total without a label": (STOCK, [[], ["", 12]]),
    "a source": (STOCK, [["Source: the shed"]]),
    "a total in Polish": (STOCK, [["Razem", 12]]),
    "a drawn line": (STOCK, [["-----", "------"], ["Total", 12]]),
    "a balance without a date": (BOOKINGS, [["", "Closing balance", 2000]]),
}


@pytest.mark.parametrize("below", BELOW)
def test_a_footer_is_left_out(table, below):
    rows, footer = BELOW[below]
    assert table(*rows, *footer) == as_text(rows)


@pytest.mark.parametrize(
    "rows",
    [
        [*BOOKINGS, ["2024-05-07", "Total", -60]],
        [*STOCK, ["Total Recall", 3]],
        [*STOCK, [], ["sloes", 13]],
        [*BOOKINGS, [], ["2024-05-07", "Balance transfer", 5]],
        [["year", "sex", "n"], [2023, "f", 1], [2023, "Total", 4], [2024, "f", 0], [2024, "Total", 2]],
        [*WORDS, ["Total", "Paris"]],
    ],
    ids=lambda rows: str(rows[-1]),
)
def test_a_last_row_that_is_data_stays(table, rows):
    assert table(*rows) == as_text(filter(None, rows))


@pytest.mark.parametrize("last", [["Total", 9], ["Total fruit", 12], ["", 12], ["Ukupno", 12]], ids=str)
def test_a_last_row_that_may_be_either_is_asked_about(table, last):
    with pytest.raises(
        DataError, match=r"line 5 \(.*\) may be a row of totals or a row of the table\. Set footer to 1"
    ):
        table(*STOCK, last)
    assert table(*STOCK, last, footer=1) == as_text(STOCK)
    assert len(table(*STOCK, last, footer=0)) == 5


@pytest.mark.parametrize(
    "rows",
    [
        [*BOOKINGS, [], ["vorgemerkt", "Kino", -12]],
        [*BOOKINGS, [], ["2024-05-07", "Kino", -12], ["All", "Kino", -3]],
        [["who", "phone", "age"], ["Kim", "a", 30], ["Orr", "b", 41], ["Poe", "c", 25], [], ["Max", "", 19]],
        [["day", "pump", "litres", "paid"], ["2024-05-02", "Esso", 40, 61], ["2024-05-09", "Total", 40, 64]],
        [*WORDS, ["Note: ask Kim", ""]],
    ],
    ids=lambda rows: str(rows[-1]),
)
def test_a_row_that_may_be_data_is_never_dropped_unasked(read, rows):
    with pytest.raises(DataError, match=r"or a row of the table\. Set footer to 1 "):
        read(saved("padded.csv", rows))


def test_a_second_row_that_repeats_an_amount_is_no_total(read):
    assert len(read("day,what,n\n2024-05-02,pears,4\n,plums,4\n,figs,1\n").rows) == 3


def test_a_number_too_large_for_a_float_makes_no_row_a_total(read):
    assert len(read(f"id,name,amount\n1,a,{'9' * 400}\n2,b,5\n3,c,7\n4,d,2\n,,3\n").rows) == 5


def test_a_row_below_a_total_stays(read):
    assert read(saved("padded.csv", [*BOOKINGS, ["Total", "", 1351], ["", "Kino", -12]])).rows[3:] == [
        (None, "Kino", -12)
    ]


SALES = ["shop", "fruit", "crates"]
AYR = [["Ayr", "pears", 4], ["Ayr", "Total Tropical", 7]]
ELY = [["Ely", "figs", 2], ["Ely", "plums", 6]]


@pytest.mark.parametrize(
    ("ayr", "ely", "end"),
    [
        (["Ayr Total", "", 11], ["Ely Total", "", 8], [["Grand Total", "", 19]]),
        (["Total for Ayr", "", 11], ["Total for Ely", "", 8], [[], ["TOTAL", "", 19]]),
        (["Ayr", "Subtotal", 11], ["Ely", "Subtotal", 8], []),
    ],
    ids=lambda row: str(row[:2]),
)
def test_subtotals_are_left_out(table, ayr, ely, end):
    rows = [SALES, *AYR, ayr, *ELY, ely, *end]
    assert table(*rows) == as_text([SALES, *AYR, *ELY])
    assert len(table(*rows, footer=0)) == len(list(filter(None, rows)))


@pytest.mark.usefixtures("small_blocks")
def test_subtotals_of_several_levels_are_left_out_of_a_long_file(read):
    shop = "Ayr,pears,4.10\nAyr,figs,2.25\nShop total,,6.35\n"
    found = read("shop,fruit,kg\n" + (shop * 2 + "County total,,12.70\n") * 16 + "Total,,203.20\n")
    assert [fruit for _, fruit, _ in found.rows] == ["pears", "figs"] * 32


STATISTICS = [SALES, *AYR, ["Ayr", "Total", 11], *ELY]


@pytest.mark.parametrize(
    ("rows", "what"),
    [
        (STATISTICS, "a total"),
        ([SALES, ["Total", "", 19], *AYR, *ELY], "a total"),
        ([STOCK[0], ["Total", 12], *STOCK[1:]], "a total"),
        ([SALES, ["Ayr", "figs", 300], ["Ayr", "pears", 404], ["Ayr Total", "", 705], *ELY], "a total"),
        ([["film", "by", "stars"], ["Heat", "Mann", 8], ["Total Recall", "", 8], ["Up", "Docter", 7]], "a total"),
        ([*BOOKINGS, ["Pending bookings", "", ""], *BOOKINGS[1:]], "a heading"),
        ([BOOKINGS[0], ["", "Opening balance", 90], *BOOKINGS[1:]], "a balance"),
        ([*BOOKINGS, ["Average", "", 450], *BOOKINGS[1:]], "a mean"),
        ([*STOCK, ["Average", 4]], "a row of totals"),
        ([["type", "n", "kg"], ["D", 1, 4], ["D", 2, 7], ["D", 3, 8], ["T", 3, 19]], "a row of totals"),
        ([["word", "id"], ["Start", 1], ["Next", 2], ["Total", 3], ["End", 4]], "a row of totals"),
    ],
)
def test_a_row_that_may_be_no_data_is_asked_about(table, rows, what):
    with pytest.raises(DataError, match=f"may be {what} or a row of the table. Set footer to "):
        table(*rows)
    assert len(table(*rows, footer=0)) == len(rows)


@pytest.mark.parametrize(
    "rows",
    [
        [["firm", "staff"], ["Esso", 70], ["Total", 95], ["Eni", 31]],
        [
            ["name", "seat", "staff"],
            ["Esso", "", 70],
            ["Total", "", 95],
            ["Eni", "Rome", 31],
            ["BP", "London", 8],
            ["Q8", "Kuwait", 5],
        ],
        [["firm", "id"], ["Esso", 1], ["Eni", 2], ["Total", 3], ["BP", 4]],
        [["day", "pump", "litres"], ["2024-05-02", "Esso", 40], ["2024-05-09", "Total", 40], ["2024-05-11", "BP", 9]],
        [
            ["film", "by", "stars"],
            ["Heat", "Mann", 8],
            ["Total Recall", "", 7],
            ["Up", "", ""],
            ["Jaws", "Spielberg", 9],
        ],
        [BOOKINGS[0], ["2024-05-01", "Opening balance", 90], *BOOKINGS[1:]],
        [["rating", "votes"], ["Good", 9], ["Poor", 2], ["Average", 7]],
        [["base", "code"], ["A", 0], ["C", 1], ["G", 2], ["T", 3]],
        [["who", "age", "kg"], *(["Kim", n, 70] for n in range(80)), ["Orr", "withheld", "not taken"], ["Poe", 4, 9]],
    ],
    ids=lambda rows: rows[0][0],
)
def test_a_clean_table_with_such_words_loads_whole(table, rows):
    assert len(table(*rows)) == len(rows)


@pytest.mark.parametrize("mode", [Append(), Replace()], ids=["append", "replace"])
def test_a_later_file_with_a_row_that_may_be_no_data_is_asked_about(jobs, folder, target, mode):
    folder.write("1.csv", saved("padded.csv", [SALES, *ELY]))
    jobs.load(folder.source(), target, mode=mode)
    folder.write("2.csv", saved("padded.csv", STATISTICS))
    with pytest.raises(DataError, match=r"2\.csv: line 4 .* may be a total"):
        jobs.load(folder.source(), target, mode=mode)


@pytest.mark.parametrize(
    ("value", "header"),
    [("on", [["item", "crates"]]), ("on", [[], ["fruit", "crates"]]), (3, [["item", "quantity"]])],
    ids=str,
)
def test_a_table_below_a_long_preamble_of_its_own_width_is_asked_for(table, value, header):
    rows = [["Device", "Scale"], *([f"Setting {n}", value] for n in range(150)), *header, *STOCK[1:]]
    line = 151 + len(header)
    with pytest.raises(DataError, match=f"the header may be line 1 or line {line} .* Set header"):
        table(*rows)
    assert table(*rows, header=line) == as_text([header[-1], *STOCK[1:]])


@pytest.mark.parametrize("line", ["FRUIT,Crates", '\ufeff"fruit","crates"', "-----,------", "-----+------"])
def test_a_repeated_header_or_a_drawn_line_is_left_out(read, line):
    found = read(f"fruit,crates\n{line}\npears,4\n{line}\nfigs,1\n")
    assert (found.rows, found.bad) == ([("pears", 4), ("figs", 1)], {})


def test_a_table_below_too_many_titles_is_asked_for(read):
    text = saved("padded.csv", [*([f"Clause {n}"] for n in range(70)), *BOOKINGS])
    with pytest.raises(DataError, match=r"may be line 1 or line 71 .* Set header"):
        read(text)
    assert len(read(header=71).rows) == 3
    with pytest.raises(DataError, match=r"than in its first 60 rows.* Set header"):
        read(saved("padded.csv", [*([f"Clause {n}"] for n in range(70)), *WORDS]))


@pytest.mark.usefixtures("small_blocks")
def test_a_total_is_checked_against_every_row(read):
    rows = "".join(f"fruit {n};1.000,{n % 10}0\n" for n in range(150))
    found = read(f"what;kg\n{rows}Gesamt;150.067,50 EUR\n", decimal=",")
    assert (len(found.rows), sum(kg for _, kg in found.rows)) == (150, Decimal("150067.5"))
    assert len(read(footer=120, decimal=",").rows) == 31


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        ([["Stock take", "June"], *STOCK], "line 1 or line 2: 'Stock take | June' or 'fruit | crates'"),
        ([["Staff", "Acme"], ["name", "town"], *WORDS[1:]], "line 1 or line 2"),
        (
            [["Report", "Stock"], ["By", "Kim"], ["State", "Final"], ["item", "quantity"], *STOCK[1:]],
            "line 1 or line 4",
        ),
        ([*BOOKINGS, [], ["Tag", "Posten", "Zins"], *BOOKINGS[1:]], "line 1 or line 6"),
    ],
)
def test_two_headers_are_asked_about(table, rows, lines):
    with pytest.raises(DataError) as error:
        table(*rows)
    assert f"the header may be {lines}" in str(error.value)
    assert "Set header" in str(error.value)


@pytest.mark.parametrize(
    "row", [["5 May 2024", "Bakery", "3.20"], ["Bakery", "$3.20"], ["Kim", "kim@example.com"]], ids=str
)
def test_a_single_row_is_not_taken_for_a_header(table, row):
    with pytest.raises(DataError, match=r"line 1 has .* Set header"):
        table(row)


@pytest.mark.parametrize("units", [["", "", "EUR"], ["-", "", "(in thousands)"]], ids=str)
def test_a_row_of_units_is_left_out(table, units):
    assert table(BOOKINGS[0], units, *BOOKINGS[1:]) == as_text(BOOKINGS)


@pytest.mark.parametrize(
    "rows",
    [
        [["state", "who"], ["paid", "Kim"], ["pending", "Orr"], ["pending", "Poe"]],
        [["setting", "value"], ["mode", "fast"], ["retries", 3], ["wait", 5]],
    ],
    ids=lambda rows: rows[0][0],
)
def test_a_first_row_of_words_may_be_data(table, rows):
    assert table(*rows) == as_text(rows)


def test_a_statement_without_bookings_has_its_columns(table):
    assert table(["Account:", "1234"], [], ["Date", "Payee", "Amount"]) == [["Date", "Payee", "Amount"]]


def test_a_header_with_blank_names_below_titles(table):
    titles = [["Office of Works"], ["For the board"], [], ["June 2011"]]
    found = table(*titles, ["Class", "Kind", ""], [], ["10-00", "", "Roads"], ["", "10-10", "Lanes"])
    assert found == [["Class", "Kind", "column_3"], ["10-00", "None", "Roads"], ["None", "10-10", "Lanes"]]


def test_spare_columns_beside_a_table(table):
    header, *rows = WORDS
    rows = [[*rows[0], "", "ask", "again"], [*rows[1], "", "", ""], [*rows[2], "", "", ""], ["", "", "", "done", ""]]
    found = table([*header, "", "", ""], *rows)
    assert [row[:2] for row in found] == WORDS
    assert found[:2] == [["who", "where", "column_4", "column_5"], ["Kim", "Ayr", "ask", "again"]]


def test_a_header_may_end_in_blank_cells_above_words(read):
    assert read("who,where,,\nKim,Ayr,a,b\nOrr,Ely\n").rows == [("Kim", "Ayr", "a", "b"), ("Orr", "Ely", None, None)]
    assert read("who,n" + "," * 9000 + "\nKim,1" + "," * 9000 + "\n").rows == [("Kim", 1)]


def test_a_cut_last_line_is_no_footer(read):
    assert list(read("fruit,crates,shed\npears,4,a\n\nplums,7\n").bad) == ["a.csv line 4"]
    assert read("id,n\n1,4\nsomething went wrong\n").bad["a.csv line 3"].endswith("set footer")


def test_the_log_says_what_was_left_out_but_shows_no_hidden_value(table, caplog):
    rows = [["Konto:", "DE00"], [], *BOOKINGS, ["Total", "", 1351]]
    with caplog.at_level(logging.INFO):
        table(*rows, exclude_columns=["Text"])
        assert "left out above the header: line 1" in caplog.text
        assert "DE00" not in caplog.text
        table(*rows)
    assert "left out above the header: line 1 ('Konto: | DE00')" in caplog.text
    assert "left out below the table: line 7 ('Total | 1351')" in caplog.text


@pytest.mark.parametrize("mode", [Append(), Replace()], ids=lambda mode: mode.name)
@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("place,depth\ntown,m\nAyr,4\nEly,6\n", {"header": 1}),
        ("a, b;c, d\ne, f;g, h\n", {"delimiter": ","}),
        ("who~n\nKim~1\n", {"delimiter": ","}),
        ('"who,n"\n"Kim,1"\n', {"delimiter": ","}),
    ],
)
def test_a_table_keeps_the_columns_that_it_has(jobs, folder, warehouse, target, mode, text, told):
    """The options read each file as the last release did without them."""
    folder.write("1.csv", text)
    jobs.load(folder.source(**told), target, mode=mode)
    columns, rows = warehouse.columns("orders"), warehouse.rows("orders")
    folder.write("2.csv", text)
    jobs.load(folder.source(), target, mode=mode)
    assert (warehouse.columns("orders"), warehouse.rows("orders")) == (columns, sorted(rows * 2))


@pytest.mark.parametrize("mode", [Append(), Replace()], ids=lambda mode: mode.name)
@pytest.mark.parametrize("text", ["Orr,Ely\nPoe,Rye\n", "Orr,Ely\n", "Access denied\nPlease sign in\n"])
def test_a_file_with_none_of_the_earlier_columns_is_refused(jobs, folder, warehouse, target, mode, text):
    first = folder.write("1.csv", "who,town\nKim,Ayr\n")
    jobs.load(folder.source(), target, mode=mode)
    first.unlink()
    folder.write("2.csv", text)
    with pytest.raises(DataError, match=r"2\.csv has none of the columns of the files before it"):
        jobs.load(folder.source(), target, mode=mode)
    assert warehouse.rows("orders", "who, town") == [("Kim", "Ayr")]


def test_a_replace_knows_its_files_by_their_own_names(jobs, folder, warehouse, target):
    for name in ("Kim", "Orr"):
        folder.write("1.csv", f"who,town\n{name},Ayr\n")
        jobs.load(folder.source(rename={"who": "person", "town": "place"}), target, mode=Replace())
    assert warehouse.rows("orders", "person, place") == [("Orr", "Ayr")]


def test_a_first_run_compares_its_files_with_each_other(read, folder):
    folder.write("0.csv", "No results\n")
    assert len(read("who,town\nKim,Ayr\n", "1.csv").rows) == 1
    with pytest.raises(DataError, match=r"2\.csv has none of the columns of the files before it"):
        read("Orr,Ely\nPoe,Rye\n", "2.csv")


def test_a_web_page_is_no_table(read):
    with pytest.raises(DataError, match="it is an HTML or XML page"):
        read("<!DOCTYPE html>\n<p>Please sign in</p>\n")


def test_a_hidden_column_that_comes_twice_needs_a_rule_for_each(read):
    with pytest.raises(DataError, match="has the hidden column phone again, as phone_2"):
        read("id,phone,phone\n1,a,b\n", mask={"phone": "redact"})
    assert read(mask={"phone*": "redact"}).rows == [(1, "***", "***")]
