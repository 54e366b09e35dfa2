"""Keeps the watermark behind PostgreSQL's open transactions, with no privilege beyond SELECT.

A transaction can stamp a row, stay open while later rows are loaded, and commit below the watermark. So the
highest cursor is only a candidate until every transaction that was open when it was seen has ended.

A transaction that has not written may idle for days, and probably never writes. So it does not hold the watermark back.
Once it has ended, the next run reads again from where the watermark stood when the transaction began.
"""

from __future__ import annotations

import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_incload.core.errors import ConfigError, PermanentError
from airflow_incload.core.facts import Span
from airflow_incload.core.stored import tag, untag
from airflow_incload.core.watermark import earlier
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.database import Database
from airflow_incload.engines.fence import PASSED, Fence, Scan
from airflow_incload.engines.postgres import row_versions
from airflow_incload.engines.postgres.connection import READER_MARK
from airflow_incload.engines.statements import Sql, bind

WAIT_SECONDS = 2.0

# ``pg_stat_activity.xact_start`` is hidden from other roles, and a snapshot omits transactions that have not written.
_OPEN = f"""
    SELECT l.virtualtransaction, min(l.pid),
        bool_or(l.locktype = 'transactionid' OR l.locktype = 'relation' AND l.mode <> 'AccessShareLock')
    FROM pg_locks l LEFT JOIN pg_stat_activity a ON a.pid = l.pid
    WHERE l.virtualtransaction NOT LIKE '%/0' AND (l.pid IS NULL
        OR a.datname = current_database() AND a.usesysid IS NOT NULL AND l.pid <> pg_backend_pid())
    GROUP BY 1 HAVING NOT bool_or(l.locktype = 'advisory' AND l.classid = {READER_MARK} AND l.objid = 1)
        AND bool_or(l.pid IS NOT NULL OR l.database = (SELECT oid FROM pg_database WHERE datname = current_database()))
"""
_SUBSCRIBES = """SELECT EXISTS (SELECT subdbid FROM pg_subscription s JOIN pg_database d ON d.oid = subdbid
    WHERE datname = current_database())"""


class _Transaction(NamedTuple):
    pid: int | None
    """None for a prepared transaction."""
    writes: bool


@dataclass(frozen=True)
class Writers:
    """The transactions that were open at ``at``. They can fence any candidate that was read before then."""

    at: float
    primary: sa.URL | None
    waited: bool
    open: dict[str, _Transaction] | None
    """None on a replica that cannot ask its primary."""
    replayed: bool = True

    def can_fence(self, scan: Scan, primary: sa.URL | None, must_wait: bool) -> bool:
        """Whether these were listed on the same server, after the scan read its candidate, with any needed wait."""
        if not scan.since or self.at <= scan.since:
            return False
        return self.primary == primary and (self.waited or not must_wait)


def look_ahead(scan: Scan) -> Scan:
    candidate = scan.highest()
    return replace(scan, highest=lambda: candidate, since=time.monotonic())


def writers(db: Database, scan: Scan, last: Writers | None) -> Writers:
    """Wait briefly for open transactions, unless ``last`` is recent enough. Call ``look_ahead`` first."""
    url = scan.primary.url if scan.primary else None
    moves = scan.highest() != scan.saved.watermark
    if last and last.can_fence(scan, url, must_wait=moves):
        return last
    began = time.monotonic()
    in_recovery = db.sql.queue_rows("SELECT pg_is_in_recovery()")
    open_here = _queue_open(db)
    [(is_standby,)] = in_recovery.get()
    with db.second_connection(scan.primary) if scan.primary else nullcontext(db) as primary:
        if scan.primary:
            _check_primary(db, primary, is_standby)
        elif is_standby:
            return Writers(began, url, True, None)
        seconds = WAIT_SECONDS if moves else 0
        if is_standby:
            still_open = _wait_for_open(primary, scan, _queue_open(primary).get(), seconds)
            return Writers(began, url, moves, still_open, _replayed(db, primary))
        return Writers(began, url, moves, _wait_for_open(db, scan, open_here.get(), seconds))


def _wait_for_open(
    primary: Database, scan: Scan, still_open: dict[str, _Transaction], seconds: float
) -> dict[str, _Transaction]:
    deadline = time.monotonic() + seconds
    known = {id_ for id_, _ in _passed(scan)}
    while time.monotonic() < deadline:
        if not any(transaction.writes or id_ not in known for id_, transaction in still_open.items()):
            break
        primary.run.sleep(0.02)
        open_now = _queue_open(primary).get()
        still_open = {id_: open_now[id_] for id_ in open_now if id_ in still_open or _is_recovered(id_)}
    return still_open


def fence(db: Database, scan: Scan, found: Writers) -> Fence:
    # An earlier read of a replica may have missed rows, which only their xmin can reveal.
    also = None
    xmin = scan.saved.source_state.get("xmin")
    if xmin is not None and scan.table is not None and scan.cursors:
        name = scan.cursors.column.name
        late = sa.select(scan.table.alias("late").c[name]).where(row_versions.written_since(xmin))
        also = scan.table.c[name].in_(late)
    if found.open is None and scan.cursors and db.is_row_version(scan.table, "xmin"):
        state = {"xmin": row_versions.begin(db)}
        candidate = scan.highest()
        _, overdue = _ended(scan, {})
        return Fence(candidate, source_state=state, also=also, overdue=overdue)
    db.sql.begin_read()
    if found.open is None:
        held = "a replica hides open transactions, and this source has no xmin; set primary_conn_id"
        return Fence(scan.saved.watermark, held, _passed_state(_passed(scan), scan.saved.watermark))
    behind = _fence_behind(scan, found.open, found.replayed)
    kept = {"xmin": xmin} if behind.held and also is not None else {}
    return replace(behind, source_state={**kept, **behind.source_state}, also=also)


