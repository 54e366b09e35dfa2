"""Gives a table its source's new key. The new key's columns are filled first, matching rows by the old key."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.errors import RefusedError
from airflow_incload.core.schema import Column
from airflow_incload.engines.statements import Expr
from airflow_incload.ledger.edits import forget_edits, saved_edits, write_edits
from airflow_incload.write.edits import StagedCells
from airflow_incload.write.migrations.rows import RESYNC, TableRows


def change_key(rows: TableRows) -> None:
    pending = rows.pending
    batch = rows.pending.header.schema
    _refuse_redacted(rows)
    _refuse_edited(rows)
    for name in pending.new_keys:
        rows.add(batch.get(name, "The key"), len(pending.new_keys))
    old = [name for name in pending.old_keys if rows.schema.find(name)]
    new = [rows.column(name).name for name in pending.new_keys]
    has_old_key = old == pending.old_keys and all(map(batch.find, old)) and pending.replaced.isdisjoint(old)
    if has_old_key:
        _remove_unmatchable(rows, old, new, is_read_again=_fill(rows, old, new), is_doubtful=sa.false())
    else:
        _remove_unmatchable(rows, old, new, is_read_again=sa.false(), is_doubtful=_is_unconfirmed(rows, new))
    _move_edits(rows, old, new)
    key = [_as_key(rows, name, len(new)) for name in new]
    former = [replace(rows.column(name), nullable=True) for name in old if name not in new]
    rows.db.catalog.change_key(rows.table, key, former, is_primary=bool(rows.schema.key))
    rows.refresh()


def follow_new_values(rows: TableRows) -> None:
    """Handle a migration that changed the key's values, so that no stored row can be matched.

    The load is refused, unless it is a resync, which removes the stored rows.
    """
    pending = rows.pending
    if not _has_new_values(rows):
        return
    if not pending.is_resync:
        outcome = "end its versions" if pending.options.mode.keeps_history else "remove its rows and their edits"
        raise RefusedError(
            f"{rows.name}: the source has given its rows new values of {', '.join(pending.altered_keys)}, so the "
            f"table would have them twice. To {outcome}, and load the source's rows anew, {RESYNC}. Save any rows "
            "that only the table has first; nothing was loaded."
        )
    rows.remove(pending.old_keys)


def _has_new_values(rows: TableRows) -> bool:
    """Whether the stored rows now have other keys in the source.

    Rows are recognised by their cursor, if they have one.
    """
    keys = rows.pending.old_keys
    cursor = rows.pending.unchanged_cursor

    def is_in_source(*names: str) -> Expr:
        compare = rows.comparer(names)
        return rows.is_in(compare, rows.stage(compare).table)

    def has_row(condition: Expr) -> bool:
        return rows.db.sql.exists(rows.table, *rows.live, condition)

    has_its_key = is_in_source(*keys)
    if not (rows.chunks.rows and has_row(~has_its_key)):
        return False
    if cursor is None:
        return not has_row(has_its_key)
    return not has_row(is_in_source(*keys, cursor)) and has_row(is_in_source(cursor))


def _refuse_redacted(rows: TableRows) -> None:
    rules = rows.pending.header.reading.rules
    if rules is None:
        return
    for each in rules.columns.values():
        if each.mask == "redact" and each.name in rows.pending.new_keys:
            raise RefusedError(
                f"{rows.name}: the source's new key has the column {each.name}, which is redacted. Mask it with hash; "
                "nothing was loaded."
            )


def _refuse_edited(rows: TableRows) -> None:
    edits = [edit for edit in saved_edits(rows.ledger) if edit.column in rows.pending.new_keys]
    if edits:
        raise RefusedError(
            f"{rows.name}: the source's new key has the column {edits[0].column}, which has edited cells. Revert "
            "those edits; nothing was loaded."
        )


def _fill(rows: TableRows, old: Sequence[str], new: Sequence[str]) -> Expr:
    """Fill the new key's columns. Returns the condition for the rows whose old key the source still has."""
    compare = rows.comparer(old, new)
    staged = rows.stage(compare)
    # Under a wider key, another value means another row. A version in a history has the values of its own time.
    keeps_values = set(old) < set(new) or rows.pending.options.mode.keeps_history
    for name in new:
        if name in old:
            continue
        is_unknown = [rows.table.c[name].is_(None)] if keeps_values else []
        rows.fill(compare, staged, [name], *is_unknown)
    return rows.is_in(compare, staged.table)


