"""A read is complete, or it fails. The servers here answer in the shapes of well-known APIs."""

import json

import pytest

from airflow_incload import HttpSource
from airflow_incload.core.errors import ConfigError, DataError, TransientError
from airflow_incload.sources.http.envelope import next_link

ALL = [1, 2, 3, 4, 5]
PAGE = {"type": "page", "param": "page"}
OFFSET = {"type": "offset", "param": "at"}


class Slice:
    """Two of the records, from where the request asks."""

    def __init__(self, request, total, first_page=1):
        body = request.body or {}
        asked = {"at": request.headers.get("X-At", 0)} | request.query | body | body.get("variables", {})
        self.number = int(asked.get("page", first_page))
        self.start = int(str(asked["at"]).strip("t[]")) + (self.number - first_page) * 2
        self.total, self.end, self.pages = total, self.start + 2, -(-total // 2)
        self.rows = [{"id": id} for id in ALL[:total][self.start : self.end]]
        self.more = self.end < total
        self.token = f"t{self.end}" if self.more else None
        self.link = f"/x?at={self.token}" if self.more else None

    def if_more(self, fields):
        return fields if self.more else {}


def token(path, **more):
    return {"type": "token", "path": path, "param": "at", **more}


def link(path):
    return {"type": "link", "path": path}


# By name: the records' path, the right paging, and a page's headers and body.
APIS = {
    "gitlab": (
        None,
        {"type": "token", "path": "header.x-next-page", "param": "page"},
        lambda s: ({"X-Next-Page": s.number + 1 if s.more else ""}, s.rows),
    ),
    "cosmos": (
        "Documents",
        {"type": "token", "path": "header.x-ms-continuation", "param": "header.X-At"},
        lambda s: (s.if_more({"x-ms-continuation": s.token}), {"Documents": s.rows, "_count": len(s.rows)}),
    ),
    "token header": (
        None,
        token("header.X-Pagination-Token"),
        lambda s: (s.if_more({"X-Pagination-Token": s.token}), s.rows),
    ),
    "locator": (None, token("header.Sforce-Locator"), lambda s: ({"Sforce-Locator": s.token or "null"}, s.rows)),
    "total header": (None, OFFSET, lambda s: ({"X-Total-Count": s.total}, s.rows)),
    "postgrest": (None, OFFSET, lambda s: ({"Content-Range": f"{s.start}-{s.end - 1}/{s.total}"}, s.rows)),
    "asp.net": (
        None,
        PAGE | {"has_more": "header.X-Pagination.HasNext"},
        lambda s: ({"X-Pagination": json.dumps({"HasNext": s.more})}, s.rows),
    ),
    "stripe": (
        "data",
        token("data.-1.id", has_more="has_more"),
        lambda s: ({}, {"object": "list", "data": s.rows, "has_more": s.more}),
    ),
    "slack": (
        "members",
        token("response_metadata.next_cursor"),
        lambda s: ({}, {"ok": True, "members": s.rows, "response_metadata": {"next_cursor": s.token or ""}}),
    ),
    "jira": (
        "issues",
        OFFSET | {"total": "total"},
        lambda s: ({}, {"startAt": s.start, "maxResults": 2, "total": s.total, "issues": s.rows}),
    ),
    "jira values": (
        "values",
        OFFSET | {"is_last": "isLast"},
        lambda s: ({}, {"isLast": not s.more, "values": s.rows}),
    ),
    "salesforce": (
        "records",
        link("nextRecordsUrl"),
        lambda s: (
            {},
            {"totalSize": s.total, "done": not s.more, "records": s.rows, **s.if_more({"nextRecordsUrl": s.link})},
        ),
    ),
    "hubspot": (
        "results",
        token("paging.next.after"),
        lambda s: ({}, {"results": s.rows, **s.if_more({"paging": {"next": {"after": s.token}}})}),
    ),
    "zendesk": (
        "tickets",
        link("links.next"),
        lambda s: ({}, {"tickets": s.rows, "meta": {"has_more": s.more}, "links": {"next": f"/x?at=t{s.end}"}}),
    ),
    "odata": (
        "value",
        link("@odata.nextLink"),
        lambda s: ({}, {"@odata.count": s.total, "value": s.rows, **s.if_more({"@odata.nextLink": s.link})}),
    ),
    "django": ("results", link("next"), lambda s: ({}, {"count": s.total, "next": s.link, "results": s.rows})),
    "a bare count": ("results", PAGE, lambda s: ({}, {"count": s.total, "results": s.rows})),
    "laravel": ("data", PAGE, lambda s: ({}, {"data": s.rows, "meta": {"last_page": s.pages, "links": [{}]}})),
    "spring hal": (
        "_embedded.orders",
        PAGE,
        lambda s: ({}, {"page": {"totalElements": s.total}} | ({"_embedded": {"orders": s.rows}} if s.rows else {})),
    ),
    "netsuite": (
        "items",
        link("links.rel=next.href"),
        lambda s: ({}, {"items": s.rows, "links": [{"rel": "self"}, *[{"rel": "next", "href": s.link}] * s.more]}),
    ),
    "airtable": ("records", token("offset"), lambda s: ({}, {"records": s.rows, **s.if_more({"offset": s.token})})),
    "twitter": ("ids", token("next_cursor"), lambda s: ({}, {"ids": s.rows, "next_cursor": s.token or 0})),
    "an echoed limit": ("rows", OFFSET, lambda s: ({}, {"rows": s.rows, "limit": 2, "offset": s.start})),
    "graphql": (
        "data.orders.edges.*.node",
        {"type": "token", "path": "data.orders.pageInfo.endCursor", "param": "body.variables.at"}
        | {"has_more": "data.orders.pageInfo.hasNextPage"},
        lambda s: (
            {},
            {
                "data": {
                    "orders": {
                        "edges": [{"node": row} for row in s.rows],
                        "pageInfo": {"hasNextPage": s.more, "endCursor": f"t{s.end}"},
                    }
                },
                "extensions": {"cost": {"total": 50}},
            },
        ),
    ),
    "search_after": (
        "hits.hits.*._source",
        {"type": "token", "path": "hits.hits.-1.sort", "param": "body.at"},
        lambda s: (
            {},
            {
                "timed_out": False,
                "_shards": {"total": 9, "failed": 0},
                "hits": {
                    "total": {"value": s.total, "relation": "eq"},
                    "hits": [{"_source": row, "sort": [row["id"]]} for row in s.rows],
                },
            },
        ),
    ),
}


@pytest.fixture
def ids(read, api):
    def of(records="data", paging=None, **options):
        return [row["id"] for row in read(HttpSource(url=f"{api.url}/x", records=records, paging=paging, **options))]

    return of


def serve(api, answer, total=5, first_page=1):
    """``answer`` gives a slice's headers and body, with a status before them unless it is 200."""
    api.hook = lambda request: (200, *answer(Slice(request, total, first_page)))[-3:]


@pytest.mark.parametrize("name", APIS)
def test_each_api_is_read_whole_or_refused(api, ids, name):
    records, paging, answer = APIS[name]
    for total in (0, 1, 2, 4, 5):
        serve(api, answer, total)
        assert ids(records, paging) == ALL[:total]
    with pytest.raises(ConfigError, match="Set paging to match the API"):
        ids(records)
    for total in (0, 1):
        serve(api, answer, total)
        assert ids(records) == ALL[:total]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("gitlab", "{'type': 'token', 'path': 'header.X-Next-Page', 'param': ...}"),
        ("odata", "{'type': 'link', 'path': '@odata.nextLink'}"),
        ("graphql", "{'type': 'token', 'path': 'data.orders.pageInfo.endCursor', 'param': ...}"),
        ("jira", "total states 5 records, but 2 came"),
    ],
)
def test_the_refusal_names_the_paging_to_set(api, ids, name, advice):
    serve(api, APIS[name][2])
    with pytest.raises(ConfigError) as refusal:
        ids(APIS[name][0])
    assert advice in str(refusal.value)


