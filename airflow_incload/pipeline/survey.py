"""Inspects whole databases: which tables they have, what those look like, and which have been dropped."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard, TypeVar

from airflow_incload.core.destination import StreamStatus, Target
from airflow_incload.core.errors import CannotOpenError, ConfigError, IncloadError, NoDatabaseError, PermanentError
from airflow_incload.core.naming import is_pattern
from airflow_incload.core.ports import Source
from airflow_incload.core.run import Run
from airflow_incload.core.schema import TEXT, Column, Schema, TableName
from airflow_incload.core.stream import Identity, Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.engines.database import Database
from airflow_incload.engines.urls import is_file
from airflow_incload.ledger.ledger import Ledger
from airflow_incload.sources.sql import last_run
from airflow_incload.sources.sql.source import SqlSource
from airflow_incload.targets.lake.target import LakeTarget
from airflow_incload.targets.sql.target import SqlTarget

T = TypeVar("T")
TableId: TypeAlias = tuple[str, TableName]
"""A database's id, and a table's name with its schema."""


@dataclass(frozen=True)
class TableList:
    database: str
    default_schema: str
    names_schema: bool
    """Whether the source sets ``schema``. If so, a dot in a table's name is part of the name."""
    tables: list[TableName]


def in_database(target: Target, run: Run) -> TypeGuard[SqlTarget]:
    """False for a lake or a warehouse. A connection that cannot be found is left for the table's load to report."""
    if not isinstance(target, SqlTarget):
        return False
    with suppress(IncloadError):
        return not target.in_warehouse(run)
    return True


def _opens_for_load(run: Run, end: Source | Target) -> bool:
    """Whether to open it as writable, so that the load can take over the connection. Nothing is written here.

    A file is opened read-only, since it would otherwise be created, or lock out other processes.
    """
    return isinstance(end, SqlTarget) and not is_file(end.endpoint_url(run))


def _connect(run: Run, end: SqlSource | SqlTarget) -> AbstractContextManager[Database]:
    return end.connect(run, writable=_opens_for_load(run, end))


@contextmanager
def _opened(run: Run, source: SqlSource) -> Iterator[Database]:
    with ExitStack() as stack:
        try:
            db = stack.enter_context(source.connect(run, writable=False))
        except ConfigError as error:
            raise CannotOpenError(str(error)) from None
        yield db


def _with_schema(db: Database, name: TableName) -> TableName:
    return TableName(name.name, name.schema or db.catalog.default_schema)


def list_tables(run: Run, source: SqlSource, target: Target, schema: str | None) -> TableList:
    """The tables of one schema or, if ``schema`` is a pattern, of all schemas.

    The target's own schema is then left out, or each run would copy the copies.
    """
    home = None
    if in_database(target, run) and target.schema and is_pattern(schema or ""):
        with suppress(IncloadError), _connect(run, target) as db:
            home = (db.sql.database_id(), target.schema)
    with _opened(run, source) as db:
        default = source.schema or _with_schema(db, db.catalog.resolve(TableName("_incload"))).schema or ""
        id_ = db.sql.database_id()
        tables = db.survey([] if is_pattern(schema or "") else [schema or default]).tables()
        names = sorted((_with_schema(db, name) for name in tables if (id_, name.schema) != home), key=str)
        return TableList(id_, default, bool(source.schema), names)


def locate(run: Run, source: Source) -> tuple[TableId | None, bool]:
    """The source's table, and whether it exists. For a query, a file or an API, this is ``(None, True)``."""
    if not (isinstance(source, SqlSource) and source.table):
        return None, True
    with _opened(run, source) as db:
        name = db.catalog.resolve(TableName.parse(source.table, source.schema))
        return (db.sql.database_id(), _with_schema(db, name)), db.catalog.has_table(name)


def source_schemas(run: Run, sources: Sequence[Source]) -> dict[int, Schema]:
    """Each source table's columns and key, by ``id(source)``."""
    return _about_each(run, sources, lambda db, _: db.catalog.describe_source)


def described_alone(run: Run, source: Source) -> Schema | None:
    """The columns of a SQL source's table or query.

    None for a missing table or another kind of source. A connection error is raised.
    """
    if not isinstance(source, SqlSource):
        return None
    with source.connect(run, writable=False) as db:
        if source.table:
            return db.catalog.describe_source(db.catalog.resolve(TableName.parse(source.table, source.schema)))
        query = last_run.bound(db, source.query or "", last_run.BEGINNING, source.cursor_timezone)
        return Schema(tuple(db.catalog.describe_query(query)))


