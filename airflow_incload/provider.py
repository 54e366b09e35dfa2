"""What Airflow's provider manager learns about this package."""

from __future__ import annotations

from typing import Any

from airflow_incload.version import __version__

STAGING_DAYS = 7


def _option(description: str, type_: str, default: str | None, example: str | None) -> dict[str, Any]:
    return {
        "description": description,
        "type": type_,
        "default": default,
        "example": example,
        "version_added": "0.1.0",
    }


def get_provider_info() -> dict[str, Any]:
    options = {
        "staging_uri": _option(
            "Where batches wait between tasks. Every worker must see it. "
            "By default, a private folder under Airflow's home.",
            "string",
            None,
            "s3://aws_default@my-bucket/incload",
        ),
        "staging_days": _option("How many days a staged batch is kept.", "integer", str(STAGING_DAYS), None),
    }
    return {
        "package-name": "airflow-incload",
        "name": "Incremental loading",
        "description": "Extract what changed, dedupe, upsert, compact and expire.",
        "versions": [__version__],
        "config": {"incload": {"description": "Incremental loading.", "options": options}},
    }
