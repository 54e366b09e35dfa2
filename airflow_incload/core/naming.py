"""Conventions for the names of tables and columns, and patterns that match them."""

from __future__ import annotations

import re
from functools import cache, lru_cache
from typing import Literal

Naming = Literal["snake_case"]


@lru_cache(maxsize=2**16)
def snake_case(name: str) -> str:
    """``InvoiceLineID`` and ``Invoice line-ID`` become ``invoice_line_id``. A name in snake case is unchanged."""
    marked = ""
    for before, letter, after in zip(f" {name}", name, f"{name[1:]} ", strict=False):
        after_word = before.islower() or before.isdigit() or (before.isupper() and after.islower())
        starts_word = letter.isupper() and after_word
        marked += f"_{letter}" if starts_word else letter
    trimmed = re.sub(r"^\W+|\W+$", "", marked)
    joined = re.sub(r"_*\W[\W_]*", "_", trimmed)
    return joined.lower() or name


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


def fits(pattern: str, name: str) -> bool:
    """``*`` stands for any text and ``?`` for one character. Letter case is ignored."""
    return bool(_regex(pattern).fullmatch(name))


@cache
def _regex(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), re.IGNORECASE | re.DOTALL)
