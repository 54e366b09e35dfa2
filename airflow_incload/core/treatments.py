"""What column rules did to a batch. The ledger keeps it, so that a load can tell when a rule has changed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from airflow_incload.core.schema import ColumnType

Mask = Literal["hash", "redact"]


@dataclass(frozen=True)
class Treatment:
    """What the column rules do to one source column."""

    name: str | None
    """Its name in the target, or None if it is excluded."""
    mask: Mask | None = None
    type: ColumnType | None = None
    """The type that ``types`` declares. Any mask is applied after the conversion."""

    @property
    def hides(self) -> bool:
        return self.name is None or self.mask is not None

    @property
    def keeps_values(self) -> bool:
        return not (self.hides or self.type)

    def masks_like(self, other: Treatment) -> bool:
        return self.mask == other.mask and (self.mask != "hash" or self.type == other.type)


@dataclass(frozen=True)
class Treatments:
    columns: dict[str, Treatment] = field(default_factory=dict)
    """By source column name. A column that no rule touches is not listed."""
    key: str = ""
    """A fingerprint of the mask key, if a column is hashed."""

    def of(self, column: str) -> Treatment:
        return self.columns.get(column) or Treatment(column)

    @property
    def hidden(self) -> set[str]:
        return {column for column, each in self.columns.items() if each.hides}

    @property
    def source_names(self) -> dict[str, str]:
        """Maps each name that the rules give to the source's name."""
        return {each.name: column for column, each in self.columns.items() if each.name}
