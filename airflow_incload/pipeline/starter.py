"""Inspects a source, and drafts the table entries of a pipeline file for it."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.naming import is_pattern, snake_case
from airflow_incload.core.registry import is_template
from airflow_incload.core.run import Run
from airflow_incload.core.schema import MOMENTS, Column, Kind, Schema, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.connection import OWN_PREFIX
from airflow_incload.engines.database import Database
from airflow_incload.sources.sql.source import SqlSource

_CHANGED = re.compile(
    r"((row|record|sys|system|date|time|dt|ts|when)_?)?(last_?)?(updated?|modif(ied|y|ication)|changed?|edited|mod)"
    r"(_?(at|on|date|time|datetime|timestamp|ts|dt|dttm|stamp|utc|gmt|when))*|mtime"
)
"""Names of columns that are likely set on every update. One such as price_updated_at tracks only some updates."""
_CREATED = re.compile(r"(date_?)?(creat|insert)(e|ed|ion)?(_\w+)?")
_SECRET = re.compile(
    r"pass(word|wd|phrase|code|_?hash)|userpass|secrets?(key)?(_|$)|(^|_|auth|access|refresh|api)tokens?\d*(_|$)"
    r"|(api|access|private|session|signing|encryption)_?key|card_?(number|no$)|credit_?card|(recovery|backup)_codes?"
    r"|(^|_)(pass|pw|pwd|pin|salt|otp|totp|credential|ssn|cvv|cvc)s?\d*(_|$)"
)


@dataclass(frozen=True)
class Draft:
    name: str
    """The table's name as a pipeline file spells it."""
    table: TableName
    schema: Schema
    cursor: Column | None
    is_indexed: bool
    is_view: bool = False

    @property
    def can_be_named(self) -> bool:
        """False if an entry would misread the name as a pattern, a template or ``schema.table``."""
        return not (is_pattern(self.name) or is_template(self.name) or "${" in self.name or "." in self.table.name)

    @property
    def pattern(self) -> str:
        """Its name, with ``?`` for each character that an entry would misread."""
        schema = self.name.removesuffix(self.table.name)
        return schema + re.sub(r"[.*{$]", "?", self.table.name)

    @property
    def secrets(self) -> list[str]:
        """The columns whose names suggest that they must not be copied."""
        may_be_secret = (column for column in self.schema.columns if column.type.kind not in (*MOMENTS, Kind.BOOLEAN))
        return [column.name for column in may_be_secret if _SECRET.search(snake_case(column.name))]

    @property
    def key(self) -> Sequence[str]:
        """The table's primary key, or none if one of its columns is left out as a possible secret."""
        return () if set(self.schema.key) & set(self.secrets) else self.schema.key

    @property
    def warnings(self) -> list[str]:
        if not (self.cursor and self.key and self.can_be_named):
            return []
        cursor = quoted(self.cursor.name)
        warnings = []
        if not self.is_indexed:
            warnings.append(f"{cursor} has no index, so each run scans the table")
        if self.cursor.nullable:
            warnings.append(f"{cursor} allows NULL, and rows without it are read on every run")
        return warnings


def quoted(text: str) -> str:
    """Quote the text if needed, so that it is safe as a YAML value and inside a comment."""
    is_plain = re.fullmatch(r"[A-Za-z_][\w.]*", text) and text.lower() not in ("true", "false", "null")
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())


def look_at(run: Run, source: SqlSource, schemas: Sequence[str], views: Sequence[str]) -> list[Draft]:
    """The tables of those schemas or of the default one, and then those views."""
    run.doing("looking at the source")
    with source.connect(run, writable=False) as db:
        default = db.catalog.resolve(TableName(OWN_PREFIX)).schema or db.catalog.default_schema
        wanted = schemas or [default]
        listed = [table for table in db.survey(wanted).tables() if not table.name.startswith(OWN_PREFIX)]
        named: dict[str, TableName] = {}
        for schema in wanted:
            tables = [table for table in listed if (table.schema or default).lower() == schema.lower()]
            if not tables:
                raise ConfigError(f"The source has no table in the schema {schema}. Name another with --schema.")
            for table in sorted(tables, key=str):
                name = f"{table.schema or default}.{table.name}" if schemas else table.name
                named[name] = table
        others = {name: db.catalog.resolve(TableName.parse(name)) for name in views if name not in named}
        with db.catalog.cached([*named.values(), *others.values()]):
            return [_draft(db, name, table, name in others) for name, table in (named | others).items()]


