"""An ALTER TABLE that waits for a load makes every later statement of the application wait too."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from airflow_incload.core.errors import TransientError
from airflow_incload.core.modes import LoadOptions
from airflow_incload.core.run import Run
from airflow_incload.jobs.extract import StreamConfig
from airflow_incload.jobs.load import load_source
from tests.support.databases import at
from tests.support.servers import wait_until

WAITING = {
    "postgres": "select 1 from pg_stat_activity where datname = current_database() and wait_event = 'relation'",
    "mysql": "select 1 from information_schema.processlist where db = database() and state like '%metadata lock'",
}
HOLDS_THE_TABLE = {
    "postgres": "begin; lock orders nowait",
    "mysql": "lock tables orders write nowait",
}


class Migrated(Run):
    """Starts an ALTER TABLE once the load has held the source's table for so many statements."""

    def __init__(self, services, shop, pool, statements):
        super().__init__(services)
        self.shop, self.pool, self.statements, self.migration = shop, pool, statements, None

    def check(self):
        if self.migration is None and self.is_held():
            self.statements -= 1
            if self.statements < 0:
                self.migration = self.pool.submit(self.shop.sql, "alter table orders add column note text")
                wait_until(lambda: self.migration.done() or self.shop.sql(WAITING[self.shop.engine]), "the ALTER")
        super().check()

    def is_held(self):
        with suppress(Exception):
            self.shop.sql(HOLDS_THE_TABLE[self.shop.engine])
            return False
        return True


@pytest.mark.parametrize("engine", ["postgres", "mysql"])
@pytest.mark.parametrize("where", ["elsewhere", "in the source's database"])
@pytest.mark.parametrize("statements", [0, 25])
def test_a_load_gives_way_to_a_migration(jobs, shop, warehouse, source, where, statements):
    into = warehouse if where == "elsewhere" else shop
    target, options = into.target("copied"), LoadOptions(deletes="hard")
    jobs.load(source, target)
    shop.insert("orders", (4, "new", at(200)))
    with ThreadPoolExecutor() as pool:
        run = Migrated(jobs.services, shop, pool, statements)
        load = pool.submit(load_source, run, StreamConfig(source, target), options)
        try:
            assert isinstance(load.exception(timeout=30), TransientError | None)
        finally:
            run.cancel()
    assert run.migration or statements
    jobs.load(source, target)
    assert into.rows("copied", "id") == [(1,), (2,), (3,), (4,)]
