"""A folder of Delta tables with the methods of ``Db``, reached through deltalake and not through the product."""

import json
import shutil
import uuid
from contextlib import closing, contextmanager

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake

from airflow_incload import DeltaTarget
from airflow_incload.core.stored import FORMAT


def read(table):
    return pa.table(table.scan()).cast(pa.schema(table.schema().to_arrow()))


class DeltaDb:
    """SQL runs in DuckDB, on copies of the tables and of the ledger of ``orders``. What it changes is written back.

    A Delta table keeps a column's type and NOT NULL, and no other part of a declaration.
    """

    engine, portable, server = "delta", False, None

    def __init__(self, folder):
        self.path = folder / f"lake{uuid.uuid4().hex[:8]}"

    def target(self, table="orders", **options):
        return DeltaTarget(uri=self.path, table=table, **options)

    def with_exact_keys(self, table, columns):
        """Any key is exact here."""

    def table(self, name="orders"):
        return DeltaTable(self.path / name)

    def ledger_file(self):
        number = "orders" in self._names() and self.table().transaction_version("airflow-incload")
        file = self.path / "orders" / "_incload" / f"{number or 0:020}.parquet"
        return file if number and file.exists() else None

    def tables(self):
        return {*self._names(), *self._ledger()}

    def sql(self, *statements):
        """Returns the last statement's rows."""
        writes = not all(statement.lower().startswith("select") for statement in statements)
        with self._copies(" ".join(statements), writes) as connection:
            for statement in statements:
                for name, declared in {"timestamp": "timestamp", "key": "text", "bytes": "blob"}.items():
                    statement = statement.replace(f"<{name}>", declared)
                rows = connection.execute(statement).fetchall()
            return rows

    def one(self, query):
        return self.sql(query)[0][0]

    def insert(self, table, *rows):
        with self._copies(table, writes=True) as connection:
            connection.executemany(f"insert into {table} values ({', '.join('?' * len(rows[0]))})", rows)

    def rows(self, table, columns="*"):
        return sorted(self.sql(f"select {columns} from {table}"), key=lambda row: [(c is None, c) for c in row])

    def loads(self):
        return self.one("select count(*) from _incload_loads")

    def drop(self):
        shutil.rmtree(self.path, ignore_errors=True)

    def _names(self):
        return [log.parent.name for log in self.path.glob("*/_delta_log") if any(log.glob("*.json"))]

    def _ledger(self):
        if not (file := self.ledger_file()):
            return {}
        rows, tables = pq.read_table(file), json.loads(pq.read_metadata(file).metadata[b"incload"])["tables"]
        return {name: rows.filter(pc.field("ledger_table") == name).select(names) for name, names in tables.items()}

    @contextmanager
    def _copies(self, sql, writes):
        ledger = self._ledger() if "_incload_" in sql else {}
        tables = {name: read(self.table(name)) for name in self._names()}
        with closing(duckdb.connect()) as connection:
            connection.execute("set TimeZone = 'UTC'")
            for name, rows in (tables | ledger).items():
                connection.register("_rows", rows)
                connection.execute(f"create table {_quoted(name)} as from _rows")
            before = _contents(connection) if writes else {}
            yield connection
            after = _contents(connection) if writes else {}
            for name in {*before, *after} - set(ledger):
                if name not in after:
                    shutil.rmtree(self.path / name)
                elif name not in before or after[name][0] != before[name][0]:
                    schema = tables[name].schema if name in tables else _declared(connection, name)
                    write_deltalake(self.path / name, after[name][1].cast(schema), mode="overwrite")
            if any(after.get(name) != before.get(name) for name in ledger) and self.ledger_file():
                self._write_ledger({name: after[name][1] for name in ledger if name in after})

    def _write_ledger(self, tables):
        parts = [rows.append_column("ledger_table", pa.repeat(name, rows.num_rows)) for name, rows in tables.items()]
        contents = json.dumps({"format": FORMAT, "tables": {name: rows.column_names for name, rows in tables.items()}})
        joined = pa.concat_tables(parts, promote_options="default")
        pq.write_table(joined.replace_schema_metadata({"incload": contents}), self.ledger_file())


def _quoted(name):
    return '"{}"'.format(name.replace('"', '""'))


def _contents(connection):
    """By table, its rows as text, in which NaN equals itself, and as they are."""
    names = [name for (name,) in connection.execute("select table_name from duckdb_tables()").fetchall()]
    tables = {name: connection.sql(f"from {_quoted(name)}").to_arrow_table() for name in names}
    return {name: (repr(rows.to_pylist()), rows) for name, rows in tables.items()}


def _declared(connection, name):
    nullable = [row[2] == "YES" for row in connection.execute(f"describe {_quoted(name)}").fetchall()]
    fields = connection.sql(f"from {_quoted(name)} limit 0").to_arrow_table().schema
    return pa.schema(field.with_nullable(allowed) for field, allowed in zip(fields, nullable, strict=True))
