"""Parses numbers in the formats that files use, such as ``1.234,50`` and ``(2.50)``."""

from __future__ import annotations

from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.schema import BIGINT, ColumnType, Kind
from airflow_incload.core.values import each, misfits
from airflow_incload.sources.inference.rules import Conventions

_MOST_DIGITS = 38
_LEAST_WHOLE_DIGITS = 10
"""Room to grow, so that a column is seldom widened."""

# A zero or a plus sign in front marks a code or a telephone number, which is text. An amount has two decimals.
PLAIN = {".": r"^(0|-?[1-9]\d*|-?(0|[1-9]\d*)\.\d+)$", ",": r"^(0|-?[1-9]\d*)$"}
AS_TYPED = r"^-?\d+\.(\d?|\d{3,})0$|[eE]"
"""Text that a spreadsheet would have shown differently if it were a number: 1.10 as 1.1, or 1e5 as 100000."""
NO_LIST = r"\d[^\d,]\d{3},\d|,\d{3}\.\d|,0\d$|^[-+(].*,\d\d?\)?$"
"""Numbers with a comma that cannot be mistaken for a list, unlike 2,2."""
_VERSION = r"^\d{1,3}\.(0|[1-9]\d?)$"
_MINUS = "\N{MINUS SIGN}"


def _pattern(point: str, thousands: str) -> str:
    fraction = rf"[{point}]\d+"
    gaps = "'\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
    # Without a fraction, 555 123 456 may be a telephone number and 192.168.100.200 an address.
    groups = rf"([{gaps}{thousands}]\d{{3}}){{1,{2 if thousands == '.' else 9}}}"
    whole = rf"0|[1-9]\d*|[1-9]\d{{0,2}}{groups}"
    fractional = rf"(0|[1-9]\d*|[1-9]\d{{0,2}}([ {gaps}{thousands}]\d{{3}})+)?{fraction}"
    # 12E345 is more often a product's code.
    scientific = rf"\d({fraction})?[eE][+-]\d{{1,3}}|\d{fraction}[eE]\d{{1,3}}|\de\d{{1,2}}"
    credit = rf"\+({whole})[{point}]\d\d"
    return rf"^([-{_MINUS}]?({whole}|{fractional}|{scientific})|{credit}|\({fractional}\)|{fractional}-)$"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def normalise(values: pa.Array, point: str, _: Conventions) -> pa.Array:
    """Plain digits with a decimal point, and NULL for text that is not a number."""
    numbers = pc.if_else(pc.match_substring_regex(values, _PATTERNS[point]), values, None)
    numbers = pc.replace_substring_regex(numbers, rf"^[({_MINUS}](.*)|^(.*)-$", r"-\1\2")
    numbers = pc.utf8_ltrim(numbers, "+")
    numbers = pc.replace_substring(pc.replace_substring_regex(numbers, rf"[^\deE+{point}-]", ""), point, ".")
    return _written_out(numbers, pc.match_substring_regex(numbers, r"[eE]|^-?\.|^-0$"))


def beyond_shapes(values: pa.Array, shapes: pa.Array) -> pa.Array:
    """The values whose digits need a check: a leading zero may mark a code, and 19 digits may overflow 64 bits."""
    if pc.match_substring_regex(shapes, r"^-?1{19}$").true_count:
        return values
    return values.filter(pc.or_(pc.starts_with(values, "0"), pc.starts_with(values, "-0")))


class Versions:
    """Detects a column of version numbers, in which 1.1 and 1.10 are different values."""

    def __init__(self) -> None:
        self._seen: set[str] | None = set()

    def see(self, values: pa.Array, shapes: pa.Array) -> None:
        if self._seen is not None and pc.match_substring(shapes, ".").true_count:
            distinct = values.unique()
            pointed = distinct.filter(pc.match_substring(distinct, "."))
            is_other = pc.match_substring_regex(pointed, _VERSION).false_count
            self._seen = None if is_other else self._seen.union(pointed.to_pylist())

    @property
    def twin(self) -> str | None:
        seen = self._seen or set()
        return min((value for value in seen if f"{value}0" in seen), default=None)


def measure(numbers: pa.Array) -> set[ColumnType]:
    """The type that holds these plain numbers exactly, if there are any. That is never a float."""
    if numbers.null_count == len(numbers):
        return set()
    lengths = pc.binary_length(numbers)
    points = pc.find_substring(numbers, ".")
    is_whole = pc.less(points, 0)
    if not is_whole.false_count:
        longest = pc.max(lengths).as_py()
        if longest < 10:  # a short integer is reported as 32 bits, so that it widens no column of decimals
            return {ColumnType(Kind.INTEGER, 32)}
        if longest < 19 or _fit_64_bits(numbers):
            return {BIGINT}
    scale = pc.max(pc.if_else(is_whole, 0, pc.subtract(lengths, pc.add(points, 1)))).as_py()
    whole_digits = pc.max(pc.if_else(is_whole, lengths, points)).as_py()
    return {decimal(max(whole_digits, _LEAST_WHOLE_DIGITS), scale)}


def measure_stated(text: pa.Array, floats: bool) -> tuple[set[ColumnType], bool]:
    """Like ``measure``, for typed numbers. Also returns whether ``floats`` is true and every number fits a float."""
    text = text.filter(pc.match_substring_regex(text, r"^-?[\d.]+([eE][+-]?\d+)?$"))
    if pc.match_substring_regex(text, r"[eE][+-]?\d{4}").true_count:
        return {ColumnType(Kind.DECIMAL)}, False
    scientific = pc.match_substring(text, "e", ignore_case=True)
    if floats:
        long = text.filter(pc.or_(scientific, pc.greater(pc.binary_length(text), 15))).unique()
        floats = all(Decimal(repr(float(number))) == Decimal(number) for number in long.to_pylist())
    return measure(_written_out(text, scientific)), floats


def whole(text: pa.Array) -> pa.Array:
    """Rewrite whole numbers such as 7.0 and 1e3 as integers."""
    text = _written_out(text, pc.match_substring_regex(text, r"^(-0|-?\d+(\.\d+)?[eE][+-]?\d\d?)$"))
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")


def _written_out(numbers: pa.Array, where: pa.Array) -> pa.Array:
    """Write out the numbers in plain digits in the rows for which ``where`` is true."""
    where = where.fill_null(False)
    if not where.true_count:
        return numbers
    return pc.replace_with_mask(numbers, where, each(numbers.filter(where), _in_plain_digits, pa.string()))


def _in_plain_digits(text: str) -> str:
    number = Decimal(text)
    if not number:
        number = abs(number)  # -0 is 0
    return format(number, "f")


def decimal(whole_digits: int, scale: int) -> ColumnType:
    if whole_digits + scale > _MOST_DIGITS:
        return ColumnType(Kind.DECIMAL)
    return ColumnType(Kind.DECIMAL, whole_digits + scale, scale)


def _fit_64_bits(numbers: pa.Array) -> bool:
    try:
        numbers.cast(pa.int64())
    except misfits():
        return False
    return True
