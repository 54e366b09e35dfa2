"""Loads the benchmark's changes by the log and by the cursor, on throwaway servers whose logs are on.

python -m benchmarks.change_log [--only changes,reading,transaction] [--repeats 3]
"""

import argparse
import compileall
import tempfile
import time
from contextlib import closing
from pathlib import Path

import airflow_incload
from airflow_incload.core.changelog import LogSettings
from airflow_incload.core.schema import TableName
from benchmarks import workload
from benchmarks.loaders import Loader
from benchmarks.speed import CHANGES, ROWS, Bench, judge, show
from benchmarks.workload import sums
from tests.support import servers
from tests.support.harness import Harness

TITLES = {"postgres": "PostgreSQL", "mysql": "MariaDB"}
LOG, CURSOR = "incload by log", "incload"


def changes(bench):
    for engine, title in TITLES.items():
        results = bench.measure([CURSOR, LOG], engine)
        show(f"{title} to PostgreSQL", results)
        judge("change, times the cursor's", results[LOG][1] / results[CURSOR][1], 1.5)
        judge("nothing new, times the cursor's", results[LOG][2] / results[CURSOR][2], 1)


def reading(bench):
    """From the server's log to the keys, in this process."""
    print("\n| changes a second | in two statements | in a transaction each |\n|---|---:|---:|")
    rates = {}
    for engine, title in TITLES.items():
        shop, _ = bench.source(engine, ROWS)
        rates[engine] = [_rate(bench, shop, write) for write in (_in_bulk, _one_by_one)]
        print(f"| {title} | {' | '.join(f'{rate:,.0f}' for rate in rates[engine])} |", flush=True)
        shop.drop()
    judge("the binlog, changes a second", rates["mysql"][0], 100_000, at_least=True)


def _in_bulk(shop):
    shop.sql(*workload.change(ROWS, CHANGES, mariadb=shop.engine == "mysql"))


def _one_by_one(shop):
    relaxed = {"postgres": "SET synchronous_commit = off", "mysql": "SET GLOBAL innodb_flush_log_at_trx_commit = {}"}
    with closing(shop.connect()) as connection, connection.cursor() as cursor:
        cursor.execute(relaxed[shop.engine].format(0))
        for id_ in range(1, CHANGES + 1):
            cursor.execute(f"UPDATE orders SET status = 'one' WHERE id = {id_}")
        cursor.execute(relaxed[shop.engine].format(1))


def _rate(bench, shop, write):
    name = TableName("orders", shop.schema)

    def read(since):
        with shop.logged().change_log(Harness(bench.folder).run(), LogSettings("reading")) as log:
            log.describe_tables([name])
            log.prepare(is_first=since is None, has_all_tables=True, also_read=())
            log.get_ready([found := log.changes(name, since)])
            with log.db.sql.snapshot():
                log.read([found])
            seconds = time.perf_counter() - began
            log.acknowledge([found.position])
        return found, seconds

    began = time.perf_counter()
    start, _ = read(None)
    write(shop)
    began = time.perf_counter()
    found, seconds = read(start.position)
    assert (found.incomplete_reason, sum(map(len, found.touched.batches(2**20)))) == (None, CHANGES)
    return CHANGES / seconds


def transaction(bench):
    """One that inserts ten million rows, after the first load."""
    shop, results = bench.db("postgres"), {}
    create, fill = workload.fill(10 * ROWS)[1:3]
    shop.sql(create)
    loader = Loader(LOG, shop.url, bench.db("postgres"), bench.folder, None)
    loader.run()
    shop.sql(fill)
    bench.settle()
    results[LOG] = loader.run()
    assert sums(loader.target, "orders") == sums(shop, "orders")
    assert "changes up to" in (loader.folder / "log").read_text()
    show("Ten million rows in one transaction", results, ("seconds",))
    judge("peak MB", results[LOG][1], 300)
    loader.close()
    shop.drop()


def main():
    parts = {part.__name__: part for part in (changes, reading, transaction)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    parser.set_defaults(peers=None)
    arguments = parser.parse_args()
    compileall.compile_dir(Path(airflow_incload.__file__).parent, quiet=1)
    with (
        tempfile.TemporaryDirectory(prefix="incload-bench-") as folder,
        servers.running(servers.Postgres, durable=True, logged=True) as postgres,
        servers.running(servers.MariaDB, durable=True, logged=True) as mariadb,
    ):
        for name in arguments.only:
            parts[name](Bench(Path(folder), postgres, mariadb, arguments))


if __name__ == "__main__":
    main()
