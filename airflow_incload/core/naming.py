"""Conventions for the names of a target's tables and columns."""

from __future__ import annotations

import re
from typing import Literal

Naming = Literal["snake_case"]


def snake_case(name: str) -> str:
    """``InvoiceLineID`` and ``Invoice line-ID`` become ``invoice_line_id``. A name in snake case is unchanged."""
    marked = ""
    for before, letter, after in zip(f" {name}", name, f"{name[1:]} ", strict=False):
        after_word = before.islower() or before.isdigit() or (before.isupper() and after.islower())
        starts_word = letter.isupper() and after_word
        marked += f"_{letter}" if starts_word else letter
    return re.sub(r"_*\W[\W_]*", "_", re.sub(r"^\W+|\W+$", "", marked)).lower() or name
