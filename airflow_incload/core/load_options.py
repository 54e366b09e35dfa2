"""A load's mode, with the other choices that go with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from airflow_incload.core.arguments import check_choice, names
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.modes import Mode, Upsert

OnSchemaChange = Literal["evolve", "fail"]
Deletes = Literal["hard", "soft", "keep"]
DedupeOn = Literal["changes", "keys"]


@dataclass(frozen=True)
class Fallback:
    """Marks a replace or a ``deletes`` that a pipeline chose for a table, and that the author did not ask for."""

    reason: str
    """Why it was chosen, such as "it has no primary key"."""
    overrules: str | None = None
    """The author's own setting that would have kept deleted rows, such as "load_method: history"."""
    missing_cursor: str | None = None
    """The inherited cursor that the source lacks. If the target has it, the table was meant to be loaded by it."""


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """A load's mode, and the author's other choices of how to write its rows."""

    mode: Mode = field(default_factory=Upsert)
    on_schema_change: OnSchemaChange = "evolve"
    deletes: Deletes | None = None
    """``keep`` is read as None, with ``keeps_deleted`` set."""
    keeps_deleted: bool = False
    """The author wants the rows that are gone from the source to stay, even where a change log lists them."""
    fallback: Fallback | None = None
    max_delete_share: float | None = None
    """None means 0.5, or no limit for the deletes that a change log lists."""
    max_rejects: int | float = 0
    """A count or, as a float below 1, a share of the rows read."""
    pre_sql: Sequence[str] = ()
    post_sql: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("pre_sql", "post_sql"):
            object.__setattr__(self, name, tuple(names(getattr(self, name))))
        if not isinstance(self.mode, Mode):
            raise ConfigError(f"mode is {self.mode!r}. Give a mode such as Upsert() or Append().")
        check_choice("on_schema_change", self.on_schema_change, OnSchemaChange)
        share = self.max_delete_share
        if share is not None and not (_is_number(share) and 0 <= share <= 1):
            raise ConfigError(f"max_delete_share is {share!r}. Give a share from 0 to 1.")
        limit = self.max_rejects
        if not _is_count_or_share(limit):
            raise ConfigError(
                f"max_rejects is {limit!r}. Give a count such as 1 or 100, or a share below 1 such as 0.01. "
                "It is not templated."
            )
        if self.deletes == "keep":
            if self.mode.reads_everything:
                raise ConfigError(f"deletes is 'keep', but {self.mode.label} removes rows. Choose another mode.")
            object.__setattr__(self, "deletes", None)
            object.__setattr__(self, "keeps_deleted", True)
        if self.deletes is not None:
            check_choice("deletes", self.deletes, Deletes)
            if not self.mode.follows_changes:
                raise ConfigError(f"deletes works with upsert and history, not with {self.mode.name}.")
            if self.ignore_case:
                raise ConfigError("deletes matches keys exactly, so it cannot be combined with ignore_case.")

    def following_a_log(self) -> LoadOptions:
        """The options for a source that is loaded by log. Deletes are then applied, unless ``deletes`` is ``keep``."""
        if self.mode.reads_everything:
            return self
        if not self.mode.follows_changes or self.ignore_case:
            how = "ignore_case" if self.ignore_case else self.mode.name
            raise ConfigError(f"LOG_BASED follows updates and deletes by exact key, so it cannot be loaded with {how}.")
        return self if self.keeps_deleted else replace(self, deletes=self.deletes or "hard")

    def rendered(self, render: Callable[[Any], Any]) -> LoadOptions:
        """A copy with its templates filled in."""
        pre_sql = list(map(render, self.pre_sql))
        post_sql = list(map(render, self.post_sql))
        return replace(self, mode=self.mode.rendered(render), pre_sql=pre_sql, post_sql=post_sql)

    @property
    def ignore_case(self) -> bool:
        return self.mode.ignore_case


def _is_count_or_share(limit: float) -> bool:
    if not _is_number(limit) or repr(limit) == "1.0":  # that could mean one row or all of them
        return False
    is_share = 0 <= limit < 1
    return is_share or (limit > 0 and limit % 1 == 0)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
