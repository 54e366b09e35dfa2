"""Sends an asset event for each change, even if the task that committed it fails afterwards.

The ledger names the load that last changed each table. A Variable names the last one that was announced, and is written
only once Airflow has the event. So any later run can tell that an event is still to be sent.

Airflow drops the events of a task that fails, and clears its XCom on each try. A task that loads many tables may fail
after some have committed, so it leaves its events in Variables for a later task to send.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, Variable

from airflow_incload.bridge import signals
from airflow_incload.bridge.services import TaskVariables
from airflow_incload.core.destination import Target
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Caller, log
from airflow_incload.core.stream import digest
from airflow_incload.core.words import counted

if TYPE_CHECKING:
    from airflow.sdk import Context


@dataclass(frozen=True)
class Event:
    uri: str
    extra: dict[str, Any]
    changes: dict[str, str] = field(default_factory=dict)
    """By stream, the id of the load that the event announces. A child table has a stream of its own."""
    is_late: bool = False
    """Whether the event is for an earlier run's change. The run that recorded the event changed no row itself."""

    @classmethod
    def of(cls, target: Target, result: LoadResult) -> Event:
        states = [load.state for load in (result, *result.children)]
        changes = {state.stream.name: state.changed_by for state in states if state.changed_by}
        return cls(signals.asset_of(target).name, result.as_json(), changes, is_late=not result.has_changed_rows)

    def is_owed(self, announced: Mapping[str, str]) -> bool:
        if not self.is_late:
            return True
        was_announced = self.changes.items() <= announced.items()
        return not was_announced

    def emit(self, context: Context) -> None:
        context["outlet_events"][signals.LOADS].add(Asset(self.uri), extra=self.extra)


class Announced:
    """The last change that was announced, for each stream of one task or pipeline."""

    def __init__(self, *owner: str | None) -> None:
        self._key = f"_incload_announced.{digest(*owner)}"

    def read(self) -> dict[str, str]:
        try:
            return dict(json.loads(TaskVariables().get(self._key) or "{}"))
        except (ValueError, TypeError):
            return {}

    def add(self, events: Sequence[Event]) -> None:
        """Record the events as sent. Call it from a success callback, since Airflow has the events only by then."""
        if news := {stream: load for event in events for stream, load in event.changes.items()}:
            description = "The loads whose asset events were sent. If you delete it, each table gets one more event."
            Variable.set(self._key, json.dumps(self.read() | news), description=description)


def _prefix(dag_id: str | None, task_id: str | None) -> str:
    return f"_incload_events.{digest(dag_id, task_id)}."


def _key(task: Caller) -> str:
    return f"{_prefix(task.dag_id, task.task_id)}{digest(task.run_id)}.{task.map_index}"


def _parsed(text: str | None) -> list[Event]:
    try:
        return [
            Event(
                uri=str(fields["uri"]),
                extra=dict(fields["extra"]),
                changes=dict(fields.get("changes", {})),
                is_late=bool(fields.get("is_late")),
            )
            for fields in json.loads(text or "[]")
        ]
    except (ValueError, TypeError, KeyError):
        log.warning("An _incload_events Variable cannot be read, so the next run sends its asset events.")
        return []


class PendingEvents:
    """The unsent events of one of a pipeline's loads, from all of its tries."""

    def __init__(self, task: Caller) -> None:
        self._key = _key(task)
        self._events = _parsed(TaskVariables().get(self._key))
        self._known = Announced(task.dag_id, task.task_id).read()
        for event in self._events:
            self._known |= event.changes

    def note(self, target: Target, result: LoadResult) -> None:
        event = Event.of(target, result)
        if event.is_owed(self._known):
            self._events.append(event)
            text = json.dumps([asdict(event) for event in self._events])
            Variable.set(self._key, text, description="Asset events of committed loads, until they are sent.")


class Outbox:
    """The events that a pipeline's loads have left, in any run."""

    def __init__(self, loads: Caller, most_tasks: int) -> None:
        self._announced = Announced(loads.dag_id, loads.task_id)
        own = [_key(Caller(loads.dag_id, loads.task_id, loads.run_id, index)) for index in range(most_tasks)]
        keys = own
        if hasattr(Variable, "keys"):  # from Airflow 3.3 on
            keys = sorted(Variable.keys(_prefix(loads.dag_id, loads.task_id)), key=own.__contains__)
        self._texts = {key: text for key in keys if (text := TaskVariables().get(key))}
        self._events: list[Event] = []
        known = self._announced.read() if self._texts else {}
        for text in self._texts.values():
            for event in _parsed(text):
                if event.is_owed(known):  # a later run may have noted the same change
                    self._events.append(event)
                    known |= event.changes

    def send(self, context: Context, pipeline: str) -> None:
        for event in self._events:
            event.emit(context)
        if self._events:
            tables: list[Any] = sorted({str(event.extra.get("table")) for event in self._events})
            context["outlet_events"][signals.LOADS].add(signals.pipeline_asset(pipeline), extra={"tables": tables})
        log.info("Sent %s for tables", counted(len(self._events), "asset event"))

    def clear(self) -> None:
        self._announced.add(self._events)
        variables = TaskVariables()
        for key, text in self._texts.items():
            if variables.get(key) == text:  # otherwise an overlapping run has added events to it
                variables.delete(key)
