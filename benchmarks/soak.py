"""Kills loads with SIGKILL while writers change their sources, then compares every target with its source.

python -m benchmarks.soak [--kills 1000] [--seed 1] [--minutes 20]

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
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, product, takewhile
from pathlib import Path

import airflow_incload
from airflow_incload import SqlSource
from airflow_incload.core.errors import TransientError
from airflow_incload.core.run import Run, log
from benchmarks.soak_loads import KINDS, OPEN_SECONDS, Checker, Kind, new_shop, write
from benchmarks.soak_related import FamilyChecker, write_family
from tests.support import churn, family, servers
from tests.support.databases import ENGINES, Db
from tests.support.harness import Harness, LocalServices
from tests.support.lakes import LAKES

LANES = 4
LOOKBACK = "1s"
"""The default of a minute would find every late commit by itself, and leave the fence untested."""
FAULTS = ["lost", "doubled", "stale", "misrecorded", "torn", "crashes"]
"""Misrecorded are the partition counts and the reject entries that disagree with the rows.

Torn are the parents that disagree with their children."""
PROCESSES = multiprocessing.get_context("forkserver")
log.setLevel("ERROR")  # nearly every load warns that its watermark is held


def preload():
    """Fork loaders from a process that has done the importing. A module that this misses only slows them down."""
    package = Path(airflow_incload.__file__).parent
    modules = [path.relative_to(package.parent).with_suffix("").parts for path in sorted(package.glob("*/**/*.py"))]
    unused = {"__init__", "bridge", "cli", "operators", "pipeline", "ui"}
    names = [".".join(parts) for parts in modules if unused.isdisjoint(parts)]
    PROCESSES.set_forkserver_preload(
        ["pandas", "tests.support.harness", "tests.support.churn", "benchmarks.soak_related", *names]
    )


class Progress:
    """A loader's whereabouts, in memory that outlives it."""

    def __init__(self):
        self.phase = PROCESSES.RawArray("c", 40)
        self.steps, self.steps_in_loads, self.loads, self.retries = (PROCESSES.RawValue("i") for _ in range(4))

    def enter(self, phase):
        self.phase.value = phase.encode("ascii", "replace")[: len(self.phase)]
        self.steps.value += 1


class WatchedRun(Run):
    def __init__(self, services, progress):
        super().__init__(services)
        self.watcher = progress
        progress.enter("connecting and reading the ledger")

    def doing(self, activity):
        super().doing(activity)
        tables = {*churn.TABLES, *(kind.table for kind in KINDS)}
        words = takewhile(lambda word: word not in tables and not set(word) & set(".0123456789"), activity.split())
        self.watcher.enter(" ".join(words))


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
    def __init__(self, folder, source_url, target, table, options):
        self.progress, self.options = Progress(), options
        self.services = LocalServices(FileVariables(folder, self.progress), folder)
        self.source = SqlSource(url=source_url, table=table, cursor="stamp", lookback=LOOKBACK)
        self.target = target

    def run(self, *caller, **named):
        return WatchedRun(self.services, self.progress)

    def in_one_task(self):
        return self.load(self.source, self.target, **self.options)

    def step_by_step(self):
        batch = self.extract(self.source, self.target)
        batch = self.dedupe(batch, self.target) if self.options["mode"].needs_keys else batch
        return self.commit(batch, self.target, **self.options)

    def for_ever(self, dice):
        while True:
            try:
                dice.choice([self.in_one_task, self.step_by_step])()
                self.progress.steps_in_loads.value = self.progress.steps.value
                self.progress.loads.value += 1
            except TransientError:
                self.progress.retries.value += 1


class FamilyLoader(Loader):
    def in_one_task(self):
        family.load(self.run(), self.source.url, self.target.url, lookback=LOOKBACK)

    step_by_step = in_one_task


