"""Replicates a database of many small tables, beside dlt, and checks the rows.

python -m benchmarks.database --peers PYTHON [--repeats 3] [--only peers,scale]
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks import workload
from benchmarks.loaders import Loader
from benchmarks.speed import judge, show
from benchmarks.workload import sums
from tests.support import servers
from tests.support.databases import Db

TABLES, ROWS, CHANGED, CHANGES = 200, 1000, 20, 100
SETTINGS = {"max_connections": 400}  # dlt opens one for each table
PHASES = ("first load", "nothing new", f"{CHANGED} tables changed")
TARGETS = (4, 5, 4)
"""How many times as fast as dlt each phase is meant to be."""


class DatabaseLoader(Loader):
    def command(self):
        if self.name.startswith("dlt"):
            return super().command()
        tables = [{"name": name} for name in self.names] if "listed" in self.name else ["*"]
        pipeline = {
            "name": "bench",
            "source": {"url": self.source},
            "target": {"url": self.target.url, "schema": "loaded"},
        }
        (file := self.folder / "pipeline.yaml").write_text(
            json.dumps(pipeline | {"defaults": {"replication_key": "updated_at"}, "tables": tables})
        )
        return [sys.executable, "-m", "airflow_incload", "run", file]

    def connections(self):
        """How many were ever opened to the target."""
        return self.target.one("SELECT sessions FROM pg_stat_database WHERE datname = current_database()")


def for_each(db, names, statements):
    db.sql(*(statement.replace("orders", name) for name in names for statement in statements))


def measure(server, folder, arguments, names, count, repeats):
    """By loader: the median seconds of each phase, and peak megabytes. Then the most connections in a run."""
    runs, tables, connections = defaultdict(lambda: defaultdict(list)), [f"t{n:04}" for n in range(count)], 0
    for _ in range(repeats):
        source = Db("postgres", folder, server)
        for_each(source, tables, workload.fill(ROWS)[1:])
        loaders = [
            DatabaseLoader(name, source.url, Db("postgres", folder, server), folder, arguments.peers) for name in names
        ]
        for phase in PHASES:
            if phase == PHASES[-1]:
                for_each(source, tables[:: count // CHANGED], workload.change(ROWS, CHANGES))
            for loader in loaders:
                loader.names = tables
                source.sql("CHECKPOINT")
                before = loader.connections()
                runs[loader.name][phase].append(loader.run())
                if loader.name.startswith("incload"):
                    connections = max(connections, loader.connections() - before - 1)
        for loader in loaders:
            assert all(sums(loader.target, f"loaded.{name}") == sums(source, name) for name in tables), loader.name
            loader.close()
        source.drop()
    peak = {name: max(run[1] for phase in phases.values() for run in phase) for name, phases in runs.items()}
    seconds = {name: [median(run[0] for run in phase) for phase in phases.values()] for name, phases in runs.items()}
    return {name: [*seconds[name], peak[name]] for name in names}, connections


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", type=lambda text: text.split(","), default=["peers", "scale"])
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="incload-bench-") as folder,
        servers.running(servers.Postgres, durable=True, settings=SETTINGS) as server,
    ):
        names = ["incload", "incload, tables listed", "dlt pyarrow"] if "peers" in arguments.only else ["incload"]
        results, connections = measure(server, Path(folder), arguments, names, TABLES, arguments.repeats)
        show(f"{TABLES} tables of {ROWS:,} rows", results, PHASES)
        for name in names[:-1]:
            for place, phase in enumerate(PHASES):
                ratio = results["dlt pyarrow"][place] / results[name][place]
                judge(f"{name}, {phase}, times faster than dlt", ratio, TARGETS[place], at_least=True)
        if "scale" in arguments.only:
            large, more_connections = measure(server, Path(folder), arguments, ["incload"], 10 * TABLES, 1)
            show(f"{10 * TABLES:,} tables", large, PHASES)
            for place, phase in enumerate(PHASES):
                judge(f"{phase}, ten times the tables", large["incload"][place] / results["incload"][place], 10)
            judge("connections to the target, ten times the tables", more_connections, connections)


if __name__ == "__main__":
    main()
