"""File count and scan time of a Delta table that took many small upserts, before and after compaction.

python benchmarks/delta_compaction.py [--rows 100000] [--upserts 200]
"""

import argparse
import random
import sqlite3
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pyarrow as pa
from deltalake import DeltaTable

from airflow_incload import DeltaTarget, SqlSource
from airflow_incload.bridge.services import AirflowServices
from airflow_incload.core.modes import LoadOptions
from airflow_incload.core.run import Run
from airflow_incload.jobs import extract, load, maintain

NEW_ROWS, CHANGED_ROWS, SCANS = 100, 5, 9


class Shop:
    """Orders in SQLite, with a counter for a cursor."""

    def __init__(self, path):
        self.db, self.orders, self.revision = sqlite3.connect(path), 0, 0
        self.db.execute("create table orders (id integer primary key, status text, cents integer, revision integer)")
        self.db.execute("create index by_revision on orders (revision)")
        self.random = random.Random(1)

    def write(self, ids, status):
        rows = [(id_, status, self.random.randrange(10**5), self.revision + n) for n, id_ in enumerate(ids, 1)]
        self.revision += len(rows)
        with self.db:
            self.db.executemany("replace into orders values (?, ?, ?, ?)", rows)

    def add(self, count):
        self.write(range(self.orders, self.orders + count), "new")
        self.orders += count

    def pay(self, count):
        """A few orders in a row, from anywhere in the table."""
        first = self.random.randrange(self.orders - count)
        self.write(range(first, first + count), "paid")

    def close(self):
        self.db.close()


def timed(action):
    began = time.perf_counter()
    result = action()
    return time.perf_counter() - began, result


def report(when, folder, shop, run_load):
    """A scan opens the table and reads all of it, as another program would."""
    scans = [timed(lambda: pa.table(DeltaTable(folder).scan())) for _ in range(SCANS)]
    rows = sorted(tuple(row.values()) for row in scans[0][1].to_pylist())
    assert rows == shop.db.execute("select * from orders order by id").fetchall()
    scan = statistics.median(seconds for seconds, _ in scans)
    idle = statistics.median(timed(run_load)[0] for _ in range(SCANS))
    files = len(DeltaTable(folder).file_uris())
    print(f"{when}: {len(rows):,} rows, {files} files, scan {scan * 1000:.0f} ms, idle load {idle * 1000:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="in the first load")
    parser.add_argument("--upserts", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, closing(Shop(Path(home, "shop.db"))) as shop:
        source = SqlSource(url=f"sqlite:///{home}/shop.db", table="orders", cursor="revision")
        target = DeltaTarget(uri=home, table="orders")

        def run_load():
            load.load_source(Run(AirflowServices()), extract.StreamConfig(source, target), LoadOptions())

        shop.add(arguments.rows)
        run_load()
        upserts = []
        for _ in range(arguments.upserts):
            shop.add(NEW_ROWS)
            shop.pay(CHANGED_ROWS)
            upserts.append(timed(run_load)[0])
        print(f"{len(upserts)} upserts, median {statistics.median(upserts) * 1000:.0f} ms")
        report("before", Path(home, "orders"), shop, run_load)
        seconds, result = timed(lambda: maintain.compact(Run(AirflowServices()), target))
        print(f"{result} in {seconds:.2f} s")
        report("after", Path(home, "orders"), shop, run_load)


if __name__ == "__main__":
    main()
