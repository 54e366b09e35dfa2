"""Lists a table's effective settings for the dry run, each with the layer that gave it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel

from airflow_incload.core.modes import Mode
from airflow_incload.core.words import counted
from airflow_incload.pipeline.layers import COLUMN_RULES, TableSettings
from airflow_incload.pipeline.model import TableOptions


class Setting(NamedTuple):
    key: str
    value: Any
    layer: str

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, str) else json.dumps(self.value, ensure_ascii=False)
        return f"{self.key}: {value}  # from {self.layer}"


def explain(settings: TableSettings) -> list[Setting]:
    explained = []
    if not settings.given_by.keys() & {"load_method", "partition", "level"}:
        explained.append(Setting("load_method", "upsert", "the default"))
    for key in (*TableOptions.model_fields, "target_table", "query", "stream"):
        if key in (*COLUMN_RULES, "allow_columns", "source"):
            explained += _parts(settings, key)
        elif key in settings.given_by:
            explained.append(Setting(key, _shown(key, getattr(settings.block, key)), settings.given_by[key]))
    return explained


def _parts(settings: TableSettings, key: str) -> Iterator[Setting]:
    """A cumulative key, such as ``mask``, gets a line for each name, since each may come from a different layer."""
    layers = {name: layer.name for layer in settings.layers for name in layer.keys.get(key, ())}
    value = getattr(settings.block, key)
    for name in value:
        if name not in layers:
            continue
        if key == "source":
            yield Setting(f"source.{name}", "set", layers[name])  # the value may be a credential
        else:
            yield Setting(f"{key}.{name}", value[name] if isinstance(value, dict) else True, layers[name])


def _shown(key: str, value: Any) -> Any:
    if key in ("pre_sql", "post_sql"):  # a statement may hold a credential from the environment
        return counted(len(value), "statement")
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_defaults=True)
    if isinstance(value, Mode):
        return value.label
    return getattr(value, "__name__", "a function") if callable(value) else value
