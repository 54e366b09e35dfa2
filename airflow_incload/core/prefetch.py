"""Reads ahead on a thread, so that reading overlaps with writing."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetched(items: Iterable[T]) -> Generator[T, None, None]:
    """The same items, each made while the one before is in use."""
    iterator = iter(items)
    with ThreadPoolExecutor(1, "incload-read") as pool:
        ahead = pool.submit(next, iterator, None)
        while (item := ahead.result()) is not None:
            ahead = pool.submit(next, iterator, None)
            yield item
