"""Wraps a source's reader and applies the column rules, so that no masked or excluded value gets past it."""

from __future__ import annotations

import base64
import difflib
import hmac
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from airflow_incload.core.batch import Chunks, DeletedKeys, Extraction, Shard
from airflow_incload.core.comparing import ComparedRows, KeyRanges
from airflow_incload.core.cursor import Window
from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.core.facts import Origin, Span
from airflow_incload.core.lazy import pa
from airflow_incload.core.masking import key_fingerprint
from airflow_incload.core.ports import Deferred, Reader, Scope, TargetFacts
from airflow_incload.core.reading import Reading
from airflow_incload.core.schema import Column, Schema
from airflow_incload.core.source_table import SourceTable
from airflow_incload.core.stored import tag, untag
from airflow_incload.core.stream import digest
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.treatments import Hashing, Treatment, Treatments
from airflow_incload.core.watermark import Position
from airflow_incload.sources.column_rules.compared_rows import RuledComparedRows, RuledKeyRanges
from airflow_incload.sources.column_rules.nested import NestedRules, places_in
from airflow_incload.sources.column_rules.rows import RowRules
from airflow_incload.sources.column_rules.rules import ColumnRules


class RuledReader(Reader):
    """Translates column names: ``inner`` sees the source's names, and callers see the names after the rules.

    :param source_columns: All of the source's columns, or None if only a read shows them. Such a source applies
        ``types`` itself while it parses its values.
    """

    _latest: Extraction
    """The last read, before the rules were applied."""

    def __init__(
        self,
        inner: Reader,
        rules: ColumnRules,
        key: bytes,
        label: str,
        cursor: str | None,
        source_columns: Collection[str] | None,
    ) -> None:
        self.inner = inner
        self.rules = rules
        self._key = key
        self.label = label
        self._source_columns = source_columns
        self.dataset = inner.dataset
        self._target_facts = TargetFacts()
        self._fingerprint = key_fingerprint(key)
        self._cursor = cursor and rules.source_name(cursor, source_columns or ())
        self.treatments = Treatments()
        """The treatments of the columns that are known before a read."""
        if source_columns is not None:
            self._check_named(source_columns, ())
            self.treatments = self._resolve(Schema(tuple(inner.columns)), source_columns)
            self._check_not_renamed(source_columns)
        elif cursor and rules.hides(cursor):
            raise self._hidden_cursor_error(cursor)

    def _check_named(self, columns: Collection[str], earlier: Collection[str]) -> None:
        for rule, name in self.rules.unmatched(columns, earlier):
            if rule in ("mask", "exclude_columns") and self.rules.find_hidden(name, self.rules.earlier.hidden):
                raise ConfigError(
                    f"{self.label}: {rule} names {name}, which the source no longer has. If it was renamed, give the "
                    "rule its new name. If not, remove the rule or list the column in optional_columns; "
                    "nothing was loaded."
                )
            close = _did_you_mean(name, columns)
            raise ConfigError(
                f"{self.label}: {rule} names {name}, which is not among its columns.{close} If the source has it "
                "only sometimes, list it in optional_columns; nothing was loaded."
            )

    def _check_not_renamed(self, columns: Collection[str]) -> None:
        """Under ``new_columns="add"``, refuse a new column that may be a hidden one renamed."""
        earlier = self.rules.earlier
        present = {name.lower() for name in columns}
        present |= {name.lower() for name in self.rules.explained}
        vanished = [name for name in earlier.seen if name in earlier.hidden and name.lower() not in present]
        copied = [name for name in self.rules.unsettled(columns) if name not in self.treatments.held]
        if vanished and copied:
            raise RefusedError(
                f"{self.label}: the hidden column {vanished[0]} is gone from the source, and {copied[0]} is new. "
                "If it was renamed, give the new name the same rule. If not, list it in allow_columns; "
                "nothing was loaded."
            )

    def _resolve(self, schema: Schema, columns: Collection[str]) -> Treatments:
        every = self.rules.treatments(columns)
        cursor = self._cursor
        if cursor and cursor in every:
            every[cursor] = self._treatment_of_cursor(cursor, every[cursor], columns)
        self._check_new_names(schema, every, columns)
        read = set(schema.names)
        ruled = {}
        for column, treatment in every.items():
            is_read_or_left_out = column in read or treatment.name is None
            if treatment != Treatment(column) and is_read_or_left_out:
                ruled[column] = treatment
        key = self._fingerprint if any(treatment.mask == "hash" for treatment in ruled.values()) else ""
        known = self._known(columns)
        held = self.rules.held(known)
        seen = [name for name in known if name not in held]
        if self._source_columns is not None:  # a column that ``columns`` leaves out counts as new once it is selected
            seen = [name for name in seen if name in read or name in ruled]
        hashing = self._hashing(schema, ruled) if self._key else None
        return Treatments(ruled, key, tuple(seen), tuple(held), hashing)

    def _treatment_of_cursor(self, cursor: str, treatment: Treatment, columns: Collection[str]) -> Treatment:
        """The cursor cannot be hidden, and a type for all columns skips it."""
        if treatment.hides:
            raise self._hidden_cursor_error(cursor)
        has_own_type = any(cursor in self.rules.find(name, columns) for name in self.rules.types)
        return treatment if has_own_type else replace(treatment, type=None)

    def _check_new_names(self, schema: Schema, every: Mapping[str, Treatment], columns: Collection[str]) -> None:
        """Refuse rules that give two columns one name, or that leave no column."""
        taken: dict[str, str] = {}
        for column in schema.names:
            if (name := every[column].name) is None:
                continue
            other = taken.setdefault(name.lower(), column)
            both_keep_names = name == column and every[other].name == other
            if other != column and not both_keep_names:
                raise ConfigError(
                    f"{self.label}: the columns {other} and {column} would both be named {name}. Rename or exclude "
                    "one of them; nothing was loaded."
                )
        if columns and not taken:
            raise ConfigError(f"{self.label}: exclude_columns leaves no column to load.")

    def _hashing(self, schema: Schema, ruled: dict[str, Treatment]) -> Hashing:
        types = {}
        if self._source_columns is not None:
            hashed = {name for name, treatment in ruled.items() if treatment.mask == "hash"}
            types = {column.name: column.type for column in schema.columns if column.name in hashed}
        return Hashing(self.rules.key_conn_id, types)

    def _known(self, columns: Collection[str]) -> list[str]:
        """All of the source's columns.

        They include fields of earlier loads that these records lack, as those may return.
        """
        if self._source_columns is not None:
            return list(self._source_columns)
        earlier = self.rules.earlier
        return list(dict.fromkeys([*earlier.seen, *earlier.held, *columns]))

    def _hidden_cursor_error(self, name: str) -> ConfigError:
        return ConfigError(
            f"{self.label}: the cursor {name} cannot be masked or excluded, since the watermark is one of its values. "
            "Choose another cursor, or none; nothing was loaded."
        )

    def row_rules(self, schema: Schema, treatments: Treatments | None = None) -> RowRules:
        treatments = treatments or self.treatments
        hides = bool(self.rules.hidden or treatments.held)
        return RowRules(schema, treatments, self._source_columns is not None, hides, self._key)

    def record_rules(self, reading: Reading, treatments: Treatments) -> Reading:
        """Record the rules in the reading. It is changed in place, because the source may still be updating it."""
        reading.rules = treatments if treatments != Treatments() else None
        if cursor := reading.cursor:
            treatment = treatments.of(cursor.name)
            if treatment.hides:
                raise self._hidden_cursor_error(cursor.name)
            if self._source_columns is not None and treatment.type and treatment.type.kind is not cursor.kind:
                raise ConfigError(
                    f"{self.label}: the source orders the cursor {cursor.name} as {cursor.kind}, so types cannot make "
                    f"it {treatment.type}. Cast it in a query; nothing was loaded."
                )
            reading.cursor = replace(cursor, name=treatment.name or "")
        return reading

    def _ruled(self, extraction: Extraction, is_part: bool = False) -> Extraction:
        """Apply the rules to a read. ``is_part`` marks a backfill, whose records may lack some fields."""
        treatments = self.treatments
        names = extraction.schema.names
        chunks = extraction.chunks
        reading = extraction.reading
        if self._source_columns is None:
            if names:
                names += places_in(reading.nested)
                earlier = self.target_facts.rules.columns
                self._check_named([*names, *earlier] if is_part else names, earlier)
            nested = NestedRules(self.rules, self._key, reading.nested, names)
            treatments = nested.recorded(self._resolve(extraction.schema, names))
            chunks = nested.chunks(chunks)
            reading.nested = nested.nested
        rows = self.row_rules(extraction.schema, treatments)
        if deleted := extraction.deleted:
            keys = self.row_rules(deleted.schema, treatments)
            deleted = DeletedKeys(keys.schema, keys.chunks(deleted.chunks))
        return Extraction(rows.schema, rows.chunks(chunks), self.record_rules(reading, treatments), deleted)

    def source_names(self, names: Sequence[str]) -> list[str]:
        theirs = self.treatments.source_names
        return [theirs.get(name, name) for name in names]

    @property
    def target_facts(self) -> TargetFacts:
        return self._target_facts

    @target_facts.setter
    def target_facts(self, given: TargetFacts) -> None:
        theirs = given.rules.source_names | self.treatments.source_names

        def in_source_names(row: Mapping[str, str | None]) -> dict[str, str | None]:
            """A rejected row's values, without those that a rule has changed."""
            values = {theirs.get(name, name): value for name, value in row.items()}
            return {column: value for column, value in values.items() if self.treatments.of(column).keeps_values}

        rejects = {id_: in_source_names(row) for id_, row in given.rejects.items()}
        find_late = given.recheck.find_late
        recheck = replace(
            given.recheck,
            keys=given.recheck.keys and self.source_names(given.recheck.keys),
            find_late=(lambda keys: find_late(self._ruled(keys))) if find_late else None,
        )
        self._target_facts = given
        self.inner.target_facts = replace(
            given,
            loaded={theirs.get(name, name): type_ for name, type_ in given.loaded.items()},
            rejects={id_: row for id_, row in rejects.items() if row},
            recheck=recheck,
        )

    @property
    def definition(self) -> str:
        """Changes when a rule does, so that the source is read again in full.

        ``types`` counts only if a hash depends on it. A new column in the source does not count.
        """
        shape = self._rules_as_written() if self._source_columns is None else self._rules_as_applied()
        return digest(self.inner.definition, shape) if any(shape) else self.inner.definition

    def _rules_as_written(self) -> list[Any]:
        """The rules' part of the ``definition``, for a source whose columns only a read shows."""
        rules = self.rules
        shape: list[Any] = [sorted(rules.exclude_columns), sorted(rules.mask.items()), sorted(rules.rename.items())]
        shape += [rules.naming, self._fingerprint]
        if self._key:
            shape += [sorted(rules.types.items()), rules.default_type]
        return shape

    def _rules_as_applied(self) -> list[Any]:
        """The rules' part of the ``definition``, for a source whose columns are known."""
        chosen_names = set(self.rules.rename.values())
        named = []
        hashed_types = []
        changes_a_name = False
        for column, treatment in sorted(self.treatments.columns.items()):
            if column in self.treatments.held:
                continue
            if treatment.hides or treatment.name in chosen_names:
                named.append((column, treatment.name, treatment.mask))
            if treatment.mask == "hash":
                hashed_types.append((column, treatment.type))
            if treatment.name != column:
                changes_a_name = True
        naming = self.rules.naming if changes_a_name else False
        return [named, naming, self.treatments.key, *hashed_types]

    @property
    def innermost(self) -> Reader:
        return self.inner

    @property
    def origin(self) -> Origin | None:
        return self.inner.origin

    @property
    def source_table(self) -> SourceTable | None:
        return self.inner.source_table

    def may_have_any(self, state: StreamState) -> bool:
        return self.inner.may_have_any(state)

    def has_kept_keys(self, state: StreamState) -> bool:
        return self.inner.has_kept_keys(state)

    def has_loaded_values(self, column: str, position: Position) -> bool:
        return self.inner.has_loaded_values(column, position)

    def recognises(self, other: StreamState) -> bool:
        theirs = other.rules.source_names if other.rules else {}
        first_columns = tuple(theirs.get(name, name) for name in other.schema.first_columns)
        return self.inner.recognises(replace(other, schema=replace(other.schema, first_columns=first_columns)))

    def why_cannot_resume(self, position: Position) -> str | None:
        known = self._known(())
        left_out = self.rules.left_out(known)
        if released := [name for name in self.rules.earlier.held if name in known and name not in left_out]:
            return f"the column {released[0]} is no longer held, and earlier rows lack it"
        return self.inner.why_cannot_resume(position)

    def _has_same_rules(self, recorded: Treatments) -> bool:
        ours = self.treatments
        if (recorded.seen, recorded.held, recorded.hashing) != (ours.seen, ours.held, ours.hashing):
            return False
        return all(recorded.of(column.name) == ours.of(column.name) for column in self.inner.columns)

    def queue_idle_check(self, state: StreamState) -> Deferred[Reading | None]:
        if not self._has_same_rules(state.rules or Treatments()):
            return lambda: None
        if state.schema.columns != {column.name: column.type for column in self.columns}:
            return lambda: None
        source_types = {column.name: column.type for column in self.inner.columns}
        unchanged = self.inner.queue_idle_check(replace(state, schema=replace(state.schema, columns=source_types)))

        def with_rules() -> Reading | None:
            reading = unchanged()
            return self.record_rules(reading, self.treatments) if reading else None

        return with_rules

    def queue_look_ahead(self, position: Position | None) -> Deferred[None]:
        return self.inner.queue_look_ahead(position)

    def wait_for_writers(self) -> None:
        self.inner.wait_for_writers()

    def snapshot(self) -> AbstractContextManager[None]:
        return self.inner.snapshot()

    def has_new_rows(self, position: Position) -> bool:
        return self.inner.has_new_rows(position)

    @property
    def columns(self) -> Sequence[Column]:
        return self.row_rules(Schema(tuple(self.inner.columns))).schema.columns

    def read(self, position: Position) -> Extraction:
        self._latest = self.inner.read(position)
        return self._ruled(self._latest)

    def read_all(self) -> Extraction:
        self._latest = self.inner.read_all()
        return self._ruled(self._latest)

    def read_window(self, window: Window) -> Extraction:
        self._latest = self.inner.read_window(window)
        return self._ruled(self._latest, is_part=True)

    def read_keys(self, keys: Sequence[str]) -> Extraction:
        return self._ruled(self.inner.read_keys(self.source_names(keys)))

    def read_outside(self, keys: Sequence[str]) -> Extraction:
        return self._ruled(self.inner.read_outside(self.source_names(keys)))

    @property
    def scope(self) -> Scope:
        """The filter can be tested on a stored row only if the rules left the values of its columns unchanged."""
        scope = self.inner.scope
        read = {column.name for column in self.inner.columns}
        treatments = [self.treatments.of(name) for name in scope.filtered_by]
        can_ask = read.issuperset(scope.filtered_by) and all(treatment.keeps_values for treatment in treatments)
        return replace(
            scope,
            filtered_by=tuple(treatment.name or "" for treatment in treatments) if can_ask else (),
            filter_columns=tuple(map(self._delivered_as, scope.filter_columns)),
        )

    def _delivered_as(self, column: str) -> str:
        """The column's new name. Empty if it is excluded or redacted, as the target then cannot show changes."""
        treatment = self.treatments.of(column)
        return "" if treatment.mask == "redact" else treatment.name or ""

    def passes_filter(self, rows: pa.RecordBatch, columns: Sequence[Column]) -> list[bool]:
        return self.inner.passes_filter(rows, columns)

    @property
    def key_ranges(self) -> KeyRanges | None:
        ranges = self.inner.key_ranges
        return RuledKeyRanges(ranges, self.treatments) if ranges else None

    def compared_rows(self, loaded: Position | None = None, skipped: Sequence[Span] = ()) -> ComparedRows:
        rows = self.inner.compared_rows(loaded, skipped)
        self.record_rules(rows.reading, self.treatments)
        return RuledComparedRows(rows, self.treatments, self.row_rules)

    def split(self, chunks: Chunks, shards: int) -> list[Shard]:
        return [self._with_bounds(shard, _encrypt) for shard in self.inner.split(self._latest.chunks, shards)]

    def narrow(self, chunks: Chunks, shard: Shard) -> Chunks:
        part = self.inner.narrow(self._latest.chunks, self._with_bounds(shard, _decrypt))
        return self.row_rules(self._latest.schema).chunks(part)

    def _with_bounds(self, shard: Shard, convert: Callable[[Any, Any], Any]) -> Shard:
        """Encrypt or decrypt a shard's bounds if its column is masked, because they are written to staging."""
        if not self.treatments.of(shard.column).mask:
            return shard
        if not self._key:
            raise RefusedError(f"{self.label}: shards are ranges of {shard.column}, which is redacted. Use one shard.")
        from cryptography.fernet import Fernet

        cipher = Fernet(base64.urlsafe_b64encode(hmac.digest(self._key, b"\0shards", "sha256")))
        low = None if shard.low is None else convert(cipher, shard.low)
        high = None if shard.high is None else convert(cipher, shard.high)
        return Shard(shard.column, low, high)


def _did_you_mean(name: str, columns: Collection[str]) -> str:
    """A sentence that suggests a nested field of this name, or else a column of a similar one. It may be empty."""
    nested = [column for column in columns if column.lower().endswith(f".{name.lower()}")]
    alike = nested or difflib.get_close_matches(name, columns, 1)
    return f" Did you mean {alike[0]}?" if alike else ""


def _encrypt(cipher: Any, value: Any) -> Any:
    return cipher.encrypt(json.dumps(tag(value)).encode()).decode()


def _decrypt(cipher: Any, token: Any) -> Any:
    return untag(json.loads(cipher.decrypt(token)))
