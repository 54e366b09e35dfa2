"""Kills the loads that follow a change log, and crashes their sources, while writers and migrations go on.

python -m benchmarks.soak_log [--kills 300] [--seed 1]
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from airflow_incload.core.errors import TransientError
from benchmarks.soak import FileVariables, Progress, WatchedRun, preload, run_and_kill
from tests.support import churn, family, servers
from tests.support.databases import ENGINES, Db
from tests.support.harness import LocalServices

BEFORE_THE_ACKNOWLEDGEMENT = "committed, before the Variable is set"
FAULTS = ("lost", "doubled", "stale", "torn", "crashes")
ROUNDS_BETWEEN_CHECKS = 2


class Loader:
    def __init__(self, folder, loads):
        self.progress, self.loads = Progress(), loads
        self.services = LocalServices(FileVariables(folder, self.progress), folder)

    def once(self):
        return churn.load(WatchedRun(self.services, self.progress), self.loads)

    def for_ever(self, dice):
        while True:
            with suppress(TransientError):
                self.once()
                self.progress.loads.value += 1


def soak(server, folder, kills, dice):
    """One source, and a pipeline from it into each engine. Returns the tally, and the kills by phase."""
    shop, tally, phases = Db(server.engine, folder, server), Counter(), Counter()
    churn.create(shop)
    with servers.running(servers.Postgres) as postgres, servers.running(servers.MariaDB) as mariadb:
        warehouses = [Db(engine, folder, {"postgres": postgres, "mysql": mariadb}.get(engine)) for engine in ENGINES]
        pipelines, writers = (
            {each: churn.loads(shop, each) for each in warehouses},
            churn.Writers(shop, dice.random(), 0.05),
        )

        def settle():
            for warehouse, loads in pipelines.items():
                Loader(folder, loads).once()
                tally.update(churn.differences(shop, warehouse), checks=1)

        settle()
        tally.clear()
        while phases.total() < kills:
            with writers.writing(), ThreadPoolExecutor() as pool:
                for warehouse in warehouses * ROUNDS_BETWEEN_CHECKS:
                    loaders = [Loader(folder, pipelines[warehouse]) for _ in range(dice.choice([1, 1, 2]))]
                    runs = [pool.submit(run_and_kill, each, random.Random(dice.random()), 40) for each in loaders]
                    if dice.random() < 0.1:
                        time.sleep(dice.uniform(0, 0.5))
                        server.restart(cleanly=dice.random() < 0.3)
                        tally["restarts"] += 1
                    for loader, was_killed in zip(loaders, [run.result() for run in runs], strict=True):
                        phases[loader.progress.phase.value.decode()] += 1
                        tally.update(crashes=int(not was_killed), loads=loader.progress.loads.value)
                    tally["torn"] += family.torn(warehouse)
            settle()
        whole = "select count(*) from _incload_loads where target_table = 'items' and detail like '%all rows%'"
        tally["compared in full"] = sum(warehouse.one(whole) - 1 for warehouse in warehouses)
    return tally + Counter(commits=writers.commits), phases


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    preload()
    with (
        servers.running(servers.Postgres, logged=True, durable=True) as postgres,
        servers.running(servers.MariaDB, logged=True, durable=True, settings={"sync-binlog": 1}) as mariadb,
        tempfile.TemporaryDirectory(prefix="incload-soak-") as home,
        ThreadPoolExecutor() as pool,
    ):
        dice = {server: random.Random(f"{options.seed}/{server.engine}") for server in (postgres, mariadb)}
        found = list(pool.map(lambda server: soak(server, Path(home), options.kills / 2, dice[server]), dice))
    for server, (tally, _) in zip(dice, found, strict=True):
        print(f"{server.engine}: {', '.join(f'{count:,} {name}' for name, count in tally.items())}")
    total, phases = (sum(counters, Counter()) for counters in zip(*found, strict=True))
    print("\nWhere the kills landed:", *(f"{count:5}  {phase}" for phase, count in phases.most_common()), sep="\n")
    faults = [f"{total[name]:,} {name}" for name in FAULTS if total[name]]
    faults += ["no kill between a commit and its acknowledgement"] * (not phases[BEFORE_THE_ACKNOWLEDGEMENT])
    if faults:
        sys.exit(f"FAILED: {', '.join(faults)}.")
    print(f"After {phases.total()} kills and {total['restarts']} restarts, no row is lost, doubled or stale.")


if __name__ == "__main__":
    main()
