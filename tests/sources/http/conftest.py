"""A JSON API on the loopback interface, with orders that a test may change between requests."""

import json
import threading
from dataclasses import dataclass
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

from airflow_incload import HttpSource
from airflow_incload.core.run import Run
from tests.support.databases import at

PAGINGS = {
    "header": None,
    "link": {"type": "link", "path": "meta.link"},
    "token": {"type": "token", "path": "meta.next", "param": "after"},
    "page": {"type": "page", "param": "page"},
    "offset": {"type": "offset", "param": "offset"},
}


@dataclass
class Seen:
    path: str
    query: dict
    headers: object
    body: object


class Api:
    def __init__(self, tls=None):
        self.orders, self.seen, self.size, self.style = [], [], 2, "token"
        self.hook = lambda request: None
        """May change the orders, or return ``(status, headers, body)`` to answer in the API's place."""
        api = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                url, length = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
                text, is_form = self.rfile.read(length).decode(), "form" in self.headers.get("Content-Type", "")
                body = dict(parse_qsl(text)) if is_form else json.loads(text or "null")
                api.seen.append(request := Seen(url.path, dict(parse_qsl(url.query)), self.headers, body))
                status, headers, body = api.hook(request) or api.page(request)
                content = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response_only(status)
                for name, value in {"Content-Length": len(content), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.handle_error = lambda *_: None  # a client that gave up
        self.port = self.server.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        if tls:
            self.server.socket = tls.wrap_socket(self.server.socket, server_side=True)
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def add(self, id, minute, **fields):
        stamp = None if minute is None else f"{at(minute).isoformat()}Z"
        self.orders.append({"id": id, "updated_at": stamp, **fields})

    def page(self, request):
        query = request.query | (request.body or {})
        since = datetime.fromisoformat(query.get("since", "0001-01-01T00:00Z"))
        orders = [o for o in self.orders if not o["updated_at"] or datetime.fromisoformat(o["updated_at"]) >= since]
        start = int(str(query.get("after", query.get("offset", 0))).removeprefix("t"))
        start += (int(query.get("page", 1)) - 1) * self.size
        end, headers, meta = start + self.size, {}, {}
        link = f"{request.path}?{urlencode({**request.query, 'offset': end})}" if end < len(orders) else None
        if self.style == "header" and link:
            headers = {"Link": f'<{self.url}{link}>; rel="next", <{self.url}/first>; rel="first"'}
        elif self.style in ("link", "token"):
            meta = {"link": link} if self.style == "link" else {"next": link and f"t{end}"}
        return 200, headers, {"data": orders[start:end], "meta": meta}

    def answers(self, *first):
        """The next requests get these, or the usual page for a None."""
        queue = list(first)
        self.hook = lambda request: queue.pop(0) if queue else None

    def source(self, **options):
        defaults = {"records": "data", "paging": PAGINGS[self.style], "cursor": "updated_at", "cursor_param": "since"}
        place = {} if "conn_id" in options else {"url": f"{self.url}/orders"}
        return HttpSource(**{**place, **defaults, **options})


@pytest.fixture
def new_api():
    made = []
    yield lambda tls=None: made.append(Api(tls)) or made[-1]
    for api in made:
        api.server.shutdown()
        api.server.server_close()


@pytest.fixture
def api(new_api):
    """Five orders, ten minutes apart, two to a page."""
    api = new_api()
    for id in range(1, 6):
        api.add(id, id * 10, status="new")
    return api


@pytest.fixture(params=PAGINGS)
def style(request, api):
    api.style = request.param


@pytest.fixture
def engine():
    return "sqlite"


@pytest.fixture
def target(warehouse):
    return warehouse.target(keys=["id"])


@pytest.fixture
def connect(monkeypatch):
    """Defines the connection ``api``."""

    def define(server, login=None, password=None, **extra):
        fields = {"conn_type": "http", "host": server.url, "login": login, "password": password, "extra": extra}
        monkeypatch.setenv("AIRFLOW_CONN_API", json.dumps(fields))

    return define


@pytest.fixture
def read(jobs):
    """A source's rows, without a target."""

    def rows(source):
        with source.open(jobs.run()) as reader:
            return [row for chunk in reader.read_all().chunks for row in chunk.to_pylist()]

    return rows


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The waits between tries, which are noted and not waited."""
    monkeypatch.setattr(Run, "sleep", lambda run, seconds: noted.append(seconds))
    return (noted := [])
