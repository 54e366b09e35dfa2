"""Explains a misplaced argument: its Python name if it is a pipeline key, and the class that takes it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.registry import lookup

_SOURCE = "SqlSource(..., {})"
_TARGET = "SqlTarget(..., {})"
_LOAD = "IncrementalLoadOperator(..., {})"
_RENAMED = {
    "replication_key": (_SOURCE, "cursor={!r}"),
    "replication_value": (_SOURCE, "initial_value={!r}"),
    "primary_key": (_TARGET, "keys={!r}"),
    "primaryKeys": (_TARGET, "keys={!r}"),
    "target_table": (_TARGET, "table={!r}"),
    "higher_fields": (_LOAD, "mode=AppendHigher(fields={!r})"),
    "ignore_case": (_LOAD, "mode=Upsert(ignore_case={!r})"),
    "keep_duplicates": (_LOAD, "mode=AppendNew(keep_duplicates={!r})"),
    "discard_edits": (_LOAD, "mode=Replace(discard_edits={!r})"),
    "timeout": (_LOAD, "execution_timeout=timedelta(...)"),
    "retention": ("RetentionOperator(..., {})", "column=..., keep=..."),
    "compact": ("CompactOperator(..., {})", "target=..."),
}


def refuse_misplaced(taker: type, arguments: Mapping[str, Any]) -> None:
    """Raise if one of these arguments, which ``taker`` does not take, belongs to another class or a pipeline file."""
    for name, value in arguments.items():
        if line := _correct_call(taker, name, value):
            raise ConfigError(f"{taker.__name__} takes no {name}. In Python, write {line}.")


def _correct_call(taker: type, name: str, value: Any) -> str | None:
    if name == "load_method":
        mode = str(value).title().replace("_", "").replace("-", "")
        return _LOAD.format(f"mode={mode}()")
    if name in _RENAMED:
        call, argument = _RENAMED[name]
        if argument.partition("=")[0] in inspect.signature(taker).parameters:
            call = f"{taker.__name__}(..., {{}})"
        return call.format(argument.format(value))
    classes = {_SOURCE: lookup("source", "sql"), _TARGET: lookup("target", "sql"), _LOAD: LoadOptions}
    for call, cls in classes.items():
        if name in inspect.signature(cls).parameters:
            # The value is left out, since it may be a credential. An argument of one kind of source or target is not
            # suggested to another kind.
            is_same_kind = taker.__name__[-6:] == cls.__name__[-6:]
            return None if is_same_kind else call.format(f"{name}=...")
    return None


def naming_misplaced(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a constructor so that it says where a misplaced argument belongs. Other unknown arguments fail as usual."""
    parameters = inspect.signature(init).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return init

    @wraps(init)
    def checked(self: object, *args: Any, **kwargs: Any) -> None:
        refuse_misplaced(type(self), {name: value for name, value in kwargs.items() if name not in parameters})
        init(self, *args, **kwargs)

    return checked
