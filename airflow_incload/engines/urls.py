"""Database URLs, and the credentials in them."""

from __future__ import annotations

import re
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from airflow_incload.core.errors import ConfigError, NoDatabaseError

if TYPE_CHECKING:
    from sqlalchemy import URL

FILE_BACKENDS = ("sqlite", "duckdb", "chdb")
_SECRET = re.compile(
    r"://[^:/]*:(.+)@|[?&;]\w*(?:password|passwd|pwd|token|secret|api_?key|odbc_connect"
    r"|private_key_content|keyfile_dict|credentials_(?:info|base64))\w*=([^&;]+)",
    re.I,
)


@lru_cache(maxsize=64)
def parse_url(text: str) -> URL:
    from sqlalchemy import make_url
    from sqlalchemy.exc import ArgumentError

    try:
        url = make_url(re.sub("^postgres://", "postgresql://", text))
    except (ArgumentError, ValueError):
        url = None
    if url is None or "@" in (url.host or ""):
        # The text is not shown, since a password may be anywhere in it.
        raise ConfigError(
            "url is not a SQLAlchemy URL such as postgresql://user:password@host/database or "
            "sqlite:///shop.db. Percent-encode any '@' or '/' in the password."
        )
    return url


def is_file(url: URL) -> bool:
    return url.get_backend_name() in FILE_BACKENDS


def secrets_in(url: str) -> list[str]:
    found = [secret for groups in _SECRET.findall(url) for secret in groups if secret]
    return [*found, *map(unquote, found)]


def path_of(url: URL) -> Path:
    """The file or folder of an embedded database."""
    if not url.database or url.database.startswith(":memory:"):
        raise ConfigError(f"The {url.get_backend_name()} connection names no file, so its rows would be lost.")
    return Path(url.database.removeprefix("file:")).expanduser().absolute()


def database_file(url: URL, must_exist: bool) -> Path:
    """The file of an embedded database. It is checked here because the driver would silently open an empty one."""
    path = path_of(url)
    if not path.parent.exists():
        raise ConfigError(f"There is no folder for the file {path}.")
    if must_exist and not path.exists():
        raise NoDatabaseError(f"There is no database file {path}.")
    return path
