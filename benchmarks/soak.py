"""Kills loads with SIGKILL while writers change their sources, then compares every target with its source.

python -m benchmarks.soak [--kills 240] [--seed 1] [--minutes 10]

The seed fixes what is written and when the kills are due. How the processes interleave is up to the machine.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count, product
from pathlib import Path

from airflow_incload import Append, SqlSource, SqlTarget, Upsert
from airflow_incload.core.errors import TransientError
from airflow_incload.core.run import Run, log
from tests.support import servers
from tests.support.databases import ENGINES, Db, at
from tests.support.harness import Harness, LocalServices

FIRST_ROWS = 2000
LANES = 4
OPEN_SECONDS = (0, 0, 0.3, 5)
"""For each writer of a source, the longest that it keeps a transaction open."""
LOOKBACK = "1s"
"""The default of a minute would find every late commit by itself, and leave the fence untested."""
NOW = {"postgres": "date_trunc('second', now())", "mysql": "now()"}
"""Whole seconds, so that many rows and many versions of one row tie."""
MODES = {"orders": Upsert(), "events": Append()}

# Loaders are forked from a process that has done the importing, so a kill never lands in that.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["pandas", "tests.support.harness", "airflow_incload.sources.sql.reader", "airflow_incload.targets.sql.session"]
    + [f"airflow_incload.engines.{engine}.database" for engine in ENGINES]
)
log.setLevel("ERROR")  # nearly every load warns that its watermark is held


def new_shop(engine, server):
    """Orders have a key and are updated. Events have none, and come in identical pairs."""
    shop = Db(engine, None, server)
    for table, key in (("orders", "primary key"), ("events", "")):
        shop.sql(f"create table {table} (id bigint {key}, version bigint, stamp <timestamp> not null)")
        shop.sql(f"create index {table}_by_stamp on {table} (stamp)")
        shop.insert(table, *((id_, 0, at(id_ % 60)) for id_ in range(FIRST_ROWS)))
    return shop


def write(shop, number, dice, stop):
    """Commit until told to stop, and return how often."""
    now, ids = NOW[shop.engine], count(FIRST_ROWS + number, len(OPEN_SECONDS))
    with closing(shop.connect()) as connection:
        execute, commits = connection.cursor().execute, 0
        while not stop.wait(dice.uniform(0, 0.2)):
            new, old = next(ids), int(FIRST_ROWS * dice.random() ** 3)  # a few orders change again and again
            execute("begin")
            # Lock first: MariaDB would stamp the update, then wait for the row for longer than this lookback.
            execute(f"select 1 from orders where id = {old} for update")
            execute(f"update orders set version = version + 1, stamp = {now} where id = {old}")
            execute(f"insert into orders values ({new}, 0, {now})")
            execute(f"insert into events values ({new % 5}, 0, {now}), ({new % 5}, 0, {now})")
            time.sleep(dice.uniform(0, OPEN_SECONDS[number]))
            commits += (kept := dice.random() < 0.9)
            execute("commit" if kept else "rollback")
    return commits


class Progress:
    """A loader's whereabouts, in memory that outlives it."""

    def __init__(self):
        self.phase = PROCESSES.RawArray("c", 40)
        self.steps, self.loads, self.retries = (PROCESSES.RawValue("i") for _ in range(3))

    def enter(self, phase):
        self.phase.value = phase.encode()
        self.steps.value += 1


class WatchedRun(Run):
    PHASES = (
        ("waiting", "waiting for the target"),
        ("reading rows", "taking rows in"),
        ("reading", "fencing and extracting"),
        ("merging", "merging and committing"),
    )

    def __init__(self, services, progress):
        super().__init__(services)
        self.watcher = progress
        progress.enter("connecting and reading the ledger")

    def doing(self, activity):
        super().doing(activity)
        self.watcher.enter(next(phase for start, phase in self.PHASES if activity.startswith(start)))


@dataclass
class FileVariables:
    folder: Path
    progress: Progress

    def get(self, key):
        return path.read_text() if (path := self.folder / key).exists() else None

    def set(self, key, value):
        self.progress.enter("committed, before the Variable is set")
        time.sleep(0.03)  # Airflow's takes a call to its API server
        with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as file:
            file.write(value)
        Path(file.name).replace(self.folder / key)


class Loader(Harness):
    def __init__(self, folder, source_url, target_url, table):
        self.progress, self.mode = Progress(), MODES[table]
        self.services = LocalServices(FileVariables(folder, self.progress), folder)
        self.source = SqlSource(url=source_url, table=table, cursor="stamp", lookback=LOOKBACK)
        self.target = SqlTarget(url=target_url, table=table)

    def run(self, *caller):
        return WatchedRun(self.services, self.progress)

    def in_one_task(self):
        return self.load(self.source, self.target, mode=self.mode)

    def step_by_step(self):
        batch = self.extract(self.source, self.target)
        batch = self.dedupe(batch, self.target) if self.mode.needs_keys else batch
        return self.commit(batch, self.target, mode=self.mode)

    def for_ever(self, dice):
        while True:
            try:
                dice.choice([self.in_one_task, self.step_by_step])()
                self.progress.loads.value += 1
            except TransientError:
                self.progress.retries.value += 1


