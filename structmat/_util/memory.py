"""How much memory there is, refusing what cannot fit, and allocating outputs."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from .modes import are_plain
from .torch_private import base

_HUGE_FROM = 4 << 20
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE") else None
if _madvise is not None:
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """`like.new_empty(shape)`, on huge pages if it is large, as NumPy asks for them.

    Faulting in a fresh output 4 kB at a time can cost more than the kernel that fills it.
    """
    tensor = like.new_empty(size=shape)
    if tensor.nbytes >= _HUGE_FROM and _madvise is not None and tensor.is_cpu:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skip, tensor.nbytes - skip, mmap.MADV_HUGEPAGE)
    return tensor


def memory_size() -> int:
    """The bytes that this process may use: the least of the machine's, its control groups' and `ulimit -v`."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its length, then the physical memory
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    import resource

    size, limit = _machine_size(), resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return size
    with contextlib.suppress(OSError):  # torch's libraries alone take much of the address space
        limit -= int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    return max(0, min(size, limit))


@functools.cache
def _machine_size(root: Path = Path("/")) -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):  # any group above ours may hold the limit
                with contextlib.suppress(OSError, ValueError):
                    sizes.append(int((root / "sys/fs/cgroup" / mount / folder / name).read_text()))
    return min(sizes)


def format_bytes(size: float) -> str:
    units = ("bytes", "kB", "MB", "GB", "TB", "PB", "EB")
    power = 0
    while size >= 1000 and power < len(units) - 1:
        size, power = size / 1000, power + 1
    return f"{size:.3g} {units[power]}"


def require_memory(size: float, what: str, advice: str, available: int | None = None) -> None:
    """Refuse a request that cannot fit, before it is tried."""
    if available is None:
        available = memory_size() if size > _HUGE_FROM else _HUGE_FROM
    if size > available:
        raise MemoryError(
            f"{what} would need {format_bytes(size)}, and there is {format_bytes(available)} of memory. "
            f"{advice}"
        )


def placeholder(shape: Sequence[int], like: Tensor) -> Tensor:
    """An output for `deliver` alone, with no memory yet. Unused memory would make the heap grow and shrink."""
    return like.new_empty_strided(shape, (0,) * len(shape))


def deliver(out: Tensor, view: Tensor, result: Tensor) -> None:
    """`view.copy_(result)`, for a view of all of `out` and a fresh result. Where it can, `out` takes its memory.

    A placeholder is its own view.
    """
    if not out.is_contiguous():
        result = result if result.dtype is out.dtype else result.to(out.dtype)
        out.data = result.contiguous().view(out.shape)
    elif (
        view.is_contiguous()
        and result.is_contiguous()
        and result.dtype is out.dtype
        and base(out) is out
        and are_plain(result)
    ):
        out.data = result.view(out.shape)
    else:
        view.copy_(result.reshape(view.shape))
