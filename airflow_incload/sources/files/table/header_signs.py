"""Signs that a row is a header, a caption or data.

A *value* is a cell such as a number, a date or an email address, and a *word* is any other text. A placeholder such as
``N/A`` is neither.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from airflow_incload.sources.files.table.rows import CURRENCY, Look, Row, holds_values, looks_in

PERIOD = re.compile(r"(19|20)\d\d\b.*")
_CAPTION = re.compile(
    r":$|^# |\b(19|20)\d\d\b|\b(january|february|march|april|june|july|august|september|october|november|december)\b",
    re.IGNORECASE,
)
COMMON_NAME = re.compile(
    r"(\w+[ _])?(id|name|date|time|type|code|number|description|status|category|title|amount|price|quantity|email"
    r"|phone|address|value|notes?|comments?)|city|town|country|region|role|department|product|item|customer|currency",
    re.IGNORECASE,
)
_UNIT = re.compile(
    rf"[(\[][^()\[\]]{{1,20}}[)\]]|{CURRENCY}|%|°[cf]?|[kcm]?m[²³23]?|[km]?g|[km]?wh?|m?[ls]|m/s|km/h|h|min|days|pcs",
    re.IGNORECASE,
)
_LOOKS_WITH_DIGITS = (Look.YEAR, Look.MOMENT, Look.NUMBER, Look.CODE)


def is_units(row: Row, below: Sequence[Row]) -> bool:
    """Whether the row has nothing but units, such as ``kg`` or ``(in thousands)``, above columns of values."""
    words = row.words
    if not words or _value_looks(row):
        return False
    return all(_UNIT.fullmatch(word) and holds_values(below, at) for at, word in words.items())


def is_caption(row: Row) -> bool:
    """Whether the row reads like a title, or like a label and its value, as in ``Account: | 1234``."""
    return len(row.filled) == 1 or has_data(row) or any(map(_CAPTION.search, row.filled.values()))


def is_preamble_line(row: Row) -> bool:
    """Whether the row begins with a label such as ``Account:``, is a ``#`` comment, or fills one of several cells."""
    is_labelled = row.first.endswith(":") or row.first.startswith("# ")
    return is_labelled or (len(row.filled) == 1 and len(row.cells) > 1)


def _value_looks(row: Row) -> dict[int, Look]:
    """What each of the row's values looks like, by column."""
    return {at: look for at, look in row.looks.items() if look not in (Look.WORD, Look.MISSING)}


def has_data(row: Row) -> bool:
    """Whether the row has a value. Years and periods often name columns, so they do not count."""
    return not all(PERIOD.fullmatch(row.filled[at]) for at in _value_looks(row))


def lacks_first_names(header: Row, row: Row) -> bool:
    """Whether the header is blank above the row's first cells. pandas and R write an index in this way."""
    return min(header.filled) > min(row.filled) and max(header.filled) >= max(row.filled)


def words_above_values(row: Row, below: Sequence[Row]) -> list[int]:
    """The columns that have a word in this row and mostly values below it. A word that repeats counts once."""
    return list({word: at for at, word in row.words.items() if holds_values(below, at)}.values())


def common_names(row: Row, below: Sequence[Row]) -> list[int]:
    """The columns in which this row has a common column name, such as ``id``, and no row in ``below`` has one."""

    def is_common(each: Row, at: int) -> bool:
        return bool(COMMON_NAME.fullmatch(each.filled.get(at, "")))

    return [at for at in row.filled if is_common(row, at) and not any(is_common(other, at) for other in below)]


def cell_like_data(row: Row, below: Sequence[Row]) -> str | None:
    """A cell that suggests the row is data, if there is one.

    That is a number or a date in the row's first cell. It may also be a value that looks like those below it, unless
    the row has a word above a column of values.
    """
    if not row.filled or _is_pivot_header(row, below):
        return None
    values = _value_looks(row)
    first_look = values.get(min(row.filled))
    if first_look in _LOOKS_WITH_DIGITS and re.fullmatch(Look.CODE.value, row.first.lower()):
        return row.first
    alike = [row.filled[at] for at, look in values.items() if _is_like_column(look, below, at)]
    if alike and not words_above_values(row, below):
        return alike[0]
    return None


def _is_pivot_header(row: Row, below: Sequence[Row]) -> bool:
    """Whether the row names its columns by periods or by 0, 1, 2 and so on, and has a blank cell over an index."""
    names = list(row.filled.values())
    are_periods = all(map(PERIOD.fullmatch, names))
    are_positions = names == list(map(str, range(len(names))))
    has_index = 0 not in row.filled and all(0 in other.filled for other in below)
    return (are_periods or are_positions) and has_index


def _is_like_column(look: Look, below: Sequence[Row], at: int) -> bool:
    """Whether a value looks like those below it in its column. Without rows below, any value but a year counts."""
    looks = looks_in(below, at)
    if look is Look.YEAR:  # a year often heads a column of amounts, a few of which may look like years
        return looks.count(look) * 2 > len(looks)
    return look in looks or not below
