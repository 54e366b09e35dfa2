"""What column rules did to a batch. The ledger keeps it, so that a load can tell when a rule has changed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from airflow_incload.core.schema import ColumnType

Mask = Literal["hash", "redact"]
WhenNew = Literal["hold", "add"]
"""What happens to a new table or column: it is held until the author names it, or it is copied."""


@dataclass(frozen=True)
class Treatment:
    """What the column rules do to one source column."""

    name: str | None
    """The column's name in the target, or None if it is excluded or held."""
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
class InnerField:
    """A field inside a JSON column, which a rule has hidden."""

    path: str
    """From the top of the record, such as ``billing.email``."""
    column: str
    rule: str
    table: str = ""
    """The path of the child table that has the column, if one does."""


@dataclass(frozen=True)
class Hashing:
    """What is needed to hash a value that someone types, in the same way as a load would."""

    conn_id: str | None = None
    """The connection that holds the mask key. None if the source was given the key itself."""
    types: dict[str, ColumnType] = field(default_factory=dict)
    """The types of a SQL source's hashed columns. A record's field is hashed as it is written."""


@dataclass(frozen=True)
class Treatments:
    columns: dict[str, Treatment] = field(default_factory=dict)
    """By source column name. A column that no rule touches is not listed."""
    key: str = ""
    """A fingerprint of the mask key, if a column is hashed."""
    seen: tuple[str, ...] = ()
    """The source's columns that are loaded, masked or excluded. Any other is new. Empty before format 3."""
    held: tuple[str, ...] = ()
    """The new columns that are left out until the author names them."""
    hashing: Hashing | None = None
    """None if no column is hashed, and before format 3."""
    inner: dict[str, str] = field(default_factory=dict)
    """For records, the rules that also apply inside JSON columns, each with what it does."""

    def of(self, column: str) -> Treatment:
        return self.columns.get(column) or Treatment(column)

    @property
    def hidden(self) -> set[str]:
        """The columns that a rule masks or excludes."""
        return {column for column, treatment in self.columns.items() if treatment.hides and column not in self.held}

    @property
    def held_notice(self) -> str | None:
        if not self.held:
            return None
        what = f"column {self.held[0]} is" if len(self.held) == 1 else f"columns {', '.join(self.held)} are"
        return (
            f"The new {what} held and not copied. To release a column, mask it, exclude it or list it in allow_columns."
        )

    @property
    def source_names(self) -> dict[str, str]:
        """Maps each name that the rules give to the source's name."""
        return {treatment.name: column for column, treatment in self.columns.items() if treatment.name}
