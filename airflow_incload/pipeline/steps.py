"""What each command does to one table of a pipeline, through the same jobs as the operators."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from airflow_incload.core.changelog import Lag
from airflow_incload.core.cursor import Window
from airflow_incload.core.ports import Source
from airflow_incload.core.results import ReconcileResult
from airflow_incload.core.run import Run
from airflow_incload.core.stored import tag
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.jobs import maintain, probe, repair
from airflow_incload.jobs.extract import StreamConfig
from airflow_incload.jobs.health import Status
from airflow_incload.jobs.migrations import moved_from
from airflow_incload.jobs.reconcile import reconcile
from airflow_incload.jobs.resync import resync as start_resync
from airflow_incload.jobs.table_load import TableLoad
from airflow_incload.pipeline.explain import explain
from airflow_incload.pipeline.functions import imported
from airflow_incload.pipeline.plan import TablePlan
from airflow_incload.pipeline.renames import rename_notice
from airflow_incload.sources.files.source import FileSource


class Outcome(NamedTuple):
    text: str
    fields: dict[str, Any]
    ok: bool = True


Outcomes = Iterator[Outcome]


def stream_config(plan: TablePlan, window: Window | None = None) -> StreamConfig:
    return StreamConfig(plan.source, plan.target, plan.block.stream, window, plan.logs)


def table_load(plan: TablePlan, window: Window | None = None) -> TableLoad:
    """The table's load. The ledger records a task id of the table's own, whichever task loads it."""
    given = plan.block.transform
    transform = imported(given, "transform") if isinstance(given, str) else given
    return TableLoad(stream_config(plan, window), plan.options, transform, plan.name, f"{plan.group}.load")


def why_no_backfill(source: Source, reads_everything: bool) -> str | None:
    if isinstance(source, FileSource):
        return "files are not read by a range"
    if not any(getattr(each, "cursor", None) for each in (source, getattr(source, "parent", None))):
        return "it has no cursor"
    return "each run replaces it whole" if reads_everything else None


def left_out_of_backfill(plan: TablePlan) -> Outcome | None:
    why = why_no_backfill(plan.source, plan.options.mode.reads_everything)
    return Outcome(f"{plan.name}: left out of the backfill, as {why}", {"left_out": why}) if why else None


def after_load(run: Run, plan: TablePlan) -> Outcomes:
    if rules := plan.block.retention:
        expired = maintain.expire(run, plan.target, maintain.retention(**rules.values()))
        yield Outcome(str(expired), {"retention": expired.as_json()})
    if compact := plan.block.compact:
        compacted = maintain.compact(run, plan.target, compact.full, compact.min_interval)
        yield Outcome(str(compacted), {"compaction": compacted.as_json()})


def dry_run(run: Run, plan: TablePlan, window: Window | None = None) -> Outcomes:
    if window and (left_out := left_out_of_backfill(plan)):
        yield left_out
        return
    if notice := rename_notice(plan):
        yield Outcome(f"{plan.name}: would be swept\n  {notice}", {"schema_changes": [notice]})
        return
    preview = probe.preview(run, stream_config(plan, window), plan.options)
    settings = explain(plan.settings)
    strategy = preview.strategy
    lines = [f"{plan.name}: would read {preview.range}", *plan.settings.notes]
    lines += [note for note in (preview.note, preview.held_notice) if note]
    lines += preview.schema_changes or ["no schema change"]
    if strategy:
        lines += strategy.lines()
    lines += map(str, settings)
    fields = {
        "range": preview.range,
        "note": preview.note,
        "schema_changes": list(preview.schema_changes),
        "held_notice": preview.held_notice,
        "plan": strategy.as_json() if strategy else None,
        "settings": {setting.key: {"value": setting.value, "from": setting.layer} for setting in settings},
    }
    yield Outcome("\n  ".join(lines), fields)


def held(plan: TablePlan) -> Outcome:
    """What every command reports for a held table."""
    return Outcome(
        f"{plan.name}: {Status.HELD}\n  {plan.settings.hold}", {"status": Status.HELD, "reason": plan.settings.hold}
    )


def status(run: Run, plan: TablePlan) -> Outcomes:
    stream = stream_config(plan).stream
    health = probe.health(run, stream_config(plan))
    verdict = {"status": health.status, "reason": health.reason}
    lines = []
    for finding in health.findings:
        if finding.reason and finding.status is not Status.WAITING:
            lines.append(f"  {finding.reason}")
    if (state := health.summary.state) is None:
        text = "\n".join([f"{plan.name}: {health.status}, not loaded yet", *lines])
        yield Outcome(text, {"stream": stream.name, "watermark": None, "load_id": None, **verdict})
        return
    position = _position(state)
    fields = {**_fields(state), "read_at": state.read_at.isoformat(), "intact": not health.summary.has_lost_rows}
    if log := state.position.log:
        lag = health.log_lag
        position = f"at {log.at} in the log, {_lag(lag)}"
        fields["log_position"] = log.at
        if lag:
            fields |= lag.as_json()
    loaded = f"last loaded {state.read_at:%Y-%m-%d %H:%M:%SZ}"
    text = f"{plan.name}: {health.status}, {state.mode.label}, {position}, {loaded}"
    verified_at = health.verified_at
    catching_up = None
    if progress := health.catching_up:
        catching_up = {"rows": progress.rows, "estimate": progress.estimate, "share": progress.share}
    not_audited = plan.source.audit_settings.off or health.not_audited
    if state.position.is_unset:
        not_audited = None
    fields |= {
        "verified_at": verified_at.isoformat() if verified_at else None,
        "not_audited": not_audited,
        "catching_up": catching_up,
    }
    text += f", last verified {verified_at:%Y-%m-%d %H:%M:%SZ}" if verified_at else ", never verified"
    if not_audited:
        lines.append(f"  The audit is off, as {not_audited}.")
    yield Outcome("\n".join([text, *lines]), fields | verdict)


def check(run: Run, plan: TablePlan, repair: bool) -> Outcomes:
    yield checked(reconcile(run, stream_config(plan), repair, plan.options.max_delete_share))


def checked(result: ReconcileResult) -> Outcome:
    return Outcome(str(result), result.as_json(), result.agrees)


def recorded_stream(run: Run, plan: TablePlan) -> Stream:
    """The table's stream or, if its entry has since been pointed at another source, the one that loaded it last."""
    stream = stream_config(plan).stream
    with plan.target.open(run) as session:
        moved = moved_from(run, plan.source, session.status(stream))
    return moved.stream if moved else stream


