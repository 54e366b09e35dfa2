"""The labels that mark totals, balances and remarks. Data may contain the same words, so a label alone is no proof."""

from __future__ import annotations

import re

from airflow_incload.sources.files.table.rows import Row

_SUMS = (
    "total|totals|totale|totaal|totalt|totaux|sum|summe|summa|suma|soma|somme|gesamt|gesamtsumme|gesamtbetrag"
    "|gesamtergebnis|insgesamt|razem|celkem|yhteensä|toplam|összesen|итого|всего|合計|合计|总计|합계"
)
_SURE_SUMS = r"sub.?totals?|sous.total|zwischensumme|subtotaal|eindtotaal|grand.?total|小計|小计"
ANY_SUM = f"(?i){_SUMS}|{_SURE_SUMS}"
ANY_SUM_AS_WORD = rf"(?i)(^|[^a-z])({_SUMS}|{_SURE_SUMS})($|[^a-z])"
ANY_BALANCE_OR_MEAN = "(?i)balance|saldo|solde|kontostand|average|avg|mean"

_SURE_TOTAL = re.compile(rf".*\b({_SURE_SUMS})\b.*", re.IGNORECASE)
_TOTAL = re.compile(rf"\W*(overall\W?)?({_SUMS}|{_SURE_SUMS})( g[eé]n[eé]rale?| geral)?\W*", re.IGNORECASE)
_SOME_TOTAL = re.compile(rf"\W*({_SUMS}|{_SURE_SUMS})\b.*|.*\b({_SUMS}|{_SURE_SUMS})\W*", re.IGNORECASE)
_BALANCE = re.compile(
    r"((opening|closing|beginning|starting|ending|final|account|available|current) balance"
    r"|\w*saldo|solde|kontostand)\b.*|balance( (as|at|on|brought|carried)\b.*|\W*)",
    re.IGNORECASE,
)
_REMARK = re.compile(
    r"((\w+ )?(generated|exported|printed|created|downloaded|updated|prepared)\b|(sources?|notes?) ?:|page \d"
    r"|\W*end of\b|(trailer|trl|eof)$|(row|record) ?count|number of (rows|records)|\(?\d+ (rows?|records?)\b"
    r"|copyright|confidential|disclaimer|©|\*+ |# \D|[-=_*]{3}|.*:$)(?s:.*)",
    re.IGNORECASE,
)
_STATISTIC = re.compile(r"(average|avg|mean|median|count|min(imum)?|max(imum)?|all|overall|end):?", re.IGNORECASE)
_MEAN = re.compile(r"(average|avg|mean):?", re.IGNORECASE)
_TRAILER = re.compile(r"t|tr|trl|z|9+|footer", re.IGNORECASE)
_LONGEST = 200


def _has(pattern: re.Pattern[str], row: Row) -> bool:
    return any(pattern.fullmatch(text) for text in row.filled.values() if len(text) <= _LONGEST)


def _begins_with(pattern: re.Pattern[str], row: Row) -> bool:
    return bool(pattern.fullmatch(row.first[:_LONGEST]))


def names_a_total(row: Row) -> bool:
    """Whether a cell begins or ends with a word for a total. ``Total sales`` does, but so does ``Total Recall``."""
    return _has(_SOME_TOTAL, row)


def names_only_a_total(row: Row) -> bool:
    """Whether a cell has a label that can only mean a total, such as ``Subtotal`` or ``Grand total``."""
    return _has(_SURE_TOTAL, row)


def total_word(row: Row) -> tuple[int, str] | None:
    """The column and the text of a cell that says ``Total`` and no more."""
    for at, text in row.filled.items():
        if _TOTAL.fullmatch(text[:_LONGEST]):
            return at, text
    return None


def begins_as_total(row: Row) -> bool:
    """Whether the row's first cell says ``Total`` and no more."""
    return _begins_with(_TOTAL, row)


def names_a_balance(row: Row) -> bool:
    return _has(_BALANCE, row)


def begins_as_remark(row: Row) -> bool:
    return _begins_with(_REMARK, row)


def begins_as_statistic(row: Row) -> bool:
    return _begins_with(_STATISTIC, row)


def begins_as_mean(row: Row) -> bool:
    return _begins_with(_MEAN, row)


def begins_as_trailer(row: Row) -> bool:
    """Whether the first cell is the record type of a trailer, such as ``T`` or ``99``."""
    return _begins_with(_TRAILER, row)


def is_labelled(row: Row) -> bool:
    """Whether the row begins as totals, balances and remarks do."""
    return any(_begins_with(pattern, row) for pattern in (_SOME_TOTAL, _BALANCE, _REMARK))


def begins_as_footer(row: Row) -> bool:
    """Whether the row begins as totals, balances and remarks do, or with a word such as ``Average``."""
    return is_labelled(row) or begins_as_statistic(row)
