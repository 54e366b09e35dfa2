"""Column types, independent of any engine, and which of them can hold which."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from airflow_incload.core.errors import ConfigError


class Kind(StrEnum):
    BOOLEAN = "boolean"
    INTEGER = "integer"
    FLOAT = "float"
    DECIMAL = "decimal"
    TEXT = "text"
    BINARY = "binary"
    DATE = "date"
    TIME = "time"
    TIMESTAMP = "timestamp"
    TIMESTAMPTZ = "timestamptz"
    UUID = "uuid"
    JSON = "json"
    OTHER = "other"  # arrays, intervals and the like, which travel in their engine's text form


NUMBERS = frozenset({Kind.INTEGER, Kind.FLOAT, Kind.DECIMAL})
MOMENTS = frozenset({Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ})
_FLOAT_MANTISSA = {32: 24, 64: 53}


@dataclass(frozen=True)
class ColumnType:
    kind: Kind
    size: int | None = None
    """Bits of an integer or float, digits of a decimal, length of text or bytes. None is unbounded."""
    scale: int | None = None
    """Digits after the point, of a decimal, of seconds or of money."""
    unsigned: bool = False
    labels: tuple[str, ...] = ()
    """The values of an enum, whose kind is text."""
    engine: str = ""
    native: str = ""
    """How ``engine`` declares this type."""
    collation: str = ""
    charset: str = ""
    """Set if the column can hold only a part of Unicode."""
    folds_case: str = ""
    """Set if equality ignores case: ``ascii`` or ``unicode``, depending on which letters it folds."""
    inferred: bool = False
    """Guessed from values, as for a CSV file. The target's type then takes precedence, and each value is checked."""
    element: ColumnType | None = field(default=None, compare=False)
    """The type of an array's elements. ``native`` implies it, so a type that was stored without it is the same type."""

    def __str__(self) -> str:
        if self.native:
            return self.native
        if self.kind is Kind.DECIMAL and self.size:
            return f"decimal({self.size},{self.scale})"
        return self.kind.value

    @property
    def integer_range(self) -> tuple[int, int]:
        bits = self.size or 64
        return (0, 2**bits - 1) if self.unsigned else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    @property
    def whole_digits(self) -> int:
        """Digits before the point, of an integer or a bounded decimal."""
        if self.kind is Kind.INTEGER:
            return len(str(self.integer_range[1]))
        return (self.size or 0) - (self.scale or 0)

    @property
    def keeps_spelling(self) -> bool:
        """Whether the type stores a time as it was written, so that two spellings of one time are two values."""
        return self.engine == "sqlite" and self.kind in (*MOMENTS, Kind.TIME)

    @property
    def amount(self) -> ColumnType | None:
        """For a money type, which travels as text with a currency sign, the decimal type that holds it."""
        is_money = self.kind is Kind.OTHER and self.scale is not None
        return ColumnType(Kind.DECIMAL, 19, self.scale) if is_money else None

    @property
    def without_limit(self) -> ColumnType:
        """PostgreSQL's varchar without its length, which costs nothing there. Any other type is unchanged."""
        if self.engine == "postgresql" and self.kind is Kind.TEXT and self.native.startswith("character varying("):
            return replace(self, size=None, native="character varying")
        return self

    def same_as(self, other: ColumnType) -> bool:
        """Whether both are the same type of the same engine, so that values can go into ``other`` unchecked."""
        if self.labels and self.engine == "postgresql":  # its enums travel as labels, whatever their names and order
            return (self.engine, self.kind) == (other.engine, other.kind) and set(self.labels) <= set(other.labels)
        if self.engine == other.engine == "postgresql" and self.without_limit == other:
            return True
        if not self.engine or other.charset not in ("", self.charset):
            return False
        return (self.engine, self.native, self.labels) == (other.engine, other.native, other.labels)

    def holds(self, other: ColumnType) -> bool:
        """Whether every value of ``other`` is, unchanged, a value of this type."""
        match self.kind, other.kind:
            case Kind.INTEGER, Kind.INTEGER:
                low, high = self.integer_range
                other_low, other_high = other.integer_range
                return low <= other_low and other_high <= high
            case Kind.DECIMAL, Kind.INTEGER | Kind.DECIMAL:
                if self.size is None or other.size is None:
                    return self.size is None
                return self.whole_digits >= other.whole_digits and (self.scale or 0) >= (other.scale or 0)
            case Kind.FLOAT, Kind.INTEGER:
                return (other.size or 64) <= _FLOAT_MANTISSA[self.size or 64]
            case Kind.TIMESTAMP, Kind.DATE:
                return True
            case Kind.OTHER, Kind.OTHER if self.element and other.element:
                return self.same_as(other) or self.element.holds(other.element)
            case Kind.OTHER, Kind.OTHER:
                return self.same_as(other)
        if self.kind is not other.kind:
            return False
        if self.labels:
            return bool(other.labels) and set(other.labels) <= set(self.labels)
        long_enough = self.size is None or (other.size is not None and other.size <= self.size)
        return long_enough and (self.scale or 0) >= (other.scale or 0)

    def accepts(self, other: ColumnType) -> bool:
        """Whether values of ``other`` may go into this type, provided that each one is checked."""
        if self.kind is other.kind or other.inferred:
            return True
        if self.kind is Kind.TEXT:
            return other.kind is not Kind.BINARY
        return (other.amount or other).kind in _ACCEPTS.get(self.kind, ())


