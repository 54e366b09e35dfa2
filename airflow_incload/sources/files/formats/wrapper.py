"""Tells a JSON file that holds one record from one that wraps its list of records in an object."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

_IDENTIFIER = re.compile(r"(?i:id|uuid|key|number)|(?!(?i:request|trace|page|next|export|batch)).+(_(?i:id)|Id|ID)")
_USUAL_WRAPPERS = ("data", "records", "results", "rows", "value")


def wrapped_lists(document: dict[str, Any], known: Collection[str], keys: Collection[str]) -> list[str]:
    """The paths of the lists that may be the records. Empty if the document is a record itself.

    :param known: In lower case, the columns of earlier loads and the fields that an option names.
    :param keys: In lower case, the fields that every record must have.
    """
    if any(name.lower() in keys or _IDENTIFIER.fullmatch(name) for name in document):
        return []
    paths = list(_lists_of_records(document, ""))
    heads = {path.partition(".")[0].lower() for path in paths}
    known_fields = [name for name in document if name.lower() in known]
    is_mostly_known = len(known_fields) * 2 > len(document)
    has_known_list = not heads.isdisjoint(known)
    return [] if is_mostly_known or has_known_list else paths


def _lists_of_records(fields: dict[str, Any], above: str) -> Iterator[str]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _lists_of_records(value, f"{above}{name}.")
        elif isinstance(value, list):
            is_only_field = len(fields) == 1 and not above
            may_be_empty = name.lower() in _USUAL_WRAPPERS or is_only_field
            may_be_records = isinstance(value[0], dict) if value else may_be_empty
            if may_be_records:
                yield above + name