def target_schemas(run: Run, targets: Sequence[Target]) -> dict[int, Schema]:
    """The columns of each target table that exists, by ``id(target)``. Those in a lake or a warehouse have no types."""
    in_databases = [target for target in targets if in_database(target, run)]
    schemas = _about_each(run, in_databases, lambda db, _: db.catalog.describe)
    for target in targets:
        if not in_database(target, run) and (status := _status(run, target)):
            schemas[id(target)] = Schema(tuple(Column(name, TEXT) for name in status.target_facts.columns))
    return schemas


def parents(run: Run, sources: Sequence[Source]) -> dict[int, list[TableName]]:
    """The tables that each source table is a partition of or inherits from, by ``id(source)``."""
    return _about_each(run, sources, lambda db, _: db.survey([]).parents().get, strict=True)


def sizes(run: Run, sources: Sequence[Source]) -> dict[int, int]:
    """Each source table's approximate size in bytes, by ``id(source)``."""
    return _about_each(run, sources, lambda db, names: db.survey({name.schema for name in names}).tables().get)


def _about_each(
    run: Run,
    ends: Sequence[Source | Target],
    asker: Callable[[Database, list[TableName]], Callable[[TableName], T | None]],
    strict: bool = False,
) -> dict[int, T]:
    """Look up one fact about each SQL table, and return the answers by ``id(end)``.

    A table that cannot be inspected is left out, and its own load then reports the error. With ``strict``, a transient
    error is raised.
    """
    by_database = defaultdict[object, list[SqlSource | SqlTarget]](list)
    for end in ends:
        if isinstance(end, SqlSource | SqlTarget) and end.table:
            by_database[end.address].append(end)
    ignored = PermanentError if strict else IncloadError
    answers: dict[int, T | None] = {}
    for group in by_database.values():
        names = [TableName.parse(end.table or "", end.schema) for end in group]
        with suppress(ignored), _connect(run, group[0]) as db, db.catalog.cached(names):
            ask = asker(db, names)
            for end, name in zip(group, names, strict=True):
                with suppress(ignored):
                    answers[id(end)] = ask(db.catalog.resolve(name))
        run.check()
    return {key: answer for key, answer in answers.items() if answer is not None}


def may_have_key(run: Run, target: Target, source: Schema) -> bool:
    """Whether the target has a key whose columns the source has too. True if the target cannot be reached."""
    try:
        with target.open(run, writable=_opens_for_load(run, target)) as session:
            keys = session.keys()
            return bool(keys) and all(map(source.find, keys))
    except NoDatabaseError:
        return False
    except IncloadError:
        run.check()
        return True


def unique_key(run: Run, source: Source, schema: Schema) -> list[str]:
    """The columns of the shortest unique index that covers every row, or none."""
    assert isinstance(source, SqlSource)
    required = {column.name for column in schema.columns if not column.nullable}
    indexes = []
    with suppress(PermanentError), source.connect(run, writable=False) as db:
        name = db.catalog.resolve(TableName.parse(source.table or "", source.schema))
        indexes = db.catalog.unique_indexes(name, schema.names) if required else []
    keys = []
    for index in indexes:
        covers_every_row = index.plain and not index.where and set(index.columns) <= required
        if covers_every_row and index.columns:
            keys.append(list(index.columns))
    return min(keys, key=lambda key: (len(key), key), default=[])


def _status(run: Run, target: Target) -> StreamStatus | None:
    """The table's status in its ledger, with all its streams as ``others``. None after a permanent error."""
    with suppress(PermanentError), target.open(run, writable=_opens_for_load(run, target)) as session:
        return session.status(Stream("", Identity("", ""), target.identity()))
    return None


