"""Asks a pipeline's sources and targets about its tables. Each question is asked once, and only if it is needed."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

from airflow_incload.core.destination import Target
from airflow_incload.core.errors import PermanentError
from airflow_incload.core.schema import Schema, TableName
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.jobs.new_columns import earlier_columns
from airflow_incload.pipeline import survey
from airflow_incload.pipeline.facts import Hidden, Original, TableFacts
from airflow_incload.pipeline.layers import renames_in, spellings
from airflow_incload.pipeline.originals import original_of, recorded_original
from airflow_incload.pipeline.patterns import Expansion
from airflow_incload.pipeline.plan import TablePlan
from airflow_incload.targets.lake.target import LakeTarget


class Inspection:
    """Caches what is known of a pipeline's tables.

    The tables that this run loads are described in one batch. The others are described in a second batch, and only if
    one of them is needed.
    """

    def __init__(self, expansion: Expansion, chosen: Sequence[TablePlan]) -> None:
        self.expansion = expansion
        self.run = expansion.run
        self.ledgers = expansion.ledgers
        self.plans = expansion.tables
        self._chosen = {plan.name for plan in chosen}
        self._lake_tables: dict[Hashable, Mapping[str, Target]] = {}
        self._schemas: dict[str, Schema | None] = {}
        self._target_schemas: dict[str, Schema] = {}

    def facts(self, plan: TablePlan) -> TableFacts:
        return _InspectedTable(self, plan)

    def chosen_first(self) -> list[TablePlan]:
        return sorted(self.plans, key=lambda plan: plan.name not in self._chosen)

    def _batch_of(self, plan: TablePlan) -> list[TablePlan]:
        is_chosen = plan.name in self._chosen
        return [other for other in self.plans if (other.name in self._chosen) == is_chosen]

    def schema(self, plan: TablePlan) -> Schema | None:
        if plan.name not in self._schemas:
            batch = self._batch_of(plan)
            schemas = survey.source_schemas(self.run, [other.source for other in batch])
            self._schemas |= {other.name: schemas.get(id(other.source)) for other in batch}
        return self._schemas.get(plan.name)

    def target_schema(self, plan: TablePlan) -> Schema:
        if plan.name not in self._target_schemas:
            batch = self._batch_of(plan) if plan.target.connection_key else [plan]
            schemas = survey.target_schemas(self.run, [other.target for other in batch])
            self._target_schemas |= {other.name: schemas.get(id(other.target), Schema(())) for other in batch}
        return self._target_schemas[plan.name]

    @cached_property
    def parents(self) -> dict[int, list[TableName]]:
        """The tables that each source table is a partition of or inherits from, by ``id(source)``."""
        return survey.parents(self.run, [plan.source for plan in self.plans])

    @cached_property
    def hidden(self) -> Hidden:
        names: dict[str, str] = {}
        for plan in (*self.plans, *self.expansion.gone):  # a dropped table's hidden columns may have moved
            renames = renames_in(plan.settings.layers)
            for layer in plan.settings.layers:
                place = f"the entry of {plan.name}" if layer.is_own else layer.name
                for name in layer.hidden_columns:
                    names |= dict.fromkeys(spellings(name, renames), place)
        return Hidden(names)

    @cached_property
    def hides_columns(self) -> bool:
        return bool(self.hidden.names) or any(plan.block.columns or plan.block.new_columns for plan in self.plans)

    @cached_property
    def originals(self) -> list[Original]:
        originals = []
        for plan in (*self.plans, *self.expansion.gone):
            stream = Stream.between(plan.source.identity(), plan.target.identity(), plan.block.stream)
            states = self.ledgers.states(plan.target) if self.has_copy(plan) else ()
            earlier = earlier_columns(stream, states)
            if original := original_of(plan, self.schema(plan), earlier):
                originals.append(original)
        for state in self.other_states:
            earlier = earlier_columns(state.stream, [state])
            table = TableName(state.stream.source.label.rpartition(".")[2])
            if earlier and (original := recorded_original(table, earlier)):
                originals.append(original)
        return originals

    @cached_property
    def other_states(self) -> list[StreamState]:
        """The states of the tables that the pipeline once loaded, and no longer does."""
        targets = {plan.target.schema_key: plan.target for plan in self.plans}
        loaded = {plan.target.identity().place for plan in (*self.plans, *self.expansion.gone)}
        states: list[StreamState] = []
        for target in targets.values():
            beside = self._beside(target) if isinstance(target, LakeTarget) else {"": target}
            for place, other in beside.items():
                if place not in loaded:
                    states += self.ledgers.all_states(other)
        ours = (state for state in states if state.loaded_by.dag_id == self.run.caller.dag_id)
        return [state for state in ours if state.stream.target and state.stream.target.place not in loaded]

    def has_copy(self, plan: TablePlan) -> bool:
        if isinstance(plan.target, LakeTarget):
            return plan.target.identity().place in self._beside(plan.target)
        return bool(self.ledgers.states(plan.target))

    def _beside(self, target: LakeTarget) -> Mapping[str, Target]:
        """The tables in the target's folder or namespace, by their ``place``."""
        if target.schema_key not in self._lake_tables:
            tables: Sequence[Target]
            try:
                tables = target.beside(self.run)
            except PermanentError:  # the catalog does not exist yet, or may not be listed
                tables = [plan.target for plan in self.plans if self.ledgers.states(plan.target)]
            self._lake_tables[target.schema_key] = {table.identity().place: table for table in tables}
        return self._lake_tables[target.schema_key]


class _InspectedTable(TableFacts):
    is_inspected = True

    def __init__(self, inspection: Inspection, plan: TablePlan) -> None:
        super().__init__(plan.patterns)
        self.inspection = inspection
        self.plan = plan
        self.run = inspection.run

    def hidden(self) -> Hidden:
        return self.inspection.hidden

    def originals(self) -> Sequence[Original]:
        return self.inspection.originals

    def has_copy(self) -> bool:
        return self.inspection.has_copy(self.plan)

    def schema(self) -> Schema | None:
        return self.inspection.schema(self.plan)

    def column_names(self) -> Sequence[str]:
        schema = self.schema() or survey.described_alone(self.run, self.plan.source)
        return schema.names if schema else ()

    def earlier_column_names(self) -> Sequence[str]:
        ledgers = self.inspection.ledgers
        own = ledgers.states(self.plan.target)
        names = list(self.target_schema().names) if own else []
        gone = [state for plan in self.inspection.expansion.gone for state in ledgers.states(plan.target)]
        for state in (*own, *self.inspection.other_states, *gone):
            names += state.schema.columns
            if state.rules:
                names += state.rules.columns
            if state.source_table:
                names += state.source_table.lost_names
        return names

    def parents(self) -> Sequence[TableName]:
        if not self.inspection.hides_columns:  # a table inherits only hidden columns from its parent
            return ()
        return self.inspection.parents.get(id(self.plan.source), ())

    def unique_key(self, schema: Schema) -> list[str]:
        return survey.unique_key(self.run, self.plan.source, schema)

    def target_has_key(self, schema: Schema) -> bool:
        return survey.may_have_key(self.run, self.plan.target, schema)

    def target_schema(self) -> Schema:
        return self.inspection.target_schema(self.plan)

    def is_new(self) -> bool:
        return not (self.has_copy() and self.inspection.ledgers.states(self.plan.target))
