"""The options of a DuckDB URL, or the extras of a connection as Airflow's DuckDB provider names them."""

from __future__ import annotations

import re
from dataclasses import dataclass

import duckdb
from sqlalchemy import URL

from airflow_incload.core.errors import ConfigError
from airflow_incload.engines.statements import quote

_DEFAULTS = {
    "enable_progress_bar": "false",
    "disabled_compression_methods": "zstd",  # to read one such value, DuckDB unpacks 2,048 of them
}
_OLDEST_FORMAT = "v1.5.0"
_IN_DUCKDB = {
    "autoinstall_extensions": "autoinstall_known_extensions",
    "autoload_extensions": "autoload_known_extensions",
}


@dataclass(frozen=True)
class Settings:
    read_only: bool
    file_format: str
    """The storage version of a new file. By default DuckDB 2 writes one that DuckDB 1 cannot open."""
    extensions: list[str]
    options: dict[str, str]

    @classmethod
    def of(cls, url: URL) -> Settings:
        given = {_IN_DUCKDB.get(name, name): ",".join(values) for name, values in url.normalized_query.items()}
        if "motherduck_token" in given:
            raise ConfigError("DuckDB: the connection is for MotherDuck. Only a database file can be used.")
        given.pop("dialect", None)  # for Airflow's own SQL operators
        if _is_true(given.get("allow_community_extensions")):
            del given["allow_community_extensions"]  # it is on by default, and DuckDB refuses to set it to true
        return cls(
            read_only=_is_true(given.pop("read_only", None)),
            file_format=given.pop("storage_compatibility_version", _OLDEST_FORMAT),
            extensions=re.findall(r'[^][\s",]+', given.pop("extensions", "")),  # a JSON list, or names with commas
            options={**_DEFAULTS, **given, "TimeZone": "UTC"},
        )

    @property
    def sets_memory(self) -> bool:
        return not self.options.keys().isdisjoint(("memory_limit", "max_memory"))

    def apply(self, connection: duckdb.DuckDBPyConnection) -> None:
        """Set the options after opening, since DuckDB refuses a file that this process has open with other settings."""
        for name, value in self.options.items():
            connection.execute(f"SET {quote(name)} = ?", [value])
        for extension in self.extensions:
            try:
                connection.load_extension(extension)
            except duckdb.IOException:
                if not _is_true(self.options.get("autoinstall_known_extensions")):
                    raise ConfigError(
                        f"DuckDB: the connection's extension {extension} is not installed. Install it on the worker "
                        "or in extension_directory, or set autoinstall_extensions to have it downloaded."
                    ) from None
                connection.install_extension(extension)
                connection.load_extension(extension)


def _is_true(text: str | None) -> bool:
    return str(text).lower() in ("true", "1")
