"""A shop with two days of history, loaded by the real jobs, and a few faults for the pages to show."""

from __future__ import annotations

import json
import random
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from sqlalchemy import URL

from airflow_incload import FileSource, History, SqlSource, SqlTarget
from airflow_incload.bridge.services import AirflowServices
from airflow_incload.core.cursor import now
from airflow_incload.core.edits import Edit
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.partition import IntoPartition
from airflow_incload.core.ports import Source
from airflow_incload.core.run import Run
from airflow_incload.core.services import Endpoint
from airflow_incload.core.sweep import Progress
from airflow_incload.jobs import reconcile, repair
from airflow_incload.jobs.extract import StreamConfig
from airflow_incload.jobs.load import load_source
from airflow_incload.jobs.resync import resync
from airflow_incload.targets.sql.browse import browse

DAG_FILE = Path(__file__).with_name("dags.py")
DAG_IDS = ("shop_orders", "shop_catalog", "shop_refunds", "carrier_deliveries", "order_emails", "crm_database")
_HOURS = 48
_IMPORTED_PRODUCTS = 12_000
_RANGE_ROWS = 2000
_LEDGER_TIMES = {"loads": "finished_at", "events": "finished_at", "rejects": "rejected_at", "edits": "edited_at"}
_CITIES = ("Lisbon", "Oslo", "Kraków", "Ghent", "Turin", "Leeds", "Lyon")
_NAMES = ("Ada Okafor", "Bo Lindqvist", "Chen Wei", "Dara Quinn", "Emil Novak", "Farah Haddad", "Gita Rao")
_TABLES = {
    "orders": "customer text, city text, status text, items integer, amount real",
    "customers": "name text, city text",
    "products": "name text",
    "prices": "cents integer",
    "refunds": "amount integer",
}


def connections(home: Path) -> dict[str, str]:
    """The demo's Airflow connections, as environment variables."""
    return {
        f"AIRFLOW_CONN_{name.upper()}": json.dumps({"conn_type": "sqlite", "host": str(home / f"{name}.db")})
        for name in ("shop", "crm", "warehouse")
    }


@dataclass(frozen=True)
class _Files(AirflowServices):
    home: Path = Path()

    def database(self, conn_id: str) -> Endpoint:
        return Endpoint(URL.create("sqlite", database=str(self.home / f"{conn_id}.db")))


class _Killed(BaseException):
    """Like a worker's death, it leaves no record of a failure."""


class _KilledHalfway(Run):
    """A run that dies halfway through a sweep. Its ranges are short, so that a small table needs several commits."""

    def limit_range(self, rows: int) -> int:
        return min(rows, _RANGE_ROWS)

    def show_ranges(self, table: str, progress: Progress) -> None:
        if progress.rows >= _IMPORTED_PRODUCTS / 2:
            raise _Killed


