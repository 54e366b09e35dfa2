"""The ways to put a batch into a table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from airflow_incload.core.arguments import names
from airflow_incload.core.errors import ConfigError

DELETED_AT = "_incload_deleted_at"
"""The column in which soft deletes mark a row."""
LOAD_NUMBER = "_incload_load"
"""The column in which a target that tracks changes numbers its rows by load."""
LOADED_AT = "_incload_loaded_at"
"""The column in which a target with ``loaded_at`` says when a load last wrote each row."""


@dataclass(frozen=True, kw_only=True)
class Mode:
    """How a batch goes into a table. The functions that do it are in ``write/modes/by_name.py``.

    These properties tell the rest of the code what it may do with the mode's table.
    """

    name: ClassVar[str]
    """Its ``load_method`` in a pipeline file. The ledger stores it, so it cannot change."""
    needs_keys: ClassVar[bool] = True
    appends: ClassVar[bool] = False
    """Whether the mode has no key to match by, so that the ledger must record which rows were delivered."""
    mirrors_rows: ClassVar[bool] = False
    """Whether each of the source's rows belongs in the table.

    Such a table is swept, audited and reconciled, and its rejected rows are replayed in this mode. Otherwise they
    are appended if the mode needs no keys, and cannot be replayed if it does.
    """
    follows_changes: ClassVar[bool] = False
    """Whether a changed row replaces the stored one, or ends it. ``deletes`` and a change log need that."""
    only_adds: ClassVar[bool] = False
    """Whether the mode never updates or deletes a stored row."""
    replaces_table: ClassVar[bool] = False
    """Whether each load removes all the stored rows, whichever source they came from."""
    keeps_history: ClassVar[bool] = False
    """Whether a changed row is stored as a new version, beside the old one."""
    keeps_edits: ClassVar[bool] = False
    """Whether its table may have edited cells. A mode that identifies a row by its content cannot keep them."""
    takes_child_tables: ClassVar[bool] = False
    """Whether the mode can keep one row for each key, which child tables need."""
    can_skip_staging: ClassVar[bool] = False
    """Whether a first load keeps every row unchanged, so that rows can go straight into the table without staging."""
    ignore_case = False
    """Whether text keys match in any letter case. A mode offers that by declaring it as a field."""

    @classmethod
    def adds_every_row(cls) -> bool:
        """Whether the table gets each of the source's rows, and keeps the values that the row first had."""
        return cls.only_adds and cls.mirrors_rows

    @classmethod
    def skips_rows(cls) -> bool:
        """Whether the mode only adds rows, and leaves some out on purpose. A missing row then shows no late commit."""
        return cls.only_adds and not cls.mirrors_rows

    @property
    def updates_in_place(self) -> bool:
        """Whether a changed row overwrites the stored one."""
        return self.follows_changes and not self.keeps_history

    @property
    def own_columns(self) -> tuple[str, ...]:
        """The columns that the mode adds to the table. The author may choose their names."""
        return ()

    @property
    def end_column(self) -> str:
        """The column that is set in a row which is no longer current."""
        return DELETED_AT

    @property
    def keeps_duplicates(self) -> bool:
        """Whether the author wants every row kept when a batch has several rows with the same key."""
        return False

    @property
    def reads_everything(self) -> bool:
        """Whether each load reads the whole source, whatever the watermark."""
        return False

    @property
    def stores_rows(self) -> bool:
        """False for a partition that keeps only its counts or its schema."""
        return True

    def rendered(self, render: Callable[[Any], Any]) -> Mode:
        """A copy with its templates filled in."""
        return self

    @property
    def label(self) -> str:
        """The mode as the load log names it."""
        return self.name


@dataclass(frozen=True, kw_only=True)
class Upsert(Mode):
    """Insert new keys, update changed rows and leave the rest alone.

    :param ignore_case: Match text keys in any letter case.
    """

    name = "upsert"
    mirrors_rows = True
    follows_changes = True
    keeps_edits = True
    takes_child_tables = True
    can_skip_staging = True

    ignore_case: bool = False


@dataclass(frozen=True, kw_only=True)
class Append(Mode):
    """Add every incoming row, exactly once."""

    name = "append"
    mirrors_rows = True
    needs_keys = False
    appends = True
    only_adds = True
    can_skip_staging = True


@dataclass(frozen=True, kw_only=True)
class AppendNew(Mode):
    """Add the rows whose keys the table lacks, and change no stored row.

    :param ignore_case: Match text keys in any letter case.
    :param keep_duplicates: Add every row of a new key that the batch has more than once, and not just the latest.
    """

    name = "append_new"
    mirrors_rows = True
    only_adds = True
    keeps_edits = True
    takes_child_tables = True
    can_skip_staging = True

    ignore_case: bool = False
    keep_duplicates: bool = False

    @property
    def keeps_duplicates(self) -> bool:
        return self.keep_duplicates


@dataclass(frozen=True)
class AppendHigher(Mode):
    """Add the rows that are above the table's maximum in every one of some columns.

    :param fields: Those columns. Each is compared on its own.
    """

    name = "append_higher"
    needs_keys = False
    only_adds = True
    keeps_edits = True

    fields: Sequence[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", tuple(names(self.fields)))
        if not self.fields:
            raise ConfigError("append_higher needs at least one field to compare.")


@dataclass(frozen=True, kw_only=True)
class Replace(Mode):
    """Make the table equal to the source's full contents.

    :param allow_empty: Let an empty source empty the table.
    :param discard_edits: Go on although the table has edits, and drop them.
    """

    name = "replace"
    needs_keys = False
    replaces_table = True
    keeps_edits = True
    takes_child_tables = True
    can_skip_staging = True

    allow_empty: bool = False
    discard_edits: bool = False

    @property
    def reads_everything(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class History(Mode):
    """Keep every version of a row, with the times between which it was current.

    :param valid_from: The column for the time at which a load first saw the version.
    :param valid_to: The column for the time at which a load saw it end. It is NULL in the current version.
    """

    name = "history"
    mirrors_rows = True
    follows_changes = True
    keeps_history = True

    valid_from: str = "valid_from"
    valid_to: str = "valid_to"

    @property
    def own_columns(self) -> tuple[str, ...]:
        return self.valid_from, self.valid_to

    @property
    def end_column(self) -> str:
        return self.valid_to


BY_NAME: dict[str, type[Mode]] = {
    mode.name: mode for mode in (Upsert, Append, AppendNew, AppendHigher, Replace, History)
}
"""The modes that a pipeline file or a stream's state can name. The package exports them, and the reference lists them.

``IntoPartition`` is not among them, since a file chooses it by keys of its own.
"""
_RECALLED = {name: mode for name, mode in BY_NAME.items() if mode.mirrors_rows}


def mode_fields(mode: Mode) -> dict[str, Any]:
    """The mode's options as the ledger stores them, for ``recall_mode``."""
    return asdict(mode) if mode.name in _RECALLED else {}


def recall_mode(name: str, fields: dict[str, Any]) -> Mode | None:
    """A stream's last mode, if it is one that a repair or a replay can be loaded in."""
    return _RECALLED[name](**fields) if name in _RECALLED else None
