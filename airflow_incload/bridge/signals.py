"""How a load shows in the rest of Airflow: an asset event, metrics and lineage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from datetime import date, datetime, time, timedelta
from typing import Any
from urllib.parse import quote

from airflow.sdk import Asset, AssetAlias
from airflow.sdk.observability import stats

from airflow_incload.core.cursor import now
from airflow_incload.core.destination import Target
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.results import LoadResult
from airflow_incload.core.stored import in_utc
from airflow_incload.core.stream import Dataset

LOADS = AssetAlias("incload")
"""Every load's outlet. It is an alias, since a plain asset would also get an event when nothing changed."""


def asset_of(target: Target) -> Asset:
    """The asset that gets an event when a load changes the target's rows. Schedule other DAGs on it."""
    if not isinstance(target, Target):
        table = repr(target) if isinstance(target, str) and "://" not in target else "..."
        raise ConfigError(
            f"asset_of takes a target, and got a {type(target).__name__}. Write "
            f"asset_of(SqlTarget(conn_id=..., table={table})), or pipeline_asset(name) for a whole pipeline."
        )
    identity = target.identity()
    return Asset(f"incload://{quote(identity.place.lstrip('/'))}")


def pipeline_asset(name: str) -> Asset:
    """The asset that gets one event for each run in which a pipeline changes any table. Its extra lists the tables.

    :param name: The pipeline's name. For a ``ReplicateOperator`` it is ``<dag_id>.<task_id>``.
    """
    return Asset(f"incload-pipeline://{quote(name)}")


def lag(watermark: Any) -> timedelta | None:
    if not isinstance(watermark, date):
        return None
    if not isinstance(watermark, datetime):
        watermark = datetime.combine(watermark, time())
    return now() - in_utc(watermark)


def send_metrics(result: LoadResult) -> None:
    """Send a load's counts and lag. The stream is part of each name, since plain StatsD drops tags."""
    client: Any = stats if hasattr(stats, "incr") else stats.Stats
    stream = result.state.stream.name.replace(".", "_")
    for name, count in asdict(result.counts).items():
        client.incr(f"incload.{stream}.rows_{name}", count)
    client.timing(f"incload.{stream}.duration", timedelta(seconds=result.seconds))
    if (behind := lag(result.state.position.watermark)) is not None:
        client.gauge(f"incload.{stream}.watermark_lag", behind.total_seconds())
    state = result.state
    if state.verified_at:
        client.gauge(f"incload.{stream}.verified_age", (now() - state.verified_at).total_seconds())
    client.gauge(f"incload.{stream}.catching_up", 1 if state.catching_up else 0)
    if result.lag:
        client.gauge(f"incload.{stream}.log_lag_bytes", result.lag.bytes)
        client.gauge(f"incload.{stream}.log_lag", result.lag.seconds)


def lineage(loads: Sequence[tuple[Dataset | None, LoadResult]]) -> Any:
    """The lineage of (target, result) pairs. Only OpenLineage's provider calls this, so its imports exist."""
    from airflow.providers.openlineage.extractors import OperatorLineage
    from openlineage.client import event_v2 as event
    from openlineage.client.facet_v2 import input_statistics_input_dataset as read
    from openlineage.client.facet_v2 import output_statistics_output_dataset as written
    from openlineage.client.facet_v2 import schema_dataset as schema

    inputs = []
    outputs = []
    for target, result in loads:
        columns = result.state.schema.columns
        fields = [schema.SchemaDatasetFacetFields(name, str(type_)) for name, type_ in columns.items()]
        facets: dict[str, Any] = {"schema": schema.SchemaDatasetFacet(fields)}
        rows: dict[str, Any]
        if source := result.source:
            rows = {"inputStatistics": read.InputStatisticsInputDatasetFacet(rowCount=result.counts.read)}
            inputs.append(event.InputDataset(source.namespace, source.name, facets=facets, inputFacets=rows))
        if target:
            rows = {"outputStatistics": written.OutputStatisticsOutputDatasetFacet(rowCount=result.counts.changed)}
            outputs.append(event.OutputDataset(target.namespace, target.name, facets=facets, outputFacets=rows))
    return OperatorLineage(inputs=inputs, outputs=outputs)
