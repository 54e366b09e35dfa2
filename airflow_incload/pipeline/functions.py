"""The functions that a pipeline file names by import path."""

from __future__ import annotations

import pkgutil
import sys
from pathlib import Path
from typing import Any

from airflow_incload.core.errors import ConfigError


def import_from_beside(file: Path) -> None:
    """Add the pipeline file's folder to the end of the import path."""
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.append(folder)


def imported(path: str, what: str) -> Any:
    try:
        function = pkgutil.resolve_name(path)
    except Exception as error:  # a module may raise anything as it is imported
        raise ConfigError(f"The {what} {path} cannot be imported: {error}.") from None
    if not callable(function):
        raise ConfigError(f"The {what} {path} is not a function.")
    return function
