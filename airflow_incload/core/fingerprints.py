"""64-bit fingerprints of rows, and the pages that store them."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from typing import Any

from airflow_incload.core.facts import FingerprintPage
from airflow_incload.core.lazy import np, pa, pc
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import MOMENTS, NUMBERS, TIMESTAMP, Column, ColumnType, Kind
from airflow_incload.core.stored import in_utc
from airflow_incload.core.values import array_to_text, convert_or_null, each, is_text

INLINE = 1500
"""The most fingerprints in a page that is stored inside a stream's state. Two such pages fit in a Variable."""
_EPOCH = in_utc(datetime(1970, 1, 1))

FetchPage = Callable[[str], str]


def fingerprints(chunk: pa.RecordBatch, columns: Sequence[Column]) -> np.ndarray:
    """Fingerprint each row.

    NULLs are left out, so a record's fingerprint does not depend on its batch's other fields.
    """
    cells = [
        pc.binary_replace_slice(_canonical(chunk[column.name], column.type), 0, 0, f"\x1e{column.name.lower()}\x1f")
        for column in sorted(columns, key=lambda column: column.name.lower())
    ]
    rows = pc.binary_join_element_wise(*cells, "", null_handling="replace").cast(pa.binary()).to_pylist()
    return np.frombuffer(b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in rows), "<u8")


def _canonical(array: pa.Array, type_: ColumnType) -> pa.Array:
    """Give equal values the same text, whether they came typed or as text, and whatever their trailing zeros."""
    if type_.kind in MOMENTS:
        text = pc.coalesce(_moments(array, type_).cast(pa.string()), array_to_text(array))
    elif is_text(array) and type_.kind in (Kind.FLOAT, Kind.TIME, Kind.BOOLEAN):
        text = pc.coalesce(array_to_text(convert_or_null(array, type_)), array)
    else:
        text = array_to_text(array)
    has_fraction = type_.kind in MOMENTS or type_.kind in (Kind.DECIMAL, Kind.TIME)
    return pc.replace_substring_regex(text, r"\.0*$|(\.\d*[1-9])0+$", r"\1") if has_fraction else text


def _moments(array: pa.Array, type_: ColumnType) -> pa.Array:
    if is_text(array):
        return convert_or_null(array, replace(TIMESTAMP, scale=max(type_.scale or 0, 6)))
    if pa.types.is_timestamp(array.type):
        return array.view(pa.timestamp(array.type.unit))
    return array.cast("timestamp[us]")


def is_ordered(kind: Kind | None) -> bool:
    """Whether cursors of this kind can be compared here. Text cannot, since only the source knows its collation."""
    return kind in MOMENTS or kind in NUMBERS


def order(array: pa.Array, type_: ColumnType, kind: Kind) -> np.ndarray:
    """Convert an ordered cursor's values to floats that sort the same way. An unusable value becomes NaN."""
    if kind in MOMENTS:
        array = _moments(array, type_).cast(pa.timestamp("us"), safe=False).view(pa.int64())
    elif is_text(array) or pa.types.is_decimal(array.type):
        array = each(array, _number, pa.float64())
    values: np.ndarray = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(values), values, np.nan)


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except ValueError:
        return None


def order_of(value: Any) -> float | None:
    """Like ``order``, for one value."""
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        return float((in_utc(moment) - _EPOCH) // timedelta(microseconds=1))
    return None if value is None else float(value)


class Multiset:
    """The fingerprints of some pages. Each one can be matched by only one row."""

    def __init__(self, pages: Iterable[FingerprintPage], fetch: FetchPage) -> None:
        parts = [_decode(page.text or fetch(page.id)) for page in pages]
        self._sorted = np.sort(np.concatenate([np.empty(0, "<u8"), *parts]))
        self._taken = np.zeros(len(self._sorted), bool)

    def __len__(self) -> int:
        return len(self._sorted)

    def left(self) -> np.ndarray:
        """The fingerprints that no row has matched, in order."""
        left: np.ndarray = self._sorted[~self._taken]
        return left

    def take(self, wanted: np.ndarray) -> np.ndarray:
        """Return a mask of the wanted fingerprints that are here, and use those up.

        If three wanted fingerprints are equal and only two are here, the first two are marked.
        """
        firsts = np.searchsorted(self._sorted, wanted, "left")
        ends = np.searchsorted(self._sorted, wanted, "right")
        found = np.zeros(len(wanted), bool)
        following: dict[int, int] = {}
        for row in np.flatnonzero(firsts < ends).tolist():
            first = int(firsts[row])
            end = int(ends[row])
            place = following.get(first) or first + int(self._taken[first:end].sum())
            if place < end:
                self._taken[place] = True
                found[row] = True
            following[first] = place + 1
        return found


def with_page(
    pages: Sequence[FingerprintPage], added: np.ndarray, highest: float | None
) -> tuple[FingerprintPage, ...]:
    """Return the pages with ``added`` included. They join an inline page of the same kind, if there is one."""
    if not len(added):
        return tuple(pages)
    of_same_kind = (page for page in pages if page.text and (page.highest is None) == (highest is None))
    inline = next(of_same_kind, FingerprintPage(highest))
    joined = np.sort(np.concatenate([_decode(inline.text), added]))
    if highest is not None and inline.highest is not None:
        highest = max(highest, inline.highest)
    others = [page for page in pages if page is not inline]
    return (*others, FingerprintPage(highest, _encode(joined)))


def is_large(page: FingerprintPage) -> bool:
    return len(page.text) > INLINE * 32 // 3


def stored_apart(
    pages: Sequence[FingerprintPage], size: int, store: Callable[[str, str], None]
) -> tuple[FingerprintPage, ...]:
    """Store the large pages under ids of their own, in pieces of up to ``size`` fingerprints."""
    result = [page for page in pages if not is_large(page)]
    for page in filter(is_large, pages):
        whole = _decode(page.text)
        for start in range(0, len(whole), size):
            result.append(FingerprintPage(page.highest, id=new_id()))
            store(result[-1].id, _encode(whole[start : start + size]))
    return tuple(result)


def _encode(values: np.ndarray) -> str:
    return base64.b64encode(values.tobytes()).decode()


def _decode(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")
