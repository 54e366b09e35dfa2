"""The few of Airflow's template variables that have a meaning outside it."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, TypeVar

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.ports import Connector
from airflow_incload.core.run import Run
from airflow_incload.pipeline.plan import TablePlan

P = TypeVar("P", bound=Connector)


def rendered(plan: TablePlan, run: Run) -> TablePlan:
    options = plan.options.rendered(lambda text: _render(text, run))
    return replace(plan, source=_place(plan.source, run), target=_place(plan.target, run), options=options)


def _place(place: P, run: Run) -> P:
    place = copy.copy(place)
    vars(place).update({name: _render(getattr(place, name), run) for name in place.template_fields})
    return place


def _render(value: Any, run: Run) -> Any:
    if isinstance(value, Connector):
        return _place(value, run)
    if isinstance(value, dict):
        return {key: _render(item, run) for key, item in value.items()}
    if isinstance(value, list):
        return [_render(item, run) for item in value]
    if not isinstance(value, str) or "{{" not in value:
        return value
    from jinja2 import StrictUndefined, TemplateError
    from jinja2.sandbox import SandboxedEnvironment

    at = run.started_at
    known = {
        "ds": f"{at:%Y-%m-%d}",
        "ds_nodash": f"{at:%Y%m%d}",
        "ts": at.isoformat(),
        "ts_nodash": f"{at:%Y%m%dT%H%M%S}",
    }
    known["run_id"] = run.caller.run_id
    try:
        return SandboxedEnvironment(undefined=StrictUndefined).from_string(value).render(known)
    except TemplateError as error:
        raise ConfigError(
            f"A template cannot be rendered: {error}. Outside Airflow there are {', '.join(known)}."
        ) from None
