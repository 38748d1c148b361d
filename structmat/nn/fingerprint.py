"""The buffer that says which pattern a layer's θ belongs to, and its check. docs/format.md describes it.

It travels with θ through all of torch's tools. Its bits are zeros and non-zeros, which casting and averaging keep.
"""

from __future__ import annotations

import ctypes
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import to_tensor
from .._util.cache import cached, cached_pair
from .._util.modes import are_plain, in_memory, is_exporting
from .._util.torch_private import changes, has_storage, runs_plainly
from ..kernels.ops import define, library
from ..pattern import Pattern
from ..pattern.checksum import checksum
from ..pattern.structure import Structure

VERSION, DIGEST_BYTES = 3, 16
#: With a bias that is a pattern. The first half of the digest is the weight's, and the second half the bias's.
VERSION_WITH_BIAS = 4
LENGTH = 8 * (1 + DIGEST_BYTES)
_CALLS_PER_WAIT = 1000
_FOREIGN = (
    "This layer's theta or bias belongs to another pattern: its pattern_fingerprint differs, so the "
    "weights would land on other entries. Each member of an ensemble or an average needs the same pattern. After "
    "rewire, make the average anew; to take over a checkpoint's pattern, use sm.nn.load."
)


def digest(structure: Structure) -> bytes:
    return cached(structure, checksum)[:DIGEST_BYTES]


def half_digest(structure: Structure) -> bytes:
    return digest(structure)[: DIGEST_BYTES // 2]


def _unpacked(data: bytes, device: torch.device) -> Tensor:
    return to_tensor(np.unpackbits(np.frombuffer(data, np.uint8)), device, torch.float32)


def _bits(structure: Structure, device: torch.device) -> Tensor:
    return _unpacked(bytes([VERSION]) + digest(structure), device)


def _half_bits(structure: Structure, device: torch.device, is_first: bool) -> Tensor:
    return _unpacked(bytes([VERSION_WITH_BIAS] * is_first) + half_digest(structure), device)


def _pair_bits(weight: Structure, bias: Structure) -> Tensor:
    return _unpacked(
        bytes([VERSION_WITH_BIAS]) + half_digest(weight) + half_digest(bias), torch.device("cpu")
    )


def _expected(pattern: Pattern, bias: Pattern | None, device: torch.device) -> Tensor:
    """Each pattern keeps its own half, so that one compiled graph serves any pair."""
    if bias is None:
        return cached(pattern._structure, _bits, device)
    return torch.cat(
        [
            cached(pattern._structure, _half_bits, device, True),
            cached(bias._structure, _half_bits, device, False),
        ]
    )


def new_buffer(pattern: Pattern, bias: Pattern | None, device: torch.device) -> Tensor:
    if device.type == "meta":
        return torch.empty(LENGTH, dtype=torch.float32, device=device)
    return _expected(pattern, bias, device).clone()


def matches(pattern: Pattern, found: Tensor, bias: Pattern | None) -> bool:
    """It waits for the device. Under `vmap`, all of the batch must match."""
    if bias is not None and found.is_cpu:  # joining the halves on each call would slow a small layer
        return _matches(found, cached_pair(pattern._structure, _pair_bits, bias._structure))
    return _matches(found, _expected(pattern, bias, found.device))


def _matches(found: Tensor, expected: Tensor) -> bool:
    if has_storage(found) and torch.equal(found, expected):
        return True
    return found.shape[-1:] == expected.shape and not torch.func.debug_unwrap(_differs(found, expected)).any()


def plainly_matches(pattern: Pattern, found: Tensor, bias: Pattern | None) -> bool:
    """For a buffer that runs plainly: whether it can be read without a wait, and matches."""
    return _is_at_hand(found) and (
        (bias is None and _is_as_made(pattern, found)) or matches(pattern, found, bias)
    )


def _is_as_made(pattern: Pattern, found: Tensor) -> bool:
    """For a plain tensor on the CPU. Comparing bytes takes a fraction of the time of `torch.equal`."""
    if found.dtype is not torch.float32 or found.numel() != LENGTH or not found.is_contiguous():
        return False
    found = in_memory(found)
    return ctypes.string_at(found.data_ptr(), 4 * LENGTH) == cached(pattern._structure, _raw_bits)


def _raw_bits(structure: Structure) -> bytes:
    return _bits(structure, torch.device("cpu")).numpy().tobytes()


def _differs(found: Tensor, expected: Tensor) -> Tensor:
    return ((found != 0) != (expected != 0)).any()


def require_match(pattern: Pattern, found: Tensor, bias: Pattern | None = None) -> None:
    if not found.is_meta and not matches(pattern, found, bias):
        raise RuntimeError(_FOREIGN)


@dataclass
class _Checked:
    """What is known of a buffer on a device."""

    place: tuple[Any, ...]
    changes: int = -1  # those that it had when it was last read
    calls: int = _CALLS_PER_WAIT  # since it changed after that


_checked: weakref.WeakKeyDictionary[torch.UntypedStorage, _Checked] = weakref.WeakKeyDictionary()


def forget_checks() -> None:
    """After a pattern has changed, a buffer that is rewritten on each step may get other values."""
    _checked.clear()


def guard(pattern: Pattern, found: Tensor, bias: Pattern | None = None) -> Tensor | None:
    """Raise if the fingerprint is not the pattern's, or give a factor for the result that is then NaN.

    The factor is for exported programs, and for a GPU, which must not wait on each step: in a compiled graph, and
    while the buffer is being rewritten again and again, as DDP and moving averages do. It is then read only
    now and then.
    """
    if runs_plainly(found) and plainly_matches(pattern, found, bias):
        return None
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        if found.is_meta:
            return None
        can_raise = found.is_cpu and not (is_exporting() or torch.jit.is_tracing())
        expected = _expected(pattern, bias, found.device)
        return _one_if_same_op(found, expected) if can_raise else _one_or_nan(found, expected)
    if not are_plain(values := torch.func.debug_unwrap(found)):
        return None
    if _is_at_hand(values):
        require_match(pattern, found, bias)
        return None
    place, count = (
        (
            pattern._structure._cache.key,
            bias and bias._structure._cache.key,
            values.storage_offset(),
            values.shape,
        ),
        changes(values) or 0,
    )
    known = _checked.get(values.untyped_storage())
    if known is None or known.place != place:
        known = _checked[values.untyped_storage()] = _Checked(place)
    if known.changes == count:
        return None
    known.calls += 1
    if known.calls <= _CALLS_PER_WAIT or (values.is_cuda and torch.cuda.is_current_stream_capturing()):
        return _one_or_nan(found, _expected(pattern, bias, found.device))
    require_match(pattern, found, bias)
    known.changes, known.calls = count, 0 if count else _CALLS_PER_WAIT  # the first change is read at once
    return None


def _is_at_hand(values: Tensor) -> bool:
    return values.is_cpu


def _one_or_nan(found: Tensor, expected: Tensor) -> Tensor:
    return torch.where(_differs(found, expected), torch.nan, 1.0)


def _one_if_same(found: Tensor, expected: Tensor) -> Tensor:
    if not _matches(found, expected):
        raise RuntimeError(_FOREIGN)
    return expected.new_ones(())


_one_if_same_op = define(
    "one_if_same",
    "(Tensor found, Tensor expected) -> Tensor",
    _one_if_same,
    lambda _, bits: bits.new_empty(()),
)
torch.library.register_vmap(
    "structmat::one_if_same",
    lambda info, dims, found, expected: (_one_if_same_op(found.movedim(dims[0], 0), expected), None),
    lib=library,
)