def _draft(db: Database, name: str, table: TableName, is_view: bool) -> Draft:
    if (schema := db.catalog.describe_source(table)) is None:
        raise ConfigError(f"The source has no table or view {name}.")
    automatic = [] if is_view else db.catalog.self_updating(table)
    times = [column for column in schema.columns if column.type.kind in MOMENTS]
    likely = [column for column in times if column.name in automatic or _CHANGED.fullmatch(snake_case(column.name))]
    indexed = db.catalog.indexed_columns(statements.table(table)) if likely and not is_view else set()

    def drawbacks(column: Column) -> tuple[bool, ...]:
        return column.name not in automatic, column.type.kind is Kind.DATE, column.name not in indexed, column.nullable

    cursor = min(likely, key=drawbacks, default=None)
    return Draft(name, table, schema, cursor, bool(cursor and cursor.name in indexed), is_view)


def entries(drafts: Sequence[Draft], into_one_schema: bool) -> Iterator[str]:
    """The lines under ``tables``."""
    names = Counter((draft.table.name if into_one_schema else draft.name).casefold() for draft in drafts)
    for draft in drafts:
        if len(draft.secrets) == len(draft.schema.columns):
            yield f"# {quoted(draft.name)} is left out, since all its columns may hold secrets."
            continue
        if not draft.can_be_named:
            yield f"# {quoted(draft.name)} is loaded by a pattern, since its name cannot be written as an entry."
            if draft.secrets:
                yield f"- name: {quoted(draft.pattern)}"
                yield f"  {_exclusion(draft)}"
            continue
        key = ", ".join(map(quoted, draft.key))
        remark = f"key: {key}" if key else _why_replaced(draft)
        yield f"- name: {quoted(draft.name)}  # {remark}"
        if names[draft.table.name.casefold()] > 1 and "." in draft.name:
            yield f"  target_table: {quoted(draft.name.replace('.', '_'))}  # another schema has a table of this name"
        yield from (f"  {line}" for line in _choices(draft))


def _why_replaced(draft: Draft) -> str:
    if draft.is_view:
        return "a view, so each run replaces it whole"
    if draft.schema.key:
        return "its key may be a secret, so each run replaces it whole"
    return "no primary key, so each run replaces it whole"


def secret_tables(drafts: Sequence[Draft]) -> list[str]:
    """The tables that have nothing but secrets, for ``exclude_tables``."""
    return [draft.pattern for draft in drafts if not draft.is_view and len(draft.secrets) == len(draft.schema.columns)]


def _choices(draft: Draft) -> Iterator[str]:
    """A table's options. Any that could miss a change is written as a comment."""
    columns = draft.schema.columns
    times = [column for column in columns if column.type.kind in MOMENTS]
    created = [column for column in times if _CREATED.fullmatch(snake_case(column.name))]
    if draft.key and draft.cursor:
        yield f"replication_key: {quoted(draft.cursor.name)}"
        yield from (f"# Warning: {warning}." for warning in draft.warnings)
    elif draft.cursor:
        yield f"# replication_key: {quoted(draft.cursor.name)}  # with primary_key, to read only what changed"
    elif draft.key:
        yield "# No column looks like a cursor, so each run reads it in full."
        counters = [column for column in columns if (column.name,) == draft.key and column.type.kind is Kind.INTEGER]
        if candidates := created or counters:
            yield f"# replication_key: {quoted(candidates[0].name)}  # if its rows never change"
    if draft.secrets:
        yield _exclusion(draft)


def _exclusion(draft: Draft) -> str:
    return f"exclude_columns: [{', '.join(map(quoted, draft.secrets))}]  # may hold secrets; take one out to copy it"
