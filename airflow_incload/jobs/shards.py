"""One extraction, split over several tasks.

The plan fixes the watermark before any shard reads. Each shard then reads its own snapshot, so a row that changes
meanwhile may be read in either version. Its new cursor is above the watermark, and the next run reads it again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from airflow_incload.core.batch import Header, Shard
from airflow_incload.core.errors import ConfigError, TransientError
from airflow_incload.core.ports import TargetFacts
from airflow_incload.core.prefetch import prefetched
from airflow_incload.core.run import Run, log
from airflow_incload.core.words import counted
from airflow_incload.jobs.extract import OpenStream, StreamConfig, begin, log_hold, opened
from airflow_incload.jobs.new_columns import source_after
from airflow_incload.jobs.retries import with_retries
from airflow_incload.jobs.staging import Manifest, Staged, Staging


def plan(run: Run, config: StreamConfig, shards: int, everything: bool = False) -> Staged:
    if config.target is None:
        raise ConfigError("An extract with shards needs a target.")
    staging = Staging(run)

    def attempt() -> tuple[Header, list[Shard]]:
        with opened(run, config) as stream:
            batch = begin(run, stream, everything)
            return batch.header, stream.reader.split(batch.chunks, shards)

    header, pieces = with_retries(run, config.stream.name, attempt)
    header = replace(header, source=config.source.declaration())
    log.info("%s: %s, in %s", config.stream.source.label, header.reading.range, counted(len(pieces), "shard"))
    log_hold(header)
    staged = staging.publish(staging.new_folder(), Manifest(header, (), shards=tuple(pieces)))
    staging.sweep()
    return staged


def read_shard(run: Run, config: StreamConfig, planned: Manifest, number: int, everything: bool = False) -> Staged:
    """Stage one shard. Each try has a folder of its own, so an earlier try that is still running cannot corrupt it."""
    staging = Staging(run)
    run.subject = config.stream.name
    with source_after(config.source, planned.header.reading.rules, planned.header.source_table).open(run) as reader:
        reader.target_facts = TargetFacts(planned=planned.header.reading)
        batch = begin(run, OpenStream(config, reader, replace(planned.header.start, note=None)), everything)
        if (batch.header.schema, batch.header.definition) != (planned.header.schema, planned.header.definition):
            raise TransientError("The source changed its columns after the shards were planned. Clear the plan task.")
        folder = staging.new_folder()
        with prefetched(reader.narrow(batch.chunks, planned.shards[number])) as chunks:
            parts = staging.write(folder, chunks)
    header = _read_until(planned.header, batch.header.reading.read_at)
    staged = staging.publish(folder, Manifest(header, parts, shards=(planned.shards[number],)))
    log.info("%s: shard %s: read %s", config.stream.source.label, number, f"{staged.manifest.rows:,}")
    return staged


def gather(run: Run, planned: Manifest, shards: Sequence[Manifest]) -> Staged:
    ours = [shard for shard in shards if shard.header.id == planned.header.id]
    if [piece for shard in ours for piece in shard.shards] != list(planned.shards):
        raise ConfigError(
            f"Only {len(ours)} of {len(planned.shards)} shards were read for this plan, and the watermark would skip "
            "the rows of the others. Clear the shard tasks."
        )
    staging = Staging(run)
    parts = tuple(part for shard in ours for part in shard.parts)
    header = _read_until(planned.header, max(shard.header.reading.newest for shard in ours))
    return staging.publish(staging.new_folder(), Manifest(header, parts))


def _read_until(header: Header, moment: datetime) -> Header:
    return replace(header, reading=replace(header.reading, last_shard_at=moment))
