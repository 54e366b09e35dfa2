"""``incload validate``: checks pipeline files, and opens no connection."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from airflow_incload.core.errors import ConfigError
from airflow_incload.pipeline.document import Document, pipeline_files
from airflow_incload.pipeline.functions import import_from_beside, imported
from airflow_incload.pipeline.model import PipelineFile
from airflow_incload.pipeline.offline import without_unset
from airflow_incload.pipeline.parse import parse_data
from airflow_incload.pipeline.plan import Pipeline, plan_pipeline
from airflow_incload.pipeline.templates import check_syntax, rendered


def validate(arguments: argparse.Namespace) -> int:
    if empty := next((path for path in arguments.paths if not pipeline_files(path)), None):
        raise ConfigError(f"The folder {empty} has no .yaml or .yml file.")
    paths = {file.resolve(): file for path in arguments.paths for file in pipeline_files(path)}
    names: dict[str, Path] = {}
    with redirect_stdout(sys.stderr):  # Airflow logs to stdout
        results = [_result(path, names) for path in paths.values()]
    is_ok = all(result["ok"] for result in results)
    if arguments.json:
        print(json.dumps({"ok": is_ok, "files": results}, indent=2))
    else:
        for result in results:
            if result["ok"]:
                print("\n  ".join([f"{result['file']}: ok", *result["notes"]]))
            else:
                print(result["error"], file=sys.stderr)
    return 0 if is_ok else 2


def _result(path: Path, names: dict[str, Path]) -> dict[str, Any]:
    try:
        document = Document(path, allow_unset=True)
        file = parse_data(without_unset(document), document.error)
        pipeline = plan_pipeline(file, document.error)
        if names.setdefault(file.name, path) != path:
            raise document.error(("name",), f"{names[file.name]} has the name {file.name} already.")
        _check_templates(pipeline, document)
        _check_schedule(file, document)
    except ConfigError as error:
        return {"file": str(path), "ok": False, "error": str(error)}
    return {"file": str(path), "ok": True, "notes": list(_notes(pipeline, document))}


def _check_templates(pipeline: Pipeline, document: Document) -> None:
    for plan in (*pipeline.tables, *pipeline.patterns):
        try:
            rendered(plan, check_syntax)
        except ConfigError as problem:
            raise document.error(("tables", pipeline.file.tables.index(plan.entry)), str(problem)) from None


def _check_schedule(file: PipelineFile, document: Document) -> None:
    if file.schedule:
        from airflow_incload.bridge.schedule import schedule_problem

        if problem := schedule_problem(file.schedule):
            raise document.error(("schedule",), problem)


def _notes(pipeline: Pipeline, document: Document) -> Iterator[str]:
    """Remarks on what could not be checked here, and may work where the pipeline runs."""
    if unset := sorted({name for names in document.unset.values() for name in names}):
        yield f"Not set here, so not checked: {', '.join(unset)}."
    functions = {plan.block.transform: "transform" for plan in (*pipeline.tables, *pipeline.patterns)}
    functions[pipeline.file.on_failure_callback] = "callback"
    for path, what in functions.items():
        if not path:
            continue
        try:
            import_from_beside(document.path)
            imported(path, what)
        except ConfigError as problem:
            yield str(problem)
