"""Tells the migrations that leave a table's rows alone from those that may change rows without logging them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from airflow_incload.core.stream import digest
from airflow_incload.engines.mysql.log.tables import MySQLTable
from airflow_incload.engines.mysql.log.tokens import outermost, outline, tokens_of, unquoted

_OPTION = r"""(COMMENT|AUTO_INCREMENT|ALGORITHM|LOCK|ROW_FORMAT|KEY_BLOCK_SIZE|STATS_\w+)\ (=\ )?\S+
    |ENGINE\ (=\ )?INNODB"""
# Dropping a foreign key is not among these, since it may have cascaded before that.
_LEAVES_ROWS = re.compile(
    rf"""(({_OPTION})\ )+ | FORCE\ | (ENABLE|DISABLE)\ KEYS\ | ADD\ PARTITION\ (IF\ NOT\ EXISTS\ )?\([ ]
    | ADD\ (CONSTRAINT\ (\S+\ )?)?(INDEX|KEY|UNIQUE|FULLTEXT|SPATIAL|CHECK|FOREIGN)\ .*
    | (DROP|RENAME|ALTER)\ (INDEX|KEY)\ .* | ALTER\ (COLUMN\ )?\S+\ (SET|DROP)\ DEFAULT\ .*""",
    re.VERBOSE,
)
_OF_A_COLUMN = re.compile(r"(ADD|MODIFY|CHANGE) (COLUMN )?(IF (NOT )?EXISTS )?")
_FILLS_ROWS = re.compile(r"\b(NOT|AS|SERIAL|AUTO_INCREMENT|KEY|VERSIONING|FOR|PARTITION|DEFAULT(?! NULL )) ")
_HAS_PLACE = re.compile(r"\b(FIRST|AFTER) ")


@dataclass
class Alterations:
    """What some ALTER TABLE statements did to a table's columns. The names are in lower case."""

    added: list[str] = field(default_factory=list)
    """The new columns, which are NULL in the older rows."""
    redefined: list[str] = field(default_factory=list)
    moves_columns: bool = False

    @classmethod
    def of(cls, tokens: Sequence[str]) -> Alterations | None:
        """Parse the tokens after the table's name. None if the statement may change rows in any other way."""
        alterations = cls()
        for is_comma, clause in groupby(outermost(tokens), lambda token: token == ","):
            if not is_comma and not alterations._take(list(clause)):
                return None
        return alterations

    def _take(self, clause: list[str]) -> bool:
        """Record one clause. Returns False if it may change rows in a way that is not recorded."""
        if _LEAVES_ROWS.fullmatch(outline(clause)):
            return True
        head = _OF_A_COLUMN.match(outline(clause))
        if head is None:
            return False
        words = clause[head[0].count(" ") :]
        if len(words) < 2:
            return False
        name = unquoted(words[0]).lower()
        definition = outline(words[1:])
        if head[1] == "ADD":
            self.added.append(name)
            self.moves_columns |= bool(_HAS_PLACE.search(definition))
            may_get_the_time = definition.startswith("TIMESTAMP ") and " NULL " not in definition
            return not (_FILLS_ROWS.search(definition) or may_get_the_time)
        self.redefined.append(name)
        is_renamed = head[1] == "CHANGE" and unquoted(words[1]).lower() != name
        return not (is_renamed or _HAS_PLACE.search(definition))

    def extend(self, later: Alterations) -> None:
        self.added += later.added
        self.redefined += later.redefined

    @property
    def has_one_step_for_each_column(self) -> bool:
        """Whether no column was altered twice.

        Only then do its old and new definitions show what became of its values.
        """
        names = [*self.added, *self.redefined]
        return len(set(names)) == len(names)


class ColumnDefinition(NamedTuple):
    """A column's definition without its default and its comment, as a log position stores it."""

    name: str
    form: str
    """A digest of its type and its attributes, without a length or labels that may grow."""
    size: int
    """The length of a varchar or varbinary, or the number of labels of an enum or set."""
    labels: str
    key_place: int | None


def definitions_of(table: MySQLTable) -> list[ColumnDefinition]:
    return [_definition(table, name, text) for name, text in zip(table.columns, table.column_texts, strict=True)]


def _definition(table: MySQLTable, name: str, text: str) -> ColumnDefinition:
    tokens = tokens_of(text.removesuffix(","))
    size = 0
    labels = _labels(text)
    if tokens[0] in ("varchar", "varbinary"):
        size = int(tokens.pop(2))
    elif labels:
        size = len(labels)
        del tokens[2 : tokens.index(")")]
    if "AS" not in tokens:  # a generated column's expression may contain DEFAULT or COMMENT
        tokens = list(takewhile(lambda token: token not in ("DEFAULT", "COMMENT"), tokens))
    key = [column.name for column in table.key]
    key_place = key.index(name) if name in key else None
    labels_digest = digest(labels, length=12) if labels else ""
    return ColumnDefinition(name, digest(tokens, length=12), size, labels_digest, key_place)


def _labels(text: str) -> list[str]:
    if not text.startswith(("enum(", "set(")):
        return []
    tokens = tokens_of(text)
    return tokens[2 : tokens.index(")") : 2]


def new_columns(recorded: Sequence[Any], table: MySQLTable) -> list[str] | None:
    """The names of the table's new columns, or None if the values of any older column may have changed."""
    now = {definition.name: definition for definition in definitions_of(table)}
    for place, before in enumerate(map(ColumnDefinition._make, recorded)):
        if before.name not in now:
            return None
        after = now.pop(before.name)
        place_now = table.columns.index(before.name)
        labels = _labels(table.column_texts[place_now])[: before.size]
        if (after.form, after.key_place) != (before.form, before.key_place) or after.size < before.size:
            return None
        if labels and digest(labels, length=12) != before.labels:
            return None
        if before.key_place is not None and place_now != place:  # earlier events have the key at its old place
            return None
    if any(definition.key_place is not None for definition in now.values()):
        return None
    return [name.lower() for name in now]
