"""The options that Delta and Iceberg targets share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from airflow_incload.core.modes import names
from airflow_incload.core.ports import Target
from airflow_incload.core.run import Run

if TYPE_CHECKING:
    from airflow_incload.targets.lake.session import LakeSession
    from airflow_incload.targets.lake.table import LakeTable


class LakeTarget(Target):
    def __init__(
        self,
        table: str,
        keys: Sequence[str] | None,
        conn_id: str | None,
        loaded_at: bool,
        show_rows: bool,
        exclusive: bool,
    ) -> None:
        self.table = table
        self.keys = names(keys)
        self.conn_id = conn_id
        self.loaded_at = loaded_at
        self.show_rows = show_rows
        self.exclusive = exclusive

    @abstractmethod
    def _table(self, run: Run, writable: bool) -> AbstractContextManager[LakeTable]: ...

    @contextmanager
    def open(self, run: Run, *, writable: bool = True) -> Iterator[LakeSession]:
        from airflow_incload.targets.lake.database import connect
        from airflow_incload.targets.lake.session import LakeSession

        with self._table(run, writable) as table, connect(table, run) as db:
            yield LakeSession(db, names(self.keys), self.exclusive, self.loaded_at, self.keys_are_inferred)
