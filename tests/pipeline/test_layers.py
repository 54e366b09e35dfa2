"""Rules that hide only add up, through every layer of a pipeline file."""

import pytest

from tests.sources.http.conftest import api, new_api  # noqa: F401

HIDE = "mask: {email: redact}, exclude_columns: [password]"
MORE = "mask: {phone: redact}, exclude_columns: [note]"
PLAIN = "{url: '${SHOP}'}"


@pytest.fixture(autouse=True)
def people(shop):
    shop.sql("create table people (id bigint primary key, email text, password text, phone text, note text)")
    shop.insert("people", (1, "secret-email", "secret-password", "secret-phone", "secret-note"))


@pytest.mark.parametrize(
    ("source", "tables"),
    [
        (f"{{url: '${{SHOP}}', {HIDE}}}", f"- {{name: people, {MORE}}}"),
        (f"{{url: '${{SHOP}}', {HIDE}}}", f"- {{name: people, source: {{{MORE}}}}}\n- orders"),
        (f"{{url: '${{SHOP}}', {HIDE}}}", f'- "*"\ndefaults: {{{MORE}}}'),
        (PLAIN, f"- {{name: people, {MORE}}}\ndefaults: {{source: {{{HIDE}}}}}"),
        (PLAIN, f"- {{name: people, {MORE}, source: {{{HIDE}}}}}"),
        (PLAIN, f"- {{name: people, source: {{mask: null, exclude_columns: []}}, {MORE}}}\ndefaults: {{{HIDE}}}"),
        (PLAIN, f'- {{name: "*", source: {{{HIDE}}}}}\n- {{name: "peo*", source: {{{MORE}}}}}'),
        (PLAIN, f'- {{name: "*", {HIDE}}}\n- {{name: people, query: select * from people, keys: id, {MORE}}}'),
    ],
)
def test_rules_add_up(incload, pipeline, warehouse, source, tables):
    incload("run", pipeline(tables, source=source))
    assert warehouse.rows("people") == [(1, "***", "***")]


@pytest.mark.parametrize("query", ['select * from "people"', "select * from {{ 'PEO' ~ 'PLE' }}"])
def test_a_query_gets_the_rules_of_the_tables_that_it_may_read(incload, pipeline, warehouse, query):
    entries = f"""
        - {{name: "peo*", {HIDE}}}
        - {{name: other, query: "select id, status as email from orders", keys: id}}
        - name: report
          query: {query}
          keys: id
    """
    incload("run", pipeline(entries))
    assert warehouse.rows("report") == [(1, "***", "secret-phone", "secret-note")]
    assert warehouse.rows("other", "email") == [("new",)] * 3


@pytest.mark.parametrize(
    ("defaults", "entry"),
    [
        ("rename: {HomePhone: home}, mask: {home: redact}", "rename: {HomePhone: other}"),
        ("naming: snake_case, mask: {home_phone: redact}", "naming: null"),
    ],
)
def test_a_rule_keeps_its_column_when_an_entry_names_that_otherwise(
    incload, pipeline, shop, warehouse, defaults, entry
):
    shop.sql("alter table people rename phone to HomePhone")
    incload("run", pipeline(f"- {{name: people, {entry}}}\ndefaults: {{{defaults}}}"))
    assert warehouse.rows("people")[0][3] == "***"


def test_rules_add_up_for_a_file(incload, pipeline, warehouse, tmp_path):
    (file := tmp_path / "people.csv").write_text("id,email,password,phone,note\n1,a,b,c,d\n")
    incload("run", pipeline(f"- {{name: people, keys: id, {MORE}}}", source=f"{{path: '{file}', {HIDE}}}"))
    assert warehouse.rows("people") == [(1, "***", "***")]


def test_rules_add_up_for_an_api(incload, pipeline, warehouse, api):  # noqa: F811
    api.hook = lambda request: (200, {}, [{"id": 1, "email": "a", "password": "b", "phone": "c", "note": "d"}])
    source = f"{{http: {{url: '{api.url}', {HIDE}}}}}"
    entry = f"- {{name: people, keys: id, source: {{http: {{endpoint: /people, {MORE}}}}}}}"
    incload("run", pipeline(entry, source=source))
    assert warehouse.rows("people") == [(1, "***", "***")]
