"""Throwaway PostgreSQL and MariaDB servers, started from the installed programs on free loopback ports."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path


class NotInstalledError(Exception):
    pass


def program(*names):
    homes = [*sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), "/usr/sbin"]
    path = os.pathsep.join([os.environ["PATH"], *map(str, homes)])
    for name in names:
        if found := shutil.which(name, path=path):
            return found
    raise NotInstalledError(f"{names[0]} is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.05)
    return result


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


class Server:
    """Neither server runs as root, so root runs them as nobody."""

    def __init__(self, home):
        self.home, self.port, self.process = Path(home), free_port(), None
        nobody = pwd.getpwnam("nobody")
        self.account = {"user": nobody.pw_uid, "group": nobody.pw_gid} if os.geteuid() == 0 else {}
        self.own(self.home)

    def own(self, path):
        if self.account:
            shutil.chown(path, **self.account)

    def run(self, *command):
        done = subprocess.run(command, cwd=self.home, capture_output=True, text=True, **self.account)
        assert done.returncode == 0, done.stdout + done.stderr

    def spawn(self, *command):
        self.command = command
        log = self.home / "server.log"
        with log.open("w") as output:
            self.process = subprocess.Popen(command, cwd=self.home, stdout=output, stderr=output, **self.account)

        def ready():
            assert self.process.poll() is None, log.read_text()
            try:
                self.connect().close()
            except Exception:
                return False
            return True

        wait_until(ready, command[0])

    def certificate(self):
        """For the host name localhost alone. It is its own authority."""
        cert, key = self.home / "server.crt", self.home / "server.key"
        subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
        self.run(
            program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-keyout", key, "-out", cert
        )
        key.chmod(0o600)
        return cert, key

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def restart(self):
        """As after a crash, on the same port and data."""
        self.stop()
        self.spawn(*self.command)


class Postgres(Server):
    stop_signal = signal.SIGQUIT

    def start(self, *, copy_of=None, durable=False, settings=None):
        data = self.home / "data"
        if copy_of:
            self.run(program("pg_basebackup"), "-d", copy_of.url("postgres"), "-D", data, "-R", "-c", "fast", "-N")
        else:
            self.run(program("initdb"), "-D", data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "-N")
        self.cert, key = self.certificate()
        usual = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "max_prepared_transactions": 5,
        }
        usual |= {"ssl": "on", "ssl_cert_file": self.cert, "ssl_key_file": key}
        # A zone far from UTC shows any reliance on the server's.
        usual |= {} if durable else {"fsync": "off", "timezone": "Asia/Kathmandu", "datestyle": "ISO, DMY"}
        self.spawn(program("postgres"), "-D", data, *flags(usual | (settings or {})))

    def url(self, database, user="postgres"):
        return f"postgresql://{user}@127.0.0.1:{self.port}/{database}?sslmode=disable"

    def connect(self, database="postgres"):
        """Through psycopg2, which the product does not use."""
        import psycopg2

        connection = psycopg2.connect(self.url(database), options="-c timezone=UTC")
        connection.autocommit = True
        return connection


class MariaDB(Server):
    stop_signal = signal.SIGKILL

    def start(self, *, durable=False, settings=None):
        data = ["--no-defaults", f"--datadir={self.home / 'data'}", f"--tmpdir={self.home}"]
        self.run(program("mariadb-install-db"), *data, "--auth-root-authentication-method=normal", "--skip-test-db")
        self.cert, key = self.certificate()
        options = ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.home / 'socket'}"]
        options += [
            f"--ssl-cert={self.cert}",
            f"--ssl-key={key}",
            "--character-set-server=utf8mb4",
            "--skip-name-resolve",
        ]
        options += (
            [] if durable else ["--innodb-flush-log-at-trx-commit=0", "--debug-no-sync", "--default-time-zone=+05:45"]
        )
        self.spawn(program("mariadbd"), *data, *options, *flags(settings or {}))

    def url(self, database, user="root"):
        return f"mysql://{user}@127.0.0.1:{self.port}/{database}?ssl_mode=DISABLED"

    def connect(self, database=None):
        import pymysql

        setup = "SET time_zone = '+00:00', sql_mode = 'ANSI_QUOTES,STRICT_ALL_TABLES,PIPES_AS_CONCAT'"
        return pymysql.connect(
            host="127.0.0.1",
            port=self.port,
            user="root",
            database=database,
            autocommit=True,
            init_command=setup,
            ssl_disabled=True,
        )


@contextmanager
def running(kind, **options):
    with tempfile.TemporaryDirectory(prefix="incload-") as home:
        server = kind(home)
        try:
            server.start(**options)
            yield server
        finally:
            server.stop()
