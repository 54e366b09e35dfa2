"""What a SQL source's ``where`` depends on, and the rows that it keeps out."""

from __future__ import annotations

import re
from collections.abc import Sequence

import sqlalchemy as sa

from airflow_incload.core.schema import Schema
from airflow_incload.engines.sql_text import code_in, names_in, words_in
from airflow_incload.engines.statements import Expr, Query, flag
from airflow_incload.sources.sql.relation import Relation

_RELATIVE_TIMES = re.compile(r"['$]\s*(now|today|yesterday|tomorrow)\b", re.IGNORECASE)
_TIMELESS_WORDS = {
    *("and", "or", "not", "in", "is", "null", "true", "false", "like", "ilike", "between", "distinct", "from"),
    *("case", "when", "then", "else", "end", "coalesce", "nullif", "lower", "upper", "trim", "length", "abs", "mod"),
}


def _filter_code(relation: Relation) -> str:
    where = relation.request.where
    return code_in(where, relation.db.sql.syntax) if where else ""


def named_columns(relation: Relation) -> tuple[str, ...]:
    return names_in(_filter_code(relation), relation.available.names)


def testable_columns(relation: Relation) -> tuple[str, ...]:
    """The columns that ``where`` uses. Empty if it also depends on a subquery or on the last run."""
    depends_on_more = relation.uses_last_run or names_in(_filter_code(relation), ["select"])
    return () if depends_on_more else named_columns(relation)


def is_timeless(relation: Relation) -> bool:
    """Whether ``where`` cannot depend on the time, because it has only columns, constants and known keywords."""
    if _RELATIVE_TIMES.search(relation.request.where or ""):
        return False
    known = {name.lower() for name in relation.available.names} | _TIMELESS_WORDS
    if relation.name:
        known.add(relation.name.name.lower())
    return words_in(_filter_code(relation)) <= known


def outside(relation: Relation, keys: Sequence[str], *conditions: Expr) -> tuple[Schema, Query]:
    """Like ``kept_out``, but without rows whose key also belongs to a row that matches the filter."""
    schema, query = kept_out(relation, keys, *conditions)
    if relation.available.unique_on(schema.key):
        return schema, query
    ours = [relation.rows.c[name] for name in schema.key]
    labelled = [value.label(f"_incload_key_{place}") for place, value in enumerate(ours)]
    inside = sa.select(*labelled).where(*relation.filters).subquery("_incload_inside")
    same_keys = [value == theirs for value, theirs in zip(ours, inside.c, strict=True)]
    joined = relation.rows.outerjoin(inside, sa.and_(*same_keys))
    return schema, query.select_from(joined).where(inside.c[0].is_(None))


def kept_out(relation: Relation, keys: Sequence[str], *conditions: Expr) -> tuple[Schema, Query]:
    """The rows that ``where`` keeps out: their keys, and the cursor and the filter's columns if those are loaded."""
    key_columns = [relation.available.get(name, "The key") for name in keys]
    others = [relation.schema.find(name) for name in (*named_columns(relation), relation.request.cursor or "")]
    columns = tuple(dict.fromkeys([*key_columns, *filter(None, others)]))
    schema = Schema(columns, tuple(column.name for column in key_columns))
    where, *other_filters = relation.filters
    query = sa.select(*(relation.rows.c[name] for name in schema.names))
    return schema, query.where(flag(where) == 0, *other_filters, *conditions)
