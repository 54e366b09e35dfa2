"""Loads run while writers and migrations change the source. The source itself is the model."""

import os
import random
from contextlib import suppress

import pytest

from airflow_incload.core.errors import CancelledError
from tests.support import churn, family
from tests.support.databases import ENGINES
from tests.support.harness import Dying
from tests.support.keys import KINDS, Key


@pytest.mark.parametrize("into", ENGINES)
@pytest.mark.parametrize("seed", range(int(os.environ.get("INCLOAD_MODEL_SEEDS", 1))))
def test_every_commit_is_one_moment_and_a_quiet_run_leaves_no_difference(jobs, shop, new_db, into, seed):
    warehouse, dice = new_db(into), random.Random(f"{into}/{seed}")
    if dice.random() < 0.5:
        family.create(warehouse)  # with its foreign key
    # The targets take turns, so that even one seed gives each source every kind of key.
    alone = KINDS[(ENGINES.index(into) + seed) % len(KINDS)]
    keys = {"singles": Key((alone,)), "pairs": Key.draw(dice, width=2)}
    churn.create(shop, keys)
    loads, writers = churn.loads(shop, warehouse), churn.Writers(shop, dice.random(), keys=keys)
    numbers = []
    for _ in range(3):
        with writers.writing(most_commits=400):
            for _ in range(3):
                churn.load(jobs.run(), loads)
                assert family.torn(warehouse) == 0
                with suppress(CancelledError):
                    churn.load(Dying(jobs.services, dice.randrange(400)), loads)
                assert family.torn(warehouse) == 0
        # Unlike the writers' changes, these reach one read however the threads are scheduled.
        shop.sql(*(statement for _ in range(15) for statement in churn.returning(dice, shop, keys, numbers)))
        results = churn.load(jobs.run(), loads)
        assert all(results[table].range.startswith("changes") for table in ("items", *keys))
        assert set(+churn.differences(shop, warehouse, keys)) == {"rows"}, keys
