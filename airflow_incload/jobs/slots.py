"""Looks after a source's slots outside a load: measures their lag, and finds and drops those that nothing reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress

from airflow_incload.core.changelog import Lag, LogPosition, LogSettings
from airflow_incload.core.errors import ConfigError, IncloadError
from airflow_incload.core.ports import Source, StreamStatus
from airflow_incload.core.run import Run, log
from airflow_incload.engines.changelog import ChangeLog
from airflow_incload.jobs.feed import CLEANUP_SECONDS, change_log
from airflow_incload.sources.sql.source import SqlSource


def lag_of(run: Run, source: Source, position: LogPosition) -> Lag | None:
    """How far the position is behind the source's change log, or None if the source cannot say."""
    with suppress(IncloadError):
        if isinstance(source, SqlSource):
            with change_log(run, source, LogSettings(position.slot)) as changes:
                return Lag(0, 0, gap) if (gap := changes.position_mismatch(position)) else changes.lag(position)
    return None


def review_slots(run: Run, sources: Iterable[Source], default_slot: str) -> list[str]:
    """Refuse two connections that would read one slot. Returns a warning for each slot that no table reads."""
    readers, made = defaultdict[tuple[str, str], set[Hashable]](set), set[tuple[str, str]]()
    ways = {(each.address, each.slot, each.is_log_based): each for each in sources if isinstance(each, SqlSource)}
    for source in ways.values():
        with suppress(IncloadError), source.connect(run, writable=False) as db:
            changes = db.change_log and ChangeLog.of(db, source.log_settings(default_slot))
            if changes and (name := changes.slot_name()):
                readers[place := (db.sql.fingerprint, name)].update([source.address] * source.is_log_based)
                made.update([place] * changes.has_slot())
    if shared := next((name for (_, name), addresses in readers.items() if len(addresses) > 1), None):
        raise ConfigError(f"Two connections would read the slot {shared}. Use one, or give one source its own slot.")
    advice = "It keeps the source's WAL until incload drop removes it."
    return [f"No table reads the slot {place[1]}. {advice}" for place in sorted(made) if not readers[place]]


def drop_slots(run: Run, sources: Iterable[Source], default_slot: str) -> list[str]:
    """Drop these sources' slots and publications, even if they no longer follow a change log.

    Returns what it dropped.
    """
    dropped = []
    slots = {(each.address, each.slot): each for each in sources if isinstance(each, SqlSource)}
    for source in slots.values():
        with source.connect(run, writable=False) as db:
            dropped += ChangeLog.of(db, source.log_settings(default_slot)).drop() if db.change_log else []
    return dropped


def drop_abandoned(run: Run, source: Source, status: StreamStatus, in_use: Collection[Hashable]) -> None:
    """Drop the slot through which this task used to read the table, if none of its tables uses that slot now."""
    if not isinstance(source, SqlSource):
        return
    earlier = [*filter(None, [status.state]), *(other for other in status.others if other.retired)]
    slots = {each.position.log.slot for each in earlier if each.position.log and each.was_loaded_by(run.caller)}
    for slot in (slot for slot in slots if (source.address, slot) not in in_use):
        try:
            with run.briefly(CLEANUP_SECONDS) as brief, change_log(brief, source, LogSettings(slot)) as changes:
                changes.drop()
        except IncloadError as error:
            log.warning(
                "Could not drop the unused slot %s, which keeps the source's log. Drop it by hand: %s", slot, error
            )
