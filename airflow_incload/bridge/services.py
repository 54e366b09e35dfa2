"""Implements ``core.services.Services`` with Airflow's connections, Variables and configuration."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from airflow_incload.core.errors import TransientError
from airflow_incload.core.services import Endpoint, Variables
from airflow_incload.provider import STAGING_DAYS

if TYPE_CHECKING:
    from airflow.sdk import Connection
    from upath import UPath

DESCRIPTION = 'An incremental load\'s watermark. To replay, change its "value" and leave the rest.'


class TaskVariables:
    """Variables as a task sees them."""

    def get(self, key: str) -> str | None:
        from airflow.sdk import Variable

        value: str | None = Variable.get(key, default=None)
        # ``get`` also returns the default when the API server fails, whereas listing the keys raises.
        if value is None and hasattr(Variable, "keys") and key in list(Variable.keys(key)):
            raise TransientError(f"The Variable {key} exists, but Airflow could not read it.")
        return value

    def set(self, key: str, value: str) -> None:
        from airflow.sdk import Variable

        Variable.set(key, value, description=DESCRIPTION)

    def delete(self, key: str) -> None:
        from airflow.sdk import Variable

        Variable.delete(key)


@dataclass(frozen=True)
class AirflowServices:
    variables: Variables | None = None

    def database(self, conn_id: str) -> Endpoint:
        from airflow_incload.bridge import connections

        return connections.endpoint(conn_id)

    def connection(self, conn_id: str) -> Connection:
        from airflow_incload.bridge import connections

        return connections.get(conn_id)

    def path(self, uri: str, conn_id: str | None = None) -> UPath:
        authority = uri.partition("://")[2].partition("/")[0]
        if conn_id is None and "@" not in authority:
            from upath import UPath

            return UPath(uri)
        from airflow.sdk import ObjectStoragePath

        return cast("UPath", ObjectStoragePath(uri, conn_id=conn_id))

    def staging(self) -> UPath:
        from airflow.sdk import ObjectStoragePath
        from airflow.sdk.configuration import conf

        if not (uri := conf.get("incload", "staging_uri", fallback=None)):
            home = Path(os.path.expandvars(os.environ.get("AIRFLOW_HOME", "~/airflow"))).expanduser()
            (uri := home.absolute() / "incload-staging").mkdir(mode=0o700, parents=True, exist_ok=True)
        return cast("UPath", ObjectStoragePath(str(uri)))

    @property
    def staging_days(self) -> int:
        from airflow.sdk.configuration import conf

        return int(conf.getint("incload", "staging_days", fallback=STAGING_DAYS))
