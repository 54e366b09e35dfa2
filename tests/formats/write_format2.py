"""Wrote format2/. It must be run on commit 6fe10f7, the release that stores format 2, and no test runs it.

Copy this folder into a checkout of that commit, and there run ``python -m tests.formats.write_format2``.
"""

import re
import shutil

from airflow_incload.bridge.announcements import announce
from airflow_incload.core import stored
from tests.formats import freezing
from tests.formats.installation import TARGETS, folder_of
from tests.formats.pipelines import TABLES, Pipeline
from tests.support.databases import Db, at

SHOP = [
    "create table orders (id bigint primary key, status text, updated_at <timestamp>)",
    "create table people (id bigint primary key, email text, pin integer, password text, updated_at <timestamp>)",
    "create table log_visits (id bigint primary key, page text, updated_at <timestamp>)",
    "create table countries (id bigint primary key, name text)",
]
LAST_COMMIT = re.compile(r'\\"last\\": \[\d+,')
"""The LSN of the last commit that was read. It must be below the position of the slot that a test makes."""


def add_rows(shop, *ids):
    for id_ in ids:
        stamp = at(id_ * 10)
        shop.insert("orders", (id_, "paid" if id_ % 2 else "new", stamp))
        shop.insert("people", (id_, f"{id_}@example.org", 4710 + id_, "secret", stamp))
        shop.insert("log_visits", (id_, "home", stamp))
        shop.insert("countries", (id_, f"country {id_}"))


def write_pipeline(engine, server):
    with freezing.temporary_folder() as folder:
        pipeline = Pipeline(Db(engine, folder, server), Db("sqlite", folder), folder)
        pipeline.shop.sql(*SHOP)
        for ids in ([1, 2, 3], [4, 5]):
            add_rows(pipeline.shop, *ids)
            pipeline.incload("run")
        pipeline.folder.mkdir(parents=True)
        (pipeline.folder / "shop.json").write_text(freezing.dump(pipeline.shop))
        placeholders = pipeline.placeholders()
        ledger = freezing.with_placeholders(freezing.dump(pipeline.warehouse), placeholders)
        assert not [each for each in placeholders if each not in ledger], "a formula differs from the release's"
        ledger = LAST_COMMIT.sub(r'\\"last\\": [1,', ledger)
        (pipeline.folder / "warehouse.json").write_text(ledger)


def main():
    assert stored.FORMAT == 2, "run this on commit 6fe10f7"
    shutil.rmtree(folder_of(2), ignore_errors=True)
    with freezing.running_servers(logged=True) as running:
        for engine in TARGETS[2]:
            freezing.write(2, engine, running, lambda context, stream, _: announce(context, stream))
        for engine in TABLES:
            write_pipeline(engine, running.get(engine))


if __name__ == "__main__":
    main()
