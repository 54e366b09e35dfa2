"""Splits a read into ranges of one column, each with about as many rows."""

from __future__ import annotations

from dataclasses import replace
from functools import cmp_to_key
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.batch import Shard
from airflow_incload.engines.database import QueryRows
from airflow_incload.engines.statements import Sql, untyped


def _place_of(rows: QueryRows, name: str) -> int:
    return [column.name for column in rows.columns].index(name)


def split(rows: QueryRows, name: str, shards: int) -> list[Shard]:
    number = _place_of(rows, name)
    value = rows.query.selected_columns[number]
    tile = sa.func.ntile(Sql(f"{shards:d}")).over(order_by=value)
    tiles = (
        rows.query.with_only_columns(value.label("edge"), tile.label("tile"))
        .where(value.is_not(None))
        .subquery("tiles")
    )
    # row_number() finds the lowest value of each tile, because some types have no min().
    rank = sa.func.row_number().over(partition_by=tiles.c.tile, order_by=tiles.c.edge)
    ranked = sa.select(tiles, rank.label("place")).subquery("ranked")
    firsts = sa.select(ranked.c.edge).where(ranked.c.place == 1, ranked.c.tile > 1).order_by(ranked.c.tile)
    edges = list(dict.fromkeys(row[name] for row in rows.db.bulk.records(firsts, [rows.columns[number]])))

    def compare(low: Any, high: Any) -> int:
        between = rows.query.where(value >= untyped(low), value < untyped(high)).subquery("between")
        return -1 if rows.db.sql.exists(between) else 0

    # An enum sorts in its declared order but compares as text, and ranges in the wrong order would overlap.
    edges.sort(key=cmp_to_key(compare))
    return [Shard(name, low, high) for low, high in zip([None, *edges], [*edges, None], strict=True)]


def narrow(rows: QueryRows, shard: Shard) -> QueryRows:
    value = rows.query.selected_columns[_place_of(rows, shard.column)]
    query = rows.query
    if shard.low is not None:
        query = query.where(value >= untyped(shard.low))
    if shard.high is not None:
        nulls = value.is_(None) if shard.low is None else sa.false()  # the first shard has the NULLs
        query = query.where(sa.or_(value < untyped(shard.high), nulls))
    return replace(rows, query=query)
