"""Sources and targets behind a real sshd."""

import json
import re
import shlex
import subprocess
import threading

import pytest
from sqlalchemy import make_url

from airflow_incload import SqlSource
from airflow_incload.core.errors import ConfigError, TransientError
from tests.conftest import leave_out
from tests.support.bastion import bastion_in, new_key
from tests.support.servers import NotInstalledError, free_port, program, wait_until

on_postgres = pytest.mark.parametrize("engine", ["postgres"])


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    try:
        program("sshd")
    except NotInstalledError as error:
        leave_out(f"the bastion, since {error}")
    with bastion_in(tmp_path_factory.mktemp("sshd")) as bastion:
        yield bastion


@pytest.fixture(autouse=True)
def connect(sshd, monkeypatch, tmp_path):
    """Sets the connection ``bastion``. The developer's own keys and agent stay out of reach."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)

    def call(**extras):
        monkeypatch.setenv("AIRFLOW_CONN_BASTION", json.dumps(sshd.fields(**extras)))

    call()
    return call


@pytest.fixture
def source(shop):
    return shop.source(ssh_conn_id="bastion")


@pytest.mark.parametrize("method", ["LOG_BASED", "FULL_TABLE"])
def test_both_ends_go_through_it(incload, pipeline, shop, new_db, sshd, engine, method):
    warehouse = new_db(engine)
    path = pipeline(target={"url": warehouse.url, "ssh_conn_id": "bastion"}, method=method, ssh_conn_id="bastion")
    logins = (sshd.home / "log").read_text().count("Accepted publickey")
    incload("run", path)
    assert (sshd.home / "log").read_text().count("Accepted publickey") == logins + 2
    shop.sql("delete from orders where id = 1", "update orders set status = 'paid' where id = 2")
    incload("run", path)
    assert warehouse.rows("orders") == [(2, "paid"), (3, "new")]
    wait_until(lambda: not sshd.sessions(), "the tunnels to close")
    assert "incload-ssh" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("portable", [False, True])
@on_postgres
def test_a_connection_id_and_the_portable_path_go_through_it(incload, shop, warehouse, tmp_path, monkeypatch, portable):
    """Only the bastion refuses this name."""
    for host, status in (("localhost", 2), ("127.0.0.1", 0)):
        fields = {"conn_type": "postgres", "host": host, "port": shop.server.port, "login": "postgres"}
        monkeypatch.setenv("AIRFLOW_CONN_SHOP", json.dumps({**fields, "schema": shop.name}))
        ends = ("--source", "shop", "--source-ssh", "bastion", "--target", warehouse.url)
        said = incload("init", tmp_path / "shop.yaml", *ends, status=status)
        assert ("PermitOpen" in said) == bool(status)
    text = (tmp_path / "shop.yaml").read_text()
    (tmp_path / "shop.yaml").write_text(text.replace("ssh_conn_id", f"portable: {portable}, ssh_conn_id"))
    incload("run", tmp_path / "shop.yaml")
    assert warehouse.rows("orders") == shop.rows("orders")


@pytest.mark.parametrize("by_log", [False, True])
def test_a_cut_in_mid_load_commits_nothing_and_the_retry_loads_it_all(jobs, shop, new_db, sshd, engine, by_log):
    warehouse = new_db(engine)
    source = shop.logged(ssh_conn_id="bastion") if by_log else shop.source(cursor="id", ssh_conn_id="bastion")
    target = warehouse.target(ssh_conn_id="bastion")
    jobs.load(source, target, transform=lambda frame: frame)
    shop.insert("orders", (4, "new"))
    with pytest.raises(TransientError):
        jobs.load(source, target, transform=lambda frame: sshd.cut() or frame)
    assert len(warehouse.rows("orders")) == 3
    jobs.load(source, target, transform=lambda frame: frame)
    assert warehouse.rows("orders") == shop.rows("orders")


@on_postgres
def test_the_host_key_is_verified(jobs, source, target, connect, tmp_path):
    for extras in ({"host_key": new_key(tmp_path / "other")}, {"host_key": None, "no_host_key_check": True}):
        connect(**extras)
        with pytest.raises(ConfigError, match="host key") as refusal:
            jobs.load(source, target)
    command = shlex.split(re.search("`(.*)`", str(refusal.value))[1])
    scanned = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    connect(host_key=scanned)
    assert jobs.load(source, target).counts.read == 3
    connect(host_key=None)
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/known_hosts").write_text(scanned)
    assert jobs.load(source, target).counts.read == 3


@on_postgres
def test_each_failure_names_its_cause(jobs, shop, warehouse, source, target, connect, sshd, tmp_path):
    new_key(tmp_path / "other")
    for extras, words in [
        ({"private_key": None, "key_file": str(tmp_path / "other")}, "refused the login"),
        ({"private_key": "hunter2"}, "private key of the connection bastion cannot be read"),
        ({"host_key": "hunter2"}, "is not a public key"),
    ]:
        connect(**extras)
        with pytest.raises(ConfigError, match=words) as refusal:
            jobs.load(source, target)
        assert "hunter2" not in str(refusal.value)
    connect(private_key=None, key_file=str(sshd.key_file))
    closed = SqlSource(url=make_url(shop.url).set(port=free_port()), table="orders", ssh_conn_id="bastion")
    with pytest.raises(TransientError, match=r"bastion cannot reach 127\.0\.0\.1"):
        jobs.load(closed, target)
    with pytest.raises(ConfigError, match="is a file"):
        jobs.load(source, warehouse.target(ssh_conn_id="bastion"))
