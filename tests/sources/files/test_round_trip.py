"""Random tables, written by pandas, pyarrow and openpyxl, load with the values that went in."""

import io
import json
import os
import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from tests.sources.files.test_formats import workbook

SEEDS = range(int(os.environ.get("INCLOAD_ROUND_TRIP_SEEDS", 3)))
LETTERS = ["a", "Z", "é", "😀", " ", ",", ";", '"', "'", "\n", "\t", "|", "\\", "7", "-", "."]
LOOKALIKES = ["007", "1.10", "1e5", "NA", "null", "true", "2,2", "+49301", "01/02/03"]
NAMES = ["amount", "First Name", "größe", "a,b", 'say "x"', "50%", "order", "x.y"]


def moment(chance, step):
    return datetime(1950, 1, 1) + timedelta(microseconds=chance.randrange(0, 4 * 10**15, step))


def text(chance):
    return chance.choice([chance.choice(LOOKALIKES), "".join(chance.choices(LETTERS, k=chance.randint(1, 8))) + "w"])


MAKERS = {
    "integer": lambda chance: chance.randint(-(10 ** chance.randint(0, 14)), 10 ** chance.randint(0, 14)),
    "bigint": lambda chance: chance.randint(-(2**63), 2**63 - 1),
    "price": lambda chance: chance.randint(-(10**7), 10**7) / 100,
    "float": lambda chance: chance.uniform(-1, 1) * 10 ** chance.randint(-12, 12),
    "decimal": lambda chance: Decimal(chance.randint(-(10**24), 10**24)).scaleb(-5),
    "boolean": lambda chance: chance.random() < 0.5,
    "date": lambda chance: moment(chance, 1).date(),
    "second": lambda chance: moment(chance, 10**6),
    "timestamp": lambda chance: moment(chance, 1),
    "instant": lambda chance: moment(chance, 1).replace(tzinfo=UTC),
    "text": text,
}
IN_EXCEL = ["integer", "price", "boolean", "date", "second", "text"]
"""It has numbers of 15 digits, times in milliseconds, and no zones."""


def random_table(chance, kinds):
    columns = {"id": list(range(chance.randint(2, 40)))}
    for name in chance.sample(NAMES, chance.randint(1, len(NAMES))):
        kind, nulls = chance.choice(kinds), chance.choice([0, 0.3])
        values = [None if chance.random() < nulls else MAKERS[kind](chance) for _ in columns["id"]]
        # One value at least, and in text one that is no number.
        values[chance.randrange(len(values))] = "word" if kind == "text" else MAKERS[kind](chance)
        columns[name] = values
    return pa.table(columns)


def frame(table):
    return table.to_pandas(types_mapper=pd.ArrowDtype)


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def as_json(record):
    return json.dumps(record, default=lambda value: value.isoformat())


def pandas_json(table, **options):
    return table.to_pandas(integer_object_nulls=True).to_json(orient="records", date_format="iso", **options)


EVERY = list(MAKERS)
IN_JSON = [kind for kind in MAKERS if kind != "decimal"]
IN_PANDAS_JSON = ["integer", "bigint", "price", "boolean", "second", "text"]
WRITERS = {
    "pandas.csv": (EVERY, lambda table: frame(table).to_csv(index=False)),
    "pandas.tsv": (EVERY, lambda table: frame(table).to_csv(index=False, sep="\t", encoding="utf-8-sig")),
    "pyarrow.csv": (EVERY, lambda table: saved(lambda file: pyarrow.csv.write_csv(table, file))),
    "pandas.parquet": (EVERY, lambda table: frame(table).to_parquet()),
    "pyarrow.parquet": (EVERY, lambda table: saved(lambda file: pq.write_table(table, file, row_group_size=7))),
    "pandas.json": (IN_PANDAS_JSON, pandas_json),
    "pandas.jsonl": (IN_PANDAS_JSON, lambda table: pandas_json(table, lines=True)),
    "python.jsonl": (IN_JSON, lambda table: "\n".join(map(as_json, table.to_pylist()))),
    "pandas.xlsx": (IN_EXCEL, lambda table: saved(lambda file: frame(table).to_excel(file, index=False))),
    "openpyxl.xlsx": (
        IN_EXCEL,
        lambda table: workbook(rows=[table.column_names, *(list(row.values()) for row in table.to_pylist())]),
    ),
}


def exact(value):
    """A float is the number that it prints as. The class tells 1 from True, and a date from text."""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return Decimal(str(value))
    return value if isinstance(value, date) else (type(value), value)


@pytest.mark.parametrize("engine", ["postgres"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_random_table_comes_back(jobs, folder, warehouse, name):
    kinds, write = WRITERS[name]
    for seed in SEEDS:
        table = random_table(random.Random(f"{name} {seed}"), kinds)
        folder.write(f"{seed}/{name}", write(table))
        jobs.load(folder.source(f"{seed}/*"), warehouse.target(f"table{seed}", keys=["id"]))
        columns = ", ".join('"{}"'.format(column.replace('"', '""')) for column in table.column_names)
        loaded = warehouse.sql(f"select {columns} from table{seed} order by id")
        expected = [list(map(exact, row.values())) for row in table.to_pylist()]
        assert [list(map(exact, row)) for row in loaded] == expected, f"seed {seed}"
