"""Pipeline files with random layers, run through random migrations. ``INCLOAD_FILE_SEEDS=500`` runs more.

No value of a column that any layer hides may be in the target, the ledger, a log or an error, and no row may go unless
the author asked for that, or the table has been an exact copy all along.
"""

import json
import logging
import os
import random
from contextlib import suppress

import pytest

from airflow_incload.cli.main import main

SEEDS = int(os.environ.get("INCLOAD_FILE_SEEDS", "25"))
HIDEABLE = ("email", "phone", "password")
PLACES = ("source", "defaults", "defaults.source", "*", "*.source", "peo*", "peo*.source", "entry", "entry.source")
KEEPING = [
    {"load_method": "append"},
    {"load_method": "history"},
    {"load_method": "append_new"},
    {"deletes": "soft"},
    {"deletes": "keep"},
]
MIGRATIONS = [
    ["create table _people_new as select * from people"],
    ["alter table people add copy_1 text", "update people set copy_1 = {hidden}, updated_at = '2025-01-01'"],
    ["alter table people rename {hidden} to renamed"],
    ["alter table people drop {hidden}"],
    ["alter table people rename updated_at to changed"],
    ["create table bare as select * from people", "drop table people", "alter table bare rename to people"],
    ["alter table people rename to clients"],
    ["delete from people where id = (select min(id) from people)"],
    ["delete from people where id = (select max(id) from people)"],
]


def draw_file(rng, shop, warehouse):
    """Returns the file, the columns that it hides, and whether it asks to keep the rows that the source deletes."""
    layers = {name: {} for name in ("source", "defaults", "*", "peo*", "entry")}
    hidden = rng.sample(HIDEABLE, rng.randint(1, 3))
    for column in hidden:
        name, _, inner = rng.choice(PLACES).partition(".")
        block = layers[name].setdefault(inner, {}) if inner else layers[name]
        spelling = rng.choice([column, column.upper(), f"*{column[1:]}"])
        if rule := rng.choice(["redact", "hash", None]):
            block.setdefault("mask", {})[spelling] = rule
        else:
            block.setdefault("exclude_columns", []).append(spelling)

    choices = ("defaults", "*", "peo*", "entry")
    keeps = rng.random() < 0.6
    if keeps:
        layers[rng.choice(choices)].update(rng.choice(KEEPING))
    if rng.random() < 0.6:
        layers[rng.choice(choices)]["cursor"] = "updated_at"
    if rng.random() < 0.2:
        layers["entry"] |= {"query": "select * from people", "keys": "id"}
        keeps = any(layers[name].keys() & {"load_method", "deletes"} for name in ("defaults", "entry"))

    tables = [{"name": name, **layers[name]} for name in ("*", "peo*") if layers[name] or name == "*"]
    if layers["entry"]:
        tables.append({"name": "people", **layers["entry"]})
    file = {
        "name": "shop",
        "source": {"url": shop.url, **layers["source"]},
        "target": warehouse.block,
        "mask_key": "a key that is long enough",
        "defaults": layers["defaults"],
        "tables": tables,
    }
    return file, hidden, keeps


def copied_ids(warehouse):
    return set(warehouse.rows("people", "id")) if "people" in warehouse.tables() else set()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_nothing_hidden_is_copied_and_nothing_kept_is_removed(seed, shop, warehouse, tmp_path, capsys, caplog):
    caplog.set_level(logging.DEBUG, "airflow_incload")
    rng = random.Random(seed)
    shop.sql("create table people (id bigint primary key, email text, phone text, password text, updated_at timestamp)")
    shop.insert("people", *((n, *(f"{name}-value-{n}" for name in HIDEABLE), f"2024-01-0{n}") for n in range(1, 7)))
    file, hidden, keeps = draw_file(rng, shop, warehouse)
    (path := tmp_path / "shop.yaml").write_text(json.dumps(file))
    assert main(["run", str(path)]) == 0, capsys.readouterr()
    assert len(copied_ids(warehouse)) == 6

    for _ in range(4):
        before = copied_ids(warehouse)
        kept = before - set(shop.rows("people", "id")) if "people" in shop.tables() else set()
        for migration in rng.sample(MIGRATIONS, 2):
            column = rng.choice(hidden)
            with suppress(Exception):  # an earlier migration took its table or column
                shop.sql(*(statement.format(hidden=column) for statement in migration))
        for command in (["run", "--dry-run"], ["run"], ["status"], ["check"]):
            main([command[0], str(path), *command[1:]])
        assert (before if keeps else kept) <= copied_ids(warehouse), file

    written = [*capsys.readouterr(), caplog.text, warehouse.path.read_bytes().decode(errors="replace")]
    assert "unexpected" not in written[1], file
    assert [name for name in hidden for text in written if f"{name}-value" in text] == [], file
