"""What needs no server: a stream's status, targets from their repr, charts, and the plugin's weight."""

import subprocess
import sys
from dataclasses import replace
from datetime import timedelta

import pytest

from airflow_incload import DeltaTarget, SqlTarget
from airflow_incload.bridge.registry import Announcement, is_reachable, target_from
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
    entry = Entry([Announcement(STREAM, "dag", "load", "run", -1, now(), True)], superseded)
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


@pytest.mark.parametrize(
    ("target", "reachable"),
    [
        (SqlTarget(conn_id="dw", table='it\'s "x"', keys=["a", "b"], ledger_schema="meta", show_rows=True), True),
        (SqlTarget(url="duckdb:////data/lake.duckdb", table="orders"), True),
        (SqlTarget(url="postgresql://loader:pw@dw/shop", table="orders"), False),
        (SqlTarget(url="postgresql://dw/shop?sslmode=verify-full", table="orders"), False),
        (DeltaTarget(uri="s3://lake/shop", table="orders", conn_id="aws"), True),
        (DeltaTarget(uri="s3://lake/shop", table="orders", storage_options={"aws_region": "eu-west-1"}), False),
    ],
)
def test_a_target_is_reachable_only_if_its_repr_tells_all(target, reachable):
    assert is_reachable(target) is reachable


@pytest.mark.parametrize("text", ["None", "SqlTarget(conn_id=str(1), table='t')", "Upsert()", "SqlTarget(**{})", "("])
def test_other_text_is_no_target(text):
    assert target_from(text) is None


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
