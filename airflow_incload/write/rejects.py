"""Keeps the ledger's list of rejected rows current, with one entry for each source row that is still broken."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from airflow_incload.core import chunks
from airflow_incload.core.batch import RAW, Chunks
from airflow_incload.core.corrections import Correction
from airflow_incload.core.cursor import now
from airflow_incload.core.errors import ConfigError, DataError
from airflow_incload.core.lazy import pa, pc
from airflow_incload.core.rejects import SHOWN, Rejected, describe_rejected, shortened, text_fields
from airflow_incload.core.spool import Spool
from airflow_incload.core.sweep import Earlier
from airflow_incload.core.values import array_to_text, cells_to_text
from airflow_incload.ledger.rejects import ListedReject, as_chunk, record_digest
from airflow_incload.write.context import Context
from airflow_incload.write.corrections import Corrections

Fields = dict[str, str | None]


@dataclass(frozen=True)
class RejectChanges:
    added: Chunks = ()
    dropped: tuple[ListedReject, ...] = ()
    adds: bool = False
    new: int = 0
    """How many of the added rows were not listed in any earlier version."""
    corrected: tuple[Correction, ...] = ()
    """The corrections that this load makes."""
    ended_corrections: tuple[Correction, ...] = ()

    @property
    def any(self) -> bool:
        return self.adds or bool(self.dropped or self.ended_corrections)


class RejectList:
    """Updates the list from one batch. A row matches an entry by its key or, if there is no key, by its values."""

    def __init__(self, ctx: Context, earlier: Earlier | None = None) -> None:
        self._earlier = earlier or Earlier()
        self.ctx = ctx
        self.reading = ctx.header.reading
        mode = ctx.options.mode
        self.partition = ctx.partition  # read now, since the connection is busy while rows stream
        self.listed = {entry.id: entry for entry in ctx.rejects}
        # If each run appends all rows again, an equal row counts as a different row.
        self._is_snapshot = mode.appends and (mode.reads_everything or not self.reading.rereads)
        self._keys = [] if self._is_snapshot or ctx.header.replays else ctx.layout.source_names(ctx.layout.keys)
        self._file_ids = set(self.reading.whole_files.values())
        self._dropped = {*ctx.header.replays, *self.reading.gone_rejects}
        self._by_key: dict[Hashable, list[tuple[str, str | None]]] = defaultdict(list)
        self._by_values: dict[Hashable, list[str]] = defaultdict(list)
        for entry in self.listed.values():
            self._index(entry)
        self._matched: set[str] = set()
        self._corrected: Counter[str] = Counter()
        if ctx.state and self.reading.rereads and not (ctx.header.replays or ctx.loss):
            self._corrected.update(ctx.state.corrected)
        self._added = Spool()
        self._turns: Counter[str] = Counter()
        self._new = 0
        self._first: list[Rejected] = []
        self.corrections = Corrections(ctx, self._as_listed)
        self._replayed_records: list[str] = []
        """The replayed records as the replay read them, with any value that was typed in clear already masked."""
        self._corrected_ids = {each.reject_id for each in ctx.corrections}

    def _index(self, entry: ListedReject) -> None:
        """Make an entry findable by the batch's rows. One that the batch must have is dropped, unless it is met."""
        if self.ctx.hides_more or self._is_read_whole(entry):
            self._dropped.add(entry.id)
        if key := self._key(entry.fields):
            self._by_key[key].append((entry.id, self._cursor(entry.fields)))
        if self._may_recur(entry):
            for match_key in self._match_keys(entry):
                self._by_values[match_key].append(entry.id)

    def _is_read_whole(self, entry: ListedReject) -> bool:
        """Whether this batch has the entry's row, if the source still has it."""
        mode = self.ctx.options.mode
        files = self.reading.files
        if self.partition and mode.reads_everything:
            return entry.partition == self.partition
        if files is None or mode.reads_everything:
            return self.reading.complete and not self._is_snapshot
        file_name = entry.row.origin.rsplit(" ", 2)[0]
        is_read = entry.row.file in self._file_ids if entry.row.file else file_name in files.from_beginning
        return is_read and not self._is_above(self.reading.start, self._cursor(entry.fields))

    def _may_recur(self, entry: ListedReject) -> bool:
        by_cursor = self.reading.files is None and not self._is_snapshot
        return not self.ctx.header.replays and (by_cursor or self._is_read_whole(entry))

    def _key(self, fields: Fields) -> tuple[str | None, ...] | None:
        key = tuple(fields.get(name) for name in self._keys)
        return key if key and None not in key else None

    def _cursor(self, fields: Fields) -> str | None:
        return fields.get(self.reading.cursor.name) if self.reading.cursor else None

    def _match_keys(self, entry: ListedReject) -> list[Hashable]:
        """What an entry can be matched by.

        The digest survives a manual correction, and the values survive a new column.
        """
        values = tuple(entry.fields.get(name) for name in self.ctx.first_columns if name not in self.ctx.derived)
        return [entry.digest, values] if any(values) else [entry.digest]

    def see(self, chunk: pa.RecordBatch, rejected: dict[int, Rejected]) -> None:
        if self.ctx.header.replays and RAW in chunk.schema.names:
            self._replayed_records += chunk[RAW].to_pylist()
        entries = {row: self._entry(each) for row, each in rejected.items()}
        added = []
        versions = self._with_listed_keys(chunk, entries)
        for row in sorted(versions.keys() | entries.keys()):
            if row not in entries:
                self._supersede(versions[row])
            elif self._should_list(entries[row]):
                added.append(entries[row])
        if added:
            self._added.add(as_chunk(added))
        limit = self.ctx.options.max_rejects
        is_share = 0 < limit < 1
        if not is_share and self._earlier.rejected + self._new > limit:
            raise self._refusal()

    def _as_listed(self, row: Rejected) -> Rejected:
        # A row may have been rejected for a NUL byte, which some engines cannot store in the ledger either.
        row = replace(row, **{name: text.replace("\0", r"\u0000") for name, text in vars(row).items() if text})
        return shortened(row, self._largest_record)

    def _entry(self, row: Rejected) -> ListedReject:
        row = self._as_listed(row)
        digest = record_digest(self.ctx.header.stream.name, row.record)
        in_file = f"@{row.file}" if row.file else ""
        while True:
            self._turns[digest] += 1
            id_ = f"{digest}-{self._turns[digest]}{in_file}"
            if id_ not in self.listed and id_ not in self._corrected_ids:
                return ListedReject(id_, row, self.partition)

    @property
    def _largest_record(self) -> int:
        """The largest record that fits in one statement. Escapes may double it, and the entry has other columns."""
        sent = self.ctx.db.dialect.largest_row
        return min(chunks.LARGEST_VALUE_BYTES, sent // 2 - 10_000) if sent else chunks.LARGEST_VALUE_BYTES

    def _with_listed_keys(self, chunk: pa.RecordBatch, entries: dict[int, ListedReject]) -> dict[int, Any]:
        """The keys and cursors of the rows that may be later versions of rejected ones."""
        keys: list[Any] = [*self._by_key, *filter(None, (self._key(entry.fields) for entry in entries.values()))]
        if not keys:
            return {}
        rows = pc.indices_nonzero(pc.is_in(array_to_text(chunk[self._keys[0]]), pa.array([key[0] for key in keys])))
        names = list(self._keys)
        if self.reading.cursor:
            names.append(self.reading.cursor.name)
        cells = chunk.select(list(dict.fromkeys(names))).take(rows)
        fields = cells_to_text(cells).to_pylist()
        return dict(zip(rows.to_pylist(), fields, strict=True))

    def _supersede(self, fields: Fields) -> list[str]:
        """Drop the entries for earlier versions of this row, so that a replay cannot overwrite it.

        Returns their ids.
        """
        entries = self._by_key.get(self._key(fields), [])
        older = [id_ for id_, cursor in entries if not self._is_later(cursor, self._cursor(fields))]
        entries[:] = [entry for entry in entries if entry[0] not in older]
        self._dropped.update(older)
        return older

    def _is_later(self, one: str | None, other: str | None) -> bool:
        return not (self.reading.current and self.ctx.is_unique) and self._is_above(one, other)

    def _is_above(self, one: Any, other: Any) -> bool:
        cursor = self.reading.cursor
        try:
            return bool(cursor and cursor.parse(one, "") > cursor.parse(other, ""))
        except (ConfigError, TypeError, ArithmeticError):
            return False

    def _should_list(self, entry: ListedReject) -> bool:
        """Whether to add the entry. If the same record is listed already, that entry stays, with any correction."""
        if self._corrected[entry.original] > 0:  # it was corrected or dismissed before format 3
            self._corrected[entry.original] -= 1
            return False
        match = self._listed_version(entry, superseded=self._supersede(entry.fields))
        stays = match is not None and match.digest == entry.digest
        if match is None:
            self._new += 1
            self._first = [*self._first, entry.row][:SHOWN]
        else:
            self._matched.add(match.id)
            if stays:
                self._dropped.discard(match.id)
            else:
                self._dropped.add(match.id)
        if key := self._key(entry.fields):
            self._by_key[key].append((match.id if match and stays else entry.id, self._cursor(entry.fields)))
        return not stays

    def _listed_version(self, entry: ListedReject, superseded: list[str]) -> ListedReject | None:
        """The entry of the same source row that no other row has matched yet. An identical one is preferred."""
        ids = [id_ for id_ in superseded if id_ in self.listed]
        for match_key in self._match_keys(entry):
            ids += self._by_values.get(match_key, ())
        unmatched = [self.listed[id_] for id_ in ids if id_ not in self._matched]
        candidates = [listed for listed in unmatched if listed.row.file in (None, entry.row.file)]
        return min(candidates, key=lambda listed: listed.digest != entry.digest, default=None)

    def changes(self, read: int) -> RejectChanges:
        """The changes to the list.

        Call it after the last chunk. Only newly rejected rows count against ``max_rejects``.
        """
        if self.ctx.conflict.stale and not self.ctx.header.is_one_off:
            return RejectChanges()  # the later read has found those that are still broken
        limit = self.ctx.options.max_rejects
        earlier = self._earlier
        is_over_share = 0 < limit < 1 and earlier.rejected + self._new > limit * max(read, earlier.table_rows)
        if is_over_share and self._new and not earlier.is_judged_later:
            raise self._refusal()
        dropped = tuple(entry for id_, entry in self.listed.items() if id_ in self._dropped)
        ended = self.corrections.ended(self._is_read_whole)
        return RejectChanges(self._still_current(), dropped, bool(self._added.rows), self._new, self._rewritten, ended)

    @property
    def _rewritten(self) -> tuple[Correction, ...]:
        """The corrections that people have made by rewriting a replayed record in the ledger."""
        stream = self.ctx.header.stream.name
        found = []
        for id_, record in zip(self.ctx.header.replays, self._replayed_records, strict=False):
            entry = self.listed.get(id_)
            if entry and entry.is_whole and entry.is_corrected(stream):
                row = replace(entry.row, record="")
                found.append(Correction(stream, id_, row, entry.partition, text_fields(record), None, now()))
        return tuple(found)

    def _still_current(self) -> Iterator[pa.RecordBatch]:
        for chunk in self._added:
            yield chunk.filter(pc.invert(pc.is_in(chunk["reject_id"], pa.array(list(self._dropped), pa.string()))))

    def _refusal(self) -> DataError:
        limit = self.ctx.options.max_rejects
        advice = f"raise max_rejects (now {limit})" if limit else "set max_rejects to set them aside"
        found = describe_rejected(self.ctx.ledger.target_table, self._first, self._new)
        return DataError(f"{found} Fix them, change the target column or {advice}; nothing was loaded.")
