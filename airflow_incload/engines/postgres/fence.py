"""Keeps the watermark behind PostgreSQL's open transactions, with no privilege beyond SELECT.

A transaction can stamp a row, stay open while later rows are loaded, and commit below the watermark. So the
highest cursor is only a candidate until every transaction that was open when it was seen has ended.
``pg_stat_activity.xact_start`` is hidden from other roles, and a snapshot omits transactions that have not
written yet, so they are listed from ``pg_locks``.
"""

from __future__ import annotations

import time
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.stored import tag, untag
from airflow_incload.engines.database import Database
from airflow_incload.engines.fence import Fence, RowVersions, Scan
from airflow_incload.engines.postgres.connection import READER_MARK
from airflow_incload.engines.statements import Expr, Sql, bind

WAIT_SECONDS = 2.0

_OPEN = f"""
    SELECT l.virtualtransaction, min(l.pid) FROM pg_locks l LEFT JOIN pg_stat_activity a ON a.pid = l.pid
    WHERE l.virtualtransaction NOT LIKE '%/0' AND (l.pid IS NULL
        OR a.datname = current_database() AND a.usesysid IS NOT NULL AND l.pid <> pg_backend_pid())
    GROUP BY 1 HAVING NOT bool_or(l.locktype = 'advisory' AND l.classid = {READER_MARK} AND l.objid = 1)
"""


def fence(db: Database, scan: Scan) -> Fence:
    # An earlier read of a replica left rows that only their xmin gives away.
    also = None
    if "xmin" in scan.saved.source_state and scan.table is not None and scan.cursors:
        name = scan.cursors.column.name
        late = sa.select(scan.table.alias("late").c[name]).where(_written_since(scan.saved.source_state["xmin"]))
        also = scan.table.c[name].in_(late)
    if not db.sql.scalar("SELECT pg_is_in_recovery()"):
        return _behind_open_transactions(db, db, scan, also)
    if scan.primary:
        with db.open(scan.primary, db.run, writable=False) as primary:
            if primary.sql.fingerprint() != db.sql.fingerprint() or primary.sql.scalar("SELECT pg_is_in_recovery()"):
                raise ConfigError("primary_conn_id does not lead to the primary of this replica's database.")
            return _behind_open_transactions(db, primary, scan, also)
    if scan.cursors and db.is_row_version(scan.table, "xmin"):
        xmin = row_versions(db).watermark
        return Fence(scan.highest(), source_state={"xmin": xmin}, also=also)
    db.sql.begin_read()
    held = "a replica hides open transactions, and this source has no xmin to go by; set primary_conn_id"
    return Fence(scan.saved.watermark, held)


def _behind_open_transactions(db: Database, primary: Database, scan: Scan, also: Expr | None) -> Fence:
    candidate = scan.highest()
    still_open = dict(primary.sql.rows(_OPEN))
    earlier = scan.saved.source_state.get("pending")
    deadline = time.monotonic() + WAIT_SECONDS
    moves = candidate != scan.saved.watermark
    while still_open and moves and time.monotonic() < deadline:
        db.run.sleep(0.02)
        still_open = {id_: pid for id_, pid in primary.sql.rows(_OPEN) if id_ in still_open}
    replayed = primary is db or _replayed(db, primary)
    db.sql.begin_read()
    if not moves or (replayed and not still_open):
        return Fence(candidate, also=also)
    watermark, pending = scan.saved.watermark, {"candidate": tag(candidate), "waits_for": sorted(still_open)}
    if earlier and replayed and still_open.keys().isdisjoint(earlier["waits_for"]):
        watermark = untag(earlier["candidate"])
    elif earlier:  # keep the older candidate, or a steady overlap of transactions would hold it for ever
        pending = earlier
    return Fence(
        watermark,
        _reason(still_open),
        {**({"xmin": scan.saved.source_state["xmin"]} if also is not None else {}), "pending": pending},
        also,
    )


def _reason(still_open: dict[str, Any]) -> str:
    if not still_open:
        return "the replica is behind its primary"
    owners = sorted(f"pid {pid}" if pid else "prepared" for pid in still_open.values())
    return f"open transactions may yet commit earlier rows ({', '.join(owners[:5])})"


def _replayed(replica: Database, primary: Database) -> bool:
    position = primary.sql.scalar("SELECT pg_current_wal_lsn()::text")
    deadline = time.monotonic() + WAIT_SECONDS
    while not replica.sql.scalar(Sql("SELECT pg_last_wal_replay_lsn() >= ", bind(position), "::pg_lsn")):
        if time.monotonic() > deadline:
            return False
        replica.run.sleep(0.02)
    return True


def row_versions(db: Database) -> RowVersions:
    db.sql.begin_read()
    return RowVersions(db.sql.scalar("SELECT txid_snapshot_xmin(txid_current_snapshot())"), _written_since)


def _written_since(xid: int) -> Expr:
    """A row's xmin has only the low 32 bits of a transaction id, so compare distances from ``xid``."""
    span = f"txid_snapshot_xmax(txid_current_snapshot()) - {xid:d}"
    return Sql(f"(((xmin::text::bigint - {xid:d}) & 4294967295) <= (SELECT {span}))")
