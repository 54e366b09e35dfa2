"""What needs no server: a stream's status, charts, and the plugin's weight."""

import subprocess
import sys
from dataclasses import replace
from datetime import timedelta

import pytest

from airflow_incload.bridge.announcements import Announcement
from airflow_incload.core.cursor import now
from airflow_incload.core.watermark import Identity, Position, Stream, StreamState
from airflow_incload.targets.sql.browse import Summary
from airflow_incload.ui import chart
from airflow_incload.ui.attempts import Activity, Attempt
from airflow_incload.ui.catalog import Entry
from airflow_incload.ui.health import Report
from airflow_incload.ui.row_pages import as_plain_text

STREAM = Stream("orders", Identity("shop.orders", "shop/orders"), Identity("dw.orders", "dw/orders"))
STATE = StreamState(STREAM, "", "", "", Position(7), now(), "upsert")


def ago(hours):
    return now() - timedelta(hours=hours)


def attempt(state, hours):
    return Attempt("dag", f"run {hours}", "load", -1, state, state and ago(hours), ago(hours))


def failure(hours):
    detail = {"class": "DataError", "error": "the value 42 does not fit"}
    return {"finished_at": ago(hours), "run_id": f"run {hours}", "task_id": "load", "detail": detail}


def report(*attempts, superseded=False, state=STATE, event=None, **activity):
    entry = Entry([Announcement(STREAM, "dag", "load", "run", -1, now())], superseded)
    return Report(entry, Activity(**activity, attempts=list(attempts)), Summary(state, failure=event))


@pytest.mark.parametrize(
    ("found", "status", "reason"),
    [
        (report(attempt("success", 900)), "fresh", ""),
        (report(attempt("skipped", 1), next_run=ago(0.1)), "fresh", ""),
        (report(attempt("success", 1), event=failure(2)), "fresh", ""),
        (report(attempt("success", 1), attempt(None, 50)), "fresh", ""),
        (report(attempt("failed", 2), attempt(None, 0), event=failure(2)), "failing", "could not be loaded"),
        (report(attempt("upstream_failed", 1), event=failure(2)), "failing", "a task before it failed"),
        (report(attempt("success", 5), event=failure(2)), "failing", "could not be loaded"),
        (report(attempt("success", 5), attempt(None, 4)), "stale", "was due 4 h ago"),
        (report(attempt("success", 80), paused=True, next_run=ago(72)), "stale", "paused. A run was due 3 d ago"),
        (report(attempt("success", 1), broken=True), "stale", "does not import"),
        (report(state=replace(STATE, position=Position(7, "a writer is open", ago(3)))), "held", "3 h: a writer"),
        (report(attempt(None, 0), state=None), "waiting", "Nothing has been loaded"),
        (report(attempt("failed", 9), superseded=True), "retired", "another source"),
    ],
)
def test_a_streams_status(found, status, reason):
    assert found.status == status
    assert reason in found.reason
    assert "42" not in found.reason


def test_cells_that_start_like_formulas_are_quoted():
    formulas = ["=1", "+1", "-1", "@A1", " =1", "\t1", "\r1", "\N{FULLWIDTH EQUALS SIGN}1"]
    assert [as_plain_text(cell) for cell in formulas] == [f"'{cell}" for cell in formulas]
    assert [as_plain_text(cell) for cell in ("", "a=1", '{"a": 1}')] == ["", "a=1", '{"a": 1}']


def test_a_huge_first_load_does_not_flatten_the_chart():
    nothing = {"rows_updated": 0, "rows_deleted": 0, "rows_rejected": 0, "seconds": 0, "finished_at": now()}
    rows, _ = chart.of_loads([{**nothing, "rows_inserted": count} for count in (1_000_000, 50, 0, 80)])
    assert rows.ticks == ["100", "50", "0"]
    assert [(bar.cut, [height for *_, height in bar.parts]) for bar in rows.bars] == [
        (True, [100]),
        (False, [50]),
        (False, []),
        (False, [80]),
    ]


def test_importing_the_plugin_builds_no_app():
    heavy = ("airflow_incload.ui.app", "airflow_incload.operators", "pandas", "pyarrow", "duckdb")
    code = f"import sys, airflow_incload.ui.plugin; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("[]\n")
