"""Streams with no target. Their watermark is stored only in their Variable."""

from __future__ import annotations

from dataclasses import replace

from airflow_incload.core.batch import Header
from airflow_incload.core.deliveries import Deliveries
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.facts import Delivered
from airflow_incload.core.fingerprints import INLINE, stored_apart
from airflow_incload.core.run import Run, log
from airflow_incload.core.start import Checkpoint, StandaloneCheckpoint, Start, with_edit
from airflow_incload.core.stream import Stream
from airflow_incload.core.treatments import Treatments
from airflow_incload.jobs import checkpoints
from airflow_incload.jobs.staging import Manifest

_PAGE_SIZE = 2 * INLINE
"""Fingerprints per Variable. Once encrypted, they fill most of the 64 KB that a Variable holds on MySQL."""


def choose_start(checkpoint: Checkpoint | None, definition: str) -> Start:
    if not isinstance(checkpoint, StandaloneCheckpoint):
        return Start()
    if checkpoint.definition not in ("", definition):
        return Start(revision=checkpoint.load_id, note="the cursor, the columns or the source database changed")
    return with_edit(Start(checkpoint.saved, checkpoint.load_id), checkpoint)


def _key_fingerprint(checkpoint: Checkpoint | None) -> str:
    return checkpoint.key_fingerprint if isinstance(checkpoint, StandaloneCheckpoint) else ""


def _delivered(checkpoint: Checkpoint | None) -> Delivered | None:
    return checkpoint.delivered if isinstance(checkpoint, StandaloneCheckpoint) else None


def rules_of(checkpoint: Checkpoint | None) -> Treatments | None:
    return checkpoint.rules if isinstance(checkpoint, StandaloneCheckpoint) else None


def check_mask_key(header: Header, checkpoint: Checkpoint | None) -> None:
    before = _key_fingerprint(checkpoint)
    if before and header.reading.rules and header.reading.rules.key not in ("", before):
        raise ConfigError(
            f"{header.stream.source.label}: the mask key has changed, so new hashes would not match the earlier ones. "
            f"Put the old key back, or delete the Variable {header.stream.variable} to read everything again."
        )


def commit_watermark(run: Run, manifest: Manifest) -> Checkpoint | None:
    header = manifest.header
    stream = header.stream
    reading = header.reading
    if stream.target:
        raise ConfigError(
            f"This batch was extracted for {stream.target.label}, and its load commits the watermark with the "
            "rows. CommitWatermarkOperator is for an extract without a target."
        )
    current = checkpoints.read(run, stream)
    if reason := _why_watermark_stays(header, current):
        log.info("%s: the watermark stays where it is: %s", stream.name, reason)
        return current
    position = reading.position
    cursor = reading.cursor.name if reading.cursor else None
    key_fingerprint = reading.rules.key if reading.rules else ""
    checkpoint = StandaloneCheckpoint(
        watermark=position.watermark,
        load_id=header.id,
        cursor=cursor,
        held=position.held,
        definition=header.definition,
        read_at=reading.read_at,
        saved=position,
        delivered=_with_pages_stored(run, stream, manifest.delivered),
        key_fingerprint=key_fingerprint or _key_fingerprint(current),
        rules=reading.rules,
    )
    if problem := checkpoints.write(run, stream, checkpoint):
        raise ConfigError(problem)
    if variables := run.services.variables:
        for page_id in _page_ids(current) - _page_ids(checkpoint):
            variables.delete(_page_variable(stream, page_id))
    log.info("%s: the watermark is now %s", stream.name, position.watermark)
    return checkpoint


def _why_watermark_stays(header: Header, current: Checkpoint | None) -> str | None:
    if header.window:
        return "this is a backfill"
    if not isinstance(current, StandaloneCheckpoint):
        return "the Variable was deleted after this read" if header.start.revision else None
    if current.load_id == header.start.revision:
        edited = current.watermark not in (header.start.position.watermark, current.saved.watermark)
        return "the Variable was edited after this read" if edited else None
    if current.read_at and current.read_at >= header.reading.read_at:
        return "this read or a later one has been committed"
    return None


def deliveries(run: Run, header: Header, checkpoint: Checkpoint | None) -> Deliveries | None:
    """Tracks the rows that earlier runs delivered. A rewind forgets them, so that they are delivered again."""
    if header.window or not header.reading.rereads or not header.schema.columns:
        return None
    before = None if header.start.note else _delivered(checkpoint)

    def fetch(page_id: str) -> str:
        key = _page_variable(header.stream, page_id)
        variables = run.services.variables
        text = variables.get(key) if variables else None
        if text is None:
            log.warning("The Variable %s is gone, so the rows that it listed are delivered again.", key)
        return text or ""

    return Deliveries(header, header.schema.columns, before, fetch)


def _with_pages_stored(run: Run, stream: Stream, delivered: Delivered | None) -> Delivered | None:
    variables = run.services.variables
    if not (delivered and variables):
        return delivered

    def store(page_id: str, text: str) -> None:
        variables.set(_page_variable(stream, page_id), text)

    return replace(delivered, pages=stored_apart(delivered.pages, _PAGE_SIZE, store))


def _page_variable(stream: Stream, page_id: str) -> str:
    return f"_incload_page.{stream.name}.{page_id}"


def _page_ids(checkpoint: Checkpoint | None) -> set[str]:
    delivered = _delivered(checkpoint)
    return {page.id for page in delivered.pages if page.id} if delivered else set()