def reset(run: Run, plan: TablePlan, to: str | None) -> Outcomes:
    state = maintain.reset(run, plan.target, recorded_stream(run, plan), to, by="incload reset")
    start = "the beginning" if to is None else state.position.watermark
    yield Outcome(f"{plan.name}: the next run reads from {start}", _fields(state))


def resync(run: Run, plan: TablePlan) -> Outcomes:
    """Ask for a resync. The load that follows does the work, and reports it."""
    start_resync(run, plan.target, recorded_stream(run, plan), by="incload resync")
    yield from ()


def replay(run: Run, plan: TablePlan) -> Outcomes:
    results = repair.replay_rejects(run, plan.target, stream_config(plan).stream)
    text = "\n".join(map(str, results)) or f"{plan.name}: no rejected rows"
    yield Outcome(text, {"loads": [result.as_json() for result in results]})


def _position(state: StreamState) -> str:
    return "no watermark" if state.position.watermark is None else f"watermark {state.position.watermark}"


def _lag(lag: Lag | None) -> str:
    if lag is None:
        return "lag unknown"
    return "which has a gap after it" if lag.gap else f"{lag} behind"


def _fields(state: StreamState) -> dict[str, Any]:
    position = state.position
    return {
        "stream": state.stream.name,
        "mode": state.mode.label,
        "load_id": state.load_id,
        "watermark": tag(position.watermark),
        "held": position.held,
    }
