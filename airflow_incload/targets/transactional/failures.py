"""Turns the message of a warehouse's error into one of our errors."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from airflow_incload.core.errors import ConflictError, IncloadError, PermanentError, TransientError
from airflow_incload.core.registry import MASK
from airflow_incload.targets.transactional.sql import Halt


class MissingObjectError(PermanentError):
    """A request named a table or a schema that does not exist."""


def explained(
    service: str,
    text: str,
    secrets: Iterable[str],
    kinds: Mapping[str, type[IncloadError]],
    otherwise: type[IncloadError],
) -> IncloadError:
    """The error's class is that of the first pattern among ``kinds`` that the text has."""
    if Halt.OVERTAKEN in text:
        return ConflictError(f"{service}: another writer committed first; nothing was changed.")
    if Halt.INCOMPLETE in text:
        return TransientError(f"{service}: the upload does not have the rows that were sent; nothing was changed.")
    matching = (kind for pattern, kind in kinds.items() if re.search(pattern, text, re.IGNORECASE))
    kind = next(matching, otherwise)
    for secret in filter(None, secrets):
        text = text.replace(secret, MASK)
    without_queries = re.sub(r"(https?://[^\s?]*|url: [^\s?]*)\?\S*", r"\1", text)  # a signed URL is a credential
    return kind(f"{service}: {' '.join(without_queries.split())[:600]}")
