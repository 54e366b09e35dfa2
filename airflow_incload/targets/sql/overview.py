"""The summaries of all the streams into one database, on one connection."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from airflow_incload.core.destination import Target
from airflow_incload.core.run import Run
from airflow_incload.core.summary import Summary
from airflow_incload.targets.sql.session import SqlSession
from airflow_incload.targets.sql.summaries import LedgerReader, summaries_in
from airflow_incload.targets.sql.target import SqlTarget

_NAMES_PER_QUERY = 900


def summaries(run: Run, targets: Mapping[str, Target]) -> dict[str, Summary]:
    """Summaries by stream name. The targets must share one database, or be the same lake table."""
    first = next(iter(targets.values()))
    if not isinstance(first, SqlTarget):
        with first.open(run, writable=False) as session:
            return summaries_in(session, targets)
    if warehouse := first.in_warehouse(run):
        return warehouse.summaries(run, targets)
    found: dict[str, Summary] = {}
    asked = set()
    with first.connect(run, writable=False) as db:

        def session_of(target: Target) -> SqlSession:
            return cast("SqlTarget", target).session(db)

        for name, target in targets.items():
            if name in found:
                continue
            ledger = session_of(target).ledger
            if ledger.schema in asked:
                continue
            asked.add(ledger.schema)
            missing = [stream for stream in targets if stream not in found]
            for start in range(0, len(missing), _NAMES_PER_QUERY):
                in_query = {stream: targets[stream] for stream in missing[start : start + _NAMES_PER_QUERY]}
                found |= LedgerReader(ledger, in_query, session_of).summaries()
    return found
