"""Expands a pipeline's patterns into the tables that the source has now."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

from airflow_incload.core.errors import ConfigError, NoSuchTableError
from airflow_incload.core.naming import is_pattern
from airflow_incload.core.run import Run
from airflow_incload.core.schema import TableName
from airflow_incload.core.stream import Identity
from airflow_incload.core.stream_state import StreamState
from airflow_incload.engines.connection import OWN_PREFIX
from airflow_incload.pipeline import survey
from airflow_incload.pipeline.document import did_you_mean
from airflow_incload.pipeline.facts import TableFacts
from airflow_incload.pipeline.layers import matches
from airflow_incload.pipeline.model import MatchedTable, TableBlock
from airflow_incload.pipeline.plan import Pipeline, Render, TablePlan, check_distinct_targets, plan_table
from airflow_incload.sources.sql.source import SqlSource
from airflow_incload.write.target_table import hidden_name


@dataclass(frozen=True)
class _Match:
    """A pattern that matches a table, and the listing in which it does."""

    pattern: TableBlock
    listing: survey.TableList


class Expansion:
    def __init__(self, run: Run, pipeline: Pipeline, render: Render) -> None:
        self.run = run
        self.pipeline = pipeline
        self.render = render
        self.ledgers = survey.Ledgers(run)
        self.tables: list[TablePlan] = []
        """The file's entries, then the tables that only a pattern names."""
        self.gone: list[TablePlan] = []
        """The entries whose table no longer exists."""
        self.gone_states: list[StreamState] = []
        """The last states of the tables that were loaded and no longer exist."""
        self._excluded = [TableName.parse(text) for text in pipeline.file.exclude_tables]
        self._listings = [self._listing(pattern) for pattern in pipeline.patterns]
        if pipeline.patterns:
            self._expand()
            self._find_gone()
        else:
            self.tables = list(map(render, pipeline.tables))

    def _listing(self, pattern: TablePlan) -> survey.TableList:
        probe = self.render(pattern)
        named = TableName.parse(pattern.name)
        listing = survey.list_tables(self.run, cast("SqlSource", probe.source), probe.target, named.schema)
        wanted = TableName(named.name, named.schema or listing.default_schema)
        tables = [table for table in listing.tables if matches(wanted, table) and not table.name.startswith(OWN_PREFIX)]
        if not tables:
            raise ConfigError(
                f"The pattern {pattern.name} matches no table in the schema {wanted.schema} of the source. "
                "Patterns do not match views, so list a view by its name."
            )
        return replace(listing, tables=tables)

    def _expand(self) -> None:
        matched = self._matched()
        named = self._add_entries(matched)
        self._add_matches({table_id: found_by for table_id, found_by in matched.items() if table_id not in named})
        check_distinct_targets(self.tables)

    def _matched(self) -> dict[survey.TableId, list[_Match]]:
        matched: dict[survey.TableId, list[_Match]] = {}
        for pattern, listing in zip(self.pipeline.patterns, self._listings, strict=True):
            for table in listing.tables:
                matched.setdefault((listing.database, table), []).append(_Match(pattern.entry, listing))
        return matched

    def _add_entries(self, matched: dict[survey.TableId, list[_Match]]) -> set[survey.TableId | None]:
        """Add the file's entries, each with the patterns that match its table. Returns the tables that they name."""
        named = set()
        for plan in map(self.render, self.pipeline.tables):
            table_id, exists = survey.locate(self.run, plan.source)
            named.add(table_id)
            if table_id in matched:
                plan = self._plan(plan.name, plan.entry, matched[table_id])
            if exists:
                self.tables.append(plan)
            else:
                self.gone.append(plan)
        return named

    def _add_matches(self, matched: dict[survey.TableId, list[_Match]]) -> None:
        """Add the tables that only a pattern names."""
        # An entry overrides the table of its name even if it reads a query, or another database.
        taken = {plan.entry.name for plan in self.pipeline.tables}
        queried = {plan.entry.name.casefold() for plan in self.pipeline.tables if plan.entry.query}
        for (_, table), found_by in matched.items():
            if any(matches(pattern, table) for pattern in self._excluded):
                continue
            entry = _entry_for(table, found_by)
            if not any(name in taken or name.casefold() in queried for name in (entry.name, str(table))):
                self.tables.append(self._plan(entry.name, entry, found_by))

    def _plan(self, name: str, entry: TableBlock, found_by: list[_Match]) -> TablePlan:
        facts = TableFacts([match.pattern for match in found_by])
        try:
            return self.render(plan_table(name, self.pipeline.file, entry, facts))
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None

    def _find_gone(self) -> None:
        """Find the tables that are gone from the source. An entry whose table was never loaded is an error.

        Such an entry is probably misspelt, and a pattern might load the intended table without its column rules.
        """
        loaded = [(plan.source, plan.target) for plan in self.tables]
        gone = survey.gone_tables(self.run, self.ledgers, loaded, [plan.target for plan in self.gone])
        for plan in self.gone:
            if plan.target.identity().place not in gone:
                hint = did_you_mean(plan.entry.name, (table.name for table in self.tables))
                hint = hint or "Check its spelling and schema."
                raise NoSuchTableError(f"The source has no table {plan.entry.name}, so nothing was loaded. {hint}")
        self.gone_states = list(gone.values())

    def warnings(self) -> Iterator[str]:
        tables = [table for listing in self._listings for table in listing.tables]
        if tables:
            for pattern in self._excluded:
                if not (is_pattern(str(pattern)) or any(matches(pattern, table) for table in tables)):
                    yield f"exclude_tables names {pattern}, which is not among the tables that the patterns match."


def gone_notice(state: StreamState) -> str:
    stream = state.stream
    assert stream.target
    gone = f"{stream.source.label} is gone from the source."
    if state.first_load:
        hidden = hidden_name(table_of(stream.target), stream.name)
        return f"{gone} Its first load never ended. The rows that it copied are in {hidden}, which you may drop."
    return f"{gone} Its copy, {stream.target.label}, is kept."


def table_of(target: Identity) -> TableName:
    return TableName.parse(target.place.removeprefix(f"{target.database}/"))


def _entry_for(table: TableName, found_by: list[_Match]) -> MatchedTable:
    """The entry for a table that a pattern found.

    It gets the name that an explicit entry would have, so the table keeps its stream if the author adds one.
    """
    listing = found_by[0].listing
    is_bare = table.schema == listing.default_schema and any("." not in match.pattern.name for match in found_by)
    name = table.name if is_bare else str(table)
    if "." in table.name or (listing.names_schema and not is_bare):
        return MatchedTable(name=name, source={"table": table.name, "schema": table.schema})
    return MatchedTable(name=name)
