"""Turns the settings of a URL or an Airflow connection into PyMySQL's arguments."""

from __future__ import annotations

import json
import ssl
from typing import Any

from sqlalchemy import URL

from airflow_incload.core.errors import ConfigError

_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
_TLS_FILES = ("ca", "capath", "cert", "key", "cipher", "password")
_TEXTS = ("unix_socket", "init_command", "read_default_file", "read_default_group", "bind_address", "sql_mode")
_NUMBERS = ("connect_timeout", "read_timeout", "write_timeout")
_IGNORED = ("charset", "collation", "cursor", "client", "local_infile", "use_unicode", "autocommit")
"""These settings only change how a client sees results. A load always uses its own, such as utf8mb4."""


def arguments(url: URL) -> dict[str, Any]:
    given = {name: str(value) for name, value in url.query.items() if name not in _IGNORED}
    text = given.pop("ssl", "").strip()
    tls: dict[str, Any] = json.loads(text) if text.startswith("{") else {}
    if text.lower() in ("true", "1", "yes"):
        tls["mode"] = "REQUIRED"
    for name in list(given):
        if name.startswith(("ssl_", "ssl-")):
            tls[name[4:]] = given.pop(name)
    _refuse_unknown([name for name in given if name not in _TEXTS + _NUMBERS])
    return {
        **url.translate_connect_args(username="user"),
        "password": (url.password or "").encode(),  # PyMySQL would send text as Latin-1
        **{name: int(value) if name in _NUMBERS else value for name, value in given.items()},
        **_tls_arguments(tls),
    }


def _tls_arguments(tls: dict[str, Any]) -> dict[str, Any]:
    files = {name: tls.pop(name) for name in _TLS_FILES if name in tls}
    implied = _take_implied_mode(tls, files)
    mode = str(tls.pop("mode", implied)).upper()
    unknown = [f"ssl_{name}" for name in tls]
    if mode not in _MODES:
        unknown.append(f"ssl_mode={mode}")
    _refuse_unknown(unknown)
    if mode in ("DISABLED", "PREFERRED") and not files:
        return {"ssl_disabled": mode == "DISABLED"}
    return {"ssl": _context(files, mode)}


def _take_implied_mode(tls: dict[str, Any], files: dict[str, str]) -> str:
    """Remove the yes-or-no settings from ``tls``, and return the ssl_mode that they and the files stand for."""

    def take(name: str) -> bool | None:
        if name not in tls:
            return None
        return str(tls.pop(name)).lower() in ("true", "1", "yes")

    verifies_certificate = take("verify_cert")
    if verifies_certificate is None:
        verifies_certificate = "ca" in files or "capath" in files
    is_disabled = take("disabled")
    verifies_identity = take("verify_identity")
    if verifies_identity is None:
        verifies_identity = take("check_hostname")
    if verifies_identity:
        return "VERIFY_IDENTITY"
    if verifies_certificate:
        return "VERIFY_CA"
    if is_disabled:
        return "DISABLED"
    return "REQUIRED" if files else "PREFERRED"


def _context(files: dict[str, str], mode: str) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=files.get("ca"), capath=files.get("capath"))
        if "cert" in files:
            context.load_cert_chain(files["cert"], files.get("key"), files.get("password"))
        if "cipher" in files:
            context.set_ciphers(files["cipher"])
    except OSError as error:
        raise ConfigError(f"MySQL: the connection's TLS files cannot be used: {error}") from None
    # The certificates that MySQL makes for itself fail Python's strict checks.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = mode == "VERIFY_IDENTITY"
    context.verify_mode = ssl.CERT_REQUIRED if mode.startswith("VERIFY") else ssl.CERT_NONE
    return context


def _refuse_unknown(names: list[str]) -> None:
    if names:
        raise ConfigError(
            f"MySQL: the connection sets {', '.join(names)}, which cannot be honoured. The supported settings are "
            f"ssl, ssl_mode ({', '.join(_MODES)}), ssl_ca, ssl_cert, ssl_key, {', '.join(_TEXTS + _NUMBERS)}."
        )
