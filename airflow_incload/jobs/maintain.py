"""Retention, compaction, and moving a watermark by hand."""

from __future__ import annotations

from datetime import date, datetime, timedelta
from typing import Any

from airflow_incload.core.cursor import Cursor, now, parse_duration
from airflow_incload.core.destination import Retention, Target, TargetSession
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.results import CompactResult, RetentionResult
from airflow_incload.core.run import Run, log
from airflow_incload.core.schema import Kind
from airflow_incload.core.start import Checkpoint
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.jobs import checkpoints
from airflow_incload.jobs.failures import failure_recorded
from airflow_incload.jobs.retries import on_target

Age = timedelta | date | str


def cutoff(keep: Age, what: str) -> datetime:
    """The time before which things are deleted.

    A duration counts back from now. A date or time is taken as it is, in UTC unless it has a zone.
    """
    if isinstance(keep, date) or (isinstance(keep, str) and keep.strip()[4:5] == "-"):
        moment: datetime = Cursor(what, Kind.TIMESTAMPTZ).parse(keep, what)
        return moment
    number = str(keep).strip()
    if number.isdigit() and int(number):
        raise ConfigError(
            f"{what} is {keep!r}, which is not a duration, as it has no unit. Write {what}='{number} days'."
        )
    return now() - parse_duration(keep, what, ambiguous=("m", "M"))


def retention(
    column: str | None,
    keep: Age | None,
    keep_partitions: int | Age | None = None,
    keep_log: Age | None = None,
    **options: Any,
) -> Retention:
    has_no_rule = all(age is None for age in (keep, keep_partitions, keep_log))
    if (column is None) != (keep is None) or has_no_rule:
        raise ConfigError(
            "Retention needs column and keep together, or keep_partitions, or keep_log. For example, write "
            f"column={column or 'updated_at'!r}, keep='365 days'."
        )
    if isinstance(keep_partitions, str) and keep_partitions.isdigit():
        keep_partitions = int(keep_partitions)
    if isinstance(keep_partitions, int) and keep_partitions < 0:
        raise ConfigError(f"keep_partitions is {keep_partitions}, but it must be 0 or more.")
    row_cutoff = None if keep is None else cutoff(keep, "keep")
    partitions: int | datetime | None
    if keep_partitions is None or isinstance(keep_partitions, int):
        partitions = keep_partitions
    else:
        partitions = cutoff(keep_partitions, "keep_partitions")
    return Retention(
        column=column,
        cutoff=row_cutoff,
        partitions=partitions,
        log_cutoff=None if keep_log is None else cutoff(keep_log, "keep_log"),
        **options,
    )


def expire(run: Run, target: Target, retention: Retention) -> RetentionResult:
    if retention.chunk_rows < 1:
        raise ConfigError(f"chunk_rows is {retention.chunk_rows}. It must be at least 1.")
    with failure_recorded(run, [] if retention.dry_run else [(target, None)], "retention_failure"):
        result = on_target(run, target, target.identity().label, lambda session: session.expire(retention))
    log.info("%s", result)
    return result


def compact(run: Run, target: Target, full: bool = False, min_interval: timedelta | str | None = None) -> CompactResult:
    interval = None if min_interval is None else parse_duration(min_interval, "min_interval")

    def unless_recent(session: TargetSession) -> CompactResult:
        last = session.compacted_at() if interval else None
        if last and interval and now() - last < interval:
            skipped = f"it was compacted at {last:%Y-%m-%d %H:%M:%SZ}, and min_interval is {interval}"
            return CompactResult(target.identity().label, skipped=skipped)
        return session.compact(full)

    with failure_recorded(run, [(target, None)], "compaction_failure"):
        result = on_target(run, target, target.identity().label, unless_recent)
    log.info("%s", result)
    return result


def reset(run: Run, target: Target, stream: Stream, to: Any = None, by: str | None = None) -> StreamState:
    """Rewind the stream, so that its next run reads from ``to``, or from the beginning if that is None."""
    with target.open(run) as session:
        state = session.status(stream).state
        if state is None:
            raise ConfigError(f"The stream {stream.name} has not been loaded yet, so there is nothing to reset.")
        if to is not None and state.watermark_kind is None:
            raise ConfigError(f"The stream {stream.name} has no cursor. It can only be reset to the beginning.")
        kind = state.watermark_kind
        watermark = Cursor(state.schema.cursor or "", kind).parse(to, "The new watermark") if kind else None
        state = session.reset(stream, watermark, by)
    checkpoints.write(run, stream, Checkpoint.of(state))
    log.info("%s: the next run reads from %s", stream.name, "the beginning" if to is None else watermark)
    return state


def undo_reset(run: Run, target: Target, stream: Stream, by: str | None = None) -> StreamState:
    """Restore the watermark from before a rewind. This is refused once a run has loaded from the new one."""
    with target.open(run) as session:
        state = session.undo_reset(stream, by)
    checkpoints.write(run, stream, Checkpoint.of(state))
    return state


def delete_log(run: Run, target: Target, before: datetime, by: str) -> int:
    """Delete the table's older entries from the load log, and return their number."""
    return on_target(run, target, target.identity().label, lambda session: session.delete_log(before, by))