class Shop:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.run = Run(_Files(home=home))
        self.random = random.Random(7)

    def sql(self, statement: str, *rows: tuple[Any, ...], database: str = "shop") -> None:
        with closing(sqlite3.connect(self.home / f"{database}.db")) as connection, connection:
            if rows:
                connection.executemany(statement, rows)
            else:
                connection.execute(statement)

    def config(self, table: str, source: Source | None = None) -> StreamConfig:
        source = source or SqlSource(conn_id="shop", table=table, cursor="updated_at")
        return StreamConfig(source, SqlTarget(conn_id="warehouse", table=table))

    def load(self, config: StreamConfig, hours_ago: int, **options: Any) -> None:
        with self._backdated(hours_ago):
            load_source(self.run, config, LoadOptions(**options))

    @contextmanager
    def _backdated(self, hours_ago: float) -> Iterator[None]:
        """Move what the ledger records meanwhile into the past."""
        began = f"{now():%Y-%m-%d %H:%M:%S.%f}"
        yield
        for table, column in _LEDGER_TIMES.items():
            update = f"update _incload_{table} set {column} = ? where {column} >= ?"
            self.sql(update, (f"{_stamp(hours_ago)}.000000", began), database="warehouse")

    def _verified(self, table: str, hours_ago: float) -> None:
        update = "update _incload_streams set state = json_set(state, '$.verified_at', ?) where target_table = ?"
        self.sql(update, (f"{_stamp(hours_ago)}Z", table), database="warehouse")

    def fill(self) -> None:
        for table, columns in _TABLES.items():
            self.sql(f"create table {table} (id integer primary key, {columns}, updated_at timestamp)")
        stricter = _TABLES["orders"].replace("items integer", "items integer not null")
        self.sql(
            f"create table orders (id integer primary key, {stricter}, updated_at timestamp)", database="warehouse"
        )
        self._catalog()
        self._orders()
        self._deliveries()
        self._crm()

    def _catalog(self) -> None:
        pick = self.random.choice
        old = _stamp(30)
        self.sql(
            "insert into customers values (?, ?, ?, ?)", *((n, pick(_NAMES), pick(_CITIES), old) for n in range(900))
        )
        self.sql("insert into products values (?, ?, ?)", *((n, f"Article {n}", old) for n in range(300)))
        for table in ("prices", "refunds"):
            self.sql(f"insert into {table} values (?, ?, ?)", *((n, n * 7 + 199, old) for n in range(300)))
        for table in ("customers", "products", "refunds"):
            self.load(self.config(table), 24)
        self._verified("refunds", 24)
        self.load(self.config("prices"), 24, mode=History())
        self.sql("update prices set cents = cents + 50, updated_at = ? where id % 9 = 0", (_stamp(2),))
        self.sql("update products set name = name || ' II', updated_at = ? where id % 20 = 0", (_stamp(3),))
        self.sql("update customers set updated_at = ? where id = 0", (_stamp(1),))
        self.load(self.config("customers"), 1)
        # A change that the cursor misses, which only a reconciliation finds, and one that a load refuses.
        self.sql("delete from customers where id in (17, 18, 19)")
        self.sql("alter table refunds drop column amount")
        self.sql("alter table refunds add column amount text default '012'")

    def _orders(self) -> None:
        config = self.config("orders")
        pick = self.random.choice
        between = self.random.randint
        assert config.target
        for hours_ago in range(_HOURS, -1, -1):
            count = 40 + 9 * abs(hours_ago % 24 - 12) + between(0, 30)
            stamp = _stamp(hours_ago + 0.05)
            misfits = between(3, 6) if hours_ago in (6, 21) else 0
            items = [None] * misfits + [between(1, 6) for _ in range(4000 if hours_ago == _HOURS else count)]
            ship = "update orders set status = 'shipped', updated_at = ? where id % 97 = ? and items > 0"
            self.sql(ship, (stamp, hours_ago))
            self.sql(
                "insert into orders (customer, city, status, items, amount, updated_at) values (?, ?, 'paid', ?, ?, ?)",
                *((pick(_NAMES), pick(_CITIES), each, between(500, 40_000) / 100, stamp) for each in items),
            )
            if hours_ago == 15:
                self.sql("alter table orders add column coupon text")
            if hours_ago == 4:
                edits = [Edit(3, "city", "Porto", "ada"), Edit(6, "status", "refunded", "emil")]
                with self._backdated(4.5):
                    repair.save_edits(self.run, config.target, edits)
                self.sql("update orders set status = 'returned', updated_at = ? where id = 6", (stamp,))
            if hours_ago:  # the last hour is left to the scheduler
                self.load(config, hours_ago, max_rejects=0.2)
            if hours_ago == 20:
                self._settle_two_rejects(config)
            if hours_ago == 30:
                with self._backdated(29.5):
                    reconcile.reconcile(self.run, config)

    def _settle_two_rejects(self, config: StreamConfig) -> None:
        assert config.target
        with browse(self.run, config.target, config.stream.name) as browser:
            first, second = (row["reject_id"] for row in browser.rejects(2))
        with self._backdated(19.6):
            repair.correct_reject(self.run, config.target, config.stream, first, {"items": "2"}, "ada")
        with self._backdated(19.5):
            repair.dismiss_reject(self.run, config.target, config.stream, second, "emil")

    def change_crm(self) -> None:
        """After the pipeline's first run: a table goes, and a new table and a new column are held."""
        self.sql("drop table quotes", database="crm")
        self.sql("create table staff (id integer primary key, birthday date, updated_at timestamp)", database="crm")
        self.sql("alter table contacts add column phone text", database="crm")

    def audit_orders(self) -> None:
        """Change three orders without moving their cursor, and let the next day's audit repair them."""
        self.sql("update orders set status = 'cancelled' where id in (40, 41, 42)")
        self._verified("orders", 25)
        load_source(self.run, self.config("orders"), LoadOptions(max_rejects=0.05))

    def start_catching_up(self) -> None:
        """Old products are imported, so their table is resynced. The DAG's next run finishes that."""
        rows = ((1000 + n, f"Imported article {n}", _stamp(900)) for n in range(_IMPORTED_PRODUCTS))
        self.sql("insert into products values (?, ?, ?)", *rows)
        self.sql("analyze products")
        config = self.config("products")
        assert config.target
        resync(self.run, config.target, config.stream, "ada")
        with suppress(_Killed):
            load_source(_KilledHalfway(self.run.services), config, LoadOptions())

    def _crm(self) -> None:
        for table in ("accounts", "calls", "campaigns", "contacts", "deals", "leads", "quotes", "tickets"):
            self.sql(f"create table {table} (id integer primary key, owner text, updated_at timestamp)", database="crm")
            rows = ((n, self.random.choice(_NAMES), _stamp(n / 10)) for n in range(self.random.randint(20, 400)))
            self.sql(f"insert into {table} values (?, ?, ?)", *rows, database="crm")
        self.sql("alter table contacts add column birthday date", database="crm")

    def _deliveries(self) -> None:
        folder = self.home / "carrier"
        folder.mkdir()
        config = self.config("deliveries", FileSource(path=f"{folder}/*.csv"))
        for turn, action in enumerate(("new", "append", "overwrite", "new", "append", "append", None)):
            lines = [
                f"{turn * 1000 + n},{self.random.choice(_CITIES)},{self.random.randint(1, 250) / 10},"
                f"{self.random.choice([*_NAMES, '', ''])}"
                for n in range(self.random.randint(200, 600))
            ]
            faults = ["9001,Oslo,heavy,Chen Wei", "9002,Lyon,1.5,Gita Rao,a field too many"] if turn == 4 else []
            (folder / f"day-{turn}.csv").write_text("\n".join(["parcel,city,kilos,signed_by", *lines, *faults, ""]))
            if action:
                mode = IntoPartition(action=action, partition=f"week-{1 + turn // 3}")  # type: ignore[arg-type]
                self.load(config, 24 * (6 - turn), mode=mode, max_rejects=20)


def _stamp(hours_ago: float) -> str:
    return f"{now() - timedelta(hours=hours_ago):%Y-%m-%d %H:%M:%S}"
