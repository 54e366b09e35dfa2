"""Keeps credentials and masked values out of text quoted from a server, whose errors may repeat the request."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, quote_plus

from airflow_incload.core.registry import MASK

_LONGEST_QUOTE = 300
_SHORTEST_UNNAMED = 8


class Secrets:
    def __init__(self) -> None:
        self._known: set[str] = set()
        self.hides_field: Callable[[str], bool] = lambda name: False
        """Whether a column rule masks or excludes a field. Even an error response may contain records."""

    def add(self, *secrets: Any) -> None:
        for secret in filter(None, secrets):
            text = str(secret)
            self._known |= {text, quote(text, safe=""), quote_plus(text)}

    @contextmanager
    def temporarily(self, *values: Any) -> Iterator[None]:
        """Mask these values only inside the block. Keeping those of every child request would take too much memory."""
        before = set(self._known)
        self.add(*values)
        added = self._known - before
        try:
            yield
        finally:
            self._known -= added

    def add_login(self, login: str, password: str) -> None:
        """Mask the password and the Basic header. A login without a password is an API key, so it is masked too."""
        for pair in (f"{login}:{password}", f"{quote(login, safe='')}:{quote(password, safe='')}"):
            self.add(password or login, b64encode(pair.encode("latin1", "replace")).decode())

    def add_possible(self, *values: Any) -> None:
        """Mask every long word in the values, because a credential may have any name and may follow 'Bearer'."""
        self.add(*(word for value in values for word in str(value).split() if len(word) >= _SHORTEST_UNNAMED))

    def quoted(self, value: Any) -> str:
        """A JSON value as one short line, with its secrets masked."""
        text = "; ".join(_as_pairs(value, self.hides_field))
        for secret in sorted(self._known, key=len, reverse=True):
            text = text.replace(secret, MASK)
        text = " ".join(text.split())
        return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def _as_pairs(value: Any, hides: Callable[[str], bool], name: str = "", depth: int = 5) -> Iterator[str]:
    """The value as ``name: value`` pairs. Text is not escaped, so that a credential in it can be found."""
    if not isinstance(value, dict | list):
        yield f"{name}: {value}" if name else str(value)
    elif depth:
        named = value.items() if isinstance(value, dict) else ((name, item) for item in value[:3])
        for key, item in named:
            path = f"{name}.{key}" if name and key != name else key
            yield from _as_pairs(MASK if hides(key) else item, hides, path, depth - 1)
