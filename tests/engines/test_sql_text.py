import pytest

from airflow_incload.core.schema import TableName
from airflow_incload.engines.sql_syntax import MYSQL, STANDARD, syntax_of
from airflow_incload.engines.sql_text import code_in, tables_in, words_in


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ("kind = 'it''s new' -- or old", {"kind"}),
        (r"path = 'C:\' and day < now() and kind = 'new'", {"path", "and", "day", "now", "kind"}),
        ("flags # 4 = 0 and day < now()", {"flags", "and", "day", "now"}),
        ("/* ' */ day < now() and kind = 'new'", {"day", "now", "and", "kind"}),
        ("/* -- */ day < now()", {"day", "now"}),
        ("\"Owner's Day\" < now() and kind = 'new'", {"owner's day", "now", "and", "kind"}),
        ("kind = $$it's$$ and day < now() and kind <> $x$ -- $x$", {"kind", "and", "day", "now"}),
        (r"kind = E'it\'s' and day < now() and kind = 'new'", {"kind", "and", "day", "now"}),
        ("/* a /* b */ it's */ day < now()", {"a", "b", "it", "s", "day", "now"}),
        ("kind = 'new' /*! and day < now() */", {"kind", "and", "day", "now"}),
    ],
)
def test_only_strings_and_line_comments_hide_words(where, words):
    assert words_in(code_in(where, STANDARD)) == words


@pytest.mark.parametrize(
    "where",
    [
        r"kind = 'it\'s' and day < now() and kind = 'new'",
        "kind = 1 # it's one\n and day < now() and kind = 'new'",
        "kind = 2--1 and day < now()",
        "kind = 1 --\n and day < now()",
        """"kind" = 'new' and `day` < now()""",
    ],
)
def test_mysql_has_its_own_strings_and_comments(where):
    assert words_in(code_in(where, MYSQL)) == {"kind", "and", "day", "now"}


@pytest.mark.parametrize("dialect", ["sqlite", "mssql"])
@pytest.mark.parametrize("name", ["Owner's id", "Cost $$", "a -- b"])
def test_a_name_in_brackets_hides_nothing(dialect, name):
    where = f"[{name}] > 0 and day < now() and kind = 'new' and [{name}] < 9"
    assert code_in(where, syntax_of(dialect)) == where.replace("'new'", " ")


def test_tables_are_found_as_stored_origins_have_them():
    query = 'select * from shop.sales."Orders" join `items` using (id) -- was from old_items'
    assert tables_in(query) == {TableName("Orders", "sales"), TableName("items"), TableName("old_items")}
