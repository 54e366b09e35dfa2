"""The few SQL constructs that SQLAlchemy Core lacks."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeAlias

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import quoted_name
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.expression import ClauseElement, ColumnElement, Executable

from airflow_incload.core.schema import TableName

Expr: TypeAlias = ColumnElement[Any]
Query: TypeAlias = "sa.Select[*tuple[Any, ...]]"
Table: TypeAlias = sa.TableClause

_PARAMETER = re.compile(r"%%|%\(([^)]+)\)s")


class Sql(Executable, ColumnElement[Any]):
    """SQL text and expressions, concatenated. The text is sent as written: ``:name`` and ``%`` are not parameters."""

    inherit_cache = False

    def __init__(self, *parts: str | ClauseElement) -> None:
        # Nested parts are flattened, because each level of nesting is slow to compile.
        self.parts: list[str | ClauseElement] = []
        for part in parts:
            if isinstance(part, Sql):
                self.parts += part.parts
            else:
                self.parts.append(part)

    @property
    def _from_objects(self) -> list[sa.FromClause]:
        return [table for part in self.parts if isinstance(part, ColumnElement) for table in part._from_objects]


@compiles(Sql)
def _compile(element: Sql, compiler: SQLCompiler, **options: Any) -> str:
    def text(part: str | ClauseElement) -> str:
        if isinstance(part, str):
            return str(compiler.post_process_text(part))
        if isinstance(part, sa.TableClause):
            return compiler.preparer.format_table(part)
        return compiler.process(part, **{**options, "within_columns_clause": False})

    return "".join(map(text, element.parts))


def compiled(statement: ClauseElement, dialect: sa.Dialect, **options: Any) -> tuple[str, list[Any]]:
    """The text and values for a driver that takes ``?`` or ``%s``.

    SQLAlchemy 2.0 would mistake ``%(x)s`` in a name or a query for a parameter, so positions are assigned here.
    """
    named: Any = statement.compile(dialect=_by_name(dialect), compile_kwargs=options)
    state = named.construct_expanded_state()
    percent, mark = ("%", "?") if dialect.paramstyle == "qmark" else ("%%", "%s")
    values = [state.parameters[name] for name in _PARAMETER.findall(state.statement) if name]
    return _PARAMETER.sub(lambda found: mark if found[1] else percent, state.statement), values


@cache
def _by_name(dialect: Any) -> Any:
    return type(dialect)(paramstyle="pyformat")


def separated(separator: str, expressions: Iterable[ClauseElement]) -> Sql:
    """The expressions, with the separator between them."""
    parts: list[str | ClauseElement] = []
    for expression in expressions:
        parts += [separator, expression]
    return Sql(*parts[1:])


def bind(value: Any) -> Expr:
    return sa.bindparam(None, value)


def untyped(value: Any) -> Expr:
    """Binds text with no type, since its column may be a uuid or another type that is only read as text."""
    return sa.bindparam(None, value, sa.types.NullType()) if isinstance(value, str) else bind(value)


def quote(*names: str) -> str:
    """A list of identifiers, as standard SQL quotes them."""
    return ", ".join('"{}"'.format(name.replace('"', '""')) for name in names)


def literal(value: object) -> str:
    """A SQL literal, for statements that take no parameters, such as a view or a default."""
    return "NULL" if value is None else "'{}'".format(str(value).replace("'", "''"))


def column(name: str) -> sa.ColumnClause[Any]:
    return sa.column(quoted_name(name, True))


def table(name: TableName, columns: Iterable[str] = ()) -> Table:
    schema = quoted_name(name.schema, True) if name.schema else None
    return sa.table(quoted_name(name.name, True), *map(column, columns), schema=schema)


def subquery(text: Sql, name: str, columns: Iterable[str]) -> sa.Subquery:
    """An author's query as a relation. The line break ends a trailing comment."""
    return sa.TextualSelect(Sql(text, "\n"), [column(name) for name in columns]).subquery(name)  # type: ignore[arg-type]


def count(relation: sa.FromClause, *conditions: Expr) -> Query:
    return sa.select(sa.func.count()).select_from(relation).where(*conditions)


def nested(parts: Sequence[Expr], join: Callable[[Sequence[Expr]], Expr]) -> Expr:
    """Join the parts in groups of 50. One flat chain over a wide table would exceed some parsers' depth limit."""
    if len(parts) <= 50:
        return join(parts)
    groups = [Sql("(", join(parts[at : at + 50]), ")") for at in range(0, len(parts), 50)]
    return nested(groups, join)


def case(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return Sql("CASE WHEN ", condition, " THEN ", then, " ELSE ", otherwise, " END")


def flag(condition: Expr) -> Expr:
    """1 or 0, for engines that have no boolean values."""
    return sa.case((condition, sa.literal_column("1")), else_=sa.literal_column("0"))


def flagged_condition(value: object) -> Expr | None:
    """The condition that ``flag`` made this value from, if it did."""
    if not (isinstance(value, sa.Case) and len(value.whens) == 1):
        return None
    [(condition, then)] = value.whens
    is_flag = [getattr(each, "name", None) for each in (then, value.else_)] == ["1", "0"]
    return condition if is_flag else None
