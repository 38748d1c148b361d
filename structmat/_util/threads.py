"""When other threads cannot be used: after a fork, and after the main thread has ended.

It loads with structmat, so that it sees every fork, and because Python refuses a late import of its thread pool.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

#: OpenMP's threads do not survive a fork, and a child that waited for them would hang.
forked = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(forked=True))


def map_in_threads(count: int, function: Callable[..., T], *arguments: Sequence[Any]) -> list[T]:
    with ThreadPoolExecutor(count) as pool:
        try:
            results = pool.map(function, *arguments)
        except RuntimeError:  # the main thread has ended, or the system has no thread to spare
            results = map(function, *arguments)
        return list(results)
