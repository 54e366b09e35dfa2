import os
import shutil
import tempfile
from contextlib import ExitStack

import pytest

from tests.support import airflow as airflow_support
from tests.support import servers
from tests.support.databases import ENGINES, PORTABLE, Db, at
from tests.support.harness import Harness


def pytest_configure(config):
    """Before any test module imports Airflow, which must never see the developer's own home."""
    home = tempfile.mkdtemp(prefix="incload-airflow-")
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    for name in [name for name in os.environ if name.startswith("AIRFLOW")]:
        del os.environ[name]
    os.environ.update(airflow_support.environment(home))


def leave_out(reason):
    """Skip what this machine cannot run. CI must run it all."""
    if os.environ.get("INCLOAD_TEST_EVERYTHING"):
        pytest.fail(reason)
    pytest.skip(f"left out: {reason}")


def _server(kind):
    with ExitStack() as stack:
        try:
            server = stack.enter_context(servers.running(kind))
        except servers.NotInstalledError as error:
            leave_out(f"{kind.__name__}, since {error}")
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    yield from _server(servers.Postgres)


@pytest.fixture(scope="session")
def mysql_server():
    yield from _server(servers.MariaDB)


@pytest.fixture
def new_db(request, tmp_path):
    made = []

    def make(engine):
        fixture = {"postgres": "postgres_server", PORTABLE: "postgres_server", "mysql": "mysql_server"}.get(engine)
        made.append(Db(engine, tmp_path, fixture and request.getfixturevalue(fixture)))
        return made[-1]

    yield make
    for db in made:
        db.drop()


@pytest.fixture(params=[*ENGINES, PORTABLE])
def engine(request):
    return request.param


@pytest.fixture
def shop(new_db, engine):
    """A source with three orders, an hour apart."""
    db = new_db(engine)
    db.sql("create table orders (id bigint primary key, status text, updated_at <timestamp>)")
    db.insert("orders", (1, "new", at(0)), (2, "new", at(60)), (3, "new", at(120)))
    return db


@pytest.fixture
def warehouse(new_db, engine):
    return new_db(engine)


@pytest.fixture
def source(shop):
    return shop.source(cursor="updated_at")


@pytest.fixture
def target(warehouse):
    return warehouse.target()


@pytest.fixture
def jobs(tmp_path):
    return Harness(tmp_path / "staging")


@pytest.fixture(scope="session")
def airflow_database():
    airflow_support.cli("db", "migrate")


@pytest.fixture
def airflow(airflow_database, monkeypatch):
    return airflow_support.Airflow(monkeypatch)
