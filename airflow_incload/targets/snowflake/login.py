"""The client's arguments, from the fields of Airflow's Snowflake connection or from a URL."""

from __future__ import annotations

import base64
import json
from pathlib import Path
from typing import Any

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.services import Endpoint

_TEXTS = (
    "warehouse",
    "role",
    "region",
    "authenticator",
    "host",
    "protocol",
    "token",
    "token_file_path",
    "workload_identity_provider",
    "proxy_host",
    "proxy_user",
    "proxy_password",
)
_NUMBERS = ("port", "proxy_port", "login_timeout", "network_timeout")
_FLAGS = ("insecure_mode", "ocsp_fail_open", "client_request_mfa_token", "client_store_temporary_credential")
_FOR_THE_HOOK = ("refresh_token", "grant_type", "azure_conn_id")
_SECRETS = ("token", "proxy_password", "private_key_content", "private_key_file_pwd", "refresh_token", "oauth_password")
SESSION = {
    "AUTOCOMMIT": True,
    "CLIENT_SESSION_KEEP_ALIVE": True,  # reading the source may take hours
    "CLIENT_TELEMETRY_ENABLED": False,
    "DATE_INPUT_FORMAT": "AUTO",
    "PYTHON_CONNECTOR_QUERY_RESULT_FORMAT": "ARROW",
    "QUOTED_IDENTIFIERS_IGNORE_CASE": False,
    "ROWS_PER_RESULTSET": 0,
    "TIMESTAMP_INPUT_FORMAT": "AUTO",
    "TIMEZONE": "UTC",
}
"""The session parameters that our statements rely on. They override the account's defaults."""


class SnowflakeLogin:
    def __init__(self, endpoint: Endpoint) -> None:
        self.url = endpoint.url
        self.options = endpoint.all_options

    @property
    def database(self) -> str:
        database = (self.url.database or "").partition("/")[0] or self.options.get("database")
        if not database:
            raise ConfigError("The Snowflake connection names no database. Give it one.")
        return str(database)

    @property
    def schema(self) -> str:
        return (self.url.database or "").partition("/")[2] or self.options.get("schema") or "PUBLIC"

    @property
    def needs_hook(self) -> bool:
        """Whether a token must first be fetched by OAuth, which is left to Airflow's provider."""
        return any(name in self.options for name in _FOR_THE_HOOK)

    @property
    def secrets(self) -> list[str]:
        return [self.url.password or "", *(str(self.options.get(name, "")) for name in _SECRETS)]

    def session_parameters(self) -> dict[str, Any]:
        given = self.options.get("session_parameters", {})
        try:
            if isinstance(given, str):
                given = json.loads(given)
            return {name.upper(): value for name, value in given.items()} | SESSION
        except (ValueError, AttributeError):
            raise ConfigError("The Snowflake connection's session_parameters are not a JSON object.") from None

    def arguments(self) -> dict[str, Any]:
        options = self.options
        account = options.get("account") or self.url.host
        if not account:
            raise ConfigError("The Snowflake connection names no account. Give it one.")
        arguments = {
            "account": account.removesuffix(".snowflakecomputing.com"),
            "user": self.url.username,
            "database": self.database,
            "application": "airflow_incload",
            "enable_server_session_keep_alive_auto_detection": False,  # version 5 warns unless it is given
            "json_result_force_utf8_decoding": True,  # or it would guess the encoding of a long answer to SHOW
            "platform_detection_timeout_seconds": 0.0,  # or it would ask every cloud's metadata server
        }
        arguments |= {name: options[name] for name in _TEXTS if name in options}
        arguments |= {name: str(options[name]).lower() in ("true", "1") for name in _FLAGS if name in options}
        try:
            arguments |= {name: int(options[name]) for name in _NUMBERS if name in options}
        except ValueError:
            raise ConfigError("The Snowflake connection has a port or a time-out that is not a number.") from None
        if key := self._private_key():
            return arguments | {"private_key": key}
        if str(options.get("authenticator")).lower() == "programmatic_access_token":
            return {"token": self.url.password} | arguments
        return arguments | {"password": self.url.password}

    def _private_key(self) -> bytes | None:
        """The private key in DER form, if there is one. The connection's password may be its passphrase."""
        from cryptography.hazmat.primitives import serialization

        file = self.options.get("private_key_file")
        content = self.options.get("private_key_content")
        if not (file or content):
            return None
        if file and content:
            raise ConfigError("The Snowflake connection has both private_key_file and private_key_content. Remove one.")
        passphrase = self.options.get("private_key_file_pwd") or self.url.password or ""
        try:
            pem = Path(file).expanduser().read_bytes() if file else str(content).encode()
            if b"-----BEGIN" not in pem:
                pem = base64.b64decode(pem)
            key = serialization.load_pem_private_key(pem, passphrase.strip().encode() or None)
        except OSError:
            raise ConfigError("The Snowflake connection's private_key_file cannot be read.") from None
        except (TypeError, ValueError):
            raise ConfigError(
                "The Snowflake connection's private key cannot be opened. Give it as PEM, with its passphrase as the "
                "password, or with no password if it has none."
            ) from None
        return key.private_bytes(
            serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
