"""Turns Airflow connections into endpoints. The hooks' own URIs are not used, as they drop settings such as TLS."""

from __future__ import annotations

import copy
import json
from functools import partial
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from airflow_incload.bridge.teams import check_has_teams
from airflow_incload.core.errors import ConfigError, TransientError, require
from airflow_incload.core.services import Endpoint

if TYPE_CHECKING:
    from airflow.sdk import Connection


def get(conn_id: str, team: str | None = None) -> Connection:
    from airflow.sdk import BaseHook
    from airflow.sdk.exceptions import AirflowNotFoundException

    if team:
        return _of_team(conn_id, team)
    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        if (stored := _from_metadata_database(conn_id)) is not None:
            return stored
        # Airflow says the same when its API server or a secrets backend is down, so a retry may help.
        raise TransientError(f"Airflow found no connection named {conn_id}.") from None


def _of_team(conn_id: str, team: str) -> Connection:
    """The team's own connection, or one that all teams share."""
    from airflow import models
    from airflow.sdk.exceptions import AirflowNotFoundException
    from airflow.sdk.log import mask_secret

    check_has_teams(team)
    try:
        stored = models.Connection.get_connection_from_secrets(conn_id, team_name=team)
    except AirflowNotFoundException:
        raise TransientError(f"Airflow found no connection named {conn_id} for the team {team}.") from None
    if stored.password:
        mask_secret(stored.password)
    return _as_in_a_task(stored)


def _as_in_a_task(stored: Any) -> Connection:
    from airflow.sdk import Connection

    fields = ("conn_id", "conn_type", "host", "port", "login", "password", "schema", "extra")
    return Connection(**{name: getattr(stored, name) for name in fields})


def _from_metadata_database(conn_id: str) -> Connection | None:
    """Look in Airflow's database. Outside a task, the SDK looks only at the environment and at secrets backends."""
    from airflow.sdk.execution_time import task_runner

    if getattr(task_runner, "SUPERVISOR_COMMS", None):
        return None
    from airflow.secrets.metastore import MetastoreBackend
    from cryptography.fernet import InvalidToken

    try:
        stored = MetastoreBackend().get_connection(conn_id)
    except SQLAlchemyError:  # this machine has no Airflow database
        return None
    except (ValueError, InvalidToken):
        raise ConfigError(
            f"The connection {conn_id} cannot be decrypted. Set [core] fernet_key here as it is set for Airflow."
        ) from None
    return _as_in_a_task(stored) if stored else None


def endpoint(connection: Connection) -> Endpoint:
    match connection.conn_type:
        case "postgres" | "postgresql":
            hook = require("airflow.providers.postgres.hooks.postgres", "postgres").PostgresHook
            return Endpoint(_url("postgresql+psycopg", connection, {}), partial(_connect_postgres, hook, connection))
        case "mysql" | "mariadb":
            return Endpoint(_mysql_url(connection))
        case "clickhouse" | "clickhousedb":
            return Endpoint(_url("clickhousedb", connection, connection.extra_dejson))
        case "snowflake":
            return _snowflake(connection)
        case "google_cloud_platform" | "gcpbigquery":
            extras = _unprefixed(connection, "extra__google_cloud_platform__")
            url = URL.create("bigquery", host=extras.get("project") or None, database=connection.schema or None)
            return _warehouse(connection, url, extras)
        case "sqlite" | "duckdb" | "chdb":
            return Endpoint(_file_url(connection))
        case "generic":  # Airflow's CLI stores this type when the real one's provider is not installed
            raise ConfigError(
                f"The connection {connection.conn_id} is of type generic. Add it as a URI, such as "
                "mysql://user@host/shop, or install its database's provider."
            )
    return _through_hook(connection)


def _snowflake(connection: Connection) -> Endpoint:
    """The URL has the form that the provider's hook gives it."""
    extras = _unprefixed(connection, "extra__snowflake__")
    account = ".".join(filter(None, [extras.get("account"), extras.get("region")]))
    path = f"{extras.get('database') or ''}/{connection.schema or ''}".rstrip("/")
    login = (connection.login or None, connection.password or None)
    return _warehouse(connection, URL.create("snowflake", *login, account or None, database=path or None), extras)


def _unprefixed(connection: Connection, prefix: str) -> dict[str, Any]:
    """Older versions of Airflow put a prefix before the name of each extra. The unprefixed name wins."""
    extras = connection.extra_dejson
    short = {name: value for name, value in extras.items() if not name.startswith(prefix)}
    return {name.removeprefix(prefix): value for name, value in extras.items()} | short


def _warehouse(connection: Connection, url: URL, extras: dict[str, Any]) -> Endpoint:
    return Endpoint(url, options=extras, hook=partial(_hook, connection), portable=partial(_through_hook, connection))


def _connect_postgres(hook: Any, connection: Connection, **detour: Any) -> Any:
    """Connect through the hook. A tunnel's address goes in the extras, so that an IAM token is for the real port."""
    if detour:
        connection = copy.copy(connection)
        connection.extra = json.dumps({**connection.extra_dejson, **detour})
    return hook(connection=connection).get_conn()


def _url(driver: str, connection: Connection, extras: dict[str, Any]) -> URL:
    login = (connection.login or None, connection.password or None)
    return URL.create(
        driver, *login, connection.host or None, connection.port, connection.schema or None, _as_query(extras)
    )


def _as_query(extras: dict[str, Any]) -> dict[str, str]:
    given = {name: value for name, value in extras.items() if value not in (None, "")}
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in given.items()}


def _mysql_url(connection: Connection) -> URL:
    extras = dict(connection.extra_dejson)
    iam = extras.pop("iam", False)
    extras.pop("aws_conn_id", None)
    url = _url("mysql+pymysql", connection, extras)
    if not iam:
        return url
    token, port = _hook(connection).get_iam_token(connection)
    return url.set(password=token, port=port)


def _file_url(connection: Connection) -> URL:
    """The file's path is in the host field. If the connection was given as a URI, it continues in the schema field."""
    extras = dict(connection.extra_dejson)
    path = extras.pop("database", None)
    if not path:
        path = connection.host or ""
        if connection.schema:
            path += f"/{connection.schema}"
    if path.startswith("/"):
        path = f"/{path.lstrip('/')}"
    extras |= extras.pop("settings", {})
    return URL.create(str(connection.conn_type), database=path, query=_as_query(extras))


def _hook(connection: Connection) -> Any:
    from airflow.sdk.exceptions import AirflowException

    try:
        return connection.get_hook()
    except (AirflowException, ImportError):
        raise ConfigError(
            f"The connection {connection.conn_id} needs Airflow's {connection.conn_type} provider. Install it."
        ) from None


def _through_hook(connection: Connection) -> Endpoint:
    hook = _hook(connection)
    if not hasattr(hook, "get_sqlalchemy_engine"):
        raise ConfigError(
            f"The connection {connection.conn_id} is of type {connection.conn_type}, which is not a database."
        )
    return Endpoint(make_url(hook.get_sqlalchemy_engine().url), hook.get_conn)