def _is_unconfirmed(rows: TableRows, new: Sequence[str]) -> Expr:
    """The condition for stored rows whose new key cannot be trusted, when the old key is gone.

    A stored value is trusted only if the source has it in the same column.
    """
    if not rows.pending.replaced.isdisjoint(new):
        return sa.true()
    compare = rows.comparer(new)
    return ~rows.is_in(compare, rows.stage(compare).table)


def _remove_unmatchable(
    rows: TableRows, old: Sequence[str], new: Sequence[str], is_read_again: Expr, is_doubtful: Expr
) -> None:
    """Remove the rows whose new key is unconfirmed, NULL or repeated. If that could lose data, only a resync may."""
    pending = rows.pending
    mode = rows.pending.options.mode
    is_unmatchable: Expr = sa.or_(is_doubtful, *(rows.table.c[name].is_(None) for name in new))
    if not mode.keeps_duplicates:
        is_unmatchable |= _is_repeated(rows, new)
    count = rows.count(*rows.live, is_unmatchable)
    if not count:
        return
    edits = rows.edits(old)
    has_edits = bool(edits.saved and edits.of_rows(is_unmatchable))
    is_exact_copy = rows.follows_deletes and rows.is_plausible_loss()
    loses_nothing = is_exact_copy or (mode.updates_in_place and not rows.count(is_unmatchable, ~is_read_again))
    if not pending.is_resync and (has_edits or not loses_nothing):
        outcome = "end those versions" if mode.keeps_history else "remove those rows and their edits"
        raise RefusedError(
            f"{rows.name}: the source's key is now {', '.join(new)}, and {count:,} of the table's rows cannot be "
            f"matched by it. To {outcome}, and load the source's rows anew, {RESYNC}. Save any rows that only "
            "the table has first; nothing was loaded."
        )
    rows.remove(old, is_unmatchable)


def _is_repeated(rows: TableRows, keys: Sequence[str]) -> Expr:
    compare = rows.comparer(keys)
    values = compare.values(rows.table)
    exact = [rows.db.dialect.grouped(rows.table.c[name], rows.column(name).type) for name in keys]
    repeats = sa.select(*values).where(*rows.live).group_by(*values, *exact).having(sa.func.count() > 1)
    repeated = compare.derive(repeats)
    if not repeated.count:
        return sa.false()
    rows.db.catalog.add_index(repeated.table, keys)
    return rows.is_in(compare, repeated.table)


def _move_edits(rows: TableRows, old: Sequence[str], new: Sequence[str]) -> None:
    edits = rows.edits(old)
    saved = [(key, edit) for by_key in edits.saved.values() for key, edit in by_key.items()]
    if not saved:
        return
    values = {}
    for name in new:
        if name in old:
            values[name] = {key: key[old.index(name)] for key, _ in saved}
        else:
            cells = StagedCells(edits, replace(rows.column(name), nullable=True), {key: None for key, _ in saved})
            values[name] = dict(cells.found_in(rows.table))
    forget_edits(rows.ledger, [edit for _, edit in saved])
    moved = []
    for key, edit in saved:
        new_key = {name: value for name in new if (value := values[name].get(key)) is not None}
        if len(new_key) == len(new):
            moved.append(replace(edit, key=new_key))
    write_edits(rows.ledger, moved)


def _as_key(rows: TableRows, name: str, width: int) -> Column:
    """The column with a type that the engine can index."""
    column = rows.column(name)
    incoming = rows.pending.header.schema.get(name, "The key")
    indexable = rows.pending.store_type(incoming, width)
    type_ = column.type if indexable == rows.pending.store_type(incoming) else indexable
    return replace(column, type=type_, nullable=column.nullable and not rows.schema.key)
