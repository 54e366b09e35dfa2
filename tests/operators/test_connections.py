"""Every setting of an Airflow connection reaches the driver."""

import pytest

from airflow_incload import SqlSource
from airflow_incload.bridge.services import AirflowServices
from airflow_incload.core.errors import ConfigError, IncloadError
from airflow_incload.core.run import Run

pytestmark = pytest.mark.usefixtures("connected")
IS_ENCRYPTED = {
    "postgres": "select ssl::int as answer from pg_stat_ssl where pid = pg_backend_pid()",
    "mysql": "select variable_value <> '' as answer from information_schema.session_status where variable_name = 'ssl_cipher'",
}


def ask(query):
    with SqlSource(conn_id="shop", query=query).open(Run(AirflowServices())) as reader:
        return [row["answer"] for chunk in reader.read_all().chunks for row in chunk.to_pylist()]


def verified(engine, certificate):
    if engine == "postgres":
        return {"sslmode": "verify-full", "sslrootcert": str(certificate)}
    return {"ssl_mode": "VERIFY_IDENTITY", "ssl": {"ca": str(certificate)}}


@pytest.mark.parametrize("engine", ["postgres", "mysql"])
def test_tls_is_used_and_verified(airflow, shop, engine):
    airflow.connect("shop", shop, host="localhost", extra=verified(engine, shop.server.cert))
    assert ask(IS_ENCRYPTED[engine]) == [1]

    airflow.connect("shop", shop, host="127.0.0.1", extra=verified(engine, shop.server.cert))
    with pytest.raises(IncloadError, match="certificate"):
        ask(IS_ENCRYPTED[engine])

    airflow.connect("shop", shop, extra={"sslmode": "disable"} if engine == "postgres" else {"ssl_mode": "DISABLED"})
    assert ask(IS_ENCRYPTED[engine]) == [0]


@pytest.mark.parametrize("engine", ["postgres"])
def test_postgres_extras(airflow, shop):
    airflow.connect("shop", shop, extra={"application_name": "mine", "cursor": "dictcursor"})
    assert ask("select current_setting('application_name') as answer") == ["mine"]


@pytest.mark.parametrize("engine", ["mysql"])
def test_mysql_passwords_and_unknown_extras(airflow, shop):
    user = shop.user("select on orders")
    shop.sql(f"alter user {user} identified by 'a b+c/@%é'")
    airflow.connect("shop", shop, login=user, password="a b+c/@%é")
    assert ask("select count(*) as answer from orders") == [3]
    airflow.connect("shop", shop, login=user, password="wrong")
    with pytest.raises(ConfigError, match="Access denied"):
        ask("select 1 as answer")
    airflow.connect("shop", shop, extra={"ssl_crl": "revoked.pem"})
    with pytest.raises(ConfigError, match="ssl_crl, which cannot be honoured"):
        ask("select 1 as answer")


@pytest.mark.parametrize("form", ["sqlite://{path}", "sqlite:///{path}?mode=ro"])
def test_a_sqlite_connection_as_a_uri(monkeypatch, shop, form):
    monkeypatch.setenv("AIRFLOW_CONN_SHOP", form.format(path=shop.path))
    assert ask("select count(*) as answer from orders") == [3]
