"""The servers that tests run on: throwaway ones, started on free loopback ports, or those given by URL.

INCLOAD_TEST_POSTGRES and INCLOAD_TEST_MYSQL each hold a folder of programs to use before the installed ones, or an
administrator's URL. INCLOAD_TEST_PGBOUNCER puts PgBouncer in front of the throwaway PostgreSQL.
"""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import make_url

from tests.support.sessions import KeptSessions

VARIABLES = {"postgres": "INCLOAD_TEST_POSTGRES", "mysql": "INCLOAD_TEST_MYSQL"}


class NotInstalledError(Exception):
    pass


def given_url(engine):
    given = os.environ.get(VARIABLES[engine], "")
    return make_url(given) if "://" in given else None


def given_folder(engine):
    return None if given_url(engine) else os.environ.get(VARIABLES[engine])


def program(name):
    homes = [*sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), "/usr/sbin"]
    path = [*filter(None, map(given_folder, VARIABLES)), os.environ["PATH"], *map(str, homes)]
    if found := shutil.which(name, path=os.pathsep.join(path)):
        return found
    raise NotInstalledError(f"{name} is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, seconds=60):
    deadline, pause = time.monotonic() + seconds, 0.005
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return result


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


class Server:
    """Reached at ``address``, as an administrator."""

    kept = None

    def __init__(self, address):
        self.address, self.port = address, address.port

    @property
    def direct(self):
        """The server itself, past any pooler."""
        return self

    def url(self, database, user=None):
        """Every user that the tests make has the administrator's password."""
        address = self.address.set(database=database, username=user or self.address.username)
        return address.render_as_string(hide_password=False)

    def keep_sessions(self):
        """For a PostgreSQL that many tests share."""
        self.kept = KeptSessions(self._connect)

    def session(self, database=None, sql=""):
        """A connection for one ``with`` block, which runs ``sql``."""
        return self.kept.lent(database, sql) if self.kept else closing(self.connect(database))

    def leave(self, database):
        if self.kept:
            self.kept.close(database)

    def connect(self, database=None):
        if self.kept and database is None:  # the caller may copy, rename or drop a database
            self.kept.close_all()
        return self._connect(database)

    def _connect(self, database):
        """To PostgreSQL through psycopg2, which the product does not use."""
        if self.address.drivername.startswith("postgres"):
            import psycopg2

            connection = psycopg2.connect(self.url(database or self.address.database or "postgres"))
            connection.autocommit = True
            connection.cursor().execute("set timezone = 'UTC'")
            return connection
        import pymysql

        return pymysql.connect(
            **self.address.translate_connect_args(username="user") | {"database": database},
            autocommit=True,
            init_command="SET time_zone = '+00:00', sql_mode = 'ANSI_QUOTES,STRICT_ALL_TABLES,PIPES_AS_CONCAT'",
            ssl_disabled=self.address.query.get("ssl_mode") == "DISABLED",
        )


class Throwaway(Server):
    """No server runs as root, so root runs them as nobody."""

    def __init__(self, home, port=None):
        super().__init__(make_url(self.pattern.format(port=port or free_port())))
        self.home, self.process = Path(home), None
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
        new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", key]
        self.run(program("openssl"), "req", "-x509", *new_key, *subject, "-out", cert)
        key.chmod(0o600)
        return cert, key

    def stop(self, cleanly=False):
        if self.process:
            self.process.send_signal(self.clean_signal if cleanly else self.stop_signal)
            self.process.wait()

    def restart(self, cleanly=False):
        """On the same port and data, by default as after a crash."""
        self.stop(cleanly)
        self.spawn(*self.command)


class Postgres(Throwaway):
    engine, stop_signal, clean_signal = "postgres", signal.SIGQUIT, signal.SIGINT
    pattern = "postgresql://postgres@127.0.0.1:{port}?sslmode=disable"

    def start(self, *, copy_of=None, durable=False, logged=False, settings=None):
        data = self.home / "data"
        if copy_of:
            self.run(
                program("pg_basebackup"), "-d", copy_of.direct.url("postgres"), "-D", data, "-R", "-c", "fast", "-N"
            )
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
        usual |= {} if durable else {"shared_buffers": "32MB", "full_page_writes": "off"}
        if logged:
            usual |= {"wal_level": "logical"}
            if int((data / "PG_VERSION").read_text()) >= 13:
                with (data / "postgresql.conf").open("a") as file:  # where ALTER SYSTEM can override it
                    file.write("max_slot_wal_keep_size = 20GB\n")
        self.spawn(program("postgres"), "-D", data, *flags(usual | (settings or {})))


class PgBouncer(Throwaway):
    """In transaction mode, for the product. The tests' own connections go past it."""

    stop_signal, pattern = signal.SIGTERM, Postgres.pattern

    def start(self, *, behind):
        self.behind, self.cert = behind, behind.cert
        (users := self.home / "users").write_text('"postgres" ""\n')
        (config := self.home / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={behind.port} auth_user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {users}\npool_mode = transaction\nserver_round_robin = 1\n"
        )
        self.spawn(program("pgbouncer"), config)

    @property
    def direct(self):
        return self.behind

    def _connect(self, database):
        return self.behind.connect(database)


class MariaDB(Throwaway):
    engine, stop_signal, clean_signal = "mysql", signal.SIGKILL, signal.SIGTERM
    pattern = "mysql://root@127.0.0.1:{port}?ssl_mode=DISABLED"

    def start(self, *, durable=False, logged=False, settings=None):
        data = ["--no-defaults", f"--datadir={self.home / 'data'}", f"--tmpdir={self.home}"]
        server, usual = self.install(data, durable)
        self.cert, key = self.certificate()
        usual |= {"bind-address": "127.0.0.1", "port": self.port, "socket": self.home / "socket"}
        usual |= {"ssl-cert": self.cert, "ssl-key": key, "character-set-server": "utf8mb4", "skip-name-resolve": "ON"}
        usual |= {} if durable else {"innodb-flush-log-at-trx-commit": 0, "default-time-zone": "+05:45"}
        usual |= {"log-bin": "binlog", "binlog-format": "ROW", "server-id": self.port} if logged else {}
        self.spawn(server, *data, *flags(usual | (settings or {})))

    def install(self, data, durable):
        """Returns the server's program, and the settings that only it has."""
        self.run(program("mariadb-install-db"), *data, "--auth-root-authentication-method=normal", "--skip-test-db")
        return program("mariadbd"), {} if durable else {"debug-no-sync": "ON"}


class MySQL(MariaDB):
    def install(self, data, durable):
        own = {"secure-file-priv": "NULL", "mysqlx": "OFF"}
        self.run(program("mysqld"), *data, "--initialize-insecure", "--secure-file-priv=NULL")
        (script := self.home / "init.sql").write_text(
            "create user if not exists root@'%';\ngrant all on *.* to root@'%' with grant option;\n"
        )
        return program("mysqld"), own | {"init-file": script} | ({} if durable else {"sync-binlog": 0})


def under_test(kind):
    """MySQL takes MariaDB's place where the given folder holds its programs."""
    folder = kind is MariaDB and given_folder("mysql")
    return MySQL if folder and not shutil.which("mariadbd", path=folder) else kind


@contextmanager
def running(kind, port=None, **options):
    with tempfile.TemporaryDirectory(prefix="incload-") as home:
        server = kind(home, port)
        try:
            server.start(**options)
            yield server
        finally:
            server.stop()
