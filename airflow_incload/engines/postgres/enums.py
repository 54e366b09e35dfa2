"""Creates a source's enum types in a PostgreSQL target, in the schema of the tables that use them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from airflow_incload.core.errors import PrivilegeError
from airflow_incload.core.schema import Column, ColumnType, Schema, TableName
from airflow_incload.core.stream import digest
from airflow_incload.engines.postgres import types
from airflow_incload.engines.postgres.connection import PostgresConnection
from airflow_incload.engines.statements import Sql, bind, literal

_MARK = "Made by airflow-incload for the source's type "
"""The start of a type's comment, which tells apart source types of one name in different schemas."""
_LABELS = "array(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)"
# The first candidate is the source type's name. The second, with a prefix, is for a schema in which another type or a
# table has that name.
_CANDIDATES = f"""WITH source(name) AS (SELECT name FROM unnest(parse_ident(%s)) WITH ORDINALITY parts(name, place)
        ORDER BY place DESC LIMIT 1)
    SELECT candidate::text, format('%%I.%%I', %s, candidate), format_type(t.oid, NULL), t.typtype = 'e',
        obj_description(t.oid, 'pg_type'), {_LABELS}
    FROM source, unnest(ARRAY[name, %s || name]::name[]) WITH ORDINALITY candidates(candidate, place)
    LEFT JOIN pg_type t ON typname = candidate AND typnamespace = (SELECT oid FROM pg_namespace WHERE nspname = %s)
    ORDER BY place"""


@dataclass(frozen=True)
class _Enum:
    """A type in the target."""

    name: str
    """The type's name as SQL writes it."""
    labels: Sequence[str] | None
    """None if the type does not exist yet."""

    def has_labels_of(self, source: ColumnType) -> bool:
        return self.labels is not None and set(source.labels) <= set(self.labels)


class Enums:
    """The enum types of one table."""

    def __init__(self, sql: PostgresConnection, table: TableName, existing: Schema | None) -> None:
        self.sql = sql
        self.table = table
        self.existing = existing

    def stored_types(self, columns: Sequence[Column]) -> dict[ColumnType, ColumnType]:
        """The target's type for each enum, or array of enums, among the source's columns."""
        stored = {}
        for column in columns:
            if enum := self._enum_for(column):
                brackets = column.type.native.removeprefix(_element(column.type))
                labels = tuple(enum.labels or ()) if enum.has_labels_of(column.type) else column.type.labels
                stored[column.type] = replace(column.type, native=enum.name + brackets, labels=labels)
        return stored

    def ensure(self, columns: Sequence[Column]) -> None:
        """Each type commits by itself, since a new label cannot be used in the transaction that adds it."""
        for column in columns:
            enum = self._enum_for(column)
            if enum is None or enum.has_labels_of(column.type):
                continue
            self.sql.begin("BEGIN")
            self.sql.lock(f"the enums in {self.table.schema}")
            self._complete(column)
            self.sql.commit()

    def _complete(self, column: Column) -> None:
        enum = self._enum_for(column)  # another load may have made it while this one waited for the lock
        assert enum
        try:
            if enum.labels is None:
                self.sql.execute(f"CREATE TYPE {enum.name} AS ENUM ()")
                self.sql.execute(f"COMMENT ON TYPE {enum.name} IS {literal(_MARK + _element(column.type))}")
            self._add_labels(enum, column.type.labels)
        except PrivilegeError:
            where = f"{self.table}.{column.name}"
            if enum.labels is None:
                need = f"Cannot create the type {enum.name} for {where}. The role needs CREATE on that schema"
            else:
                need = f"Cannot add the source's new labels to the type {enum.name} of {where}. The role must own it"
            raise PrivilegeError(f"{need}; nothing was loaded.") from None

    def _add_labels(self, enum: _Enum, labels: Sequence[str]) -> None:
        """Insert each new label before the next existing one, so that the target's type sorts like the source's."""
        known = set(enum.labels or ())
        for place, label in enumerate(labels):
            if label in known:
                continue
            following = next((later for later in labels[place:] if later in known), None)
            where = Sql() if following is None else Sql(" BEFORE ", bind(following))
            self.sql.execute(Sql(f"ALTER TYPE {enum.name} ADD VALUE IF NOT EXISTS ", bind(label), where))

    def _enum_for(self, column: Column) -> _Enum | None:
        """The column's enum type in the target.

        None if the column is not an enum, or if the table's owner chose another type for it.
        """
        if not (column.type.labels and column.type.engine == types.ENGINE):
            return None
        stored = self.existing.find(column.name) if self.existing else None
        if stored is None:
            return next(iter(self._candidates(column.type)), None)
        if not stored.type.labels:
            return None
        enum = _Enum(_element(stored.type), stored.type.labels)
        if stored.type.native == column.type.native:  # up to format 2, a type went into the source's own schema
            return enum
        if enum.has_labels_of(column.type) or self._is_ours(enum):
            return enum
        for candidate in self._candidates(column.type):
            if candidate.name == enum.name:
                return candidate
        return None

    def _is_ours(self, enum: _Enum) -> bool:
        """Whether a load created the type. Such a type stays in use after the source's type is renamed."""
        [(comment,)] = self.sql.ask("SELECT obj_description(%s::regtype, 'pg_type')", enum.name)
        return bool(comment and comment.startswith(_MARK))

    def _candidates(self, source: ColumnType) -> list[_Enum]:
        """The existing or new types in the table's schema that may stand for the source's, the best first."""
        element = _element(source)
        schema = self.table.schema
        prefix = f"enum_{digest(element, length=8)}_"
        found = []
        for name, quoted, shown, is_enum, comment, labels in self.sql.ask(_CANDIDATES, element, schema, prefix, schema):
            is_anothers = (comment or "").startswith(_MARK) and comment != _MARK + element
            if is_enum is None and name != self.table.name:
                found.append(_Enum(quoted, None))
            elif is_enum and not is_anothers:
                found.append(_Enum(shown, labels))
        return sorted(found, key=lambda enum: enum.labels is None)


def _element(type_: ColumnType) -> str:
    return type_.native.removesuffix("[]")