@pytest.mark.parametrize(
    ("headers", "beside"),
    [
        ({}, {"total": 1, "count": 1, "next": None, "errors": [], "error": None, "status": "ok", "code": 200}),
        ({}, {"total": 129.5}),
        ({}, {"errorCode": "0000", "error": "NO_ERROR", "hasErrors": "N", "status": {"error_code": 0}}),
        ({}, {"total": 12950, "currency": "EUR"}),
        ({}, {"summary": {"total": 900}, "rate_limit_info": {"total": 5000}, "next_billing_date": "2030-01-01"}),
        ({}, {"comments": {"data": [], "has_more": True, "total": 80}}),
        ({}, {"paging": {"start": 0, "count": 10}, "meta": {"updated_after": "2024"}}),
        ({}, {"has_more": "false", "cursor": "c1", "next_page": "/x?page=2"}),
        ({}, {"total": 1, "_scroll_id": "s1", "nextSyncToken": "n1"}),
        ({}, {"error": {"code": 0, "message": "success"}, "errors": 3, "error_code": "0"}),
        ({"X-RateLimit-Total": 5000, "X-Middleware-Next": 1, "X-Next-Page": "", "Content-Range": "bytes 0-9/10"}, {}),
        ({"Link": '</a.css>; rel=preload, </x?page=1>; rel="first last"; title="next"'}, {}),
    ],
    ids=str,
)
def test_a_complete_answer_is_not_refused(api, ids, headers, beside):
    api.answers((200, headers, {"data": [{"id": 1, "next": "a", "error": "b", "total": 9}], **beside}))
    assert ids() == [1]


