"""Loads wide rows under a memory cap, checks them, and prints each load's peak.

python -m benchmarks.wide [--only sqlite-postgres,postgres-delta]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from random import Random

import duckdb
from deltalake import DeltaTable

from tests.support import servers
from tests.support.databases import Db


@dataclass(frozen=True)
class Workload:
    title: str
    rows: tuple[tuple[int, int], ...]
    """Runs of rows: how many, and the bytes of each."""
    routes: dict[str, int]
    """From source-target to the megabytes that it should stay under, which is its cap."""


WORKLOADS = (
    Workload(
        "5,000 small rows, then 600 of 1 MB",
        ((5000, 32), (600, 10**6)),
        {
            "sqlite-postgres": 400,
            "mysql-postgres": 400,
            "duckdb-postgres": 400,
            "duckdb_zstd-postgres": 400,
            "postgres-sqlite": 400,
            "sqlite-mysql": 400,
            "sqlite-postgres-staged": 400,
            "postgres-duckdb": 1000,
            "postgres-delta": 1000,
        },
    ),
    Workload("600,000 rows of 2 KB", ((600_000, 2000),), {"sqlite-duckdb": 1000, "sqlite-delta": 1000}),
)
HIGHER_CAPS = dict.fromkeys(["duckdb_zstd-postgres", "postgres-duckdb", "postgres-delta"], 2500)
"""These miss their targets, since DuckDB holds all the large rows at once. They must load all the same."""
_BODY = {"mysql": "longtext", "duckdb": "text USING COMPRESSION uncompressed"}


def fill(db, kind, runs):
    """Random hex, which compresses little."""
    db.sql(f"CREATE TABLE wide (id bigint PRIMARY KEY, version bigint, body {_BODY.get(kind, 'text')})")
    random, low = Random(0), 0
    for count, size in runs:
        step = 10**8 // size
        for start in range(low, low + count, step):
            ids = range(start, min(start + step, low + count))
            db.insert("wide", *((n, n, random.randbytes(size // 2).hex()) for n in ids))
        low += count


def change(db):
    db.sql("UPDATE wide SET version = version + 10000000, body = 'x' || substr(body, 2)")


_SUMS = "SELECT count(*), sum(version), sum(length(body)), sum(CASE WHEN substr(body, 1, 1) = 'x' THEN 1 ELSE 0 END)"


def sums(db):
    if isinstance(db, Path):
        return list(duckdb.execute(f"{_SUMS} FROM read_parquet(?)", [DeltaTable(db / "wide").file_uris()]).fetchone())
    return [int(total) for total in db.sql(f"{_SUMS} FROM wide")[0]]


def load(folder, source, target, cap, staged):
    """Its CPU seconds, its peak megabytes, and whether the rows arrived within the cap."""
    file, result = folder / "pipeline.yaml", folder / "result"
    to = {"delta": str(target)} if isinstance(target, Path) else {"url": target.url}
    table = {"name": "wide", "primaryKeys": ["id"], "replication_key": "version"}
    file.write_text(json.dumps({"name": "wide", "source": {"url": source.url}, "target": to, "tables": [table]}))
    command = [sys.executable, "-m", *(["benchmarks.steps"] if staged else ["airflow_incload", "run"]), file]
    done = subprocess.run(
        [sys.executable, "-S", "-c", _CAPPED, result, str(cap), *command], capture_output=True, text=True
    )
    seconds, peak = map(float, result.read_text().split())
    if done.returncode:
        print(f"A load failed at {peak:,.0f} MB:\n{(done.stdout + done.stderr)[-1000:]}", file=sys.stderr)
    return seconds, peak, not done.returncode and peak <= cap and sums(target) == sums(source)


# It kills as a container would. It is small, since a child's peak starts from the size of the process that forked it.
_CAPPED = """
import os, sys, time
child = os.spawnvp(os.P_NOWAIT, sys.argv[3], sys.argv[3:])
while not (ended := os.wait4(child, os.WNOHANG))[0]:
    if int(open(f"/proc/{child}/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") > int(sys.argv[2]) * 2**20:
        os.kill(child, 9)
    time.sleep(0.02)
_, status, usage = ended
open(sys.argv[1], "w").write(f"{usage.ru_utime + usage.ru_stime} {usage.ru_maxrss / 1024}")
sys.exit(bool(status))
"""


def measure(workload, route, limit, running):
    """Prints a row of the table, and returns whether both loads ended within the cap."""
    (from_, to, *staged), cap = route.split("-"), HIGHER_CAPS.get(route, limit)
    with tempfile.TemporaryDirectory(prefix="incload-bench-") as name:
        folder = Path(name)
        source = Db(from_.partition("_")[0], folder, running.get(from_))
        target = folder / "lake" if to == "delta" else Db(to, folder, running.get(to))
        fill(source, from_, workload.rows)
        first = load(folder, source, target, cap, staged)
        change(source)
        second = load(folder, source, target, cap, staged)
        for db in (source, target):
            if isinstance(db, Db):
                db.drop()
    figures = " | ".join(f"{seconds:.1f} | {peak:,.0f}" for seconds, peak, _ in (first, second))
    loaded = first[2] and second[2]
    verdict = "FAILED" if not loaded else "met" if max(first[1], second[1]) <= limit else "MISSED"
    print(f"| {route} | {figures} | {limit:,} | {verdict} |", flush=True)
    return loaded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=lambda text: text.split(","), help="routes")
    only, loaded = parser.parse_args().only, []
    quick = {"default_toast_compression": "lz4"}  # or most of the time goes on the server's compression
    with servers.running(servers.Postgres, settings=quick) as postgres, servers.running(servers.MariaDB) as mariadb:
        for workload in WORKLOADS:
            print(f"\n| {workload.title} | first load, CPU s | peak MB | all changed, CPU s | peak MB | target MB | |")
            print(f"|---|{'---:|' * 5}---|")
            for route, limit in workload.routes.items():
                if only is None or route in only:
                    loaded.append(measure(workload, route, limit, {"postgres": postgres, "mysql": mariadb}))
    sys.exit(not all(loaded))


if __name__ == "__main__":
    main()
