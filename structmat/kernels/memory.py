"""Allocation of outputs and temporaries."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence

from torch import Tensor

_HUGE_FROM = 4 << 20
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE") else None
if _madvise is not None:
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """`like.new_empty(shape)`, on huge pages if it is large, as NumPy asks for them.

    Faulting in a fresh output 4 kB at a time can cost more than the kernel that fills it.
    """
    tensor = like.new_empty(shape)
    if tensor.nbytes >= _HUGE_FROM and _madvise is not None and tensor.is_cpu:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skip, tensor.nbytes - skip, mmap.MADV_HUGEPAGE)
    return tensor