def test_a_count_that_repeats_the_request_is_no_total(api, ids):
    api.answers((200, {}, {"data": [{"id": 1}], "count": 50}))
    assert ids(params={"count": 50}) == [1]


def test_a_field_that_means_something_else_can_be_ignored(api, ids):
    api.hook = lambda request: (200, {"X-Next-Key": "k"}, {"data": [{"id": 1}], "total": 350, "errors": ["old"]})
    assert ids(paging={"ignore": ["total", "errors", "header.x-next-key"]}) == [1]


@pytest.mark.parametrize("paging", [PAGE, OFFSET, OFFSET | {"total": "total"}, token("next")])
def test_fewer_records_than_the_total_move_no_watermark(jobs, api, warehouse, target, paging):
    api.orders = api.orders[:1]
    saved = jobs.load(api.source(), target).state
    stamped = lambda s: [row | {"updated_at": "2025-01-01T00:00:00Z"} for row in s.rows]  # noqa: E731
    serve(api, lambda s: ({}, {"data": stamped(s), "next": s.token, "total": 5}), total=4)
    with pytest.raises(TransientError, match="total states 5 records, but 4 came"):
        jobs.load(api.source(paging=paging), target)
    api.hook = lambda request: None
    assert (jobs.load(api.source(), target).before, warehouse.rows("orders", "id")) == (saved, [(1,)])


def test_one_page_is_held_to_its_total_too(api, ids):
    serve(api, lambda s: ({}, {"data": s.rows, "total": 5}))
    with pytest.raises(ConfigError, match="states 5 records, but 2 came"):
        ids(paging={"type": "none"})


