"""Reaches a database through a bastion, by forwarding a port of the loopback interface over SSH."""

from __future__ import annotations

import asyncio
import base64
import re
import threading
from collections.abc import Awaitable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import asyncssh
from sqlalchemy import URL

from airflow_incload.core.errors import ConfigError, TransientError
from airflow_incload.core.run import Run
from airflow_incload.core.services import LOOPBACK

T = TypeVar("T")
_USUAL_PORTS = {"postgresql": 5432, "mysql": 3306, "mariadb": 3306}
_CONNECT_SECONDS = 30
_KEEPALIVE = {"keepalive_interval": 30, "keepalive_count_max": 3}
"""The tunnel closes after two minutes without a reply from the bastion, as a database connection does."""


class SshTunnel:
    """One SSH session. Its event loop has a thread of its own, since the drivers block theirs."""

    def __init__(self, run: Run, conn_id: str, loop: asyncio.AbstractEventLoop) -> None:
        self._run = run
        self._conn_id = conn_id
        self._loop = loop
        self._ports: dict[tuple[str, int], int] = {}
        self._session: asyncssh.SSHClientConnection | None = None

    def _finish(self, step: Awaitable[T]) -> T:
        async def awaited() -> T:
            return await step

        future = asyncio.run_coroutine_threadsafe(awaited(), self._loop)
        while not wait([future], 0.25).done:
            self._run.check()
        return future.result()

    def log_in(self) -> None:
        bastion = self._run.services.connection(self._conn_id)
        if not bastion.host:
            raise ConfigError(f"The SSH connection {self._conn_id} has no host.")
        host = bastion.host
        port = bastion.port or 22
        options: dict[str, Any] = _options(bastion) | _KEEPALIVE

        async def connect() -> None:
            self._session = await asyncssh.connect(host, port, **options)

        try:
            self._finish(connect())
        except (asyncssh.HostKeyNotVerifiable, asyncssh.KeyExchangeFailed) as error:
            raise ConfigError(
                f"The bastion of {self._conn_id} did not show a host key that is known here: {error}. Run "
                f"`ssh-keyscan -p {port} {host}`, check what it prints with the bastion's administrator, and put that "
                "into the connection's extras as host_key."
            ) from None
        except asyncssh.PermissionDenied:
            raise ConfigError(
                f"The bastion of {self._conn_id} refused the login. Check the connection's user, and its private_key, "
                "key_file or password."
            ) from None
        except (OSError, asyncssh.Error) as error:
            raise TransientError(f"Cannot reach the bastion of {self._conn_id}: {_reason(error)}.") from None

    def local_port(self, url: URL) -> int:
        assert self._session
        address = _address(url)
        if address not in self._ports:
            listener = self._finish(self._session.forward_local_port(LOOPBACK, 0, *address))
            self._ports[address] = listener.get_port()
        return self._ports[address]

    def check_route(self, url: URL) -> None:
        """Raise if the bastion is why a driver could not connect. All that the driver sees is a closed socket."""
        host, port = _address(url)

        async def probe() -> None:
            assert self._session
            _, writer = await asyncio.wait_for(self._session.open_connection(host, port), _CONNECT_SECONDS)
            writer.close()

        try:
            self._finish(probe())
        except (OSError, asyncssh.Error) as error:
            problem = f"The bastion of {self._conn_id} cannot reach {host}:{port}: {_reason(error)}."
            if getattr(error, "code", None) == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
                raise ConfigError(f"{problem} Its sshd must allow that in AllowTcpForwarding and PermitOpen.") from None
            raise TransientError(problem) from None

    async def close(self) -> None:
        if self._session:
            self._session.abort()
            await self._session.wait_closed()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


@contextmanager
def opened(run: Run, conn_id: str) -> Iterator[SshTunnel]:
    asyncssh.set_log_level("WARNING")  # it would write a dozen lines into the task's log for each connection
    loop = asyncio.SelectorEventLoop()
    thread = threading.Thread(target=loop.run_forever, name="incload-ssh", daemon=True)
    thread.start()
    tunnel = SshTunnel(run, conn_id, loop)
    try:
        tunnel.log_in()
        yield tunnel
    finally:
        wait([asyncio.run_coroutine_threadsafe(tunnel.close(), loop)], _CONNECT_SECONDS)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _reason(error: Exception) -> str:
    return str(error).rstrip(".") or "it timed out"


def _address(url: URL) -> tuple[str, int]:
    """The database's address, as the bastion sees it."""
    port = url.port or _USUAL_PORTS.get(url.get_backend_name())
    has_address_in_query = not {"host", "port", "unix_socket"}.isdisjoint(url.query)
    if not (url.host and port) or url.host.startswith("/") or has_address_in_query:
        raise ConfigError("With ssh_conn_id, the database needs a host and a port, as the bastion sees them.")
    return url.host, port


def _options(bastion: Any) -> dict[str, Any]:
    """asyncssh's options, from the fields and extras of Airflow's SSH connection. The host key is always verified."""
    extras = bastion.extra_dejson
    options = {"connect_timeout": float(extras.get("conn_timeout") or _CONNECT_SECONDS), "compression_algs": None}
    given: dict[str, Any] = {"username": bastion.login, "password": bastion.password}
    try:
        given["client_keys"] = _client_keys(extras, bastion.password)
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"The private key of the connection {bastion.conn_id} cannot be read: {why}.") from None
    if str(extras.get("compress")).lower() == "true":
        given["compression_algs"] = ["zlib@openssh.com", "none"]
    if host_key := extras.get("host_key"):
        given["known_hosts"] = (_host_keys(str(host_key), bastion.conn_id), [], [])
    else:  # named here, or a UserKnownHostsFile of none in ~/.ssh/config would turn the check off
        file = Path("~/.ssh/known_hosts").expanduser()
        given["known_hosts"] = str(file) if file.is_file() else ([], [], [])
    return options | {name: value for name, value in given.items() if value}


def _client_keys(extras: dict[str, Any], password: str | None) -> list[asyncssh.SSHKey]:
    """The connection's private key, if it has one. Otherwise asyncssh tries the agent and the keys in ~/.ssh."""
    passphrase = extras.get("private_key_passphrase") or password
    if text := extras.get("private_key"):
        return [asyncssh.import_private_key(text, passphrase)]
    if file := extras.get("key_file"):
        return [asyncssh.read_private_key(Path(file).expanduser(), passphrase)]
    return []


def _host_keys(text: str, conn_id: str) -> list[asyncssh.SSHKey]:
    """Parse a bare key, a line of a .pub file, or the output of ssh-keyscan.

    A key's encoded data begins with its type.
    """
    keys = []
    try:
        for encoded in re.findall(r"(?<!\S)AAAA[\w+/]+=*", text):
            blob = base64.b64decode(encoded)
            kind = blob[4 : 4 + int.from_bytes(blob[:4])].decode()
            keys.append(asyncssh.import_public_key(f"{kind} {encoded}"))
    except ValueError:
        keys = []
    if not keys:
        raise ConfigError(
            f"The host_key of the connection {conn_id} is not a public key. Give one such as 'ssh-ed25519 AAAA...'."
        )
    return keys
