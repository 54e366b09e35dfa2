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

import duckdb
from deltalake import DeltaTable

from tests.support import servers
from tests.support.databases import Db

# Text that compresses little, of a length in bytes, for the row numbered n.
_TEXT = {
    "postgres": "(SELECT string_agg(md5(n || ' ' || part), '') FROM generate_series(1, {bytes} / 32) part)",
    "sqlite": "hex(randomblob({bytes} / 2))",
    "mysql": "(SELECT group_concat(md5(concat(n, ' ', seq)) SEPARATOR '') FROM seq_1_to_{parts})",
    "duckdb": "array_to_string([md5(n || ' ' || part) FOR part IN range({parts})], '')",
}
_NUMBERS = {
    "postgres": "generate_series({low}, {high}) numbers(n)",
    "sqlite": "(WITH RECURSIVE u(n) AS (SELECT {low} UNION ALL SELECT n + 1 FROM u WHERE n < {high}) SELECT * FROM u)",
    "mysql": "(SELECT seq AS n FROM seq_{low}_to_{high}) numbers",
    "duckdb": "generate_series({low}, {high}) numbers(n)",
}


@dataclass(frozen=True)
class Workload:
    title: str
    rows: tuple[tuple[int, int], ...]
    """Runs of rows: how many, and the bytes of each."""
    routes: dict[str, int]
    """From source-target to the cap in megabytes."""


WORKLOADS = (
    Workload(
        "5,000 small rows, then 600 of 1 MB",
        ((5000, 32), (600, 10**6)),
        {
            "sqlite-postgres": 400,
            "mysql-postgres": 400,
            "duckdb-postgres": 400,
            "postgres-sqlite": 400,
            "postgres-mysql": 400,
            "sqlite-postgres-staged": 400,
            "postgres-duckdb": 1000,
            "postgres-delta": 1000,
        },
    ),
    Workload("600,000 rows of 2 KB", ((600_000, 2016),), {"sqlite-duckdb": 1000, "sqlite-delta": 1000}),
)


def fill(db, runs):
    long_text = "longtext" if db.engine == "mysql" else "text"
    db.sql(f"CREATE TABLE wide (id bigint PRIMARY KEY, version bigint, body {long_text})")
    low = 1
    for count, size in runs:
        text = _TEXT[db.engine].format(bytes=size, parts=size // 32)
        step = max(1, 10**8 // size)  # or DuckDB would make them all in memory at once
        for start in range(low, low + count, step):
            numbers = _NUMBERS[db.engine].format(low=start, high=min(start + step, low + count) - 1)
            db.sql(f"INSERT INTO wide SELECT n, n, {text} FROM {numbers} ORDER BY n")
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


def measure(workload, route, cap, running):
    from_, to, *staged = route.split("-")
    with tempfile.TemporaryDirectory(prefix="incload-bench-") as name:
        folder = Path(name)
        source = Db(from_, folder, running.get(from_))
        target = folder / "lake" if to == "delta" else Db(to, folder, running.get(to))
        fill(source, workload.rows)
        first = load(folder, source, target, cap, staged)
        change(source)
        second = load(folder, source, target, cap, staged)
        for db in (source, target):
            if isinstance(db, Db):
                db.drop()
    figures = " | ".join(f"{seconds:.1f} | {peak:,.0f}" for seconds, peak, _ in (first, second))
    met = first[2] and second[2]
    print(f"| {route} | {figures} | {cap:,} | {'met' if met else 'MISSED'} |", flush=True)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=lambda text: text.split(","), help="routes")
    only, met = parser.parse_args().only, []
    with servers.running(servers.Postgres) as postgres, servers.running(servers.MariaDB) as mariadb:
        for workload in WORKLOADS:
            print(f"\n| {workload.title} | first load, CPU s | peak MB | all changed, CPU s | peak MB | cap MB | |")
            print(f"|---|{'---:|' * 5}---|")
            for route, cap in workload.routes.items():
                if only is None or route in only:
                    met.append(measure(workload, route, cap, {"postgres": postgres, "mysql": mariadb}))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
