from datetime import UTC
from urllib.parse import unquote

import pytest

from airflow_incload import Append, HttpSource
from airflow_incload.core.cursor import Window
from airflow_incload.core.errors import ConfigError, DataError, TransientError
from airflow_incload.pipeline.plan import load_pipeline
from airflow_incload.pipeline.templates import outside_airflow, rendered
from tests.support.databases import at

TOKEN = {"type": "token", "path": "next", "param": "from"}


@pytest.fixture
def lines(api):
    """By order, how many lines it has, or the answer to give. They come one to a page."""
    lines = {"1": 2, "2": 0}

    def answer(request):
        if request.path == "/orders":
            return None
        count = lines.get(unquote(request.path.split("/")[2]), 1)
        if not isinstance(count, int):
            return count
        line = int(request.query.get("from", "n1")[1:])
        return 200, {}, {"data": [{"line": line}][:count], "next": f"n{line + 1}" if line < count else None}

    api.hook = answer
    return lines


@pytest.fixture
def target(warehouse):
    return warehouse.target(keys=["parent_id", "line"])


def items(api, parent=None, **options):
    defaults = {"endpoint": "/{id}/items", "records": "data", "paging": TOKEN}
    return HttpSource(parent=parent or api.source(), **defaults | options)


def asked(api):
    return [request.path for request in api.seen if request.path != "/orders"]


@pytest.mark.parametrize("cursor_param", ["since", None])
def test_only_the_children_of_changed_parents_are_read(jobs, api, lines, warehouse, target, cursor_param):
    source = items(api, api.source(cursor_param=cursor_param))
    assert jobs.load(source, target).state.position.watermark == at(50).replace(tzinfo=UTC)
    assert warehouse.rows("orders", "parent_id, line") == [(1, 1), (1, 2), (3, 1), (4, 1), (5, 1)]

    api.add(2, 60)
    lines["2"] = 1
    api.seen.clear()
    assert jobs.load(source, target).counts.inserted == 1
    assert asked(api) == ["/orders/5/items", "/orders/2/items"]


def test_a_parent_that_comes_twice_gives_its_children_once(jobs, api, lines, warehouse):
    api.add(1, 60)
    for _ in range(2):
        jobs.load(items(api), warehouse.target(), mode=Append())
    assert warehouse.rows("orders", "parent_id, line") == [(1, 1), (1, 2), (3, 1), (4, 1), (5, 1)]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((500, {}, {}), "for id 4, page 1"),
        ((404, {}, {}), "skip_missing"),
        ((200, {}, {"data": [], "total": 1}), "1 rec"),
    ],
)
def test_one_failed_child_fails_the_read(jobs, api, lines, warehouse, target, answer, message):
    lines["4"] = answer
    with pytest.raises((TransientError, ConfigError), match=message):
        jobs.load(items(api), target)
    del lines["4"]
    assert jobs.load(items(api), target).counts.inserted == 5


def test_missing_children_may_be_skipped(api, lines, read, caplog):
    lines["1"] = (404, {}, {})
    assert [row["parent_id"] for row in read(items(api, skip_missing=True))] == [3, 4, 5]
    assert "not found for 1 of 5 parents" in caplog.text


def test_a_key_stays_text(api, lines, read):
    api.orders = [{"id": key, "updated_at": None} for key in ("../a b?c=d#e", "%2e%2e", "{id}", "007", "é")]
    rows = read(items(api, api.source(cursor=None, cursor_param=None), params={"of": "{id}"}, body={"ids": ["{id}"]}))
    keys = [order["id"] for order in api.orders]
    assert [row["parent_id"] for row in rows] == keys
    assert [unquote(path.split("/")[2]) for path in asked(api)] == keys
    assert {path.count("/") for path in asked(api)} == {3}
    assert [(r.query, r.body) for r in api.seen[-5:]] == [({"of": key}, {"ids": [key]}) for key in keys]


@pytest.mark.parametrize("key", [None, "", "..", {"a": 1}])
def test_a_parent_without_a_usable_key_is_a_bad_row(jobs, api, lines, target, key):
    api.add(key, 60)
    with pytest.raises(DataError, match="its parent has no id"):
        jobs.load(items(api), target)
    assert jobs.load(items(api), target, max_rejects=1).counts.inserted == 5


def test_a_misspelt_placeholder_and_a_forgotten_parent(api, lines, read):
    with pytest.raises(ConfigError, match=r"no field order_id, which its child endpoint names\. Its fields: id, "):
        read(items(api, endpoint="/{order_id}/items"))
    with pytest.raises(ConfigError, match="Set its parent"):
        api.source(endpoint="/{id}/items")