# Text never goes into a number: 007 is not 7. A time without a zone is UTC.
_ACCEPTS: dict[Kind, Iterable[Kind]] = {
    Kind.BOOLEAN: {Kind.INTEGER},
    Kind.INTEGER: NUMBERS | {Kind.BOOLEAN},
    Kind.FLOAT: NUMBERS,
    Kind.DECIMAL: NUMBERS,
    Kind.DATE: {Kind.TEXT, Kind.TIMESTAMP},
    Kind.TIME: {Kind.TEXT},
    Kind.TIMESTAMP: MOMENTS | {Kind.TEXT},
    Kind.TIMESTAMPTZ: MOMENTS | {Kind.TEXT},
    Kind.UUID: {Kind.TEXT},
    Kind.JSON: {Kind.TEXT},
    Kind.OTHER: {Kind.TEXT},
}

TEXT = ColumnType(Kind.TEXT)
BIGINT = ColumnType(Kind.INTEGER, 64)
DOUBLE = ColumnType(Kind.FLOAT, 64)
TIMESTAMP = ColumnType(Kind.TIMESTAMP, scale=6)
TIMESTAMPTZ = ColumnType(Kind.TIMESTAMPTZ, scale=6)


@dataclass(frozen=True)
class Column:
    name: str
    type: ColumnType
    nullable: bool = True
    generated: bool = False
    """Computed by the database, which takes no value for it."""
    fixed: bool = False
    """The column can be set by an insert, but not by an update."""
    sparse: bool = False
    """Some records omit it, which is not the same as setting it to NULL."""
    blank: bool = False
    """The column has only been NULL so far, so its type is unknown. It is added to the table with its first value."""


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]
    key: tuple[str, ...] = ()
    """The columns that identify a row, such as a table's primary key."""
    unique: bool = True
    """False where a transform may have repeated a key."""

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def find(self, name: str) -> Column | None:
        """The column of that name or, failing that, the only one that differs by letter case."""
        alike = [column for column in self.columns if column.name.lower() == name.lower()]
        exact = [column for column in alike if column.name == name]
        if exact:
            return exact[0]
        return alike[0] if len(alike) == 1 else None

    def get(self, name: str, what: str) -> Column:
        if (column := self.find(name)) is None:
            raise ConfigError(f"{what} {name} is not among the columns: {', '.join(self.names)}.")
        return column

    def unique_on(self, keys: Sequence[str]) -> bool:
        return self.unique and bool(self.key) and set(self.key) <= set(keys)


@dataclass(frozen=True)
class TableName:
    name: str
    schema: str | None = None

    @classmethod
    def parse(cls, table: str, schema: str | None = None) -> TableName:
        """Split ``sales.orders`` into schema and table, unless ``schema`` is given."""
        if schema is None and "." in table:
            schema, table = table.split(".", 1)
        return cls(table, schema or None)

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name


@dataclass(frozen=True)
class ForeignKey:
    """A foreign key. Its table names are in the form that ``Catalog.resolve`` returns."""

    name: str
    table: TableName
    columns: tuple[str, ...]
    parent: TableName
    parent_columns: tuple[str, ...]
    deferrable: bool = False
