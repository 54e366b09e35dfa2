"""Drops a staged batch's duplicate rows, and the rows that its target already has."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from airflow_incload.core.arguments import check_choice
from airflow_incload.core.batch import Batch, Chunks
from airflow_incload.core.destination import DedupeResult, Target
from airflow_incload.core.lazy import np, pa
from airflow_incload.core.load_options import DedupeOn
from airflow_incload.core.run import Run, log
from airflow_incload.core.spool import Spool
from airflow_incload.jobs.retries import with_retries
from airflow_incload.jobs.staging import Manifest, Staged, Staging

_KEPT, _UNCHANGED, _DUPLICATE = range(3)


def dedupe(run: Run, manifest: Manifest, target: Target, on: DedupeOn = "changes", ignore_case: bool = False) -> Staged:
    check_choice("on", on, DedupeOn)
    began = time.monotonic()
    staging = Staging(run)

    def attempt() -> tuple[DedupeResult, Spool]:
        with target.open(run) as session:
            result = session.dedupe(Batch(manifest.header, staging.chunks(manifest.parts)), on, ignore_case)
            return result, Spool(result.dropped)

    result, dropped = with_retries(run, manifest.header.stream.name, attempt)
    for note in result.notes:
        log.info("%s: %s", target.identity().label, note)
    folder = staging.new_folder()
    read = manifest.rows
    totals = Counter[int]()
    if dropped.rows:
        # Filtering the files, rather than reading the rows back from the target, leaves their values as they were.
        with staging.writer(folder) as kept, staging.writer(folder, "held") as unchanged:
            for chunk, classes in _classified(staging.chunks(manifest.parts), iter(dropped)):
                totals.update(dict(enumerate(np.bincount(classes).tolist())))
                kept.add(chunk.filter(classes == _KEPT))
                if on == "changes":
                    unchanged.add(chunk.filter(classes == _UNCHANGED))
        manifest = replace(manifest, parts=tuple(kept.parts), set_aside=(*manifest.set_aside, *unchanged.parts))
    header = replace(manifest.header, schema=result.schema, reading=replace(manifest.header.reading, deduped=True))
    counts = {"read": read, "duplicates": totals[_DUPLICATE], "unchanged": totals[_UNCHANGED]}
    staged = staging.publish(folder, replace(manifest, header=header, counts=counts))
    account = ", ".join(f"{name} {count:,}" for name, count in {**counts, "kept": manifest.rows}.items())
    log.info("%s: %s in %.1f s", target.identity().label, account, time.monotonic() - began)
    return staged


def _classified(chunks: Chunks, dropped: Iterator[pa.RecordBatch]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Pair each chunk with an array that marks its rows kept, unchanged or duplicate. ``dropped`` is in row order."""
    start = 0
    pending = next(dropped, None)
    for chunk in chunks:
        classes = np.full(chunk.num_rows, _KEPT)
        end = start + chunk.num_rows
        while pending is not None:
            rows = pending["row"].to_numpy()
            here = int(np.searchsorted(rows, end))
            duplicate = pending["duplicate"][:here].to_numpy(zero_copy_only=False)
            classes[rows[:here] - start] = np.where(duplicate, _DUPLICATE, _UNCHANGED)
            if here < len(rows):
                pending = pending[here:]
                break
            pending = next(dropped, None)
        yield chunk, classes
        start = end
