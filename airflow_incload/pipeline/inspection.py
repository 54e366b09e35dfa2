"""Asks a pipeline's sources and targets about its tables. Each question is asked once, and only if it is needed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from airflow_incload.core.schema import Schema, TableName
from airflow_incload.core.watermark import Stream
from airflow_incload.jobs.new_columns import earlier_columns
from airflow_incload.pipeline import survey
from airflow_incload.pipeline.facts import Hidden, TableFacts
from airflow_incload.pipeline.layers import HIDING_RULES, renames_in, spellings
from airflow_incload.pipeline.model import MatchedTable
from airflow_incload.pipeline.patterns import Expansion
from airflow_incload.pipeline.plan import TablePlan
from airflow_incload.sources.column_rules.source import RuledSource
from airflow_incload.targets.sql.target import SqlTarget


class Inspection:
    """The tables that this run loads are described together, and the pipeline's others only if one is asked about."""

    def __init__(self, expansion: Expansion, chosen: Sequence[TablePlan]) -> None:
        self.expansion = expansion
        self.run, self.ledgers, self.plans = expansion.run, expansion.ledgers, expansion.tables
        self._chosen = {plan.name for plan in chosen}
        self._schemas: dict[str, Schema | None] = {}
        self._target_schemas: dict[str, Schema] = {}

    def facts(self, plan: TablePlan) -> TableFacts:
        return _InspectedTable(self, plan)

    def chosen_first(self) -> list[TablePlan]:
        return sorted(self.plans, key=lambda plan: plan.name not in self._chosen)

    def _batch_of(self, plan: TablePlan) -> list[TablePlan]:
        is_chosen = plan.name in self._chosen
        return [each for each in self.plans if (each.name in self._chosen) == is_chosen]

    def schema(self, plan: TablePlan) -> Schema | None:
        if plan.name not in self._schemas:
            batch = self._batch_of(plan)
            found = survey.source_schemas(self.run, [each.source for each in batch])
            self._schemas |= {each.name: found.get(id(each.source)) for each in batch}
        return self._schemas.get(plan.name)

    def target_schema(self, plan: TablePlan) -> Schema:
        if plan.name not in self._target_schemas:
            batch = self._batch_of(plan)
            found = survey.target_schemas(self.run, [each.target for each in batch])
            self._target_schemas |= {each.name: found.get(id(each.target), Schema(())) for each in batch}
        return self._target_schemas[plan.name]

    @cached_property
    def parents(self) -> dict[int, list[TableName]]:
        """By ``id(source)``."""
        return survey.parents(self.run, [plan.source for plan in self.plans])

    @cached_property
    def hidden(self) -> Hidden:
        names: dict[str, str] = {}
        for plan in (*self.plans, *self.expansion.gone):  # what a gone table hid may have moved to another
            renames = renames_in(plan.settings.layers)
            for layer in plan.settings.layers:
                place = f"the entry of {plan.name}" if layer.is_own else layer.name
                for name in (name for rule in HIDING_RULES for name in layer.keys.get(rule, ())):
                    names |= dict.fromkeys(spellings(name, renames), place)
        if not any(isinstance(plan.entry, MatchedTable) for plan in self.plans):
            return Hidden(names)
        narrowed: dict[str, Schema] = {}
        for plan in self.plans:
            for name in self._held_columns(plan):
                names.setdefault(name, f"{plan.name}, where it is held")
            schema = self.schema(plan) if plan.block.columns else None
            if schema and len(plan.block.columns or ()) < len(schema.columns):
                narrowed[plan.name] = schema
        gone = {}
        for state in self.expansion.gone_states:
            rules = earlier_columns(state.stream, [state])
            if rules and (rules.hidden or rules.held):
                gone[state.stream.source.label] = rules
        return Hidden(names, narrowed, gone)

    def _held_columns(self, plan: TablePlan) -> Sequence[str]:
        """The columns that the table's next load would hold. A lake table is opened only if it has rules."""
        source = plan.source
        if not (isinstance(source, RuledSource) and (isinstance(plan.target, SqlTarget) or source.column_rules())):
            return ()
        stream = Stream.between(source.identity(), plan.target.identity(), plan.block.stream)
        earlier = earlier_columns(stream, self.ledgers.states(plan.target))
        if earlier is None or not (rules := source.after(earlier).column_rules()):
            return ()
        schema = self.schema(plan)
        return rules.held(schema.names if schema else earlier.held)


class _InspectedTable(TableFacts):
    is_inspected = True

    def __init__(self, inspection: Inspection, plan: TablePlan) -> None:
        super().__init__(plan.patterns)
        self.inspection, self.plan, self.run = inspection, plan, inspection.run

    def hidden(self) -> Hidden:
        return self.inspection.hidden

    def schema(self) -> Schema | None:
        return self.inspection.schema(self.plan)

    def column_names(self) -> Sequence[str]:
        schema = self.schema() or survey.described_alone(self.run, self.plan.source)
        return schema.names if schema else ()

    def earlier_column_names(self) -> Sequence[str]:
        own = self.inspection.ledgers.states(self.plan.target)
        names = list(self.target_schema().names) if own else []
        for state in (*own, *self.inspection.expansion.gone_states):
            names += [*state.columns, *(state.rules.columns if state.rules else ())]
        return names

    def parents(self) -> Sequence[TableName]:
        if not self.hidden().names:  # a parent passes on nothing but its rules that hide
            return ()
        return self.inspection.parents.get(id(self.plan.source), ())

    def unique_key(self, schema: Schema) -> list[str]:
        return survey.unique_key(self.run, self.plan.source, schema)

    def target_has_key(self, schema: Schema) -> bool:
        return survey.may_have_key(self.run, self.plan.target, schema)

    def target_schema(self) -> Schema:
        return self.inspection.target_schema(self.plan)

    def is_new(self) -> bool:
        return not self.inspection.ledgers.states(self.plan.target)
