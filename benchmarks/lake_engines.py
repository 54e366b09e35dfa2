"""Starts the other engines and catalogs of the lake proof. Each yields a function that runs SQL, or an address."""

import json
import os
import platform
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import botocore.exceptions
import httpx

from benchmarks.isolation import is_isolated
from tests.support.servers import free_port, wait_until

KEY, SECRET, REGION, BUCKET = "dummy-id", "dummy-secret", "us-east-1", "lake"
CATALOG = "proof"
_BRIEF_JVM = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Duser.timezone=UTC"]


class EngineError(Exception):
    pass


@contextmanager
def started(command, home, **options):
    assert is_isolated(), "these servers listen on every interface"
    home.mkdir(exist_ok=True)
    with (home / "output.log").open("w") as log:
        process = subprocess.Popen(command, cwd=home, stderr=log, **{"stdout": log, **options})
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for(process, home, is_ready):
    def has_answered():
        if process.poll() is not None:
            raise EngineError((home / "output.log").read_text()[-3000:])
        with suppress(httpx.TransportError, botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return is_ready()

    wait_until(has_answered, home.name, seconds=600)


def aws(service, endpoint):
    login = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": REGION}
    return boto3.client(service, endpoint_url=endpoint, **login)


@contextmanager
def moto(home):
    """S3 and Glue."""
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    with started([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], home) as process:
        wait_for(process, home, lambda: httpx.put(f"{endpoint}/{BUCKET}").is_success)
        yield endpoint


@contextmanager
def seaweedfs(installed, home):
    """A table bucket. Yields the addresses of its S3 and of its REST catalog."""
    command = [installed / "seaweedfs/bin/weed", "mini", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-webdav=false", "-admin.ui=false", "-master.telemetry=false"]
    if platform.machine() != "x86_64":  # conda-forge builds it for no other
        [root] = (installed / "seaweedfs").glob("*/sysroot")
        command = ["qemu-x86_64", "-L", root, *command]
    store, catalog = "http://127.0.0.1:8333", "http://127.0.0.1:8181"
    with started(
        command, home, env=os.environ | {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    ) as process:
        tables = aws("s3tables", store)
        wait_for(process, home, lambda: httpx.get(f"{catalog}/v1/config") and tables.create_table_bucket(name=BUCKET))
        yield store, catalog


@contextmanager
def trino(installed, home, jdbc, store):
    """With the catalogs iceberg, which is in PostgreSQL, and delta, whose tables are on S3."""
    server, port = installed / "trino/opt/trino-server", free_port()
    address = f"http://127.0.0.1:{port}"
    files = {
        "config.properties": {
            "coordinator": "true",
            "node.environment": "proof",
            "node.internal-address": "127.0.0.1",
            "http-server.http.port": port,
            "discovery.uri": address,
            "plugin.dir": home / "plugin",
        },
        "catalog/iceberg.properties": {
            "connector.name": "iceberg",
            "iceberg.catalog.type": "jdbc",
            "iceberg.jdbc-catalog.catalog-name": CATALOG,
            "iceberg.jdbc-catalog.driver-class": "org.postgresql.Driver",
            "iceberg.jdbc-catalog.connection-url": jdbc,
            "iceberg.jdbc-catalog.default-warehouse-dir": home.as_uri(),
            "iceberg.expire_snapshots.min-retention": "0s",
            "iceberg.remove_orphan_files.min-retention": "0s",
        },
        "catalog/delta.properties": {
            "connector.name": "delta_lake",
            "hive.metastore": "file",
            "hive.metastore.catalog.dir": (home / "metastore").as_uri(),
            "hive.s3.endpoint": store,
            "hive.s3.path-style-access": "true",
            "hive.s3.aws-access-key": KEY,
            "hive.s3.aws-secret-key": SECRET,
            "delta.register-table-procedure.enabled": "true",
            "delta.enable-non-concurrent-writes": "true",
            "delta.vacuum.min-retention": "0s",
        },
    }
    for folder in ("etc/catalog", "plugin"):
        (home / folder).mkdir(parents=True)
    for name, settings in files.items():
        (home / "etc" / name).write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    for plugin in ("iceberg", "delta-lake"):
        (home / "plugin" / plugin).symlink_to(server / "plugin" / plugin)
    command = ["java", "-Xmx3G", *_BRIEF_JVM, "-Djdk.attach.allowAttachSelf=true", "-cp", f"{server}/lib/*"]
    command += ["-Dconfig=etc/config.properties", "io.trino.server.TrinoServer"]

    def answer(sql):
        """The last page with all rows. None while Trino, just started, has no node for the catalog."""
        headers = {"X-Trino-User": "proof", "X-Trino-Time-Zone": "UTC"}
        headers["X-Trino-Client-Capabilities"] = "PARAMETRIC_DATETIME"
        page, rows = client.post(f"{address}/v1/statement", content=sql, headers=headers).json(), []
        while "nextUri" in page:
            page = client.get(page["nextUri"], headers=headers).json()
            rows += page.get("data", [])
        if page.get("error", {}).get("errorName") == "NO_NODES_AVAILABLE":
            return None
        return page | {"data": rows}

    def run(sql):
        page = wait_until(lambda: answer(sql), "Trino's node")
        if "error" in page:
            raise EngineError(f"{sql}: {page['error']['message']}")
        return page["data"]

    with started(command, home) as process, httpx.Client(timeout=300) as client:
        wait_for(process, home, lambda: "SERVER STARTED" in (home / "output.log").read_text())
        yield run


@contextmanager
def spark(installed, home, jdbc):
    """With the catalog iceberg. It runs in its own environment, and answers one line of SQL with one of JSON."""
    jars = [
        *installed.glob("spark/**/iceberg-spark-runtime-3.5_2.12-*.jar"),
        *installed.glob("trino/opt/trino-server/plugin/iceberg/postgresql-*.jar"),
    ]
    settings = {
        "spark.master": "local[1]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraClassPath": os.pathsep.join(map(str, jars)),
        "spark.driver.extraJavaOptions": " ".join(_BRIEF_JVM),
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.sql.defaultCatalog": CATALOG,
        f"spark.sql.catalog.{CATALOG}": "org.apache.iceberg.spark.SparkCatalog",
        f"spark.sql.catalog.{CATALOG}.type": "jdbc",
        f"spark.sql.catalog.{CATALOG}.uri": jdbc,
        f"spark.sql.catalog.{CATALOG}.warehouse": home.as_uri(),
        f"spark.sql.catalog.{CATALOG}.cache-enabled": "false",
    }
    command = [installed / "spark/bin/python", Path(__file__).with_name("lake_spark.py"), json.dumps(settings)]
    environment = os.environ | {"TZ": "UTC", "SPARK_LOCAL_IP": "127.0.0.1"}

    def run(sql):
        print(sql, file=process.stdin, flush=True)
        answer = next((line for line in process.stdout if line.startswith('{"')), None)
        if answer is None:
            raise EngineError((home / "output.log").read_text()[-3000:])
        answer = json.loads(answer)
        if "error" in answer:
            raise EngineError(f"{sql}: {answer['error']}")
        return answer["rows"]

    with started(command, home, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield run
