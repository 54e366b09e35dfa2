"""Parses amounts of money in a locale's format, such as ``-$1,000.01`` or ``1.000,01 €``."""

from __future__ import annotations

from airflow_incload.core.lazy import pa, pc


def as_number(array: pa.Array, scale: int) -> pa.Array:
    """Rewrite amounts as plain decimal text. Every locale writes all ``scale`` decimals, so the digits are enough."""
    digits = pc.replace_substring_regex(array, r"\D", "")
    plain = pc.replace_substring_regex(digits, rf"(\d{{{scale}}})$", r".\1") if scale else digits
    signed = pc.if_else(pc.match_substring_regex(array, "[-(]"), pc.utf8_replace_slice(plain, 0, 0, "-"), plain)
    ending = rf"\d[.,]\d{{{scale}}}\D*$" if scale else r"^\D*\d{1,3}(\D+\d{2,4})*\D*$"
    return pc.if_else(pc.match_substring_regex(array, ending), signed, array)
