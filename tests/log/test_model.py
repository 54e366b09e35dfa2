"""Loads run while writers and migrations change the source. The source itself is the model."""

import os
import random
from contextlib import suppress

import pytest

from airflow_incload.core.errors import CancelledError
from tests.support import churn, family
from tests.support.databases import ENGINES
from tests.support.harness import Dying


@pytest.mark.parametrize("into", ENGINES)
@pytest.mark.parametrize("seed", range(int(os.environ.get("INCLOAD_MODEL_SEEDS", 1))))
def test_every_commit_is_one_moment_and_a_quiet_run_leaves_no_difference(jobs, shop, new_db, into, seed):
    warehouse, dice = new_db(into), random.Random(f"{into}/{seed}")
    churn.create(shop)
    if dice.random() < 0.5:
        family.create(warehouse)  # with its foreign key
    loads, writers = churn.loads(shop, warehouse), churn.Writers(shop, dice.random())
    for _ in range(3):
        with writers.writing():
            for _ in range(3):
                churn.load(jobs.run(), loads)
                assert family.torn(warehouse) == 0
                with suppress(CancelledError):
                    churn.load(Dying(jobs.services, dice.randrange(400)), loads)
                assert family.torn(warehouse) == 0
        assert churn.load(jobs.run(), loads)["items"].range.startswith("changes")
        assert set(+churn.differences(shop, warehouse)) == {"rows"}
