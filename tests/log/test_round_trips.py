"""How often a run waits for a server: source and target together, connecting included."""

import json
from contextlib import ExitStack

import pytest
from sqlalchemy import make_url

from tests.support.databases import Db
from tests.support.proxy import Proxy
from tests.support.servers import given_url, wait_until

METHODS = {"cursor": {"cursor": "updated_at"}, "log": {"replication_method": "LOG_BASED"}}
# The limits with nothing new, and with a tenth of the tables changed. Those by log leave room for the replication
# connection's status messages, whose number depends on timing.
LIMITS = {
    ("postgres", "cursor", 1): (15, 34),
    ("postgres", "cursor", 200): (21, 344),
    ("postgres", "log", 1): (36, 50),
    ("postgres", "log", 200): (48, 255),
    ("mysql", "cursor", 1): (22, 57),
    ("mysql", "cursor", 50): (31, 187),
    ("mysql", "log", 1): (54, 70),
    ("mysql", "log", 50): (65, 125),
}


@pytest.fixture
def warehouse(postgres_server, tmp_path):
    """A password, TLS or a pooler would change the cost of connecting."""
    if given_url("postgres"):
        pytest.skip("the counts hold for a throwaway server")
    db = Db("postgres", tmp_path, postgres_server.direct)
    yield db
    db.drop()


class ProxiedPipeline:
    """A pipeline whose source and target are both behind a proxy."""

    def __init__(self, shop, warehouse, proxies, file, incload):
        self.shop, self.warehouse, self.proxies, self.file, self.incload = shop, warehouse, proxies, file, incload

    def create(self, count, method):
        rows = ", ".join(f"({number}, 'old', '2024-01-01 {number:02}:00:00')" for number in range(1, 10))
        statements = []
        for number in range(count):
            statements.append(f"create table t{number} (id bigint primary key, note text, updated_at <timestamp>)")
            statements.append(f"insert into t{number} values {rows}")
        self.shop.sql(*statements)
        source, target = (
            {"url": make_url(db.url).set(host="127.0.0.1", port=proxy.port).render_as_string(hide_password=False)}
            for db, proxy in zip((self.shop, self.warehouse), self.proxies, strict=True)
        )
        tables = ["t0"] if count == 1 else ["t*"]
        pipeline = {"name": "shop", "source": source | self.shop.for_a_slot, "target": target, "tables": tables}
        self.file.write_text(json.dumps(pipeline | {"defaults": METHODS[method]}))

    def change(self, count):
        statements = []
        for number in range(count):
            statements.append(f"update t{number} set note = 'new', updated_at = '2025-01-01' where id < 5")
            statements.append(f"insert into t{number} values (100, 'new', '2025-01-01')")
        self.shop.sql(*statements)

    def trips_of_a_run(self):
        before = sum(proxy.trips for proxy in self.proxies)
        said = self.incload("run", self.file, "--log-sql")
        wait_until(lambda: all(proxy.is_quiet for proxy in self.proxies), "the connections to close")
        trips = sum(proxy.trips for proxy in self.proxies) - before
        self.last_run = f"{trips} round trips:\n{said}"
        return trips


@pytest.fixture
def proxied(shop, warehouse, tmp_path, incload):
    with ExitStack() as stack:
        addresses = [db.server.address for db in (shop, warehouse)]
        proxies = [stack.enter_context(Proxy(address.port, address.host)) for address in addresses]
        yield ProxiedPipeline(shop, warehouse, proxies, tmp_path / "shop.yaml", incload)


@pytest.mark.parametrize(("engine", "method", "tables"), LIMITS)
def test_a_run_takes_few_round_trips(proxied, shop, warehouse, engine, method, tables):
    idle_limit, changed_limit = LIMITS[engine, method, tables]
    changed = max(1, tables // 10)
    proxied.create(tables, method)
    proxied.trips_of_a_run()

    idle_runs = (proxied.trips_of_a_run() for _ in range(3))  # a slow server sends more status messages
    assert any(trips <= idle_limit for trips in idle_runs), proxied.last_run

    proxied.change(changed)
    assert proxied.trips_of_a_run() <= changed_limit, proxied.last_run
    for table in {"t0", f"t{changed - 1}", f"t{tables - 1}"}:
        assert warehouse.rows(table) == shop.rows(table)


@pytest.mark.parametrize("engine", ["postgres"])
def test_the_listing_and_the_load_share_their_connections(proxied):
    proxied.create(2, "cursor")
    proxied.trips_of_a_run()
    assert [proxy.connections for proxy in proxied.proxies] == [1, 1]