def run_and_kill(loader, dice, most_steps):
    """Returns False if it crashed first."""
    # By time alone, most kills would land in the fence's wait.
    steps, delay = dice.randint(1, most_steps), dice.expovariate(1 / 0.03)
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
    kind: Kind
    folder: Path
    kills: Counter = field(default_factory=Counter)
    """By phase."""
    tally: Counter = field(default_factory=Counter)

    def __post_init__(self):
        is_family = self.kind.table in family.TABLES
        self.loader_class, checker = (FamilyLoader, FamilyChecker) if is_family else (Loader, Checker)
        self.checker = checker(self.kind, self.shop, self.warehouse)

    def __str__(self):
        return f"{self.shop.engine} to {self.warehouse.engine}, {self.kind.name}"

    def loader(self):
        options = self.kind.options(self.tally["rounds"])
        return self.loader_class(
            self.folder, self.shop.url, self.warehouse.target(self.kind.table), self.kind.table, options
        )

    @property
    def most_steps(self):
        """About two loads' worth. Until one has ended, ever more."""
        tally = self.tally
        return 2 * tally["steps"] // tally["loads"] if tally["loads"] else 16 + 4 * tally["rounds"]

    def round(self, dice):
        """Start one run or two at once, and kill them."""
        loaders = [self.loader() for _ in range(dice.choice([1, 1, 2]))]
        with ThreadPoolExecutor() as pool:
            runs = [pool.submit(run_and_kill, each, random.Random(dice.random()), self.most_steps) for each in loaders]
        for progress, hit in ((loader.progress, run.result()) for loader, run in zip(loaders, runs, strict=True)):
            self.kills[progress.phase.value.decode()] += hit
            self.tally.update(loads=progress.loads.value, retries=progress.retries.value, crashes=int(not hit))
            self.tally["steps"] += progress.steps_in_loads.value
        self.tally.update(self.checker.after_kill(), rounds=1, overlaps=int(len(loaders) > 1))

    def settle(self):
        """Load once more, undisturbed, and compare."""
        if result := self.loader().in_one_task():
            self.tally["last read"] = result.counts.read
        self.tally.update(self.checker.at_end(), kills=self.kills.total())


def torment(streams, dice, kills, deadline):
    while sum(stream.kills.total() for stream in streams) < kills and time.monotonic() < deadline:
        min(streams, key=lambda stream: stream.kills.total()).round(dice)


def soak(shops, streams, options):
    """Returns how many transactions the writers committed."""
    stop, deadline = threading.Event(), time.monotonic() + 60 * options.minutes
    seeds = (random.Random(f"{options.seed}/{number}") for number in count())
    with ThreadPoolExecutor(LANES + 2 * len(shops) * len(OPEN_SECONDS)) as pool:
        try:
            writers = [
                pool.submit(writer, shop, number, next(seeds), stop)
                for writer, shop, number in product((write, write_family), shops, range(len(OPEN_SECONDS)))
            ]
            lanes = [
                pool.submit(torment, streams[first::LANES], next(seeds), options.kills / LANES, deadline)
                for first in range(LANES)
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
    columns = ["kills", "overlaps", "loads", "retries", "rows", "last read", *FAULTS]
    total = sum((stream.tally for stream in streams), Counter())
    print(" " * 32, *(f"{column:>11}" for column in columns))
    for name, tally in [*((str(stream), stream.tally) for stream in streams), ("all", total)]:
        print(f"{name:32}", *(f"{tally[column]:11,}" for column in columns))
    print("\nWhere the kills landed:")
    for phase, kills in sum((stream.kills for stream in streams), Counter()).most_common():
        print(f"{kills:5}  {phase}")
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=20, help="fail if the kills take longer")
    options, began = parser.parse_args(), time.monotonic()
    preload()
    with (
        servers.running(servers.Postgres) as postgres,
        servers.running(servers.MariaDB) as mariadb,
        tempfile.TemporaryDirectory(prefix="incload-soak-") as home,
    ):
        hosts, streams = {"postgres": postgres, "mysql": mariadb}, []
        shops = [new_shop(engine, server) for engine, server in hosts.items()]
        for engine, shop, kind in product(ENGINES, shops, KINDS):
            folder = Path(tempfile.mkdtemp(dir=home))
            streams.append(Stream(shop, Db(engine, folder, hosts.get(engine)), kind, folder))
        for (number, kind), lake in product(enumerate(KINDS[:-1]), LAKES.values()):  # they have no foreign keys
            (warehouse := lake(folder := Path(tempfile.mkdtemp(dir=home)))).ledger_of = kind.table
            streams.append(Stream(shops[number % 2], warehouse, kind, folder))
        commits = soak(shops, streams, options)
        for stream in streams:
            stream.settle()
    total = report(streams)
    print(f"\nSeed {options.seed}: the writers committed {commits:,} transactions in {time.monotonic() - began:.0f} s.")
    faults = [f"{total[name]:,} {name}" for name in FAULTS if total[name]]
    faults += [f"only {total['kills']} kills in time"] * (total["kills"] < options.kills)
    if faults:
        sys.exit(f"FAILED: {', '.join(faults)}.")
    print(f"After {total['kills']} kills, no row is lost, doubled or stale, and the ledger agrees with the rows.")


if __name__ == "__main__":
    main()
