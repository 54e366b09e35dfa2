"""What a small load into a lake table costs after 10 earlier ones, and after 1,000.

python -m benchmarks.lake_growth [--loads 1000] [--only iceberg]

The loads stand for hourly ones, with a compaction after every 24th. Iceberg expires its snapshots by a clock that goes
on by an hour for each load.
"""

import argparse
import random
import sqlite3
import tempfile
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from statistics import median

from airflow_incload import SqlSource
from airflow_incload.core.cursor import now
from airflow_incload.jobs import maintain
from airflow_incload.targets.iceberg import maintenance
from benchmarks.speed import judge
from tests.support.harness import Harness
from tests.support.lakes import LAKES

ROWS, NEW_ROWS, CHANGED_ROWS, A_DAY = 100_000, 100, 5, 24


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


def measure(lake, folder, loads, rows=ROWS):
    """The seconds of each load."""
    jobs, seconds, times = Harness(folder), [], []
    source, target = SqlSource(url=f"sqlite:///{folder}/shop.db", table="orders", cursor="revision"), lake.target()
    kept = maintenance._DEFAULT_AGE
    maintenance.now = lambda: times[max(len(times) - kept // timedelta(hours=1), 0)] + kept
    with closing(Shop(folder / "shop.db")) as shop:
        shop.add(rows)
        times.append(now())
        jobs.load(source, target)
        for number in range(1, loads + A_DAY + 1):
            shop.add(NEW_ROWS)
            shop.pay(CHANGED_ROWS)
            times.append(now())
            began = time.perf_counter()
            jobs.load(source, target)
            seconds.append(time.perf_counter() - began)
            if number % A_DAY == 0:
                maintain.compact(jobs.run(), target)
        assert lake.rows("orders") == shop.db.execute("select * from orders order by id").fetchall()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", type=int, default=1000)
    parser.add_argument("--only", choices=list(LAKES))
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else LAKES:
        with tempfile.TemporaryDirectory(prefix="incload-bench-") as folder:
            seconds = measure(LAKES[name](Path(folder)), Path(folder), arguments.loads)
        after = {count: median(seconds[count : count + A_DAY]) for count in (10, 200, arguments.loads)}
        print(f"| {name} | {' | '.join(f'{each:.3f} s after {count:,}' for count, each in after.items())} |")
        judge(f"{name}: the last against the first", after[arguments.loads] / after[10], 1.25)
        with tempfile.TemporaryDirectory(prefix="incload-bench-") as folder:
            seconds = measure(LAKES[name](Path(folder)), Path(folder), 10, ROWS + NEW_ROWS * (arguments.loads - 10))
        print(f"{name}: {median(seconds[10:]):.3f} s after 10, in a table that is as large as the last")


if __name__ == "__main__":
    main()
