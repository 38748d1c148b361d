"""When other threads cannot be used: after a fork, after the main thread has ended, and beside torch's own.

It loads with structmat, so that it sees every fork, and because Python refuses a late import of its thread pool.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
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


_limiting = threading.Lock()


@functools.cache
def _own_pools() -> Any:
    """The BLAS libraries that do not share torch's OpenMP threads. SciPy's is loaded by now."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(threading_layer="pthreads")


@contextlib.contextmanager
def scipy_on_one_thread() -> Iterator[None]:
    """For a loop that takes turns between SciPy and torch, whose idle threads would spin on each other's cores.

    The limit is the whole process's, so only one caller at a time sets and restores it.
    """
    with contextlib.ExitStack() as stack:
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_own_pools().limit(limits=1))
        yield
