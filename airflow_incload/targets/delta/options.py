"""The storage options that ``deltalake`` takes, from an Airflow connection and from the target's own."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_incload.core.errors import ConfigError
from airflow_incload.targets.lake.secrets import other_login

if TYPE_CHECKING:
    from airflow.sdk import Connection


# By connection type, the option that each field or extra stands for.
_OPTIONS = {
    "aws": {
        "login": "aws_access_key_id",
        "password": "aws_secret_access_key",
        "aws_access_key_id": "aws_access_key_id",
        "aws_secret_access_key": "aws_secret_access_key",
        "aws_session_token": "aws_session_token",
        "region_name": "aws_region",
        "endpoint_url": "aws_endpoint_url",
    },
    "google_cloud_platform": {"key_path": "google_service_account", "keyfile_dict": "google_service_account_key"},
    "wasb": {
        "login": "azure_storage_account_name",
        "password": "azure_storage_account_key",
        "shared_access_key": "azure_storage_account_key",
        "sas_token": "azure_storage_sas_token",
    },
}


def gather(connection: Connection | None, own: Mapping[str, Any]) -> dict[str, str]:
    of_connection = _of(connection) if connection else {}
    given = [*of_connection.items(), *own.items()]
    options = {name.lower(): value if isinstance(value, str) else json.dumps(value) for name, value in given}
    if options.get("aws_s3_allow_unsafe_rename", "false").lower() != "false":
        raise ConfigError(
            "With AWS_S3_ALLOW_UNSAFE_RENAME, two loads can overwrite each other's commit. "
            "Remove it, and use a store that has conditional writes."
        )
    return options


def _of(connection: Connection) -> dict[str, Any]:
    extras = connection.extra_dejson
    if "storage_options" in extras:
        return dict(extras["storage_options"])
    known = _OPTIONS.get(connection.conn_type or "")
    login = other_login(extras)
    if known is None or login:
        obstacle = f"logs in by {login}" if login else f"is of type {connection.conn_type}"
        raise ConfigError(
            f"The connection {connection.conn_id} {obstacle}, which a Delta target cannot use. "
            'Give deltalake\'s own options in its extras, as {"storage_options": {...}}.'
        )
    fields = {"login": connection.login, "password": connection.password, **extras}
    options = {option: fields[name] for name, option in known.items() if fields.get(name)}
    if options.get("aws_endpoint_url", "").startswith("http://"):
        options["allow_http"] = "true"
    return options