def test_a_total_that_changes_during_the_read(api, ids):
    for totals in ((6, 5, 5), (5, 6, 7)):
        serve(api, lambda s, totals=totals: ({}, {"data": s.rows, "next": s.token, "total": totals[s.start // 2]}))
        assert ids(paging=token("next")) == ALL


def test_a_record_on_two_pages_does_not_count_twice(api, ids):
    pages = {1: [1, 2], 2: [3, 1], 3: [5]}
    serve(api, lambda s: ({}, {"data": [{"id": id} for id in pages.get(s.number, [])], "total": 5}))
    with pytest.raises(TransientError, match="4 came and 1 came twice"):
        ids(paging=PAGE)


@pytest.mark.parametrize("beside", [lambda s: {"totalElements": 5}, lambda s: {"first": s.number == 0}])
def test_pages_that_count_from_zero(api, ids, beside):
    serve(api, lambda s: ({}, {"data": s.rows, **beside(s)}), first_page=0)
    with pytest.raises((ConfigError, TransientError), match="start to 0"):
        ids(paging=PAGE)
    assert ids(paging=PAGE | {"start": 0}) == ALL


@pytest.mark.parametrize("beside", [{"total_pages": 3}, {"next": "always"}])
def test_an_empty_page_in_the_middle(api, ids, beside):
    serve(api, lambda s: ({}, {"data": [] if s.number == 2 else s.rows, **beside}))
    assert ids(paging=PAGE) == [1, 2, 5]


def test_a_full_page_from_an_api_that_never_tells(api, ids):
    def answer(request, links):
        size = int(request.query["limit"])
        return 200, {"Link": "</x>; rel=next"} if links and size < 5 else {}, [{"id": id} for id in ALL[:size]]

    api.hook = lambda request: answer(request, links=False)
    with pytest.raises(ConfigError, match="the page is full, at limit=3"):
        ids(None, params={"limit": 3})
    assert ids(None, {"type": "none"}, params={"limit": 3}) == [1, 2, 3]
    assert ids(None, params={"limit": 6}) == ALL
    api.hook = lambda request: answer(request, links=True)
    assert ids(None, params={"limit": 5}) == ALL


@pytest.mark.parametrize(
    "body",
    [
        {"data": None, "errors": [{"message": "Throttled"}]},
        {"data": [{"id": 3}], "errors": [{"message": "a part timed out"}]},
        {"ok": False, "error": "ratelimited"},
        {"data": [], "success": False},
        {"data": [], "status": "ERROR"},
        {"data": None, "code": 500},
        {"data": [], "error": {"code": 503}},
        {"data": [], "errorMessages": ["busy"]},
        {"data": [], "timed_out": True},
        {"data": [], "success": "false"},
        {"data": [], "isSuccess": 0},
        {"data": [], "hasErrors": True},
        {"data": [], "status": False},
        {"data": [], "status": "OVER_QUERY_LIMIT"},
        {"data": [], "status": {"error_code": 1008}},
        {"data": [{"id": 3}], "partial": True},
        {"data": [], "meta": {"code": 500}},
        {"data": [], "incomplete_results": True},
        {"data": [], "_shards": {"total": 5, "failed": 1}},
    ],
    ids=str,
)
def test_an_error_in_a_200_is_tried_again_and_is_never_the_end(api, ids, body):
    api.answers(None, (200, {}, body))
    assert ids(paging={"type": "token", "path": "meta.next", "param": "after"}) == ALL
    api.answers(None, (200, {}, body))
    with pytest.raises(TransientError, match="page 2: the server answered 200 OK with an error"):
        ids(paging={"type": "token", "path": "meta.next", "param": "after"}, retries=0)


@pytest.mark.parametrize(
    "answer",
    [
        (200, {}, {}),
        (204, {}, b""),
        (200, {}, {"data": None}),
        (200, {}, {"data": []}),
        (200, {}, {"message": "busy"}),
        (200, {}, b"<html>"),
        (404, {}, {}),
    ],
    ids=str,
)
def test_a_blank_answer_after_a_promise_of_more_is_a_failure(api, ids, answer):
    api.answers((200, {}, {"data": [{"id": 1}], "has_more": True, "next": "t2"}), answer)
    with pytest.raises(TransientError, match="page 2"):
        ids(paging=token("next", has_more="has_more"))


def test_an_error_further_in_counts_only_without_records(api, ids):
    api.answers((200, {}, {"job": {"status": "failed", "steps": [{"id": 1}]}}))
    assert ids("job.steps") == [1]
    api.answers((200, {}, {"job": {"error": "busy", "steps": None}}))
    with pytest.raises(TransientError, match=r"job\.error: busy"):
        ids("job.steps", retries=0)


def test_an_error_is_not_taken_for_the_one_record(api, ids):
    api.answers((200, {}, {"errors": ["busy"]}), (200, {}, {"id": 1, "error": "its own", "next": "a", "total": 9}))
    assert ids(None, one_record=True) == [1]


@pytest.mark.parametrize("last", [{}, {"data": []}, {"data": None}, {"data": None, "message": "OK"}], ids=str)
def test_a_pointer_may_lead_to_an_empty_page_but_not_to_a_complaint(api, ids, last):
    first = (200, {}, {"data": [{"id": 1}], "next": "t2"})
    api.answers(first, (200, {}, last))
    assert ids(paging=token("next")) == [1]
    api.answers(first, (200, {}, last | {"message": "Please try later"}))
    with pytest.raises(TransientError, match="page 2"):
        ids(paging=token("next"))


@pytest.mark.parametrize(
    ("header", "target"),
    [
        ('</b>; rel="next last"', "/b"),
        ("</b>; REL=Next", "/b"),
        ('</b>; title="a, <c>; rel=prev"; rel = "next"', "/b"),
        ('</a>; rel="prev",</b;v=1?f=a,b>;rel=next', "/b;v=1?f=a,b"),
        ("</a>; crossorigin; rel='next'", "/a"),
        ("/b; rel=next", "/b"),
        ('</a>; title="; rel=next"; rel=prev', None),
        ('</a>; rel="next-archive"', None),
        ('</a>; rel="next"; results="false"', None),
    ],
)
def test_link_headers(api, ids, header, target):
    assert next_link(header) == target
    api.answers((200, {"Link": header}, [{"id": 1}]), (200, {}, [{"id": 2}]))
    assert ids(None, {"recheck": False}) == ([1, 2] if target else [1])


@pytest.mark.parametrize("paging", [PAGE, OFFSET])
@pytest.mark.parametrize("beside", [lambda s: {}, lambda s: {"count": 5, "next": s.link}])
def test_numbers_that_end_in_404(api, ids, paging, beside):
    serve(api, lambda s: ({}, {"data": s.rows, **beside(s)}) if s.rows else (404, {}, {"detail": "Invalid page."}))
    assert ids(paging=paging) == ALL


@pytest.mark.parametrize(("gone", "beside"), [(2, {}), (3, {"total": 5}), (3, {"next": "more"})])
def test_a_404_before_the_end_is_a_failure(api, ids, gone, beside):
    serve(api, lambda s: ({}, {"data": s.rows, **beside}) if s.rows and s.number != gone else (404, {}, {}))
    with pytest.raises(TransientError):
        ids(paging=PAGE)


def test_a_404_on_the_first_page_is_a_wrong_endpoint(api, ids):
    api.answers((404, {}, {"message": "No such list"}))
    with pytest.raises(ConfigError, match=r"404 Not Found \(message: No such list\). Check the endpoint"):
        ids(paging=PAGE)


@pytest.mark.parametrize(
    "beyond", [(400, {}, {}), ({"X-WP-TotalPages": 3}, [{"id": 5}])], ids=["400", "the last again"]
)
def test_other_answers_beyond_a_stated_end(api, ids, beyond):
    serve(api, lambda s: ({"X-WP-TotalPages": 3}, s.rows) if s.rows else beyond)
    assert ids(None, PAGE) == ALL


@pytest.fixture
def scroll(api):
    """Each request moves it on, even one whose answer is then replaced by a fault."""
    faults, left = {}, []

    def answer(request):
        fault = faults.get(len(api.seen))
        if fault == 429:
            return fault, {}, {}
        left[:] = left[2:] if "scroll_id" in request.body else ALL
        return (fault, {}, {}) if fault else (200, {}, {"_scroll_id": "same", "data": [{"id": n} for n in left[:2]]})

    api.hook = answer
    return faults


@pytest.mark.parametrize("type_", ["token", "scroll"])
def test_a_scroll_token_that_stays_the_same(ids, scroll, type_):
    scroll[3] = 429
    assert ids(paging={"type": type_, "path": "_scroll_id", "param": "body.scroll_id"}, body={}) == ALL


def test_a_scroll_at_another_endpoint(api, read, scroll):
    paging = {"type": "scroll", "path": "_scroll_id", "param": "body.scroll_id", "endpoint": "/_search/scroll"}
    options = {"params": {"scroll": "1m"}, "body": {"size": 2}, "records": "data", "paging": paging}
    assert len(read(HttpSource(url=api.url, endpoint="/orders/_search", **options))) == 5
    assert [(r.path, r.query, r.body) for r in api.seen[:2]] == [
        ("/orders/_search", {"scroll": "1m"}, {"size": 2}),
        ("/_search/scroll", {"scroll": "1m"}, {"scroll_id": "same"}),
    ]


@pytest.mark.parametrize("type_", ["token", "scroll"])
@pytest.mark.parametrize("lost", [2, 3])
def test_a_scroll_that_may_have_skipped_a_page_fails(ids, scroll, type_, lost):
    scroll[lost] = 502
    with pytest.raises(TransientError, match="in the middle of a scroll"):
        ids(paging={"type": type_, "path": "_scroll_id", "param": "body.scroll_id"}, body={})


def test_a_scroll_that_does_not_move_is_a_loop(api, ids):
    api.hook = lambda request: (200, {}, {"data": [{"id": 1}], "id": "same"})
    with pytest.raises(DataError, match="loop"):
        ids(paging={"type": "scroll", "path": "id", "param": "id"})


@pytest.mark.parametrize(
    ("headers", "beside"),
    [
        ({}, {"total_orders": 5}),
        ({}, {"orders_count": 5}),
        ({}, {"totalNumberOfRecords": 5.0}),
        ({}, {"result_set": {"count": 5}}),
        ({}, {"hydra:totalItems": 5}),
        ({}, {"hydra:view": {"hydra:next": "/x?page=2"}}),
        ({}, {"has_more": "Y"}),
        ({}, {"eof": False}),
        ({}, {"max_page": 3}),
        ({}, {"after_url": "/x?at=2"}),
        ({"X-Shop-Total-Count": 5}, {}),
        ({"X-Shop-Has-More": "true"}, {}),
    ],
    ids=str,
)
def test_other_spellings_of_more(api, ids, headers, beside):
    api.answers((200, headers, {"orders": [{"id": 1}], **beside}))
    with pytest.raises(ConfigError, match="Set paging to match the API"):
        ids("orders")
