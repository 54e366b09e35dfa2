"""Looks at a stream without loading it."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_incload.core.errors import IncloadError
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.run import Run
from airflow_incload.core.strategy import Strategy
from airflow_incload.core.watermark import Position
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.jobs.extract import StreamConfig, consumer_of, opened
from airflow_incload.jobs.health import Health
from airflow_incload.jobs.log_status import log_status
from airflow_incload.jobs.retries import with_retries
from airflow_incload.jobs.table_load import TableLoad
from airflow_incload.sources.change_log import ChangeLogSource


def unread(run: Run, config: StreamConfig) -> tuple[bool, Position]:
    """Whether the source has rows that the stream has not loaded, and the position that was checked."""
    run.subject = config.stream.name
    with opened(run, config) as stream:
        return stream.reader.has_new_rows(stream.start.position), stream.start.position


def health(run: Run, config: StreamConfig) -> Health:
    """The stream's status, as far as the ledger and the source show it without Airflow."""
    assert config.target
    name = config.stream.name
    run.subject = name
    summary = config.target.summary(run, name)
    stream_health = Health(summary=summary, show_rows=True)
    position = summary.state.position.log if summary.state else None
    if position and isinstance(config.source, ChangeLogSource):
        try:
            stream_health.log_lag = log_status(run, config.source, config.default_slot, position).lag
        except IncloadError as error:
            stream_health.log_error = str(error)
    return stream_health


@dataclass(frozen=True)
class Preview:
    range: str
    note: str | None
    schema_changes: tuple[str, ...]
    strategy: Strategy | None
    held_notice: str | None


def preview(run: Run, config: StreamConfig, options: LoadOptions) -> Preview:
    """The range that a load would read, and how it would change the table."""

    def attempt() -> Preview:
        assert config.target
        with opened(run, config, mode=options.mode) as stream, config.target.open(run) as session:
            load = TableLoad(config, options).with_log_defaults()
            batch = load.begin(run, stream)
            forecast = session.preview(batch, load.options, stream.reader)
        if config.slot_key and not options.mode.reads_everything:
            _check_log_setup(run, config, stream.start.position)
        header = batch.header
        rules = header.reading.rules
        held_notice = rules.held_notice if rules else None
        return Preview(header.reading.range, header.start.note, forecast.schema_changes, forecast.strategy, held_notice)

    return with_retries(run, config.stream.name, attempt)


def _check_log_setup(run: Run, config: StreamConfig, position: Position) -> None:
    consumer = consumer_of(run, config)
    if config.logs:  # a new table reads through the slot that the others' ledgers name
        consumer.targets = [*consumer.targets, *config.logs.targets]
    with shared_connections(run), consumer.opened():
        consumer.positions[config.stream.name] = position.log
        consumer.check_setup()
