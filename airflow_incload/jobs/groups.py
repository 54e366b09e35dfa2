"""Sorts tables into the groups that commit together: those that the target's foreign keys join."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from airflow_incload.core.destination import Target
from airflow_incload.core.errors import IncloadError, RefusedError
from airflow_incload.core.run import Run
from airflow_incload.core.schema import ForeignKey, TableName


@dataclass(frozen=True)
class Group:
    members: tuple[int, ...]
    """Indexes into the list of targets, parents first."""
    keys: tuple[ForeignKey, ...] = ()
    """The foreign keys between the members."""
    refusal: RefusedError | None = None


def groups_of(run: Run, targets: Sequence[Target]) -> list[Group]:
    by_database = defaultdict[Hashable, dict[int, Target]](dict)
    for index, target in enumerate(targets):
        with suppress(IncloadError):  # each table's own load then says what is wrong with the target
            if target.commits_together(run):
                by_database[target.connection_key][index] = target
    groups: list[Group] = []
    for of_one_database in by_database.values():
        with suppress(IncloadError):
            groups += _joined(run, of_one_database)
        run.check()
    grouped = {index for group in groups for index in group.members}
    groups += [Group((index,)) for index in range(len(targets)) if index not in grouped]
    return sorted(groups, key=lambda group: min(group.members))


@dataclass(frozen=True)
class Unit:
    """Tables that must be loaded in the same job: one group, or all the groups whose tables share a slot."""

    groups: Sequence[Group]
    is_logged: bool

    @property
    def members(self) -> list[int]:
        return [index for group in self.groups for index in group.members]


def units_of(groups: Sequence[Group], slots: Sequence[Hashable]) -> list[Unit]:
    """Join the groups that share a slot. ``slots`` has each target's slot key, or None."""
    alone: list[Unit] = []
    joined: dict[frozenset[Hashable], list[Group]] = {}
    for group in groups:
        own_slots = frozenset(slots[index] for index in group.members if slots[index])
        if not own_slots:
            alone.append(Unit([group], is_logged=False))
            continue
        overlapping = [slot_keys for slot_keys in joined if slot_keys & own_slots]
        earlier_groups = []
        for slot_keys in overlapping:
            earlier_groups += joined.pop(slot_keys)
        joined[own_slots.union(*overlapping)] = [*earlier_groups, group]
    logged = [Unit(sharing, is_logged=True) for sharing in joined.values()]
    return sorted([*alone, *logged], key=lambda unit: min(unit.groups[0].members))


def _joined(run: Run, targets: dict[int, Target]) -> list[Group]:
    first, *others = targets.values()
    keys, names = first.foreign_keys(run, others)
    indexes = defaultdict[TableName, list[int]](list)
    for index, name in zip(targets, names, strict=bool(keys)):
        indexes[name].append(index)
    between_targets = (key for key in keys if {key.table, key.parent} <= indexes.keys())
    return [_group(component, indexes) for component in _components(between_targets)]


def _components(keys: Iterable[ForeignKey]) -> Iterator[list[ForeignKey]]:
    """The keys of each set of tables that are connected by foreign keys."""
    around = defaultdict[TableName, list[ForeignKey]](list)
    for key in keys:
        around[key.table].append(key)
        around[key.parent].append(key)
    while around:
        component: list[ForeignKey] = []
        reached = [next(iter(around))]
        for table in reached:  # the list grows as the keys lead to other tables
            for key in around.pop(table, []):
                component.append(key)
                reached += [key.table, key.parent]
        yield list(dict.fromkeys(component))


def _group(keys: list[ForeignKey], indexes: dict[TableName, list[int]]) -> Group:
    tables = sorted({end for key in keys for end in (key.table, key.parent)}, key=indexes.__getitem__)
    refusal = None
    try:
        tables = _parents_first(tables, keys)
    except CycleError:
        try:
            tables = _parents_first(tables, [key for key in keys if not key.deferrable])
        except CycleError as error:
            refusal = _refusal(error.args[1], keys)
    if shared := next((table for table in tables if len(indexes[table]) > 1), None):
        refusal = RefusedError(
            f"{shared} has foreign keys and several sources, and cannot take them in one commit. Load it from one "
            "query, or drop those keys; nothing was loaded."
        )
    return Group(tuple(index for table in tables for index in indexes[table]), tuple(keys), refusal)


def _parents_first(tables: list[TableName], keys: list[ForeignKey]) -> list[TableName]:
    order = TopologicalSorter[TableName](dict.fromkeys(tables, ()))
    for key in keys:
        if key.parent != key.table:
            order.add(key.table, key.parent)
    return list(order.static_order())


def _refusal(cycle: list[TableName], keys: list[ForeignKey]) -> RefusedError:
    names = [key.name for key in keys if key.table != key.parent and {key.table, key.parent} <= {*cycle}]
    path = " -> ".join(table.name for table in cycle)
    return RefusedError(
        f"The target's foreign keys {', '.join(names)} form a cycle ({path}), and "
        "none can be deferred. Make one DEFERRABLE, or drop it; nothing was loaded."
    )
