"""Locks, stalls and dead connections: every wait has a bound, and says whom it waits for."""

import logging
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest

from airflow_incload import Append, SqlSource, SqlTarget
from airflow_incload.core.errors import LockTimeoutError, TransientError
from airflow_incload.core.run import Run
from airflow_incload.engines import connection, server
from airflow_incload.engines.mysql import connection as mysql
from airflow_incload.engines.urls import parse_url
from tests.support.databases import at
from tests.support.servers import wait_until

SERVERS = pytest.mark.parametrize("engine", ["postgres", "mysql"])
OWN_ID = {"postgres": "select pg_backend_pid()", "mysql": "select connection_id()"}


@pytest.fixture(autouse=True)
def sooner(monkeypatch):
    monkeypatch.setattr(connection, "GIVE_WAY_SECONDS", 0.5)
    monkeypatch.setattr(server, "_FIRST_LOOK_SECONDS", 0.1)


@contextmanager
def another_load(jobs, target):
    with target.open(jobs.run()) as session:
        session.table.lock()
        yield session.db.sql


@SERVERS
def test_a_wait_for_another_load_ends_and_names_it(jobs, warehouse, source, target, monkeypatch, caplog):
    batch = jobs.extract(source, target)
    monkeypatch.setattr(Run, "lock_wait", 1)
    with another_load(jobs, target) as other:
        holder = f"(pid|connection) {other.scalar(OWN_ID[warehouse.engine])} "
        with pytest.raises(LockTimeoutError, match=holder):
            jobs.commit(batch, target)
    assert any(record.levelno == logging.WARNING and "waiting for" in record.message for record in caplog.records)
    assert jobs.commit(batch, target).counts.inserted == 3


@SERVERS
@pytest.mark.parametrize("what", ["a row", "the table", "the source"])
def test_a_wait_for_someone_elses_lock_ends_and_names_it(jobs, shop, warehouse, source, target, monkeypatch, what):
    jobs.load(source, target)
    shop.sql(f"update orders set status = 'paid', updated_at = '{at(200)}'")
    monkeypatch.setattr(Run, "lock_wait", 1)
    whole = "lock orders" if shop.engine == "postgres" else "lock tables orders write"
    with closing((shop if what == "the source" else warehouse).connect()) as other:
        cursor = other.cursor()
        cursor.execute("begin")
        cursor.execute(OWN_ID[shop.engine])
        holder = f"(pid|connection) {cursor.fetchone()[0]} "
        cursor.execute("select * from orders for update" if what == "a row" else whole)
        with pytest.raises(
            LockTimeoutError, match=holder if what == "a row" or shop.engine == "postgres" else "a lock"
        ):
            jobs.load(source, target)


@pytest.mark.parametrize("engine", ["postgres", "mysql"])
@pytest.mark.parametrize("into", ["the same engine", "sqlite"])
def test_a_load_that_waits_for_its_target_lets_go_of_its_source(jobs, shop, new_db, engine, into, caplog):
    caplog.set_level(logging.INFO)
    warehouse = new_db(into if into == "sqlite" else engine)
    source, target = shop.source(cursor="updated_at"), warehouse.target()
    with ThreadPoolExecutor() as pool:
        with another_load(jobs, target):
            load = pool.submit(jobs.load, source, target)
            wait_until(lambda: "Starting over" in caplog.text, "the load to give way")
            pool.submit(shop.sql, "alter table orders add note text").result(timeout=20)
        assert load.result().counts.inserted == 3
    assert "note" in warehouse.columns("orders")


@SERVERS
def test_many_first_loads_at_once(jobs, shop, warehouse, source):
    with ThreadPoolExecutor(16) as pool:
        loads = [pool.submit(jobs.load, source, warehouse.target(f"orders_{n}"), task=f"t{n}") for n in range(16)]
    assert [load.result().counts.inserted for load in loads] == [3] * 16


@SERVERS
def test_a_source_session_that_is_ended_before_the_rows_are_read(jobs, shop, source, target):
    with source.open(jobs.run()) as reader:
        chunks, id_ = reader.read_all().chunks, reader.db.sql.scalar(OWN_ID[shop.engine])
        shop.disconnect([id_])
        with pytest.raises(TransientError):
            wait_until(lambda: list(chunks) and False, "the session to end", seconds=5)


@SERVERS
def test_sessions_are_named_for_their_stream(jobs, shop, target):
    listed = {
        "postgres": "select application_name::text from pg_stat_activity where pid = pg_backend_pid()",
        "mysql": "select left(info, 28) from information_schema.processlist where id = connection_id()",
    }
    source = shop.source(query=f"select 1 as id, ({listed[shop.engine]}) as name")
    jobs.load(source, shop.target("names"), mode=Append(), stream="nightly.orders")
    assert shop.one("select name from names").strip("/* ") == "incload nightly.orders"