class Ledgers:
    """The streams' states in a pipeline's targets. Each ledger is read once, however many tables it serves."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._states: dict[object, dict[str, list[StreamState]]] = {}

    def states(self, target: Target) -> Sequence[StreamState]:
        """The states of the streams that load this table."""
        return self._by_table(target).get(_table_of(target.identity()), ())

    def all_states(self, target: Target) -> list[StreamState]:
        """All the states in the target's ledger, those of other tables too."""
        return [state for states in self._by_table(target).values() for state in states]

    def _by_table(self, target: Target) -> dict[str, list[StreamState]]:
        key: object = target.identity().place
        if isinstance(target, SqlTarget):
            key = target.address, target.ledger_schema or TableName.parse(target.table, target.schema).schema
        if key not in self._states:
            by_table = defaultdict(list)
            for state in self._read(target):
                by_table[_table_of(state.stream.target or target.identity())].append(state)
            self._states[key] = by_table
        return self._states[key]

    def _read(self, target: Target) -> Sequence[StreamState]:
        if not isinstance(target, SqlTarget):
            status = _status(self.run, target)
            return status.others if status else ()
        with suppress(ConfigError):  # it may not exist yet
            if warehouse := target.in_warehouse(self.run):
                return warehouse.all_states(self.run)
            with _connect(self.run, target) as db:
                name = db.catalog.resolve(TableName.parse(target.table, target.schema))
                return Ledger(db, name, target.ledger_schema).all_states()
        return ()


def _table_of(target: Identity) -> str:
    """The table's name without its database, which may be reached by another connection than before."""
    return target.place.removeprefix(f"{target.database}/")


def loaded_onto_itself(run: Run, loads: Sequence[tuple[Source, Target]]) -> TableName | None:
    """The first table that is its own target."""
    is_shared: dict[object, bool] = {}
    for source, target in loads:
        if not (isinstance(source, SqlSource) and source.table and in_database(target, run)):
            continue
        addresses = (source.address, target.address)
        if addresses not in is_shared:
            is_shared[addresses] = _is_one_database(run, source, target)
        if is_shared[addresses] and _table_in(run, source) == _table_in(run, target):
            return _table_in(run, source)
    return None


def _is_one_database(run: Run, source: SqlSource, target: SqlTarget) -> bool:
    """Whether both are in one database. False if either cannot be reached, as when the target does not exist yet."""
    with suppress(IncloadError), _connect(run, source) as read, _connect(run, target) as written:
        return read.sql.started_at == written.sql.started_at and read.sql.instance_id() == written.sql.instance_id()
    return False


def _table_in(run: Run, end: SqlSource | SqlTarget) -> TableName:
    with _connect(run, end) as db:
        return db.catalog.resolve(TableName.parse(end.table or "", end.schema))


def gone_tables(
    run: Run, ledgers: Ledgers, loaded: Sequence[tuple[Source, Target]], others: Sequence[Target]
) -> dict[str, StreamState]:
    """The states of this DAG's streams whose source table no longer exists, by the ``place`` of their target."""
    sources = {source.identity().database: source for source, _ in loaded if isinstance(source, SqlSource)}
    targets = [target for _, target in loaded]
    current = {target.identity().place for target in targets}
    not_loaded = {}
    for target in _other_ledgers(run, [*targets, *others], current):
        # The latest comes last, so that it replaces the stream of an earlier filter.
        for state in sorted(ledgers.all_states(target), key=lambda state: state.read_at):
            stream = state.stream
            if state.loaded_by.dag_id != run.caller.dag_id or stream.source.is_query:
                continue
            if stream.source.database in sources and stream.target and stream.target.place not in current:
                not_loaded[stream.target.place] = state
    gone = {}
    for place, state in not_loaded.items():
        source = sources[state.stream.source.database]
        if not _source_exists(run, source, state.stream):
            gone[place] = state
    return gone


def _other_ledgers(run: Run, targets: Sequence[Target], current: Collection[str]) -> Iterator[Target]:
    """A target for each ledger that may know of tables besides the ``current`` ones. Each lake table has its own."""
    by_schema = {}
    for target in targets:
        if isinstance(target, SqlTarget):
            by_schema[target.address, TableName.parse(target.table, target.schema).schema] = target
    yield from by_schema.values()
    lakes = {target.schema_key: target for target in targets if isinstance(target, LakeTarget)}
    for lake in lakes.values():
        with suppress(PermanentError):  # the catalog does not exist yet, or may not be listed
            yield from [table for table in lake.beside(run) if table.identity().place not in current]


def _source_exists(run: Run, source: SqlSource, stream: Stream) -> bool:
    table = TableName.parse(stream.source.place.removeprefix(f"{stream.source.database}/"))
    with source.connect(run, writable=False) as db:
        return db.catalog.has_table(db.catalog.resolve(table))
