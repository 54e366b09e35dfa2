"""Gives fields column names that every engine accepts. A name never depends on the order of the records."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import count

from airflow_incload.core.run import log
from airflow_incload.core.stream import digest

_LONGEST = 63
"""The longest name, in bytes. This is PostgreSQL's limit, the lowest of any engine."""
_DIGEST_SUFFIX = len("_0a1b2c")
_RESERVED_PREFIX = "_incload_"
_SYSTEM = re.compile(r"tableoid|[xc](min|max)|ctid|db_(row_id|trx_id|roll_ptr)|fts_doc_id", re.IGNORECASE)
_REFUSED = re.compile(r"[\0\U00010000-\U0010ffff]|\s+$")  # by MySQL


def header_names(file: str, cells: Sequence[str], places: Collection[int]) -> dict[int, str]:
    """Names for the columns at these indexes: ``column_3`` for a blank third one, ``amount_2`` for a repeat."""
    names: dict[int, str] = {}
    taken = set(cells)
    for at in sorted(places):
        cell = cells[at]
        is_first_use = cell and cells.index(cell) == at
        names[at] = cell if is_first_use else _unused_name(cell, at, taken)
        taken.add(names[at])
    if renamed := [f"column {at + 1} is {name}" for at, name in names.items() if name != cells[at]]:
        log.info("%s has blank or repeated names: %s", file, ", ".join(renamed))
    return names


def _unused_name(cell: str, at: int, taken: Collection[str]) -> str:
    if cell:
        candidates = (f"{cell}_{number}" for number in count(2))
    else:
        candidates = (f"column_{at + 1}{'_' * padding}" for padding in count())
    return next(name for name in candidates if name not in taken)


def column_names(
    fields: Iterable[str],
    case_clashes: Collection[str],
    filled: Collection[str],
    known: Iterable[str],
    table: Collection[str],
) -> dict[str, str]:
    """The column name for each field. A name that the stream or its table already has is never replaced.

    :param case_clashes: The names, in lower case, that one record has twice in different letter case. Only those get
        separate columns.
    :param filled: The fields that have a value.
    :param known: The columns of the stream's earlier reads.
    :param table: The columns of the target table.
    """
    known_names = {name.lower(): name for name in known}
    kept = {*known, *(name for name in table if name.lower() not in known_names)}
    in_use = {name.lower() for name in kept if not name.startswith(_RESERVED_PREFIX)}
    names = dict.fromkeys(fields, "")
    groups = defaultdict(list)
    for field in names:
        own = _with_digest(field, "case")
        names[field] = own if own in kept else _valid_name(field, in_use)
        groups[names[field].lower()].append(field)

    def collide(field: str, other: str) -> bool:
        if field.lower() == other.lower():
            return field.lower() in case_clashes
        return field in filled and other in filled

    for folded, group in groups.items():
        first = max(group, key=lambda field: (field in kept, field))
        shared = names[first] if names[first] in kept else known_names.get(folded, names[first])
        for field in group:
            if field == first:
                names[field] = shared
            elif field in kept:
                names[field] = field
            elif collide(field, first):
                names[field] = _with_digest(field, "case")
            else:
                names[field] = shared
    if renamed := [f"{field!r} is {name}" for field, name in names.items() if name.lower() != field.lower()]:
        log.info("Some fields were renamed, because not every database accepts their names: %s", ", ".join(renamed))
    return names


def is_made_from(column: str, field: str) -> bool:
    """Whether ``column_names`` may give that column to the field, in any of its spellings."""
    if column.lower() in (field.lower(), _valid_name(field, ()).lower()):
        return True
    start = column[:-_DIGEST_SUFFIX]
    return start.lower() == field.lower() and column == _with_digest(start, "case")


def _valid_name(name: str, in_use: Collection[str]) -> str:
    if name.lower() in in_use:
        return name
    if _SYSTEM.fullmatch(name):
        return f"{name}_"
    is_unfit = (
        not name or len(name.encode()) > _LONGEST or _REFUSED.search(name) or name.lower().startswith(_RESERVED_PREFIX)
    )
    return _with_digest(name, None) if is_unfit else name


def _with_digest(name: str, case: str | None) -> str:
    """The start of the name, followed by a digest of the whole name."""
    start = _REFUSED.sub("", name).lstrip("_").encode()[: _LONGEST - _DIGEST_SUFFIX].decode(errors="ignore")
    return f"{start or 'column'}_{digest(name if case else name.lower(), case, length=6)}"
