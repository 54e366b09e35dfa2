"""What identifies a stream, its source and its target."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass

from airflow_incload.core.errors import ConfigError


def digest(*parts: object, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:length]


@dataclass(frozen=True)
class Identity:
    """Identifies a source or target. It holds no host and no password, so either can change without a reload."""

    label: str
    """The name shown to people, such as ``shop.orders``."""
    place: str
    """The full location of the rows."""
    scope: str = ""
    """The filter or query that selects the rows."""
    database: str = ""
    """For a SQL source, the part of ``place`` that names its database."""
    is_query: bool = False
    """Two queries at one place may read different tables."""


@dataclass(frozen=True)
class Dataset:
    """A source or target by OpenLineage's conventions, as in ``postgres://host:5432`` and ``shop.public.orders``."""

    namespace: str
    name: str


@dataclass(frozen=True)
class Stream:
    name: str
    source: Identity
    target: Identity | None

    @classmethod
    def between(cls, source: Identity, target: Identity | None, name: str | None = None) -> Stream:
        if name is None:
            words = f"{source.label}.to.{target.label}" if target else source.label
            # Variable keys must be short and safe in URLs. The digest tells apart names that become equal here.
            readable = re.sub(r"[^\w.-]+", "_", words, flags=re.ASCII)[:150]
            target_place = target.place if target else None
            name = f"{readable}-{digest(source.place, source.scope, target_place, length=8)}"
        elif not re.fullmatch(r"[\w.-]{1,180}", name, flags=re.ASCII):
            raise ConfigError(f"stream is {name!r}. Use up to 180 letters, digits, '.', '_' and '-'.")
        return cls(name, source, target)

    @property
    def is_named(self) -> bool:
        """Whether the author chose the stream's name."""
        return self != Stream.between(self.source, self.target)

    @property
    def variable(self) -> str:
        return f"incload.{self.name}"
