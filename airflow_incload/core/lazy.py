"""pyarrow and numpy, imported when they are first used.

They take a quarter of an idle run's time to import, and neither that run nor one that pipes COPY needs them.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["np", "pa", "pc", "pcsv", "pq"]


class _Module:
    """Unlike ``importlib.util.LazyLoader`` before Python 3.12, it is safe for two threads to use first."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(importlib.import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value


if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv as pcsv
    import pyarrow.parquet as pq
else:
    np = _Module("numpy")
    pa = _Module("pyarrow")
    pc = _Module("pyarrow.compute")
    pcsv = _Module("pyarrow.csv")
    pq = _Module("pyarrow.parquet")
