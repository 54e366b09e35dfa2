"""Reads an endpoint's records, or those of a child endpoint for each of its parents."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.facts import Origin
from airflow_incload.core.registry import MASK
from airflow_incload.core.run import Run, log
from airflow_incload.core.stream import digest
from airflow_incload.core.words import counted
from airflow_incload.sources.cells import to_json
from airflow_incload.sources.flatten import Flatten, Flattener
from airflow_incload.sources.http.children import child_request, is_key, placeholders
from airflow_incload.sources.http.client import Client
from airflow_incload.sources.http.options import Query
from airflow_incload.sources.http.pages import Pages
from airflow_incload.sources.http.paths import MISSING, value_at
from airflow_incload.sources.http.request import Request, url_of
from airflow_incload.sources.http.unpaged import UnpagedAnswers
from airflow_incload.sources.nesting import lifted
from airflow_incload.sources.record_source.cursor_values import kind_of, parse_text
from airflow_incload.sources.record_source.reader import Fetched, RecordReader
from airflow_incload.sources.record_source.source import RecordSource
from airflow_incload.sources.records import Broken, Records

_Shape = Callable[[dict[str, Any]], dict[str, Any]]
"""Turns a record into a row: it moves child lists to the top level and flattens objects."""


@dataclass(frozen=True)
class _Row:
    fields: dict[str, Any] | Broken
    page: int
    """The page number in the outermost parent's list. Only the first page is a consistent snapshot."""


