"""Loads a batch into a target, from a source directly or from staged files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_incload.core.destination import Target
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.ports import Source
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Run
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.jobs.converge import Convergence
from airflow_incload.jobs.extract import StreamConfig
from airflow_incload.jobs.groups import Group
from airflow_incload.jobs.loader import Loader, only_result
from airflow_incload.jobs.replicate import load_unit
from airflow_incload.jobs.staged_batch import StagedBatch, UnknownSource, source_of
from airflow_incload.jobs.staging import Manifest
from airflow_incload.jobs.table_load import TableLoad


def load_source(
    run: Run, config: StreamConfig, options: LoadOptions, transform: Callable[[Any], Any] | None = None
) -> LoadResult:
    """Extract and load one table in one pass, with no staged files."""
    with shared_connections(run):
        assert config.target
        config.target.create_schema(run)
        convergence = Convergence(run)
        outcomes = load_unit(convergence, [TableLoad(config, options, transform)], [Group((0,))])
        return only_result([*outcomes, *convergence.finish()])


def load_staged(
    run: Run, manifest: Manifest, target: Target, options: LoadOptions, source: Source | None = None
) -> LoadResult:
    header = manifest.header
    intended = header.stream.target
    if intended is None or intended.place != target.identity().place:
        meant_for = f"for {intended.label}" if intended else "without a target"
        raise ConfigError(
            f"This batch was extracted {meant_for}, so its watermark does not apply to {target.identity().label}. "
            "Give the extract and the load the same target; nothing was loaded."
        )
    if header.reading.log:
        options = options.following_a_log()
    source = source or source_of(header)
    load = TableLoad(StreamConfig(source, target, header.stream.name), options)
    with shared_connections(run):
        target.create_schema(run)
        outcomes = Loader(StagedBatch(run, load, manifest)).load()
        if isinstance(source, UnknownSource) or header.reading.transformed or header.window:
            return only_result(outcomes)  # its table cannot be compared with a source
        convergence = Convergence(run)
        return only_result([*convergence.add(outcomes), *convergence.finish()])
