"""OAuth 2, against a token server and an API that both speak TLS under a private CA."""

import logging
import ssl
import subprocess
import time
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import pytest

from airflow_incload.core.errors import ConfigError, RefusedError, TransientError

SECRET = "hush+secret"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    """The CA's file, and a server's TLS context with a certificate that it signed."""
    folder = tmp_path_factory.mktemp("ca")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    for rest in (
        "-subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=api -keyout api.key -out api.pem -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 "
        "-addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {rest}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "api.pem", folder / "api.key")
    return str(folder / "ca.pem"), context


class Issuer:
    """A token server. An access token is good for ``uses`` requests."""

    def __init__(self, server):
        self.server, self.issued, self.left = server, 0, {}
        self.uses, self.wants, self.rotates, self.refresh, self.extra = 100, "basic", False, "hush-refresh-0", {}
        server.hook = self.answer

    def answer(self, request):
        form, basic = request.body, unquote(b64decode(request.headers.get("Authorization", "")[6:]).decode())
        given = basic if self.wants == "basic" else f"{form.get('client_id')}:{form.get('client_secret')}"
        if given != f"me:{SECRET}":
            return 401, {}, {"error": "invalid_client", "error_description": f"not {given}"}
        if form["grant_type"] == "refresh_token" and form["refresh_token"] != self.refresh:
            return 400, {}, {"error": "invalid_grant", "error_description": f"{form['refresh_token']} is spent"}
        self.issued += 1
        self.left[f"Bearer hush-access-{self.issued}"] = self.uses
        token = {"access_token": f"hush-access-{self.issued}", "token_type": "bearer", "expires_in": "3600"}
        if self.rotates:
            token["refresh_token"] = self.refresh = f"hush-refresh-{self.issued}"
        return 200, {}, token | self.extra

    def guard(self, request):
        header = request.headers.get("Authorization")
        self.left[header] = self.left.get(header, 0) - 1
        return (401, {}, {"message": f"{header} is no good"}) if self.left[header] < 0 else None


@pytest.fixture
def api(new_api, authority):
    api = new_api(authority[1])
    for id in range(1, 6):
        api.add(id, id * 10)
    return api


@pytest.fixture
def issuer(new_api, api, authority):
    issuer = Issuer(new_api(authority[1]))
    api.hook = issuer.guard
    return issuer


@pytest.fixture
def source(api, issuer, authority, connect):
    def made(password=SECRET, **oauth2):
        oauth2 = {"token_url": f"{issuer.server.url}/token", **oauth2}
        connect(api, "me", password, verify=authority[0], oauth2=oauth2, **{"X-Shop": "eu"})
        return api.source(conn_id="api", endpoint="/orders")

    return made


def test_client_credentials(read, api, issuer, source):
    assert len(read(source(scope=["a", "b"], token_params={"audience": "shop"}))) == 5
    [asked] = issuer.server.seen
    assert asked.body == {"grant_type": "client_credentials", "scope": "a b", "audience": "shop"}
    assert "X-Shop" not in asked.headers
    assert {name.lower() for name in api.seen[0].headers} >= {"x-shop", "authorization"}
    assert SECRET not in str([dict(request.headers) for request in api.seen])


def test_a_server_that_wants_the_secret_in_the_form(read, issuer, source):
    issuer.wants, issuer.uses = "post", 2
    read(source())
    assert ["client_secret" in request.body for request in issuer.server.seen] == [False, True, True]


@pytest.mark.parametrize("refresh_token", [None, "hush-refresh-0"])
@pytest.mark.parametrize("rotates", [False, True])
def test_a_refused_token_is_renewed_in_mid_read(read, issuer, source, refresh_token, rotates, caplog):
    issuer.uses, issuer.rotates = 1, rotates
    assert (len(read(source(refresh_token=refresh_token))), issuer.issued) == (5, 3)
    assert caplog.text.count("token_store") == bool(refresh_token and rotates)


def test_a_token_is_renewed_before_it_expires(read, api, issuer, source):
    issuer.extra = {"expires_in": 1}
    api.hook = lambda request: time.sleep(len(api.seen) == 1) or issuer.guard(request)
    read(source())
    assert len(api.seen) == 3
    assert api.seen[0].headers["Authorization"] != api.seen[1].headers["Authorization"]


def test_an_expiry_that_is_reported_in_a_200(read, api, issuer, source):
    api.answers(None, (200, {}, {"ok": False, "error": "token_expired"}))
    assert (len(read(source())), issuer.issued) == (5, 2)


def test_a_rotated_token_is_not_kept_by_default(read, issuer, source):
    issuer.rotates = True
    read(source(refresh_token="hush-refresh-0"))
    with pytest.raises(ConfigError, match=r"\*\*\* is spent.*new refresh_token.*token_store"):
        read(source(refresh_token="hush-refresh-0"))


@pytest.mark.parametrize("in_memory", [False, True], ids=["folder", "object store"])
def test_a_token_store_carries_it_to_the_next_run(read, issuer, source, tmp_path, in_memory):
    issuer.rotates, issuer.uses = True, 2
    store = f"memory://{tmp_path.name}" if in_memory else str(tmp_path / "tokens")
    for _ in range(3):
        assert len(read(source(refresh_token="hush-refresh-0", token_store=store))) == 5
    assert (issuer.issued, [p for p in tmp_path.glob("tokens/*") if b"hush" in p.read_bytes()]) == (5, [])

    issuer.refresh, issuer.left = "hush-by-hand", {}
    assert len(read(source(refresh_token="hush-by-hand", token_store=store))) == 5


def test_tasks_that_share_a_store_use_a_refresh_token_once(read, issuer, source, tmp_path):
    issuer.rotates = True
    issuer.server.hook = lambda request: time.sleep(0.1) or issuer.answer(request)
    sources = [source(refresh_token="hush-refresh-0", token_store=str(tmp_path))] * 3
    with ThreadPoolExecutor(3) as pool:
        assert ([len(rows) for rows in pool.map(read, sources)], len(issuer.server.seen)) == ([5] * 3, 1)


def test_a_store_that_cannot_be_written_spends_no_token(read, issuer, source, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TransientError, match="token_store cannot be used"):
        read(source(refresh_token="hush-refresh-0", token_store=str(tmp_path / "file")))
    assert issuer.server.seen == []


def test_a_busy_token_server_is_tried_again(read, issuer, source, pauses):
    issuer.server.hook = lambda r: issuer.answer(r) if len(issuer.server.seen) > 1 else (429, {"Retry-After": 3}, b"")
    assert (len(read(source())), pauses) == (5, [3])


def test_tokens_reach_no_log_error_or_stored_state(jobs, api, issuer, source, warehouse, target, caplog):
    caplog.set_level(logging.DEBUG)
    issuer.rotates, errors = True, []
    jobs.load(source(refresh_token=issuer.refresh), target)
    issuer.uses = 0
    for password, message in ((SECRET, r"401 Unauthorized \(message: Bearer \*\*\*"), ("hush-wrong", "invalid_client")):
        with pytest.raises(ConfigError, match=message) as refusal:
            jobs.load(source(password, refresh_token=issuer.refresh), target)
        errors.append(refusal.getrepr(style="native"))
    ledger = [warehouse.sql(f"select * from {table}") for table in warehouse.tables()]
    assert "hush" not in f"{list(map(str, errors))} {caplog.text} {ledger} {jobs.variables}"


@pytest.mark.parametrize("way", ["redirect", "link", "token redirect", "to http"])
def test_tokens_go_to_no_other_server(read, api, new_api, authority, issuer, source, way):
    other = new_api(None if way == "to http" else authority[1])
    if way == "link":
        api.style = "header"
        api.answers((200, {"Link": f"<{other.url}>; rel=next"}, {"data": []}))
    else:
        (issuer.server if way == "token redirect" else api).answers((307, {"Location": other.url}, {}))
    with pytest.raises((RefusedError, ConfigError), match=r"another server|307"):
        read(source())
    assert other.seen == []


def test_a_step_down_to_http_on_the_same_server(read, api, issuer, source):
    plain, api.style = api.url.replace("https", "http"), "header"
    api.answers((200, {"Link": f"<{plain}/orders?offset=4>; rel=next"}, {"data": []}))
    assert len(read(source())) == 1
    api.answers((302, {"Location": plain}, {}))
    with pytest.raises(RefusedError, match="another server"):
        read(source())


def test_an_untrusted_certificate_is_not_tried_again(read, api, pauses):
    with pytest.raises(ConfigError, match="For a private CA, set"):
        read(api.source())
    assert (api.seen, pauses) == ([], [])


@pytest.mark.parametrize(
    ("login", "extra", "message"),
    [
        ("me", {"token_url": "/token"}, "belong under oauth2"),
        ("me", {"oauth": {"token_url": "/token"}}, "belong under oauth2"),
        ("me", {"oauth2": True}, "needs a token_url"),
        ("me", {"oauth2": {"token_url": "/token", "client_id": "me"}}, "no setting client_id"),
        ("me", {"oauth2": {"token_url": "http://127.0.0.1:1/token"}}, "must begin with https"),
        (None, {"oauth2": {"token_url": "/token"}}, "id as its login"),
    ],
)
def test_bad_settings_send_nothing(read, api, connect, login, extra, message):
    connect(api, login, SECRET, **extra)
    with pytest.raises(ConfigError, match=message):
        read(api.source(conn_id="api"))
    assert api.seen == []


@pytest.mark.parametrize("kind", ["dag", "pipeline file"])
def test_the_examples(airflow, api, issuer, authority, warehouse, kind):
    def answer(request):
        lines = {"data": [{"line": 1, "sku": "a"}, {"line": 2, "sku": "b"}]}
        return issuer.guard(request) or ((200, {}, lines) if request.path.endswith("/items") else None)

    api.hook, issuer.uses, api.orders[0]["customer"] = answer, 4, {"name": "Ada"}
    extra = {"verify": authority[0], "oauth2": {"token_url": f"{issuer.server.url}/token"}}
    airflow.connect("shop_api", conn_type="http", host=api.url, login="me", password=SECRET, extra=extra)
    airflow.connect("warehouse", warehouse)
    if kind == "dag":
        airflow.run(airflow.example("order_items_from_api"))
    else:
        airflow.run(airflow.example("from_pipeline_files", "shop_api"))
    assert warehouse.rows("orders", "id, customer__name")[:2] == [(1, "Ada"), (2, None)]
    assert warehouse.rows("order_items", "order_id, line") == [(id, line) for id in range(1, 6) for line in (1, 2)]
    assert issuer.issued == 3
