"""``incload init``: writes a commented pipeline file for a source."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from airflow_incload.cli.progress import ProgressBar
from airflow_incload.cli.runs import new_run, warnings_to
from airflow_incload.core.errors import ConfigError
from airflow_incload.engines.urls import FILE_BACKENDS, parse_url, secrets_in
from airflow_incload.jobs.supervise import supervise
from airflow_incload.pipeline.model import connection
from airflow_incload.pipeline.plan import airflow_id
from airflow_incload.pipeline.starter import Draft, entries, look_at, quoted, secret_tables
from airflow_incload.sources.sql.source import SqlSource

_HEAD = """\
# Written by incload init. Check each replication_key: the source must set it on every insert and update.
name: {name}
schedule: "@hourly"
source: {{{source}}}
target: {{{target}}}
# defaults:
#   deletes: hard  # remove the rows that are gone from the source, from the tables with a cursor too
{exclusions}
tables:
"""


@dataclass(frozen=True)
class _Connection:
    """The source or the target."""

    arguments: dict[str, str]
    written: str
    variable: str | None = None
    """The environment variable that the file uses in place of a URL with a credential."""

    def through(self, ssh_conn_id: str | None) -> _Connection:
        if not ssh_conn_id:
            return self
        written = f"{self.written}, ssh_conn_id: {quoted(ssh_conn_id)}"
        return _Connection({**self.arguments, "ssh_conn_id": ssh_conn_id}, written, self.variable)


def _connection(given: str, variable: str) -> _Connection:
    if named := re.fullmatch(r"\$\{(\w+)\}", given):
        return _Connection({"url": os.environ.get(named[1], "")}, f"url: {quoted(given)}")
    arguments = connection(given)
    if "conn_id" in arguments:
        return _Connection(arguments, f"conn_id: {quoted(given)}")
    url = parse_url(given)
    if url.password or secrets_in(given):
        return _Connection(arguments, f'url: "${{{variable}}}"', variable)
    if url.get_backend_name() in FILE_BACKENDS and url.database and not url.query:  # a worker starts in another folder
        given = f"{url.drivername}:///{Path(url.database).expanduser().absolute()}"
    return _Connection(arguments, f"url: {quoted(given)}")


def init(arguments: argparse.Namespace) -> int:
    path: Path = arguments.file
    if path.exists() and not arguments.force:
        raise ConfigError(f"{path} exists. Name another file, or give --force to overwrite it.")
    name = airflow_id(path.stem)
    prefix = re.sub(r"\W+|^(?=\d)", "_", name.upper(), flags=re.ASCII)
    sides = {
        "source": _connection(arguments.source, f"{prefix}_SOURCE_URL").through(arguments.source_ssh),
        "target": _connection(arguments.target, f"{prefix}_TARGET_URL").through(arguments.target_ssh),
    }
    if sides["source"].arguments.get("url") == "":
        raise ConfigError(f"The environment variable in {arguments.source} is not set.")
    run = new_run(arguments, name)
    source = SqlSource(**sides["source"].arguments, table="*")  # type: ignore[arg-type]
    with warnings_to(ProgressBar()), redirect_stdout(sys.stderr):  # Airflow logs to stdout
        drafts = supervise(run, lambda: look_at(run, source, arguments.schemas, arguments.views))
    target = sides["target"].written
    if arguments.target_schema:
        target += f", schema: {quoted(arguments.target_schema)}"
    exclusions = '# exclude_tables: ["*_tmp"]'
    if secret := secret_tables(drafts):
        exclusions = f"exclude_tables: [{', '.join(map(quoted, secret))}]"
    head = _HEAD.format(name=quoted(name), source=sides["source"].written, target=target, exclusions=exclusions)
    _write(path, head + "".join(f"  {line}\n" for line in _tables(drafts, arguments)), arguments.force)
    _report(path, drafts, {side: each.variable for side, each in sides.items() if each.variable}, arguments.json)
    return 0


def _tables(drafts: Sequence[Draft], arguments: argparse.Namespace) -> Iterator[str]:
    for pattern in [f"{schema}.*" for schema in arguments.schemas] or ["*"]:
        yield f"- {quoted(pattern)}  # takes tables that are made later too, but no views"
    yield from entries(drafts, into_one_schema=bool(arguments.target_schema))


def _write(path: Path, text: str, overwrite: bool) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w" if overwrite else "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None


def _report(path: Path, drafts: Sequence[Draft], variables: dict[str, str], as_json: bool) -> None:
    warnings = [f"{draft.name}: {warning}." for draft in drafts for warning in draft.warnings]
    excluded = [f"{draft.name}.{name}" for draft in drafts for name in draft.secrets]
    if as_json:
        written = {"file": str(path), "tables": [draft.name for draft in drafts], "variables": variables}
        print(json.dumps({"ok": True, **written, "excluded": excluded, "warnings": warnings}, indent=2))
        return
    incremental = sum(1 for draft in drafts if draft.cursor and draft.key and draft.can_be_named)
    print(f"Wrote {path}. Tables: {len(drafts)}. With a cursor: {incremental}. Warnings in it: {len(warnings)}.")
    if excluded:
        print(f"Left out, since they may hold secrets: {', '.join(excluded)}.")
    for side, variable in variables.items():
        print(f"The {side}'s URL has a password, which the file leaves out. Set {variable} to that URL.")
    print(f"Read the file, then: incload run {path}")
