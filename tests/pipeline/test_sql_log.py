import json

import pytest

from airflow_incload.engines.sql_log import without_values
from airflow_incload.engines.sql_syntax import MYSQL, SNOWFLAKE, STANDARD
from tests.support.databases import ENGINES, PORTABLE, at


@pytest.mark.parametrize("engine", [*ENGINES, PORTABLE])
def test_statements_are_logged_without_values(incload, pipeline, shop, warehouse):
    shop.insert("orders", (987654, "confidential", at(200)))
    table = {"name": "orders", "cursor": "updated_at", "where": "status <> 'hunter2'"}
    table["post_sql"] = "update orders set status = 'hunter3' where id = 424242 -- hunter4"
    ends = [json.dumps({"url": db.url, "portable": db.portable}) for db in (shop, warehouse)]
    path = pipeline(f"- {json.dumps(table)}", *ends)
    said = incload("run", path, "--log-sql")
    shop.insert("orders", (987655, "confidential", at(300)))
    said += incload("run", path, "--log-sql")
    statements = "\n".join(line for line in said.splitlines() if not line.startswith("orders: "))
    for words in ("reader: SELECT", "status <> ?", "writer: CREATE TABLE", "update orders set status = ? where id = ?"):
        assert words in statements
    assert [value for value in ("hunter", "confidential", "98765", "424242", "2024-") if value in statements] == []
    assert "SELECT" not in incload("run", path)
    path.write_text(f"log_sql: true\n{path.read_text()}")
    assert "SELECT" in incload("run", path)


@pytest.mark.parametrize("engine", ["mysql"])
def test_the_log_reads_strings_as_the_servers_sql_mode_does(incload, pipeline, shop, warehouse):
    table = {"name": "orders", "where": r"status <> 'C:\' and status <> 'hunter2'"}
    url = f"{shop.url}{'&' if '?' in shop.url else '?'}sql_mode=NO_BACKSLASH_ESCAPES"
    path = pipeline(f"- {json.dumps(table)}", json.dumps({"url": url}), json.dumps({"url": warehouse.url}))
    said = incload("run", path, "--log-sql")
    assert "status <> ? and status <> ?" in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    ("syntax", "sql", "shown"),
    [
        (STANDARD, """select "it's", 'a''b', c1 from t2""", """select "it's", ?, c1 from t2"""),
        (STANDARD, r"select E'a\'b', 'c\', 'd'", "select ?, ?, ?"),
        (STANDARD, "do $x$ a $$ b $x$; select $$c$$, 1.5e3", "do ?; select ?, ?"),
        (STANDARD, "select /* a */ x -- it's\n, 'd' /* e /* f */ g */", "select x , ?"),
        (STANDARD, "select x in (1, 2, 3, 4, 5), 'never ends", "select x in (?, ...), ?"),
        (STANDARD, r"select x, E'never \' ends", "select x, ?"),
        (STANDARD, "select x, $a$ never ends $A$ here", "select x, ?"),
        (STANDARD, "select x /* never ends", "select x ?"),
        (MYSQL, 'select x, "never ends', "select x, ?"),
        (SNOWFLAKE, r"""select "it's", 'a\'b', $$c$$""", """select "it's", ?, ?"""),
        (MYSQL, r"""select `it's`, 'a\'b', "c", 0x1F # d""", "select `it's`, ?, ?, ?"),
    ],
)
def test_every_kind_of_literal_is_hidden(syntax, sql, shown):
    assert without_values(sql, syntax) == shown