def _check_primary(db: Database, primary: Database, is_standby: bool) -> None:
    """After a failover the source is a primary itself, and then the other connection is not needed."""
    is_same = primary.sql.fingerprint == db.sql.fingerprint
    if is_standby and (not is_same or primary.sql.scalar("SELECT pg_is_in_recovery()")):
        raise ConfigError("primary_conn_id does not lead to the primary of this replica's database.")
    if not is_standby and (not is_same or db.sql.scalar(_SUBSCRIBES) > primary.sql.scalar(_SUBSCRIBES)):
        raise ConfigError(
            "primary_conn_id serves only a physical replica, and this source is not that server's replica. Remove it: "
            "on a logical replica, the recheck loads the rows that arrive late."
        )


def _queue_open(db: Database) -> Answer[dict[str, _Transaction]]:
    rows = db.sql.queue_rows(_OPEN)
    return rows.then(lambda rows: {id_: _Transaction(pid, writes) for id_, pid, writes in rows})


def _is_recovered(id_: str) -> bool:
    """After a restart a prepared transaction has a new id, so it may be any transaction that was seen before."""
    return id_.startswith("-1/")


def _fence_behind(scan: Scan, still_open: dict[str, _Transaction], replayed: bool) -> Fence:
    candidate = scan.highest()
    saved = scan.saved
    moves = candidate != saved.watermark
    known = {id_ for id_, _ in _passed(scan)}
    can_tell_ended = replayed and not any(map(_is_recovered, still_open))
    if can_tell_ended:
        passed, overdue = _ended(scan, still_open)
    else:
        passed = _passed(scan)
        overdue = None
    holders = {}
    for id_, transaction in still_open.items():
        if transaction.writes or not scan.can_go_back:
            holders[id_] = transaction.pid
    if moves:
        passed += [[id_, tag(saved.watermark)] for id_ in still_open if id_ not in holders and id_ not in known]
    if not moves or (replayed and not holders):
        return Fence(candidate, source_state=_passed_state(passed, candidate), overdue=overdue)
    watermark = saved.watermark
    pending = {"candidate": tag(candidate), "waits_for": sorted(holders)}
    if before := saved.source_state.get("pending"):
        if can_tell_ended and still_open.keys().isdisjoint(before["waits_for"]):
            watermark = untag(before["candidate"])
        else:  # keep the older candidate, or a steady overlap of transactions would hold it for ever
            pending = before
    state = {**_passed_state(passed, watermark), "pending": pending}
    return Fence(watermark, _reason(holders), state, overdue=overdue)


def _passed(scan: Scan) -> list[list[Any]]:
    """The transactions that the watermark has passed, the oldest first, each with the watermark before it."""
    record = scan.saved.source_state.get(PASSED)
    saved = scan.saved.watermark
    if not record:
        return []
    if scan.saved.rewound and earlier(saved, untag(record["as_of"])) != saved:
        return []  # someone has moved the watermark forward by hand
    return list(record["transactions"])


def _passed_state(passed: list[list[Any]], watermark: Any) -> dict[str, Any]:
    return {PASSED: {"transactions": passed, "as_of": tag(watermark)}} if passed else {}


def _ended(scan: Scan, still_open: dict[str, _Transaction]) -> tuple[list[list[Any]], Span | None]:
    """The passed transactions that are still open, and the cursor range that the ended ones may have written."""
    passed = _passed(scan)
    floors = [untag(floor) for id_, floor in passed if id_ not in still_open]
    overdue = Span(reduce(earlier, floors), scan.saved.watermark) if floors else None
    return [each for each in passed if each[0] in still_open], overdue


def _reason(holders: dict[str, int | None]) -> str:
    if not holders:
        return "the replica is behind its primary"
    owners = sorted(f"pid {pid}" if pid else "prepared" for pid in holders.values())
    return f"open transactions may yet commit earlier rows ({', '.join(owners[:5])})"


def _replayed(replica: Database, primary: Database) -> bool:
    """Wait for the replica to show all that the primary has committed."""
    try:
        position = primary.sql.scalar("SELECT pg_current_wal_lsn()::text")
        has_all = Sql("SELECT pg_last_wal_replay_lsn() >= ", bind(position), "::pg_lsn")
        replica.sql.scalar(has_all)
    # Aurora lacks these functions, so compare xids, although any long write on the server then delays it.
    except PermanentError:
        next_xid = primary.sql.scalar("SELECT txid_snapshot_xmax(txid_current_snapshot())")
        has_all = Sql("SELECT txid_snapshot_xmin(txid_current_snapshot()) >= ", bind(next_xid))
    deadline = time.monotonic() + WAIT_SECONDS
    while not replica.sql.scalar(has_all):
        if time.monotonic() > deadline:
            return False
        replica.run.sleep(0.02)
    return True
