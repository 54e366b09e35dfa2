"""Looks after a source's slots outside a load: finds and drops those that nothing reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from airflow_incload.core.changelog import LogSettings
from airflow_incload.core.destination import StreamStatus, Target
from airflow_incload.core.errors import ConfigError, IncloadError
from airflow_incload.core.ports import Source
from airflow_incload.core.run import Run, log
from airflow_incload.engines.changelog import ChangeLog
from airflow_incload.jobs.log_consumer import CLEANUP_SECONDS
from airflow_incload.jobs.slot_owner import positions_in, use_own_slot
from airflow_incload.sources.change_log import ChangeLogSource


def review_slots(run: Run, sources: Iterable[Source], default_slot: str) -> list[str]:
    """Refuse two connections that would read one slot. Returns a warning for each slot that no table reads."""
    readers = defaultdict[tuple[str, str], set[Hashable]](set)
    made: dict[tuple[str, str], list[str]] = {}
    with_logs = [source for source in sources if isinstance(source, ChangeLogSource)]
    distinct = {(source.address, source.slot, source.is_log_based): source for source in with_logs}
    for source in distinct.values():
        with suppress(IncloadError):
            if not source.has_change_log(run):
                continue
            with source.change_log(run, source.log_settings(default_slot)) as changes:
                if not changes.has_slots:
                    continue
                place = (changes.database_id, changes.settings.slot)
                if source.is_log_based:
                    readers[place].add(source.address)
                else:
                    made[place] = changes.slot_names()
    for (_, slot), addresses in readers.items():
        if len(addresses) > 1:
            raise ConfigError(f"Two connections would read the slot {slot}. Use one, or give one source its own slot.")
    unread = sorted(name for place, names in made.items() if not readers[place] for name in names)
    advice = "It keeps the source's WAL. incload drop removes it, if it is this target's."
    return [f"No table reads the slot {name}. {advice}" for name in unread]


@dataclass
class Dropped:
    """What ``drop_slots`` did. Each item is a phrase or a message."""

    dropped: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """The slots of the same name that are not known to be this target's, each with the statements that drop it."""
    errors: list[str] = field(default_factory=list)


def drop_slots(run: Run, tables: Iterable[tuple[Source, Target]], default_slot: str) -> Dropped:
    """Drop these tables' slots and publications, even if they no longer follow a change log."""
    sources: dict[Hashable, ChangeLogSource] = {}
    targets = []
    for source, target in tables:
        targets.append(target)
        if isinstance(source, ChangeLogSource):
            sources[source.address, source.slot] = source
    result = Dropped()
    for source in sources.values():
        if source.has_change_log(run):
            with source.change_log(run, source.log_settings(default_slot)) as changes:
                _drop_own_slot(run, changes, targets, result)
    return result


def _drop_own_slot(run: Run, changes: ChangeLog, targets: list[Target], result: Dropped) -> None:
    try:
        use_own_slot(run, changes, targets, writable=False)
    except IncloadError as error:
        result.errors.append(f"Cannot tell which slot is this target's, since the target cannot be read: {error}")
    else:
        result.dropped += changes.drop()
    result.kept += _kept_slots(changes)


def _kept_slots(changes: ChangeLog) -> list[str]:
    return [
        f"Kept the slot {name}, which is not known to be this target's. {changes.advice_on(name)}"
        for name in changes.slot_names()
    ]


def drop_abandoned(
    run: Run, source: Source, target: Target, status: StreamStatus, in_use: Collection[Hashable]
) -> None:
    """Drop the slot through which this task used to read the table, if none of its tables uses that slot now."""
    if not isinstance(source, ChangeLogSource):
        return
    earlier = [status.state] if status.state else []
    earlier += [other for other in status.others if other.retired]
    slots = {state.position.log.slot for state in earlier if state.position.log and state.was_loaded_by(run.caller)}
    for slot in slots:
        if (source.address, slot) in in_use:
            continue
        try:
            with run.briefly(CLEANUP_SECONDS) as brief, source.change_log(brief, LogSettings(slot)) as changes:
                changes.use_slot_of(target.instance(brief), positions_in(status, target))
                changes.drop()
                for message in _kept_slots(changes):
                    log.warning("%s", message)
        except IncloadError as error:
            log.warning(
                "Could not drop the unused slot %s, which keeps the source's log. Drop it by hand: %s", slot, error
            )
