"""A stream's Variable, and the rules that settle where its next read starts."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import datetime

from airflow_incload.core import stored
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.facts import Delivered, Loss
from airflow_incload.core.stored import Value
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.treatments import Treatments
from airflow_incload.core.watermark import Position, earlier


@dataclass(frozen=True)
class Checkpoint:
    """The content of a stream's Variable."""

    watermark: Value
    load_id: str
    cursor: str | None = None
    held: str | None = None

    @classmethod
    def of(cls, state: StreamState) -> Checkpoint:
        return cls(state.position.watermark, state.load_id, state.schema.cursor, state.position.held)


@dataclass(frozen=True)
class StandaloneCheckpoint(Checkpoint):
    """The Variable of a stream with no target. It also holds what a ledger otherwise would."""

    definition: str = ""
    read_at: datetime | None = None
    saved: Position = field(default_factory=Position)
    delivered: Delivered | None = None
    key_fingerprint: str = ""
    """A fingerprint of the mask key that earlier rows were hashed with."""
    rules: Treatments | None = None
    """The column rules of the last read, with the columns that it saw and held."""


def parse_checkpoint(stream: Stream, text: str) -> Checkpoint:
    try:
        return stored.parse(Checkpoint if stream.target else StandaloneCheckpoint, text)
    except ValueError:
        example = Checkpoint(datetime.fromisoformat("2026-03-01T10:00:00Z"), "<leave as it was>", "updated_at")
        remedy = "to restore it from the ledger" if stream.target else "to start from the beginning"
        raise ConfigError(
            f"The Variable {stream.variable} is unreadable. Expected JSON such as {stored.dump(example)}. "
            f"Fix it, or delete it {remedy}."
        ) from None


@dataclass(frozen=True)
class Start:
    """The position that a read starts from, and whether it came from the ledger or an edited Variable."""

    position: Position = field(default_factory=Position)
    revision: str | None = None
    """The revision of the state that the position was taken from."""
    load_id: str | None = None
    edited: bool = False
    edited_to: Value = None
    note: str | None = None
    """Why the read does not simply continue from the last load."""
    needs_all_rows: bool = False
    """The load must get all of the stream's rows in one batch, as when it fills the columns of a new key."""

    @property
    def continues(self) -> bool:
        """Whether the read goes on from where the last load ended."""
        return not (self.note or self.position.rewound)

    @property
    def at_beginning(self) -> bool:
        position = self.position
        return position.watermark is None and not position.log and (position.rewound or not position.source_state)


def choose_start(state: StreamState | None, checkpoint: Checkpoint | None, definition: str, loss: Loss | None) -> Start:
    """The ledger decides, unless a person edited the Variable or the saved position no longer applies."""
    if state is None:
        return Start(note="the ledger has no record of the load that wrote the Variable" if checkpoint else None)
    start = Start(state.position, state.revision, state.load_id)
    if state.first_load:
        return replace(start, position=Position())
    if state.definition != definition:
        return replace(start, position=Position(), note="the cursor, the columns or the source database changed")
    if state.retired:
        return replace(
            start,
            position=state.position.rewound_to(None),
            note="another stream has loaded these rows since this one last ran",
        )
    if checkpoint and checkpoint.load_id == state.load_id:
        start = with_edit(start, checkpoint)
    if loss:
        return replace(start, position=start.position.after(loss), note="the target has lost rows that were loaded")
    return start


def with_edit(start: Start, checkpoint: Checkpoint) -> Start:
    """Apply a manual edit of the Variable.

    One load wrote both the Variable and ``start``, so any difference between them is an edit.
    """
    if checkpoint.watermark == start.position.watermark:
        return start
    note = f"the Variable was edited from {start.position.watermark} to {checkpoint.watermark}"
    saved = start.position
    wanted = checkpoint.watermark
    # An earlier rewind may be there to recover lost rows, so an edit cannot move past it.
    watermark = earlier(wanted, saved.watermark) if saved.rewound else wanted
    return replace(start, position=saved.rewound_to(watermark), edited=True, edited_to=wanted, note=note)
