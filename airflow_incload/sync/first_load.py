"""Copies a large new table range by range into a hidden table, which is renamed to the target when it is complete.

Any number of workers can share the work through the ledger. Each claims a range under the table's lock, copies it
without the lock, and commits the rows only if the range is still to be done.
"""

from __future__ import annotations

import time
from dataclasses import replace

from airflow_incload.core.batch import Batch
from airflow_incload.core.comparing import ComparedRows
from airflow_incload.core.destination import RangeRequest
from airflow_incload.core.errors import DataError, LockTimeoutError, PermanentError
from airflow_incload.core.modes import mode_fields
from airflow_incload.core.ranges import KeyRange, Part, next_range_rows
from airflow_incload.core.reading import LogRead
from airflow_incload.core.results import Counts, RangeResult
from airflow_incload.core.run import log
from airflow_incload.core.start import Start
from airflow_incload.core.stream import digest
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.sweep import Earlier, FirstLoad
from airflow_incload.engines import statements
from airflow_incload.ledger.tables import REJECTS
from airflow_incload.sync.sweep_range import header_of, must_load_first
from airflow_incload.write.commit import commit, write_lists
from airflow_incload.write.context import Context
from airflow_incload.write.modes.by_name import MODES
from airflow_incload.write.plan import Plan, StageResult
from airflow_incload.write.read_context import read_context
from airflow_incload.write.stage import stage
from airflow_incload.write.target_table import TargetTable
from airflow_incload.write.writer import TableWriter


class FirstLoadStep:
    """One step of a first load: it copies a range, publishes the table, or abandons the load so that it restarts."""

    def __init__(self, target: TargetTable, request: RangeRequest) -> None:
        self.target = target
        self.request = request
        self.source = request.source
        self.ledger = target.ledger
        self.db = target.ledger.db
        self.hidden = target.hidden_name(request.stream.name)

    def take(self, finishes: bool) -> RangeResult:
        """Run the next step of the first load.

        :param finishes: This worker is the last. It takes over the others' claims, and then publishes the table.
        """
        self.target.create_enums(self.source.columns)
        self.target.lock()
        state = self._state()
        if state is None or state.first_load is None or not (finishes or state.first_load.unclaimed):
            self.db.sql.rollback()
            return RangeResult(state)
        theirs = self.source.compared_rows()
        ctx = read_context(self.target, header_of(self.request, state, theirs, "a range"), self.request.options)
        progress = state.first_load
        if reason := self._why_start_over(ctx, state, progress):
            theirs.close()
            return self._give_up(state, reason)
        if not (progress.unclaimed or progress.claimed):
            theirs.close()
            return self._publish_table(state, progress, theirs)
        ctx = replace(ctx, hidden=self.hidden)
        if not progress.basis:
            self._create_hidden_table(ctx)
            ctx = replace(ctx, rejects=[])
        keys, progress = self._claim(replace(progress, basis=_basis(ctx)))
        self.ledger.save(replace(state, first_load=progress), state)
        self.db.sql.commit()
        return self._copy(ctx, theirs, keys, progress)

    def _state(self) -> StreamState | None:
        return self.ledger.states().get(self.request.stream.name)

    def _why_start_over(self, ctx: Context, state: StreamState, progress: FirstLoad) -> str | None:
        if ctx.existing:
            return "the table was created meanwhile"
        if state.definition != self.source.definition or progress.basis not in ("", _basis(ctx)):
            return "the source or the load's settings have changed"
        if progress.basis and not self.db.catalog.has_table(self.hidden):
            return f"the table {self.hidden.name} is gone"
        return None

    def _give_up(self, state: StreamState, reason: str) -> RangeResult:
        log.warning("%s: the first load starts over, since %s.", self.target.name.name, reason)
        self.db.catalog.drop_table(statements.table(self.hidden))
        saved = self.ledger.save(replace(state, first_load=None, position=state.position.read_again()), state)
        self.db.sql.commit()
        return RangeResult(saved)

    def _create_hidden_table(self, ctx: Context) -> None:
        plan = _planned(ctx, Batch(ctx.header, ()))
        self.db.catalog.drop_table(ctx.table)
        TableWriter(ctx, plan).create_hidden()
        self.ledger.delete(REJECTS, stream=self.request.stream.name)

    def _claim(self, progress: FirstLoad) -> tuple[KeyRange, FirstLoad]:
        rest = progress.unclaimed
        claimed = progress.claimed
        if rest is None:  # a worker died or timed out on this range
            rest = claimed[0]
            claimed = claimed[1:]
        ranges = self.source.key_ranges
        assert ranges
        rows = self.db.run.limit_range(progress.range_rows)
        keys, unclaimed = rest.split(ranges.bound(rest, rows))
        return keys, replace(progress, unclaimed=unclaimed, claimed=(*claimed, keys), range_rows=rows)

    def _copy(self, ctx: Context, theirs: ComparedRows, keys: KeyRange, claim: FirstLoad) -> RangeResult:
        began = time.monotonic()
        self.db.sql.begin_scratch(self.hidden)
        rows = theirs.settled_rows(Part((), keys)).chunks
        earlier = Earlier(claim.rejected, claim.table_rows, is_judged_later=True)
        try:
            plan = _planned(ctx, Batch(ctx.header, rows, earlier=earlier))
            plan = TableWriter(ctx, plan).fill_hidden()
        except PermanentError:  # another run may have loaded this range, or published the table
            self.db.sql.rollback()
            if _is_claimed(self._state(), claim, keys):
                raise
            raise LockTimeoutError(f"Another run has loaded a range of {ctx.name} meanwhile.") from None
        theirs.close()
        self.target.queue_lock_too()
        state = self._state()
        progress = state.first_load if state else None
        if not (state and progress and _is_claimed(state, claim, keys)):
            self.db.sql.rollback()  # another worker has taken the range over
            return RangeResult(state, progress)
        progress = _with_range_done(progress, keys, plan, claim.range_rows, time.monotonic() - began)
        write_lists(ctx, plan, state.load_id)
        state = self.ledger.save(replace(state, first_load=progress), state)
        self.db.sql.commit()
        return RangeResult(state, progress)

    def _publish_table(self, state: StreamState, progress: FirstLoad, theirs: ComparedRows) -> RangeResult:
        """Commit as an ordinary first load does, with the position that was taken before the first range."""
        header = header_of(self.request, state, theirs, "all rows, in ranges")
        log_read = LogRead(has_no_gap=False) if state.position.log else None
        reading = replace(header.reading, position=state.position, complete=True, log=log_read)
        start = Start(revision=state.revision, load_id=state.load_id)
        header = replace(header, reading=reading, start=start, repairs=False)
        ctx = read_context(self.target, header, self.request.options)
        _check_rejects(ctx, progress)
        counts = Counts(read=progress.rows, inserted=progress.inserted, rejected=progress.rejected)
        plan = _planned(ctx, Batch(ctx.header, ()))
        plan = replace(plan, staging=StageResult(counts), direct=None, adopts=statements.table(self.hidden))
        self.db.run.end_ranges()
        self.db.run.doing(f"indexing {ctx.name}")
        self.db.sql.lift_time_limit()  # an index cannot be built in ranges
        result = commit(ctx, plan)
        return RangeResult(result.state, progress, result, must_load=must_load_first(result.state, self.source))


