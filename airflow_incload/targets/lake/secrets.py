"""Finds the credentials among a catalog's properties or a store's options, so that they can be masked."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from airflow_incload.engines import urls

_SECRET = re.compile(r"key|secret|token|password|credential|sas|connection.string|^header\.", re.I)


def secret_values(properties: Mapping[str, Any]) -> list[str]:
    found = []
    for name, value in properties.items():
        if isinstance(value, Mapping):
            found += secret_values(value)
        elif _SECRET.search(name) and isinstance(value, str) and value.lower() not in ("", "true", "false"):
            found += [value, value.rpartition(":")[2]]
        else:
            found += urls.secrets_in(str(value))
    return [secret for secret in dict.fromkeys(found) if secret]