@pytest.mark.parametrize("engine", ["postgres"])
def test_a_name_and_a_stricter_bound_of_the_users_own_stay(jobs, shop):
    shop.sql(f"alter database {shop.name} set lock_timeout = '300ms'")
    source = SqlSource(url=f"{shop.url}&application_name=mine", table="orders")
    with source.connect(jobs.run(), writable=False) as db:
        assert (db.sql.scalar("show application_name"), db.sql.scalar("show lock_timeout")) == ("mine", "300ms")


@SERVERS
def test_both_ends_notice_a_dead_connection(jobs, warehouse, target):
    with another_load(jobs, target) as sql:
        handle = sql._socket
        assert handle.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert handle.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 6
        asked = "show tcp_keepalives_idle" if warehouse.engine == "postgres" else "select @@wait_timeout"
        assert int(sql.scalar(asked)) <= 300


class Proxy:
    """Passes bytes to a server until told to stall, and then neither passes nor closes anything."""

    def __init__(self, url, stall_after=None):
        parsed, self.listener = parse_url(url), socket.create_server(("127.0.0.1", 0))
        self.url = parsed.set(host="127.0.0.1", port=self.listener.getsockname()[1]).render_as_string(False)
        self.server, self.budget, self.peers = (parsed.host, parsed.port), stall_after or float("inf"), {}
        self.stalled, self.thread = threading.Event(), threading.Thread(target=self.relay)

    def relay(self):
        while not self.stalled.is_set():
            for ready in select.select([self.listener, *self.peers], [], [], 0.05)[0]:
                if ready is self.listener:
                    near, far = ready.accept()[0], socket.create_connection(self.server)
                    self.peers |= {near: far, far: near}
                elif ready in self.peers:
                    self.forward(ready)

    def forward(self, ready):
        with suppress(OSError):
            if data := ready.recv(2**16):
                self.peers[ready].sendall(data)
                self.budget -= len(data)
                return self.stalled.set() if self.budget < 0 else None
        other = self.peers.pop(ready)
        self.peers.pop(other).close()
        return other.close()

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.stalled.set()
        self.thread.join()
        for each in (self.listener, *self.peers):
            each.close()


@pytest.mark.parametrize("engine", ["mysql"])
def test_a_silent_workers_lock_is_freed_but_not_a_slow_ones(jobs, warehouse, source, monkeypatch):
    monkeypatch.setattr(mysql, "IDLE_SECONDS", 2)
    with Proxy(warehouse.url) as proxy, another_load(jobs, SqlTarget(url=proxy.url, table="orders")) as sql:
        time.sleep(2.5)
        assert sql.scalar("select 1") == 1
        proxy.stalled.set()
        assert jobs.load(source, warehouse.target()).counts.inserted == 3
        proxy.__exit__()


@SERVERS
@pytest.mark.parametrize("side", ["source", "target"])
def test_sigterm_ends_a_stalled_read_or_write(shop, warehouse, tmp_path, side):
    shop.sql("create table wide (id bigint primary key, v text)")
    shop.insert("wide", *((n, "x" * 50_000) for n in range(400)))
    urls = {"source": shop.url, "target": warehouse.url}
    with Proxy(urls[side], stall_after=1_000_000) as proxy:
        urls[side] = proxy.url
        (file := tmp_path / "wide.yaml").write_text(
            "name: wide\nsource: {{url: '{source}'}}\ntarget: {{url: '{target}'}}\ntables: [{{name: wide}}]".format(
                **urls
            )
        )
        with subprocess.Popen(
            [sys.executable, "-m", "airflow_incload", "run", file], stderr=subprocess.PIPE
        ) as process:
            try:
                assert proxy.stalled.wait(60)
                time.sleep(0.3)
                process.send_signal(signal.SIGTERM)
                assert (process.wait(30), b"not committed" in process.stderr.read()) == (130, True)
            finally:
                process.kill()
    assert "wide" not in warehouse.tables() or not warehouse.rows("wide", "id")


@pytest.mark.parametrize("engine", ["sqlite"])
def test_a_full_disk_is_named_and_worth_a_retry(jobs, source, target, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda *_, **__: open("/dev/full", "w+b", buffering=0))  # noqa: PTH123, SIM115
    with pytest.raises(TransientError, match="disk is full"):
        jobs.load(source, target, transform=lambda frame: frame)
