"""Compares a batch's column rules with those that the table's rows were loaded with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from airflow_incload.core.batch import Header
from airflow_incload.core.errors import RefusedError
from airflow_incload.core.modes import Mode
from airflow_incload.core.schema import Kind, Schema, TableName
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.treatments import Treatment, Treatments
from airflow_incload.engines import statements
from airflow_incload.engines.database import Database
from airflow_incload.ledger.edits import saved_edits
from airflow_incload.ledger.ledger import Ledger

_NONE = Treatments()
_REKEYED = "the mask key has changed, so new hashes would not match the stored ones"


def keys_in(header: Header, keys: Sequence[str]) -> list[str]:
    """Translate keys to the batch's column names. An author may have given them by the source's names."""
    rules = header.reading.rules or _NONE
    names = {column.lower(): _stored(each, header.reading.renamed) for column, each in rules.columns.items()}
    return [name if header.schema.find(name) else names.get(name.lower()) or name for name in keys]


def _stored(treatment: Treatment, renamed: Mapping[str, str]) -> str:
    """The column's name after the rules and after the transform's renames. Empty if it is excluded."""
    return next((new for new, old in renamed.items() if old == treatment.name), treatment.name or "")


@dataclass(frozen=True)
class _Change:
    """One source column under the old rules and the new. ``old_name`` and ``new_name`` are names in the table."""

    column: str
    old: Treatment
    new: Treatment
    old_name: str
    """Empty if the stream has not loaded it."""
    new_name: str

    @property
    def keeps_name(self) -> bool:
        return self.old_name.lower() == self.new_name.lower()

    @property
    def keeps_mask(self) -> bool:
        return self.new.masks_like(self.old)


@dataclass(frozen=True)
class _Finding:
    """A column of the table that cannot stay as it is."""

    name: str
    reason: str
    new_name: str | None = None
    """Set if its values are still right, and the column only needs this new name."""


@dataclass(frozen=True)
class RuleCheck:
    ledger: Ledger
    table: TableName
    existing: Schema | None
    header: Header
    mode: Mode

    @property
    def db(self) -> Database:
        return self.ledger.db

    @property
    def rules(self) -> Treatments:
        """The batch's rules."""
        return self.header.reading.rules or _NONE

    def applies(self, states: Sequence[StreamState]) -> bool:
        has_rules = self.header.reading.rules or any(state.rules for state in states)
        return bool(has_rules and self.header.schema.columns and not self.header.replays)

    def check(self, own: StreamState | None, others: Sequence[StreamState]) -> None:
        """Refuse the load if the table holds values that the new rules would not have produced.

        :param own: The last state of this stream, or of an earlier stream from the same source.
        """
        changes = self._changes(own)
        self._check_edits(changes)
        findings = (self._finding(change, own, others) for change in changes)
        found = [finding for finding in findings if finding]
        found += self._inside_json(own)
        if found:
            reasons = "; ".join(dict.fromkeys(each.reason for each in found))
            remedy = self._remedy(found, own)
            advice = f"Put the old key back, or {remedy}" if _REKEYED in reasons else f"To go on, {remedy}"
            raise RefusedError(
                f"{self.table.name}: {reasons}. {advice}. The next run then reads the whole source again; "
                "nothing was loaded."
            )

    def _inside_json(self, own: StreamState | None) -> list[_Finding]:
        """The JSON columns in which a new rule hides a field, and which hold values from before that rule."""
        if own is None or own.definition == self.header.definition or self.mode.replaces_table:
            return []
        was = own.rules or _NONE
        found = {}
        for field in self.header.reading.nested.hidden:
            is_new = was.inner.get(field.rule) != self.rules.inner.get(field.rule) and field.path not in was.held
            name = _stored(was.of(field.column), own.schema.renamed)
            if is_new and not field.table and self._has_values(name):
                reason = f"{field.path} is hidden in a new way, and {self.table.name}.{name} holds its earlier values"
                found[name] = _Finding(name, reason)
        return list(found.values())

    def _check_edits(self, changes: Sequence[_Change]) -> None:
        """Refuse a changed rule for a column that edits depend on. They store its name and values."""
        changed = {
            change.old_name.lower()
            for change in changes
            if change.old_name and not (change.keeps_name and change.keeps_mask)
        }
        if not (changed and self.existing):
            return
        for edit in saved_edits(self.ledger):
            for name in (edit.column, *edit.key):
                if name.lower() in changed:
                    raise RefusedError(
                        f"{self.table.name}: the rule for {name} has changed, and edited cells depend on that column. "
                        "Revert them first; nothing was loaded."
                    )

    def carried_over(self, state: StreamState) -> StreamState:
        """The state with this batch's column names.

        Columns that must be refilled are removed from ``first_columns``.
        """
        changes = self._changes(state)
        was = state.rules or _NONE
        now = self.rules
        moved = {each.old_name: each.new_name for each in changes if each.old_name and each.new_name}
        remasked = {each.old_name for each in changes if not each.keeps_mask}
        rehashed = {each.old_name for each in changes if each.new.mask == "hash" and was.key != now.key}
        lost = {old for old, new in moved.items() if old != new and not (self.existing and self.existing.find(new))}
        to_refill = remasked | rehashed | lost
        met = {each.column.lower() for each in changes}
        met |= {name.lower() for name in was.held}
        columns = {column: each for column, each in was.columns.items() if column.lower() not in met} | now.columns
        saved = state.schema
        schema = replace(
            saved,
            columns={moved.get(name, name): type_ for name, type_ in saved.columns.items() if name not in remasked},
            first_columns=tuple(moved.get(name, name) for name in saved.first_columns if name not in to_refill),
            keys=tuple(moved.get(name, name) for name in saved.keys),
            cursor=saved.cursor and moved.get(saved.cursor, saved.cursor),
        )
        rules = None
        if columns or now.seen or now.inner:
            rules = replace(now, columns=columns, key=now.key or was.key)
        computed = tuple(moved.get(name, name) for name in state.computed)
        return replace(state, rules=rules, schema=schema, computed=computed)

    def _changes(self, state: StreamState | None) -> list[_Change]:
        renamed = self.header.reading.renamed
        now = self.rules
        was = (state and state.rules) or _NONE
        ruled = now.source_names
        names = (renamed.get(each, each) for each in self.header.schema.names)
        plain = [name for name in names if name not in ruled]
        earlier = {column.lower(): each for column, each in was.columns.items()}
        taken = was.source_names
        loaded = {name.lower(): name for name in state.schema.columns} if state else {}
        changes = []
        for column in (*plain, *now.columns):
            old = was.columns.get(column) or earlier.get(column.lower())
            old = old or Treatment(None if column in taken else column)
            old_name = _stored(old, state.schema.renamed) if state else ""
            was_masked = column in was.columns and old.mask
            if not was_masked:
                old_name = loaded.get(old_name.lower(), "")
            new = now.of(column)
            changes.append(_Change(column, old, new, old_name, _stored(new, renamed)))
        return changes

    def _finding(self, change: _Change, own: StreamState | None, others: Sequence[StreamState]) -> _Finding | None:
        old = change.old
        key = own.rules.key if own and own.rules else ""
        if not change.old_name:
            old, key = _as_masked_by(others, change.new_name) or (old, key)
        if change.keeps_name or not self._has_values(change.old_name):
            reason = self._mismatch(change, old, key)
            return _Finding(change.new_name, reason) if reason and self._has_values(change.new_name) else None
        place = f"{self.table.name}.{change.old_name}"
        if not change.new_name:
            return _Finding(change.old_name, f"{change.column} is excluded now, and {place} still holds its values")
        is_free = self.existing is None or not self.existing.find(change.new_name)
        keeps = is_free and change.new.masks_like(old) and not self._mismatch(change, old, key)
        reason = f"{change.column} is named {change.new_name} now, but its earlier values are in {place}"
        return _Finding(change.old_name, reason, change.new_name if keeps else None)

    def _mismatch(self, change: _Change, old: Treatment, key: str) -> str | None:
        """Why the column's stored values, if it has any, cannot stay beside the new ones."""
        new = change.new
        place = f"{self.table.name}.{change.new_name}"
        if new.masks_like(old):
            return _REKEYED if new.mask == "hash" and key != self.rules.key else None
        stored = self.existing.find(change.new_name) if self.existing else None
        if self.mode.replaces_table and stored and stored.type.kind is Kind.TEXT:
            return None  # every row is rewritten
        if not old.mask:
            contents = "unmasked values"
        elif new.mask:
            contents = "values that were masked differently"
        else:
            contents = "values that were masked before"
        return f"{change.column} is {'masked' if new.mask else 'not masked'} now, and {place} holds {contents}"

    def _has_values(self, name: str) -> bool:
        if not (name and self.existing and (column := self.existing.find(name))):
            return False
        table = statements.table(self.table, [column.name])
        return self.db.sql.exists(table, table.c[column.name].is_not(None))

    def _remedy(self, found: Sequence[_Finding], own: StreamState | None) -> str:
        if self.db.can.is_folder:
            return "delete the table's folder"
        quote = self.db.dialect.quote
        table = ".".join(map(quote, filter(None, [self.table.schema, self.table.name])))
        load_keys = own.schema.keys if own and self.mode.needs_keys else ()
        keys = [*(self.existing.key if self.existing else ()), *load_keys]
        is_in_key = any(each.name.lower() in map(str.lower, keys) for each in found if not each.new_name)
        if not self.db.can.runs_sql:
            return "drop the table" if is_in_key else _in_words(found)
        if is_in_key:
            return f"run DROP TABLE {table}"
        drops = [f"DROP COLUMN {quote(each.name)}" for each in found if not each.new_name]
        renames = [f"RENAME COLUMN {quote(each.name)} TO {quote(each.new_name)}" for each in found if each.new_name]
        return "run " + "; ".join(f"ALTER TABLE {table} {action}" for action in (*drops, *renames))


def _in_words(found: Sequence[_Finding]) -> str:
    """Describe the changes in words, for a warehouse whose SQL dialect this module cannot write."""
    drops = [f"drop the column {each.name}" for each in found if not each.new_name]
    renames = [f"rename the column {each.name} to {each.new_name}" for each in found if each.new_name]
    return " and ".join([*drops, *renames])


def _as_masked_by(states: Sequence[StreamState], name: str) -> tuple[Treatment, str] | None:
    """How another stream has masked that column of the table, and with which key."""
    for state in states:
        if state.rules:
            for each in state.rules.columns.values():
                if each.mask and _stored(each, state.schema.renamed).lower() == name.lower():
                    return each, state.rules.key
    return None
