"""What a layer's `state_dict` says of its pattern: a fingerprint, and on request the pattern itself.

Both are numbers below 256, which every float type holds exactly, in integer types wide enough to add
checkpoints up. So they survive casting and averaging. docs/format.md describes them.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import to_tensor
from .._util.cache import cached
from .._util.checks import as_array, as_int
from .._util.memory import require_memory
from ..operator.degrees import source_of
from ..pattern import Pattern
from ..pattern.checksum import checksum
from ..pattern.packing import MALFORMED, pack, unpack

FINGERPRINT, PACKED = "_extra_state", "_packed_pattern"
PACKED_VERSION = 1

# Version 1 walks the terms. While that is quick it is written, because every release can check it.
_MOST_TERMS_TO_WALK = 1 << 20
_DIGESTS = {1: lambda s: s.fingerprint, 2: lambda s: cached(s, checksum)}


def fingerprint(pattern: Pattern) -> Tensor:
    version = 1 if pattern._structure.n_terms <= _MOST_TERMS_TO_WALK else 2
    return to_tensor(np.array([version, *_DIGESTS[version](pattern._structure)], dtype=np.int64))


def saved_pattern(pattern: Pattern, state: Mapping[str, Any], prefix: str) -> Pattern:
    """The pattern that the checkpoint's weights belong to, for a layer that has `pattern`.

    That is `pattern` itself, or for a Laplacian its source: some checkpoints hold the degrees as weights.
    """
    saved = state.get(prefix + FINGERPRINT)
    if not isinstance(saved, Tensor) or saved.is_meta:
        return pattern
    version, *digest = _numbers(saved).tolist() or [None]
    if version not in _DIGESTS:
        raise RuntimeError(
            f"{subject(prefix)} has a pattern fingerprint of version {version}, and this release reads versions "
            f"{list(_DIGESTS)}. Upgrade structmat."
        )
    for candidate in (pattern, source_of(pattern)) if pattern._structure.has_degrees else (pattern,):
        if digest == list(_DIGESTS[version](candidate._structure)):
            return candidate
    advice = (
        "It holds its own pattern, so restore it with sm.nn.load(model, state_dict)."
        if prefix + PACKED in state
        else "Build the layer with the pattern it was trained with, or convert the weights with "
        "pattern.params_from."
    )
    raise RuntimeError(
        f"{subject(prefix)} was saved with another pattern than {pattern!r}: the fingerprints differ, so its "
        f"weights would land on other entries. {advice}"
    )


def packed(pattern: Pattern) -> Tensor:
    return torch.from_numpy(np.frombuffer(cached(pattern, _to_bytes), np.uint8).astype(np.int16))


def _to_bytes(pattern: Pattern) -> bytes:
    description, streams = pack(pattern._structure, pattern._notes)
    description["streams"] = {name: len(stream) for name, stream in streams.items()}
    body = b"".join([json.dumps(description, separators=(",", ":")).encode(), b"\n", *streams.values()])
    return bytes([PACKED_VERSION]) + _crc(body) + body


def _crc(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")


def stored_pattern(state: Mapping[str, Any], prefix: str, shape: tuple[int, int]) -> Pattern:
    """The pattern in a checkpoint, validated, for a layer of this shape."""
    try:
        pattern = _from_numbers(_numbers(state[prefix + PACKED]))
    except (ValueError, MemoryError, *MALFORMED) as error:
        raise ValueError(f"{subject(prefix)} has a stored pattern that cannot be read. {error}") from None
    if pattern.shape != shape:
        raise ValueError(
            f"{subject(prefix)} has a pattern of shape {pattern.shape}, but the layer's shape is {shape}. Build "
            "the model with the sizes that it was saved with."
        )
    return pattern


def _from_numbers(numbers: np.ndarray) -> Pattern:
    data = numbers.astype(np.uint8).tobytes()
    if data and data[0] != PACKED_VERSION:
        raise ValueError(
            f"It is damaged, or of version {numbers[0]} where this release reads version {PACKED_VERSION}. Get the "
            "checkpoint again, or upgrade structmat."
        )
    if data[1:5] != _crc(data[5:]) or (numbers >> 8).any():
        raise ValueError("It is damaged: its content does not match its checksum. Get the checkpoint again.")
    text, _, rest = data[5:].partition(b"\n")
    description, streams = json.loads(text), {}
    for name, size in description["streams"].items():
        streams[name], rest = rest[: as_int(size, name, minimum=0)], rest[size:]
    structure, notes = unpack(description, streams.__getitem__, _allow)
    if structure.n_terms > max(64 * structure.shape[0] * structure.shape[1], 1 << 28):
        raise ValueError(f"It claims {structure.n_terms:,} terms. Get the checkpoint again.")
    return Pattern._of(structure, notes)


def _allow(size: int, what: str) -> None:
    require_memory(4 * size, what, "Get the checkpoint again.")  # unpacking makes a few copies


def _numbers(saved: Tensor) -> np.ndarray:
    values = np.nan_to_num(as_array(saved, "It").real.ravel().astype(np.float64), nan=-1)
    return values.clip(-1, 2**16).round().astype(np.int64)


def subject(prefix: str) -> str:
    return f"The checkpoint of layer {prefix[:-1]!r}" if prefix else "The checkpoint"
