"""The plugin's entry point. Every task and every Airflow component imports it, so it must stay light."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

from airflow.plugins_manager import AirflowPlugin
from airflow.sdk import BaseOperatorLink

from airflow_incload.ui import paths

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

_TAB = "incload-streams"


class LazyApp:
    @cached_property
    def app(self) -> ASGIApp:
        from airflow_incload.ui.app import create_app

        return create_app()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


class LoadLink(BaseOperatorLink):
    """The API server builds this link on request, so a task has it even if it failed or never ran."""

    name = "Load"

    @property
    def operators(self) -> list[type]:  # type: ignore[override]
        from airflow_incload import operators
        from airflow_incload.operators.replicate import PipelineOperator
        from airflow_incload.operators.tables import LoadTablesOperator

        public = [getattr(operators, name) for name in operators.__all__ if name.endswith(("Operator", "Sensor"))]
        return [*public, PipelineOperator, LoadTablesOperator]

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        index = ti_key.map_index if ti_key.map_index >= 0 else None
        path = paths.page("dags", ti_key.dag_id, "tasks", ti_key.task_id, run=ti_key.run_id, map_index=index)
        return urljoin(paths.base_url(), paths.airflow("dags", ti_key.dag_id, "plugin", _TAB, at=path))


def _view(destination: str, route: str, href: str) -> dict[str, str]:
    icons = {"icon": paths.page("static", "icon.svg"), "icon_dark_mode": paths.page("static", "icon-dark.svg")}
    return {"name": "Streams", "destination": destination, "url_route": route, "href": href, **icons}


class IncloadPlugin(AirflowPlugin):
    name = "incload"
    fastapi_apps = [{"name": "Incremental loads", "app": LazyApp(), "url_prefix": f"/{paths.MOUNT}"}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        _view("nav", "incload", paths.page()),
        _view("dag", _TAB, paths.page("dags") + "/{DAG_ID}"),
    ]
    operator_extra_links = [LoadLink()]  # noqa: RUF012
