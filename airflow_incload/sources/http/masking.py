"""Keeps credentials out of what is quoted from a server, which may repeat the request in its error."""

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
        """An answer that fails may hold records all the same."""

    def add(self, *secrets: Any) -> None:
        for text in (str(secret) for secret in secrets if secret):
            self._known |= {text, quote(text, safe=""), quote_plus(text)}

    @contextmanager
    def also(self, *values: Any) -> Iterator[None]:
        """For the values of one request, which are too many to keep."""
        before = set(self._known)
        self.add(*values)
        passing = self._known - before
        try:
            yield
        finally:
            self._known -= passing

    def add_login(self, login: str, password: str) -> None:
        """A login without a password is a key."""
        for pair in (f"{login}:{password}", f"{quote(login, safe='')}:{quote(password, safe='')}"):
            self.add(password or login, b64encode(pair.encode("latin1", "replace")).decode())

    def add_doubtful(self, *values: Any) -> None:
        """A credential may be under any name, and after a word such as Bearer."""
        self.add(*(word for value in values for word in str(value).split() if len(word) >= _SHORTEST_UNNAMED))

    def quoted(self, said: Any) -> str:
        """A JSON value as one short line."""
        text = "; ".join(_words(said, self.hides_field))
        for secret in sorted(self._known, key=len, reverse=True):
            text = text.replace(secret, MASK)
        text = " ".join(text.split())
        return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def _words(value: Any, hides: Callable[[str], bool], name: str = "", depth: int = 5) -> Iterator[str]:
    """Text stays unescaped, so that a credential in it is found."""
    if not isinstance(value, dict | list):
        yield f"{name}: {value}" if name else str(value)
    elif depth:
        named = value.items() if isinstance(value, dict) else ((name, item) for item in value[:3])
        for key, item in named:
            yield from _words(
                MASK if hides(key) else item, hides, f"{name}.{key}" if name and key != name else key, depth - 1
            )
