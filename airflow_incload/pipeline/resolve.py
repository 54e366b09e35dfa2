"""When a run starts, expands a pipeline's patterns into tables and adapts the defaults to each table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from airflow_incload.core.changelog import PipelineLogs
from airflow_incload.core.errors import ConfigError, NoSuchTableError
from airflow_incload.core.modes import Fallback
from airflow_incload.core.naming import is_pattern, snake_case
from airflow_incload.core.run import Run
from airflow_incload.core.schema import Schema, TableName
from airflow_incload.engines.connection import OWN_PREFIX
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.jobs import survey
from airflow_incload.jobs.feed import slot_key
from airflow_incload.jobs.slots import review_slots
from airflow_incload.pipeline.document import did_you_mean
from airflow_incload.pipeline.layers import Settings, matches, renames_in, spellings
from airflow_incload.pipeline.model import MatchedTable, TableBlock, TableOptions
from airflow_incload.pipeline.plan import CURSOR_KEYS, Pipeline, TablePlan, check_distinct_targets, layered, plan_table
from airflow_incload.sources.sql.source import SqlSource

Render = Callable[[TablePlan], TablePlan]
_KEYED_OPTIONS = ("deletes", "ignore_case", "keep_duplicates")
_CHOICES = {"load_method", "partition", "level", "replication_key", *_KEYED_OPTIONS}
"""An entry that sets one of these has chosen how its table is loaded."""


@dataclass(frozen=True)
class Resolution:
    tables: list[TablePlan]
    """With their templates rendered."""
    warnings: list[str] = field(default_factory=list)


def resolve(
    run: Run, pipeline: Pipeline, render: Render, only: Sequence[str] = (), *, missing_ok: bool = False
) -> Resolution:
    """``only`` limits the result to the tables of those names, which must all exist unless ``missing_ok`` is set."""
    run.doing("listing the tables")
    with shared_connections(run) as shared:
        found = _resolve(run, pipeline, render, only, missing_ok)
        shared.close()  # they are read-only, and DuckDB cannot also open the same file for writing
    return found


def _resolve(run: Run, pipeline: Pipeline, render: Render, only: Sequence[str], missing_ok: bool) -> Resolution:
    found = _Expansion(run, pipeline, render).result() if pipeline.patterns else None
    plans = found.tables if found else list(map(render, pipeline.tables))
    wanted = set(only)
    chosen = [plan for plan in plans if plan.name in wanted] if missing_ok else pipeline.only(only, plans)
    if name := survey.loaded_onto_itself(run, [(each.source, each.target) for each in chosen]):
        raise ConfigError(f"{name} would be loaded onto itself. Set the target's schema, or use another database.")
    names = {plan.name for plan in chosen}
    asked = [plan for plan in plans if plan.layers.optional_columns or (plan.name in names and _may_not_suit(plan))]
    schemas = survey.source_schemas(run, [plan.source for plan in asked])
    described = {plan.name: schemas.get(id(plan.source)) for plan in plans}
    if not schemas and (ruled := next((plan for plan in asked if plan.layers.optional_columns), None)):
        with ruled.source.open(run):  # if the source is down, raise that rather than blame a column rule
            pass
    _check_inherited_rules(run, plans, described)
    adapted = (_adapted(run, pipeline, plan, described[plan.name], render) for plan in chosen)
    slot = pipeline.file.name
    logs = PipelineLogs(slot, Counter(filter(None, (slot_key(plan.source, slot) for plan in plans))))
    warnings = [*(found.warnings if found else []), *review_slots(run, [plan.source for plan in plans], slot)]
    return Resolution([replace(plan, logs=logs) for plan in adapted], warnings)


class _Expansion:
    def __init__(self, run: Run, pipeline: Pipeline, render: Render) -> None:
        self.run, self.pipeline, self.render = run, pipeline, render
        self.excluded = [TableName.parse(text) for text in pipeline.file.exclude_tables]
        self.listings = [self._listing(pattern) for pattern in pipeline.patterns]

    def _listing(self, pattern: TablePlan) -> survey.TableList:
        probe = self.render(pattern)
        schema = TableName.parse(pattern.name).schema
        listing = survey.list_tables(self.run, cast("SqlSource", probe.source), probe.target, schema, is_pattern)
        wanted = TableName(TableName.parse(pattern.name).name, schema or listing.default_schema)
        tables = [table for table in listing.tables if matches(wanted, table) and not table.name.startswith(OWN_PREFIX)]
        if not tables:
            raise ConfigError(
                f"The pattern {pattern.name} matches no table in the schema {wanted.schema} of the source. "
                "Views are taken only by name."
            )
        return replace(listing, tables=tables)

    def result(self) -> Resolution:
        matched: dict[survey.TableId, list[tuple[TableBlock, survey.TableList]]] = {}
        for pattern, listing in zip(self.pipeline.patterns, self.listings, strict=True):
            for table in listing.tables:
                matched.setdefault((listing.database, table), []).append((pattern.entry, listing))
        plans, missing, named = list[TablePlan](), list[TablePlan](), set()
        for plan in map(self.render, self.pipeline.tables):
            table_id, exists = survey.locate(self.run, plan.source)
            named.add(table_id)
            if table_id and (patterns := matched.get(table_id)):
                plan = self._plan(plan.name, plan.entry, patterns)
            (plans if exists else missing).append(plan)
        # An entry overrides the table of its name even if it reads a query, or another database.
        taken = {plan.entry.name for plan in self.pipeline.tables}
        queried = {plan.entry.name.casefold() for plan in self.pipeline.tables if plan.entry.query}
        for table_id, patterns in matched.items():
            if table_id not in named and not any(matches(each, table_id[1]) for each in self.excluded):
                plan = self._matched(table_id[1], patterns)
                if not any(name in taken or name.casefold() in queried for name in (plan.name, str(table_id[1]))):
                    plans.append(plan)
        check_distinct_targets(plans)
        return Resolution(plans, [*self._gone(plans, missing), *self._unused_exclusions()])

    def _matched(self, table: TableName, patterns: list[tuple[TableBlock, survey.TableList]]) -> TablePlan:
        """Plan a table that a pattern matched.

        It gets the name that an entry would have, so adding one keeps its stream.
        """
        is_bare = table.schema == patterns[0][1].default_schema and any("." not in each.name for each, _ in patterns)
        entry = MatchedTable(name=table.name if is_bare else str(table))
        if "." in table.name or (not is_bare and patterns[0][1].names_schema):
            entry = MatchedTable(name=entry.name, source={"table": table.name, "schema": table.schema})
        return self._plan(entry.name, entry, patterns)

    def _plan(self, name: str, entry: TableBlock, patterns: list[tuple[TableBlock, survey.TableList]]) -> TablePlan:
        layers = layered(self.pipeline.file, entry, [pattern for pattern, _ in patterns])
        try:
            plan = plan_table(name, self.pipeline.file, entry, layers)
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None
        return self.render(plan)

    def _gone(self, plans: list[TablePlan], missing: list[TablePlan]) -> Iterator[str]:
        """Yield a warning for each table that was loaded before and is now gone from the source.

        An entry whose table never existed is an error. It is probably misspelt, and a pattern might load the intended
        table without the entry's column rules.
        """
        gone = survey.gone_tables(self.run, [(plan.source, plan.target) for plan in plans], [p.target for p in missing])
        for plan in missing:
            if plan.target.identity().place not in gone:
                hint = did_you_mean(plan.entry.name, (each.name for each in plans)) or "Check its spelling and schema."
                raise NoSuchTableError(f"The source has no table {plan.entry.name}, so nothing was loaded. {hint}")
            self._check_not_renamed(plan, plans)
        for stream in gone.values():
            assert stream.target
            yield f"{stream.source.label} is gone from the source. Its copy, {stream.target.label}, is kept."

    def _check_not_renamed(self, gone: TablePlan, plans: list[TablePlan]) -> None:
        hidden = [*gone.entry.exclude_columns, *gone.entry.mask]
        found = [plan for plan in plans if isinstance(plan.entry, MatchedTable)] if hidden else []
        schemas = survey.source_schemas(self.run, [plan.source for plan in found])
        for plan in found:
            schema = schemas.get(id(plan.source))
            is_alike = schema and any(_column(gone.block, schema, name) for name in hidden)
            if is_alike and not survey.was_loaded(self.run, plan.source, plan.target):
                raise ConfigError(
                    f"{gone.name} is gone from the source, and the new table {plan.name} has columns that its entry "
                    "hides. If it was renamed, rename the entry, and otherwise remove it; nothing was loaded."
                )

    def _unused_exclusions(self) -> Iterator[str]:
        tables = [table for listing in self.listings for table in listing.tables]
        for pattern in self.excluded:
            if not (is_pattern(str(pattern)) or any(matches(pattern, table) for table in tables)):
                yield f"exclude_tables names {pattern}, which is not among the tables that the patterns match."


def _may_not_suit(plan: TablePlan) -> bool:
    return not all(map(plan.layers.is_own, plan.layers.given_by)) or not plan.layers.is_own("keys", *_CHOICES)


def _check_inherited_rules(run: Run, plans: list[TablePlan], described: dict[str, Schema | None]) -> None:
    """An inherited column rule need not fit every table, but one that fits none is probably misspelt."""
    unused = {name for plan in plans for name in plan.layers.optional_columns}
    for plan in plans:
        if unused and (schema := described[plan.name] or survey.query_schema(run, plan.source)):
            renames = renames_in(plan.layers.layers)
            for name in (name for layer in plan.layers.layers for name in layer.ruled_columns):
                if any(_column(plan.block, schema, each) for each in spellings(name, renames)):
                    unused -= {*spellings(name, renames)}
    if unused:
        raise ConfigError(
            f"A column rule names {min(unused)}, which none of the source's tables has. Check its spelling, or move it "
            "to the entry of the query or file that it is for; nothing was loaded."
        )


def _column(block: TableOptions, schema: Schema, name: str) -> str | None:
    """The source column that has this name, either in the source or after renaming."""
    if found := schema.find(name):
        return found.name
    renamed = (old for old, new in block.rename.items() if new == name)
    converted = (each for each in schema.names if snake_case(each) == name)
    return next((each.name for old in (*renamed, *converted) if (each := schema.find(old))), None)


def _adapted(run: Run, pipeline: Pipeline, plan: TablePlan, schema: Schema | None, render: Render) -> TablePlan:
    """Drop or replace the inherited keys that do not suit the table. Its own entry's keys are never changed."""
    if schema is None:
        return plan
    layers, notes = plan.layers, []
    block, own = layers.block, set(filter(layers.is_own, layers.given_by))
    cursor_keys = [*CURSOR_KEYS, *["replication_method"] * (block.replication_method == "incremental")]
    if block.keys and "keys" not in own:
        suits = not schema.key and all(_column(block, schema, name) for name in block.keys)
        layers = layers if suits else layers.without("keys")
    if block.retention and block.retention.column and "retention" not in own:
        layers = layers if _column(block, schema, block.retention.column) else layers.without("retention")
    if (cursor := block.replication_key) and cursor != "xmin" and "replication_key" not in own:
        if name := _column(block, schema, cursor):
            layers = layers.changed(replication_key=name)
        else:
            layers = layers.without(*cursor_keys)
            notes.append(f"it has no column {cursor}, so it is read in full")
    fallback = None
    is_lacking = _lacks_key_or_cursor(run, plan, layers, schema)
    if is_lacking and plan.options.mode.needs_keys and (keys := survey.unique_key(run, plan.source, schema)):
        layers = layers.changed(keys=keys)
        notes.append(f"it has no primary key, so its rows are matched by {', '.join(keys)}, which is unique")
    elif is_lacking:
        why = "it has no primary key" if plan.options.mode.needs_keys else f"it has no column {cursor}"
        fallback = Fallback(why, _keeping_choice(plan))
        layers = layers.without(*cursor_keys, *_KEYED_OPTIONS).changed(load_method="replace")
        notes = [f"{why}, so it is read in full and replaced, with any duplicates"]
    if layers.block == block:
        return plan
    adapted = plan_table(plan.name, pipeline.file, plan.entry, layers)
    return render(replace(adapted, options=replace(adapted.options, fallback=fallback), notes=tuple(notes)))


def _keeping_choice(plan: TablePlan) -> str | None:
    """The inherited setting by which the table would keep the rows that leave the source."""
    if plan.block.deletes in ("soft", "keep"):
        return f"deletes: {plan.block.deletes}"
    return None if plan.options.mode.name == "upsert" else f"load_method: {plan.options.mode.name}"


def _lacks_key_or_cursor(run: Run, plan: TablePlan, layers: Settings, schema: Schema) -> bool:
    mode = plan.options.mode
    if layers.is_own(*_CHOICES):
        return False
    if mode.name == "append":  # without the cursor that it was meant to have, every run would add every row
        return bool(plan.block.replication_key) and not layers.block.replication_key
    if not mode.needs_keys or schema.key or layers.block.keys:
        return False
    return not survey.may_have_key(run, plan.target, schema)