def test_a_childs_own_field_is_never_overwritten(api, lines, read):
    lines["1"] = (200, {}, {"data": [{"parent_id": 77, "order_id": 1}]})
    with pytest.raises(ConfigError, match="Set parent_prefix"):
        read(items(api))
    assert read(items(api, parent_prefix="order_"))[0]["parent_id"] == 77


def test_grandchildren_with_the_headers_and_the_key_of_the_first_parent(api, lines, read):
    api.orders, children = api.orders[:1], api.hook
    api.hook = lambda r: (200, {}, {"note": {"text": r.path}}) if "note" in r.path else children(r)
    parent = items(api, api.source(headers={"X-Shop": "eu"}, params={"api_key": "k", "status": "any"}))
    notes = HttpSource(
        parent=parent, endpoint="/{parent_id}/{line}/note", one_record=True, flatten=1, parent_prefix="_"
    )
    assert [(row["_parent_id"], row["_line"], row["note__text"]) for row in read(notes)] == [
        (1, 1, "/orders/1/1/note"),
        (1, 2, "/orders/1/2/note"),
    ]
    assert (api.seen[-1].headers["X-Shop"], api.seen[-1].query) == ("eu", {"api_key": "k"})


def test_a_backfill_takes_the_parents_in_its_range(jobs, api, lines, warehouse, target):
    jobs.load(items(api), target, window=Window("2024-03-01T10:30Z", "2024-03-01T10:50Z"))
    assert (warehouse.rows("orders", "parent_id"), len(asked(api))) == ([(3,), (4,)], 2)


def test_the_parent_is_part_of_the_stream_and_shows_no_credential(api):
    sources = [items(api, api.source(params={"status": status, "token": "hush"})) for status in ("new", "paid")]
    assert sources[0].identity() != sources[1].identity()
    assert ("hush" in sources[0].secrets(), "hush" in f"{sources[0]} {sources[0].serialize()}") == (True, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endpoint": "/items"}, "must name a field of its parent"),
        ({"cursor": "updated_at"}, "no cursor of its own"),
        ({"conn_id": "other"}, "uses its parent's connection"),
        ({"params": {"filter": "order eq '{id}'"}}, "the whole value"),
        ({"parent": {"endpiont": "/orders"}}, "parent takes no endpiont"),
    ],
)
def test_bad_options(api, options, message):
    with pytest.raises(ConfigError, match=message):
        items(api, **options)


def test_an_object_that_turns_null_clears_its_columns(jobs, api, warehouse):
    api.orders[0]["to"] = {"city": "Oslo", "at": {"lat": 59}}
    source, target = api.source(flatten=1), warehouse.target(keys=["id"])
    jobs.load(source, target)
    assert warehouse.sql("select to__city, to__at from orders where id = 1") == [("Oslo", '{"lat":59}')]
    api.add(1, 60, to=None)
    jobs.load(source, target)
    assert warehouse.sql("select to__city, to__at from orders where id = 1") == [(None, None)]


@pytest.mark.parametrize("cursor", [{}, {"cursor": None, "cursor_param": None}], ids=["cursor", "no cursor"])
@pytest.mark.parametrize("field", ["a" * 70, "_embedded", "to"])
def test_a_shortened_column_is_cleared_too(jobs, api, warehouse, cursor, field):
    source, target = api.source(flatten=True, **cursor), warehouse.target(keys=["id"])
    api.orders[4] |= {field: {"b" * 60: "Oslo"}, f"{field}2": {"b" * 60: "Rome"}}
    for _ in range(2):
        jobs.load(source, target)
        assert warehouse.rows("orders")[4][3:] == ("Oslo", "Rome")
    api.orders[4][field] = None
    jobs.load(source, target)
    assert warehouse.rows("orders")[4][3:] == (None, "Rome")


def test_a_pipeline_files_parent_is_rendered_and_takes_the_cursor(jobs, api, lines, read, tmp_path):
    (path := tmp_path / "api.yaml").write_text(f"""
name: api
source: {{http: {{url: "{api.url}", records: data}}}}
target: {{url: "sqlite://"}}
tables:
  - name: items
    replication_key: updated_at
    source:
      http:
        endpoint: /orders/{{id}}/items
        parent:
          endpoint: /orders
          params: {{run: "{{{{ run_id }}}}"}}
          paging: {{type: token, path: meta.next, param: after}}
        paging: {{type: token, path: next, param: from}}
""")
    rows = read(rendered(load_pipeline(path).tables[0], outside_airflow(jobs.run("r1"))).source)
    assert (len(rows), rows[0]["parent_updated_at"], api.seen[0].query) == (
        5,
        at(10).replace(tzinfo=UTC),
        {"run": "r1"},
    )
