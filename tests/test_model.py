"""Random writes, late commits, failures, replays and overlapping runs, checked against a plain model."""

import json
import random
from collections import Counter
from contextlib import closing, suppress

import pytest

from airflow_incload import Append, Upsert
from airflow_incload.core.errors import CancelledError
from airflow_incload.core.run import Run
from airflow_incload.engines.postgres import fence
from tests.support.databases import at

STEPS = 40


class Dying(Run):
    """Stops at one of the points where a job looks whether it should, which it does before every statement."""

    def __init__(self, services, checks):
        super().__init__(services)
        self.checks = checks

    def check(self):
        self.checks -= 1
        if self.checks < 0:
            raise CancelledError("died")


class World:
    def __init__(self, jobs, shop, warehouse, mode, seed):
        self.jobs, self.shop, self.warehouse, self.mode, self.draw = jobs, shop, warehouse, mode, random.Random(seed)
        shop.sql(
            "create table t (id bigint, version bigint, stamp <timestamp>"
            + (", primary key (id))" if mode == Upsert() else ")")
        )
        self.source, self.target = shop.source("t", cursor="stamp", lookback=0), warehouse.target("t")
        self.rows, self.minute, self.batches, self.open, self.seen = [], 0, [], None, {}

    def stamp(self):
        self.minute += self.draw.choice([0, 0, 1, 5])
        return self.draw.choices([at(self.minute), None, at(0).replace(year=2999)], [12, 1, 1])[0]

    def new_row(self):
        repeat = self.mode == Append() and self.draw.random() < 0.5
        return (0 if repeat else self.draw.randrange(10**9), 0, self.stamp())

    def insert(self):
        self.shop.insert("t", row := self.new_row())
        self.rows.append(row)

    def update(self):
        if self.rows and self.mode == Upsert():
            id_, version, _ = self.rows.pop(self.draw.randrange(len(self.rows)))
            stamp = self.stamp()
            self.shop.sql(
                f"update t set version = {version + 1}, stamp = {repr(str(stamp)) if stamp else 'null'} where id = {id_}"
            )
            self.rows.append((id_, version + 1, stamp))

    def begin_or_commit(self):
        if self.open:
            connection, row = self.open
            with closing(connection):
                connection.cursor().execute("commit")
            self.rows.append(row)
            self.open = None
        elif self.shop.server and not self.shop.portable:  # the others have one writer, or no fence
            self.open = connection, row = self.shop.connect(), self.new_row()
            connection.cursor().execute("begin")
            connection.cursor().execute("insert into t values (%s, %s, %s)", row)

    def load(self):
        self.jobs.load(self.source, self.target, mode=self.mode)

    def extract(self):
        self.batches.append(self.jobs.extract(self.source, self.target))

    def dedupe(self):
        if self.batches and self.mode == Upsert():
            self.batches.append(self.jobs.dedupe(self.batches.pop(), self.target))

    def commit(self):
        """Any batch, however old, and perhaps not for the first time."""
        if self.batches:
            self.jobs.commit(self.draw.choice(self.batches), self.target, mode=self.mode)

    def die(self):
        self.jobs.run = lambda *_: Dying(self.jobs.services, self.draw.randrange(120))
        with suppress(CancelledError):
            self.draw.choice([self.load, self.load, self.extract, self.dedupe, self.commit])()
        del self.jobs.run

    def lose_variable(self):
        self.jobs.variables.clear()

    def replay(self):
        for key, text in self.jobs.variables.items():
            self.jobs.variables[key] = json.dumps(
                {**json.loads(text), "watermark": {"type": "timestamp", "value": str(at(0))}}
            )

    def loaded(self):
        return self.warehouse.rows("t", "id, version") if "t" in self.warehouse.tables() else []

    def check_step(self):
        rows = self.loaded()
        if self.mode == Append():
            assert not Counter(rows) - Counter(row[:2] for row in self.rows), "a row is doubled"
        else:
            assert all(dict(rows).get(id_, -1) >= version for id_, version in self.seen.items()), "a version went back"
            self.seen = dict(rows)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("mode", [Upsert(), Append()], ids=["upsert", "append"])
def test_the_target_ends_equal_to_the_model(jobs, new_db, engine, mode, seed, monkeypatch):
    monkeypatch.setattr(fence, "WAIT_SECONDS", 0)
    world = World(jobs, new_db(engine), new_db(engine), mode, f"{engine} {mode.name} {seed}")
    weights = {
        "insert": 5,
        "update": 4,
        "begin_or_commit": 2,
        "load": 2,
        "extract": 2,
        "dedupe": 1,
        "commit": 3,
        "die": 2,
    }
    weights |= {"lose_variable": 0.5, "replay": 0.3}
    for action in world.draw.choices(list(weights), list(weights.values()), k=STEPS):
        getattr(world, action)()
        world.check_step()
    if world.open:
        world.begin_or_commit()
    world.load()
    assert world.loaded() == sorted(row[:2] for row in world.rows)
