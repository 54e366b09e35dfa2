"""Applies column rules to the columns that a SQL source has renamed, so that a hidden column stays hidden."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from airflow_incload.core.errors import RefusedError
from airflow_incload.core.naming import is_pattern
from airflow_incload.core.source_table import SourceColumn, SourceTable
from airflow_incload.sources.column_rules.rules import ColumnRules


def following_renames(rules: ColumnRules, table: SourceTable, label: str) -> ColumnRules:
    """The rules for the table's current column names.

    A hidden column that was renamed is held until a rule names it.
    """
    renamed = [column for column in table.columns if column.former_names]
    if not renamed:
        return rules
    seen = list(rules.earlier.seen)
    rename = dict(rules.rename)
    new_names: dict[str, str] = {}
    once_hidden = []
    for column in renamed:
        hidden_name = _hidden_name(rules, column, table)
        if hidden_name and not _is_named(rules, column, table):
            _refuse_if_copied(rules, column, hidden_name, label)
            once_hidden.append(column.name)
            continue
        # A former name that is still masked must not override what the author says of the new one.
        followed = [name for name in table.gone_names(column) if not rules.hides(name)]
        new_names |= dict.fromkeys(followed, column.name)
        if any(name in seen for name in column.former_names):
            seen.append(column.name)
        if stored_name := _stored_name(rules, column, table):
            rename = {old: new for old, new in rename.items() if new != stored_name}
            rename[column.name] = stored_name
    return replace(
        rules,
        rename=rename,
        earlier=replace(rules.earlier, seen=tuple(dict.fromkeys(seen))),
        new_names=new_names,
        once_hidden=once_hidden,
        explained=[name for column in renamed for name in table.gone_names(column)],
    )


def check_selection(rules: ColumnRules, table: SourceTable, columns: Sequence[str], label: str) -> None:
    """Refuse a name in ``columns`` that, after a rename, refers to a column that the last load did not select."""
    earlier = rules.earlier_table
    if not (columns and earlier and table.is_same_table(earlier)):
        return
    unread = {column.id: column.name for column in earlier.columns if column.type is None}
    names = list(columns)
    if rules.cursor:
        names.append(rules.cursor)
    for name in names:
        was = _meant_by(name, rules, earlier)
        now = _meant_by(name, rules, table)
        was_read = was and was.type
        if was_read and now and now.id in unread and not _is_named(rules, now, table):
            raise RefusedError(
                f"{label}: columns left out {unread[now.id]}, which {name} now means. Correct columns or, to copy it, "
                f"list {now.name} in allow_columns; nothing was loaded."
            )


def _meant_by(name: str, rules: ColumnRules, table: SourceTable) -> SourceColumn | None:
    former = {gone: column.name for column in table.columns for gone in table.gone_names(column)}
    return table.by_name.get(replace(rules, new_names=former).source_name(name, table.by_name))


def _stored_name(rules: ColumnRules, column: SourceColumn, table: SourceTable) -> str | None:
    """The name that ``rename`` gives the column under its current or a former name, or else the one that it keeps."""
    for name in (column.name, *table.gone_names(column)):
        for old, new in rules.rename.items():
            if old.lower() == name.lower():
                return new
    return column.kept_name


def _hidden_name(rules: ColumnRules, column: SourceColumn, table: SourceTable) -> str | None:
    """A former name under which the column is or was masked, excluded or held."""
    earlier = rules.earlier
    previous = column.former_names[0]
    if column.name in earlier.held:
        return previous
    was_hidden = previous in earlier.hidden or previous in earlier.held or rules.hides(previous)
    if was_hidden and _is_just_renamed(column, table, rules.earlier_table):
        return previous
    return next((name for name in table.gone_names(column) if rules.hides(name)), None)


def _is_just_renamed(column: SourceColumn, table: SourceTable, earlier: SourceTable | None) -> bool:
    """Whether the column had another name at the last load."""
    if earlier is None:
        return True
    namesake = earlier.by_name.get(column.name)
    if namesake is None:
        return True
    return table.is_same_table(earlier) and namesake.id != column.id


def _is_named(rules: ColumnRules, column: SourceColumn, table: SourceTable) -> bool:
    """Whether a rule hides the column under its current name, or ``allow_columns`` lists exactly that name.

    The cursor's name counts as allowed only if it was not loaded before. Otherwise the author meant the column that
    used to have that name.
    """
    names = rules.allow_columns if column.name in rules.earlier.seen else rules.allowed
    allowed = [name for name in names if not is_pattern(name)]
    return column.name in rules.covered([*rules.hidden, *allowed], table.by_name)


def _refuse_if_copied(rules: ColumnRules, column: SourceColumn, hidden_name: str, label: str) -> None:
    """Refuse a hidden column that took the name of a copied one.

    If it were held, the target's column would go stale.
    """
    if column.name in rules.earlier.seen and column.name not in rules.earlier.hidden:
        raise RefusedError(
            f"{label}: the hidden column {hidden_name} now has the name {column.name}, which is copied as it is. "
            f"Mask {column.name}, exclude it or list it in allow_columns; nothing was loaded."
        )
