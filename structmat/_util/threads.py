"""Work on other threads, for as long as Python starts any."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def map_in_threads(count: int, function: Callable[..., T], *arguments: Sequence[Any]) -> list[T]:
    with ThreadPoolExecutor(count) as pool:
        try:
            results = pool.map(function, *arguments)
        except RuntimeError:  # the main thread has ended, or the system has no thread to spare
            results = map(function, *arguments)
        return list(results)
