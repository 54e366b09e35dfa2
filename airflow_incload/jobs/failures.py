"""Notes a job's failure in its target's ledger, if that can be reached."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from airflow_incload.core.errors import IncloadError, described
from airflow_incload.core.ports import Target
from airflow_incload.core.run import Run
from airflow_incload.core.watermark import Stream
from airflow_incload.engines.sharing import shared_connections


@contextmanager
def failure_recorded(
    run: Run, streams: Sequence[tuple[Target, Stream | None]], kind: str = "failure"
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record_failures(run, [(target, stream, error) for target, stream in streams], kind)
        raise


def record_failures(
    run: Run, failures: Sequence[tuple[Target, Stream | None, Exception]], kind: str = "failure"
) -> None:
    with suppress(IncloadError), run.briefly() as brief, shared_connections(brief):
        for target, stream, error in failures:
            run.check()
            with target.open(brief) as session:
                session.record(kind, stream, described(error))
