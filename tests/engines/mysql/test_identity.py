"""The id of a MariaDB server whose ``server_uid`` gives none."""

import base64
import hashlib

import pytest

from airflow_incload.core.stream import digest
from tests.support import servers
from tests.support.databases import Db


def uid_of(port, mac_address):
    return base64.b64encode(hashlib.sha1(port.to_bytes(2, "little") + mac_address).digest()).decode()


@pytest.fixture
def shop(new_db, new_server, tmp_path):
    """On a server whose uid begins with a slash, as it does on one port in 64."""
    usual = new_db("mysql")
    uid = dict(usual.sql("show variables like 'server_uid'")).get("server_uid")
    [(usual_port, mac_address)] = usual.sql("select @@port, unhex(right(uuid(), 12))")
    if uid != uid_of(usual_port, mac_address):
        pytest.skip("this server does not make a uid from its port")

    free_ports = iter(servers.free_port, None)
    port = next(port for port in free_ports if uid_of(port, mac_address).startswith("/"))
    db = Db("mysql", tmp_path, new_server(servers.MariaDB, port=port))
    assert db.sql("select left(@@server_uid, 1)") == [("/",)]
    return db


def test_its_host_and_port_identify_it_without_another_query(shop, jobs):
    with shop.source().connect(jobs.run(), writable=False) as db:

        def queries():
            [(_, count)] = db.sql.rows("SHOW SESSION STATUS LIKE 'Questions'")
            return int(count)

        db.sql.mark()
        before = queries()
        ids = {db.sql.database_id() for _ in range(3)}
        assert queries() == before + 1  # the count's own

    assert ids == {digest(shop.sql("select @@hostname, @@port"))}  # as format 2 stored it