def run_and_kill(loader, dice):
    """Returns False if it crashed first."""
    # By time alone, most kills would land in the fence's wait.
    steps, delay = dice.randint(1, 16), dice.expovariate(1 / 0.03)
    process = PROCESSES.Process(target=loader.for_ever, args=[dice], daemon=True)
    process.start()
    while loader.progress.steps.value < steps and process.is_alive():
        time.sleep(0.003)
    time.sleep(delay)
    running = process.is_alive()
    process.kill()
    process.join()
    return running


@dataclass
class Stream:
    shop: Db
    warehouse: Db
    table: str
    folder: Path
    kills: Counter = field(default_factory=Counter)
    """By phase."""
    tally: Counter = field(default_factory=Counter)
    seen: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.shop.engine} to {self.warehouse.engine}, {MODES[self.table].name}"

    def loader(self):
        return Loader(self.folder, self.shop.url, self.warehouse.url, self.table)

    def rows(self, db):
        found = db.sql(f"select id, version, stamp from {self.table}") if self.table in db.tables() else []
        return Counter((id_, version, datetime.fromisoformat(str(stamp))) for id_, version, stamp in found)

    def round(self, dice):
        """Start one run or two at once, and kill them."""
        loaders = [self.loader() for _ in range(dice.choice([1, 1, 2]))]
        with ThreadPoolExecutor() as pool:
            killed = list(pool.map(run_and_kill, loaders, [random.Random(dice.random()) for _ in loaders]))
        for progress, hit in zip((loader.progress for loader in loaders), killed, strict=True):
            self.kills[progress.phase.value.decode()] += hit
            self.tally.update(loads=progress.loads.value, retries=progress.retries.value, crashes=int(not hit))
        self.tally["overlaps"] += len(loaders) > 1
        if self.table == "orders":  # a later load could hide a row that went back to an old version
            versions = {id_: version for id_, version, _ in self.rows(self.warehouse)}
            self.tally["stale"] += sum(versions.get(id_, -1) < version for id_, version in self.seen.items())
            self.seen = versions

    def settle(self):
        """Load once more, undisturbed, and compare."""
        self.tally["last read"] = self.loader().in_one_task().counts.read
        wanted, found = self.rows(self.shop), self.rows(self.warehouse)
        missing, extra = wanted - found, found - wanted
        stale = len({row[0] for row in missing} & {row[0] for row in extra}) if self.table == "orders" else 0
        self.tally.update(rows=wanted.total(), lost=missing.total() - stale, doubled=extra.total() - stale, stale=stale)
        self.tally["kills"] = self.kills.total()


def torment(streams, dice, kills, deadline):
    while sum(stream.kills.total() for stream in streams) < kills and time.monotonic() < deadline:
        min(streams, key=lambda stream: stream.kills.total()).round(dice)


def soak(shops, streams, options):
    """Returns how many transactions the writers committed."""
    stop, deadline = threading.Event(), time.monotonic() + 60 * options.minutes
    seeds = (random.Random(f"{options.seed}/{number}") for number in count())
    with ThreadPoolExecutor(LANES + len(shops) * len(OPEN_SECONDS)) as pool:
        try:
            writers = [
                pool.submit(write, shop, number, next(seeds), stop)
                for shop, number in product(shops, range(len(OPEN_SECONDS)))
            ]
            size = len(streams) // LANES
            lanes = [
                pool.submit(torment, streams[first : first + size], next(seeds), options.kills / LANES, deadline)
                for first in range(0, len(streams), size)
            ]
            for lane in lanes:
                lane.result(deadline + 60 - time.monotonic())
        finally:
            stop.set()
            for process in PROCESSES.active_children():
                with suppress(ProcessLookupError):
                    process.kill()
    return sum(writer.result() for writer in writers)


def report(streams):
    columns = ["kills", "overlaps", "loads", "retries", "crashes", "rows", "last read", "lost", "doubled", "stale"]
    total = sum((stream.tally for stream in streams), Counter())
    print(" " * 28, *(f"{column:>9}" for column in columns))
    for name, tally in [*((str(stream), stream.tally) for stream in streams), ("all", total)]:
        print(f"{name:28}", *(f"{tally[column]:9,}" for column in columns))
    print("\nWhere the kills landed:")
    for phase, kills in sum((stream.kills for stream in streams), Counter()).most_common():
        print(f"{kills:5}  {phase}")
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=240)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=10, help="fail if the kills take longer")
    options, began = parser.parse_args(), time.monotonic()
    with (
        servers.running(servers.Postgres) as postgres,
        servers.running(servers.MariaDB) as mariadb,
        tempfile.TemporaryDirectory(prefix="incload-soak-") as home,
    ):
        hosts, streams = {"postgres": postgres, "mysql": mariadb}, []
        shops = [new_shop(engine, server) for engine, server in hosts.items()]
        for engine, shop, table in product(ENGINES, shops, MODES):
            folder = Path(tempfile.mkdtemp(dir=home))
            streams.append(Stream(shop, Db(engine, folder, hosts.get(engine)), table, folder))
        commits = soak(shops, streams, options)
        for stream in streams:
            stream.settle()
    total = report(streams)
    print(f"\nSeed {options.seed}: the writers committed {commits:,} transactions in {time.monotonic() - began:.0f} s.")
    faults = [f"{total[name]:,} {name}" for name in ("lost", "doubled", "stale", "crashes") if total[name]]
    faults += [f"only {total['kills']} kills in time"] * (total["kills"] < options.kills)
    if faults:
        sys.exit(f"FAILED: {', '.join(faults)}.")
    print(f"After {total['kills']} kills, no row is lost, doubled or stale.")


if __name__ == "__main__":
    main()
