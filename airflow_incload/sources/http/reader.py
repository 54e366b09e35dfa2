"""Reads an endpoint's records, or those of a child endpoint for each of its parents."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.facts import Origin
from airflow_incload.core.registry import MASK
from airflow_incload.core.run import Run, log
from airflow_incload.core.watermark import digest
from airflow_incload.sources.cells import to_json
from airflow_incload.sources.flatten import Flattener
from airflow_incload.sources.http.children import child_request, is_key, placeholders
from airflow_incload.sources.http.client import Client
from airflow_incload.sources.http.options import Query
from airflow_incload.sources.http.pages import Pages
from airflow_incload.sources.http.paths import MISSING, dig
from airflow_incload.sources.http.request import Request, url_of
from airflow_incload.sources.record_source.cursor_values import kind_of, read_text
from airflow_incload.sources.record_source.reader import Fetched, RecordReader
from airflow_incload.sources.record_source.source import RecordSource
from airflow_incload.sources.records import Broken, Records


@dataclass(frozen=True)
class _Row:
    fields: dict[str, Any] | Broken
    page: int
    """Of the outermost list, whose first page shows one instant."""


class HttpReader(RecordReader):
    def __init__(self, source: RecordSource, query: Query, client: Client, run: Run) -> None:
        super().__init__(source, run)
        self.query, self.client = query, client
        self.is_told = bool(query.root.cursor_param)
        # A connection names an API wherever it moves. Another host in a URL may as well be another API.
        self.server = query.address.netloc.rpartition("@")[2] if query.address else ""
        self._url = self._url_of(query)
        self._shifted = False

    @property
    def origin(self) -> Origin:
        return Origin(digest(self._url))

    def _url_of(self, query: Query) -> str:
        return url_of(query.address or self.client.base, query.endpoint)

    def fetch(self, records: Records, since: Any, until: Any) -> Fetched:
        self._shifted, at_once = False, 0
        known = [*records.known, *self.destination.loaded]
        flatten = Flattener(self.query.flatten, known) if self.query.flatten else None
        for row in self._rows(self.query, since, until, flatten):
            records.add(row.fields, f"page {row.page}" if isinstance(row.fields, Broken) else None)
            at_once = records.rows if row.page == 1 else at_once
            self.run.advance(1)
        return Fetched(self.client.clock, at_once, self._shifted)

    def _rows(self, query: Query, since: Any, until: Any, flatten: Flattener | None = None) -> Iterator[_Row]:
        if query.parent:
            yield from self._children(query, query.parent, since, until, flatten)
            return
        request = Request(self._url_of(query), query.body, query.headers).asking(query.params)
        for param, bound in ((query.cursor_param, since), (query.end_param, until)):
            if param and bound is not None:
                request = request.having(param, self._as_text(bound))
        pages = Pages(self.client, query, request, query.label)
        for number, found in enumerate(pages, 1):
            yield from (_Row(_fields(record, flatten, query.cursor), number) for record in found)
        self._shifted = self._shifted or pages.drift.seen

    def _as_text(self, bound: Any) -> Any:
        if not isinstance(bound, date):
            return bound
        form = self.options.cursor_format
        return bound.strftime(form) if form else bound.isoformat().replace("+00:00", "Z")

    def _children(
        self, query: Query, parent: Query, since: Any, until: Any, flatten: Flattener | None
    ) -> Iterator[_Row]:
        """All parents are listed first, so that their pages have no time to shift or expire."""
        names = placeholders(self._url_of(query), query.params, query.body)
        parents, missing = list(self._parents(parent, names, since, until)), 0
        hidden = [name for name in names if self.options.column_rules().hides(query.column_for(name))]
        template = Request(self._url_of(query), query.body, query.headers)
        root = Request(self._url_of(query.root)).asking(query.root.params)
        log.info("%s: reading the children of %s parents.", query.label, f"{len(parents):,}")
        for row in parents:
            if isinstance(row.fields, Broken):
                yield row
                continue
            shown = (f"{name} {MASK if name in hidden else row.fields[name]!s:.80}" for name in names)
            label = f"{query.label} for {', '.join(shown)}"
            request = child_request(template, query.params, row.fields).with_key_of(root)
            inherited = {query.column_for(name): value for name, value in row.fields.items()}
            with self.client.secrets.also(*(row.fields[name] for name in hidden)):
                for found in (pages := Pages(self.client, query, request, label)):
                    yield from (replace(row, fields=_joined(inherited, _fields(r, flatten), label)) for r in found)
            self._shifted, missing = self._shifted or pages.drift.seen, missing + pages.is_missing
        if missing:
            log.warning("%s: not found for %s of %s parents.", query.label, f"{missing:,}", f"{len(parents):,}")

    def _parents(self, parent: Query, names: list[str], since: Any, until: Any) -> Iterable[_Row]:
        """The key and the cursor of each parent in range, once."""
        cursor, found = parent.cursor_column, dict[object, _Row]()
        unseen, sample = set(names), dict[str, Any]()
        flatten = parent.flatten and Flattener(parent.flatten)
        for number, row in enumerate(self._rows(parent, since, until)):
            if isinstance(row.fields, Broken):
                found[number] = row
                continue
            record = row.fields | flatten(row.fields) if flatten else row.fields
            fields = {name: dig(record, name) for name in names}
            unseen, sample = {name for name in unseen if fields[name] is MISSING}, record
            stamp = record.get(cursor) if cursor else None
            if not self._may_be_in_range(stamp, None if self.is_told else since, until):
                continue
            if bad := next((name for name, value in fields.items() if not is_key(value)), None):
                reason = f"its parent has no {bad} that can go into a request"
                found[number] = replace(row, fields=Broken(reason, to_json(row.fields)))
            else:
                key = tuple(map(str, fields.values()))
                found.pop(key, None)  # in the order of their latest versions
                found[key] = replace(row, fields=fields | ({cursor: stamp} if cursor else {}))
        if unseen and sample:
            raise ConfigError(
                f"{parent.label} has no field {min(unseen)}, which its child endpoint names. Its fields: "
                f"{', '.join(list(sample)[:50])}; nothing was loaded."
            )
        return found.values()

    def _may_be_in_range(self, stamp: Any, since: Any, until: Any) -> bool:
        """Spares the requests for children that would be dropped. Where in doubt, they are read."""
        for bound, is_lower in ((since, True), (until, False)):
            if bound is not None and kind_of(read_text(stamp, self.options.cursor_format)) is kind_of(bound):
                value = None if stamp is None else self._cursors_like(bound).of(stamp)
                if value is not None and (value < bound) is is_lower:
                    return False
        return True


def _fields(record: Any, flatten: Flattener | None, cursor: str | None = None) -> dict[str, Any] | Broken:
    """A cursor inside a nested object gets a column of its own."""
    if not isinstance(record, dict):
        return Broken("it is not a JSON object", to_json(record))
    row = flatten(record) if flatten else record
    if cursor and cursor not in record and (value := dig(record, cursor)) is not MISSING:
        return {**row, cursor: value}
    return row


def _joined(inherited: dict[str, Any], child: dict[str, Any] | Broken, label: str) -> dict[str, Any] | Broken:
    if isinstance(child, Broken):
        return child
    for name, value in inherited.items():
        if name in child and str(child[name]) != str(value):
            raise ConfigError(
                f"{label}: a record has a field {name} of its own, where its parent's value would go. Set "
                "parent_prefix to another; nothing was loaded."
            )
    return inherited | child | inherited
