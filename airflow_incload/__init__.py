"""Incremental loading for Apache Airflow. Names are imported on first use, as provider discovery requires."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_incload.core.errors import IncloadError as IncloadError
    from airflow_incload.core.modes import Append as Append
    from airflow_incload.core.modes import AppendHigher as AppendHigher
    from airflow_incload.core.modes import AppendNew as AppendNew
    from airflow_incload.core.modes import History as History
    from airflow_incload.core.modes import Replace as Replace
    from airflow_incload.core.modes import Upsert as Upsert
    from airflow_incload.sources.sql.source import SqlSource as SqlSource
    from airflow_incload.targets.sql.target import SqlTarget as SqlTarget

__version__ = "0.1.0"

_HOMES = {
    **dict.fromkeys(["Append", "AppendHigher", "AppendNew", "History", "Replace", "Upsert"], "core.modes"),
    "IncloadError": "core.errors",
    "SqlSource": "sources.sql.source",
    "SqlTarget": "targets.sql.target",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
