"""``incload selftest``: tests a pipeline file's target with real loads, in a scratch schema."""

from __future__ import annotations

import argparse
import json
import logging
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Literal, TextIO, get_args

from airflow_incload.cli.runs import explained, new_run, warnings_to
from airflow_incload.core.destination import Target
from airflow_incload.core.errors import ConfigError, IncloadError, RefusedError
from airflow_incload.core.run import Run
from airflow_incload.jobs.supervise import supervise
from airflow_incload.pipeline.build import build_target
from airflow_incload.pipeline.document import Document, nearest
from airflow_incload.pipeline.model import TableBlock
from airflow_incload.pipeline.parse import parse
from airflow_incload.pipeline.templates import outside_airflow, rendered_connector
from airflow_incload.selftest.cases import CASES
from airflow_incload.selftest.checking import scratch_name, trials
from airflow_incload.selftest.trial import Trial, WrongResultError

Verdict = Literal["passed", "refused", "failed"]


@dataclass(frozen=True)
class CaseReport:
    name: str
    verdict: Verdict
    details: list[str]
    seconds: float

    def __str__(self) -> str:
        verdict = "FAILED" if self.verdict == "failed" else self.verdict
        return "\n         ".join([f"{verdict:8} {self.name}", *self.details])


@dataclass
class SelftestReport:
    scratch: str
    cases: list[CaseReport] = field(default_factory=list)
    error: str | None = None
    """Why the scratch schema could not be made, or removed."""

    def count(self, verdict: Verdict) -> int:
        return sum(case.verdict == verdict for case in self.cases)

    @property
    def ok(self) -> bool:
        return self.count("passed") > 0 and self.count("failed") == 0 and self.error is None


class _Warnings(logging.Handler):
    """Keeps the warnings, which are shown only with a failure. It prints the statements of ``--log-sql``."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            print(record.getMessage(), file=sys.stderr)
        else:
            self.messages.append(record.getMessage())


def selftest(arguments: argparse.Namespace) -> int:
    cases = list(dict.fromkeys(arguments.cases or CASES))
    for case in cases:
        if case not in CASES:
            raise ConfigError(f"The selftest has no case {case}. {nearest(case, CASES)}".strip())
    file = parse(Document(arguments.file))
    run = new_run(arguments, file.name, file)
    target = rendered_connector(build_target(file.target, TableBlock(name="selftest")), outside_airflow(run))
    out = sys.stderr if arguments.json else sys.stdout

    began = time.monotonic()
    with redirect_stdout(sys.stderr):  # Airflow logs to stdout
        report = _run_cases(run, target, cases, out)
    seconds = time.monotonic() - began

    if report.error:
        print(report.error, file=sys.stderr)
    if arguments.json:
        print(json.dumps({"pipeline": file.name, "ok": report.ok, **asdict(report)}, indent=2))
    elif report.cases:
        counts = ", ".join(f"{report.count(verdict)} {verdict}" for verdict in get_args(Verdict))
        removal = "" if report.error else " The scratch schema is removed."
        print(f"{counts} in {seconds:.0f} s.{removal}")
    return 0 if report.ok else 1


def _run_cases(run: Run, target: Target, cases: list[str], out: TextIO) -> SelftestReport:
    report = SelftestReport(scratch_name())
    print(f"Testing the target in the scratch schema {report.scratch}.", file=out, flush=True)
    warnings = _Warnings()
    is_made = False
    try:
        with warnings_to(warnings), trials(run, target, report.scratch) as begin:
            is_made = True
            for case in cases:
                job = partial(_run_case, run, begin, case, warnings)
                report.cases.append(supervise(run, job, report=lambda *_: None))
                print(report.cases[-1], file=out, flush=True)
    except Exception as error:
        if isinstance(error, ConfigError) and not is_made:
            raise
        step = "remove" if is_made else "make"
        report.error = f"Could not {step} the scratch schema {report.scratch}: {_explained(error)}"
    return report


def _run_case(run: Run, begin: Callable[[str], Trial], case: str, warnings: _Warnings) -> CaseReport:
    began = time.monotonic()
    warnings.messages.clear()
    verdict: Verdict
    try:
        trial = begin(case)
        CASES[case](trial)
        verdict = "passed"
        details = trial.notes
    except RefusedError as error:
        verdict = "refused"
        details = [str(error)]
    except Exception as error:
        run.check()
        verdict = "failed"
        details = [_explained(error), *warnings.messages]  # a failed audit is only a warning
    return CaseReport(case, verdict, details, round(time.monotonic() - began, 3))


def _explained(error: Exception) -> str:
    return explained(error, ours=(IncloadError, WrongResultError))