def _is_claimed(state: StreamState | None, claim: FirstLoad, keys: KeyRange) -> bool:
    """Whether the same first load still waits for the range."""
    progress = state.first_load if state else None
    return progress is not None and progress.id == claim.id and keys in progress.claimed


def _planned(ctx: Context, batch: Batch) -> Plan:
    return MODES[ctx.options.mode.name].plan(ctx, stage(ctx, batch))


def _basis(ctx: Context) -> str:
    mode = ctx.options.mode
    target = ctx.target
    columns = [(source.name, str(source.type), stored.name, stored.type.native) for source, stored in ctx.layout.pairs]
    own_columns = (mode.label, mode_fields(mode), ctx.options.deletes, target.track_changes, target.loaded_at)
    return digest(columns, ctx.layout.keys, own_columns)


def _with_range_done(progress: FirstLoad, keys: KeyRange, plan: Plan, range_rows: int, seconds: float) -> FirstLoad:
    counts = plan.counts
    progress = replace(
        progress,
        claimed=tuple(each for each in progress.claimed if each != keys),
        rows=progress.rows + counts.read,
        inserted=progress.inserted + counts.inserted,
        rejected=progress.rejected + counts.rejected,
        seconds=progress.seconds + seconds,
    )
    return replace(progress, range_rows=next_range_rows(range_rows, seconds, progress.table_rows))


def _check_rejects(ctx: Context, progress: FirstLoad) -> None:
    """Apply ``max_rejects`` to the whole load, once the table's size and every worker's rejected rows are known."""
    limit = ctx.options.max_rejects
    allowed = limit * progress.rows if 0 < limit < 1 else limit
    if progress.rejected > allowed:
        raise DataError(
            f"{ctx.name}: {progress.rejected:,} of {progress.rows:,} rows were rejected, and max_rejects is {limit}. "
            "Raise it, or fix the rows and resync the table; nothing was loaded."
        )
