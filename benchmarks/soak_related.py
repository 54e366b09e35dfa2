"""The soak's streams that commit two tables at once."""

import time
from collections import Counter
from contextlib import closing
from itertools import count

from benchmarks.soak_loads import NOW, OPEN_SECONDS
from tests.support import family


def write_family(shop, number, dice, stop):
    """Commit until told to stop, and return how often."""
    accounts, ids, commits = [], count(number, len(OPEN_SECONDS)), 0
    with closing(shop.connect()) as connection:
        execute = connection.cursor().execute
        if shop.engine == "mysql":  # or writers would wait for each other's gap locks
            execute("set session transaction isolation level read committed")
        while not stop.wait(dice.uniform(0, 0.3)):
            for statement in ("begin", *family.change(dice, accounts, next(ids), NOW[shop.engine])):
                execute(statement)
            time.sleep(dice.uniform(0, OPEN_SECONDS[number]))
            execute("commit")
            commits += 1
    return commits


class FamilyChecker:
    def __init__(self, kind, shop, warehouse):
        self.shop, self.warehouse = shop, warehouse
        family.create(warehouse)

    def after_kill(self):
        return Counter(torn=family.torn(self.warehouse))

    def at_end(self):
        wanted, found = family.rows(self.shop), family.rows(self.warehouse)
        return Counter(rows=len(wanted), lost=len(wanted - found), stale=len(found - wanted))
