"""A catalog's properties as pyiceberg takes them, from an Airflow connection and from the target's own."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_incload.core.errors import ConfigError
from airflow_incload.targets.lake.secrets import other_login

if TYPE_CHECKING:
    from airflow.sdk import Connection


_HARMLESS = ("name", "type", "uri", "warehouse")
_GLUE_RETRIES = "glue.max-retries"
# The properties that each field or extra of an AWS connection stands for.
_AWS = {
    "login": ["client.access-key-id"],
    "password": ["client.secret-access-key"],
    "aws_access_key_id": ["client.access-key-id"],
    "aws_secret_access_key": ["client.secret-access-key"],
    "aws_session_token": ["client.session-token"],
    "region_name": ["client.region"],
    "endpoint_url": ["glue.endpoint", "s3.endpoint"],
}


def gather(connection: Connection | None, own: Mapping[str, Any]) -> dict[str, Any]:
    given = _of(connection) if connection else {}
    given.update(own)
    properties: dict[str, Any] = {
        name: value if isinstance(value, str | dict) else str(value) for name, value in given.items()
    }
    if str(properties.get(_GLUE_RETRIES)).isdigit():  # pyiceberg hands it to boto3 as it is
        properties[_GLUE_RETRIES] = int(properties[_GLUE_RETRIES])
    # A REST catalog's warehouse is a name. A SQL catalog's is a folder, which tables record, so it must be absolute.
    is_sql = str(properties.get("uri")).startswith(("sqlite", "postgres")) or properties.get("type") == "sql"
    folder = str(properties.get("warehouse"))
    if is_sql and "warehouse" in properties and "://" not in folder:
        properties["warehouse"] = f"file://{Path(folder.removeprefix('file:')).expanduser().resolve()}"
    return properties


def _of(connection: Connection) -> dict[str, Any]:
    """Read the connection as Airflow's own Iceberg hook does."""
    if connection.conn_type == "aws":
        return _of_aws(connection)
    if connection.conn_type not in ("iceberg", "generic"):
        raise ConfigError(
            f"The connection {connection.conn_id} is of type {connection.conn_type}. Give one of type iceberg, with "
            "the catalog's URI as its host and pyiceberg's properties in its extras, or one of type aws for Glue."
        )
    properties = {"name": connection.conn_id, "type": "rest", **connection.extra_dejson}
    if connection.host:
        properties["uri"] = connection.host.rstrip("/")
    if properties["type"] == "rest" and connection.login and connection.password:
        properties["credential"] = f"{connection.login}:{connection.password}"
    return properties


def _of_aws(connection: Connection) -> dict[str, Any]:
    """Glue, with the connection's credentials. Its extras may hold pyiceberg's properties too."""
    extras = connection.extra_dejson
    if login := other_login(extras):
        raise ConfigError(
            f"The connection {connection.conn_id} logs in by {login}, which an Iceberg target cannot use. "
            "Give it a key pair, or no credentials so that the worker's own are used."
        )
    fields = {"login": connection.login, "password": connection.password, **extras}
    properties: dict[str, Any] = {}
    for field, names in _AWS.items():
        if fields.get(field):
            properties |= dict.fromkeys(names, fields[field])
    own = {name: value for name, value in extras.items() if "." in name or name in _HARMLESS}
    return {"name": connection.conn_id, "type": "glue", **properties, **own}


def shown(properties: Mapping[str, Any], mask: str) -> dict[str, Any]:
    """The properties, with every value masked that could hold a credential."""

    def is_plain(name: str, value: Any) -> bool:
        return name in _HARMLESS and set(str(value)).isdisjoint("@?")

    return {name: value if is_plain(name, value) else mask for name, value in properties.items()}