class HttpReader(RecordReader):
    def __init__(self, source: RecordSource, query: Query, client: Client, run: Run) -> None:
        super().__init__(source, run)
        self.query = query
        self.client = client
        self.flatten = query.flatten
        self.filters_by_cursor = bool(query.root.cursor_param)
        self.may_be_strict = self.filters_by_cursor
        self.account = client.account
        # A connection identifies the same API even if its host changes. A different host in url may be a different API.
        self.server = query.address.netloc.rpartition("@")[2] if query.address else ""
        self._url = self._url_of(query)
        self._shifted = False
        self._unpaged = UnpagedAnswers({})

    @property
    def origin(self) -> Origin:
        return Origin(digest(self._url))

    def _url_of(self, query: Query) -> str:
        return url_of(query.address or self.client.base, query.endpoint)

    def fetch(self, records: Records, since: Any, until: Any) -> Fetched:
        self._shifted = False
        snapshot_rows = 0
        self._unpaged = UnpagedAnswers(self.remembered.get("longest", {}))
        known = [*records.known, *self.target_facts.loaded]
        flatten = Flattener(self.query.flatten, known) if self.query.flatten else None

        def shape(record: dict[str, Any]) -> dict[str, Any]:
            record = lifted(record, records.lists)
            return flatten(record) if flatten else record

        for row in self._rows(self.query, since, until, shape):
            records.add(row.fields, f"page {row.page}" if isinstance(row.fields, Broken) else None)
            if row.page == 1:
                snapshot_rows = records.rows
            self.run.advance(1)
        self._unpaged.check()
        self.remembered = {"longest": self._unpaged.longest} if self._unpaged.longest else {}
        return Fetched(self.client.clock, snapshot_rows, self._shifted)

    def _rows(self, query: Query, since: Any, until: Any, shape: _Shape | None = None) -> Iterator[_Row]:
        if query.parent:
            yield from self._children(query, query.parent, since, until, shape)
            return
        request = Request(self._url_of(query), query.body, query.headers).with_query(query.params)
        for param, bound in ((query.cursor_param, since), (query.end_param, until)):
            if param and bound is not None:
                request = request.with_param(param, self._as_text(bound))
        pages = Pages(self.client, query, request, query.label)
        for number, records in enumerate(pages, 1):
            for record in records:
                yield _Row(_fields(record, shape, query.cursor), number)
        self._note(query, pages)

    def _note(self, query: Query, pages: Pages) -> None:
        """Record whether a list's pages drifted, and whether the API showed where the list ends."""
        self._shifted = self._shifted or pages.drift.seen
        if pages.unproven_length is not None:
            self._unpaged.note_answer(query.label, pages.unproven_length)
        elif pages.progress.pages > 1 and not query.is_paging_chosen:
            self._unpaged.note_link(query.label)

    def _as_text(self, bound: Any) -> Any:
        if not isinstance(bound, date):
            return bound
        form = self.source.cursor_format
        return bound.strftime(form) if form else bound.isoformat().replace("+00:00", "Z")

    def _children(self, query: Query, parent: Query, since: Any, until: Any, shape: _Shape | None) -> Iterator[_Row]:
        """Read each parent's children. All parents are listed first, before their pages can drift or expire."""
        names = placeholders(self._url_of(query), query.params, query.body)
        parents = list(self._parents(parent, names, since, until))
        missing = 0
        hidden = [name for name in names if self.source.column_rules().hides(query.column_for(name))]
        template = Request(self._url_of(query), query.body, query.headers)
        root = Request(self._url_of(query.root)).with_query(query.root.params)
        log.info("%s: reading the children of %s.", query.label, counted(len(parents), "parent"))
        for row in parents:
            if isinstance(row.fields, Broken):
                yield row
                continue
            shown = (f"{name} {MASK if name in hidden else row.fields[name]!s:.80}" for name in names)
            label = f"{query.label} for {', '.join(shown)}"
            request = child_request(template, query.params, row.fields).with_credentials_of(root)
            inherited = {query.column_for(name): value for name, value in row.fields.items()}
            with self.client.secrets.temporarily(*(row.fields[name] for name in hidden)):
                pages = Pages(self.client, query, request, label)
                for records in pages:
                    for record in records:
                        yield replace(row, fields=_with_parent_fields(inherited, _fields(record, shape), label))
            self._note(query, pages)
            if pages.is_missing:
                missing += 1
        if missing:
            log.warning("%s: not found for %s of %s.", query.label, f"{missing:,}", counted(len(parents), "parent"))

    def _parents(self, parent: Query, names: list[str], since: Any, until: Any) -> Iterable[_Row]:
        """One row for each parent in range, with its cursor and the fields that the child request names."""
        cursor = parent.cursor_column
        parents: dict[object, _Row] = {}
        unseen = set(names)
        sample: dict[str, Any] = {}
        flatten = Flattener(parent.flatten) if parent.flatten else None
        for number, row in enumerate(self._rows(parent, since, until)):
            if isinstance(row.fields, Broken):
                parents[number] = row
                continue
            record = row.fields
            if flatten:
                record = record | flatten(record)
            fields = {name: value_at(record, name) for name in names}
            unseen = {name for name in unseen if fields[name] is MISSING}
            sample = record
            cursor_value = record.get(cursor) if cursor else None
            if not self._may_be_in_range(cursor_value, None if self.filters_by_cursor else since, until):
                continue
            if bad := next((name for name, value in fields.items() if not is_key(value)), None):
                reason = f"its parent has no {bad} that can go into a request"
                parents[number] = replace(row, fields=Broken(reason, to_json(self._masked(row.fields, parent.flatten))))
                continue
            key = tuple(map(str, fields.values()))
            if cursor:
                fields[cursor] = cursor_value
            parents.pop(key, None)  # a repeated parent takes the place of its latest version
            parents[key] = replace(row, fields=fields)
        if unseen and sample:
            raise ConfigError(
                f"{parent.label} has no field {min(unseen)}, which its child endpoint names. Its fields: "
                f"{', '.join(list(sample)[:50])}; nothing was loaded."
            )
        return parents.values()

    def _masked(self, value: Any, flatten: Flatten | None, prefix: str = "") -> Any:
        """A parent's record without the values that its column rules hide. The child's rules do not cover those."""
        if isinstance(value, list):
            return [self._masked(item, flatten, prefix) for item in value]
        if not isinstance(value, dict):
            return value
        masked = {}
        hides = self.client.secrets.hides_field
        separator = flatten.separator if flatten else "."
        for name, item in value.items():
            is_hidden = hides(prefix + name) or hides(name)
            masked[name] = MASK if is_hidden else self._masked(item, flatten, prefix + name + separator)
        return masked

    def _may_be_in_range(self, cursor_value: Any, since: Any, until: Any) -> bool:
        """False only if a parent is certainly out of range, which saves the requests for its children."""
        value = self._comparable(cursor_value, since)
        if value is not None and value < since:
            return False
        value = self._comparable(cursor_value, until)
        return value is None or value < until

    def _comparable(self, cursor_value: Any, bound: Any) -> Any:
        """The cursor value parsed like the bound. None if either is missing, or if they are of different kinds."""
        if bound is None or cursor_value is None:
            return None
        if kind_of(parse_text(cursor_value, self.source.cursor_format)) is not kind_of(bound):
            return None
        return self._cursors_like(bound).of(cursor_value)


def _fields(record: Any, shape: _Shape | None, cursor: str | None = None) -> dict[str, Any] | Broken:
    """The record as a row. A cursor inside a nested object gets a column of its own."""
    if not isinstance(record, dict):
        return Broken("is not a JSON object", to_json(record))
    row = shape(record) if shape else record
    if cursor and cursor not in record and (value := value_at(record, cursor)) is not MISSING:
        return {**row, cursor: value}
    return row


def _with_parent_fields(
    inherited: dict[str, Any], child: dict[str, Any] | Broken, label: str
) -> dict[str, Any] | Broken:
    if isinstance(child, Broken):
        return child
    for name, value in inherited.items():
        if name in child and str(child[name]) != str(value):
            raise ConfigError(
                f"{label}: a record has its own field {name}, which would be overwritten by its parent's value. Set "
                "parent_prefix to another prefix; nothing was loaded."
            )
    return inherited | child | inherited
