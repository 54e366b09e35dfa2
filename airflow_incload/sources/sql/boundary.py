"""A summary of the rows that the next read sees again: those at the watermark, in the lookback or with NULL cursors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# The keys in a position's ``source_state``.
WHOLE = "boundary"
PARTS = "boundary_parts"


@dataclass(frozen=True)
class Boundary:
    summary: str
    parts: tuple[str, ...] = ()
    """If there are many rows, a digest of each part of them. A row's checksum decides which part it is in."""

    @classmethod
    def stored_in(cls, source_state: Mapping[str, Any]) -> Boundary | None:
        summary = source_state.get(WHOLE)
        if summary is None:
            return None
        return cls(summary, tuple(source_state.get(PARTS, "").split()))

    def as_stored(self) -> dict[str, str]:
        stored = {WHOLE: self.summary}
        if self.parts:
            stored[PARTS] = " ".join(self.parts)
        return stored

    def parts_changed_since(self, earlier: Boundary | None) -> tuple[int, ...] | None:
        """The numbers of the parts that changed. None if that is unknown, or if most of them did."""
        if earlier is None:
            return None
        if self.summary == earlier.summary:
            return ()
        if len(self.parts) != len(earlier.parts):
            return None
        changed = tuple(number for number, part in enumerate(self.parts) if part != earlier.parts[number])
        return changed if 0 < len(changed) <= len(self.parts) // 2 else None
