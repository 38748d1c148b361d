"""The entry of a `state_dict` that holds a layer's pattern, so that `load` can restore it. docs/format.md describes it.

Each byte is a float on a geometric ladder, whose rungs are 9% apart. So it survives casting and averaging.

Loaders that place tensors by name need a buffer of that name and shape. Nothing reads it, and in a very sparse layer
it would outweigh the indices, so it stays blank.
"""

from __future__ import annotations

import json
import mmap
import zlib

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, to_tensor
from .._util.cache import cached
from .._util.checks import as_array, as_int
from .._util.memory import require_memory
from ..pattern import Pattern
from ..pattern.packing import MALFORMED, pack, unpack

#: Version 3 is written only for a pattern that is stored as its `factors`.
VERSION = 3
#: Two stored patterns, of a weight and of its bias, after the length of the first.
VERSION_WITH_BIAS = 4
# Lengths are rounded up, so that torch's tools can mostly stack or copy the buffers of like patterns, and the
# fingerprint then says what is wrong.
_SHORTEST = 512
_RUNGS = (np.exp2((np.arange(256) // 2 - 64) / 8) * (1 - 2 * (np.arange(256) % 2))).astype(np.float16)


def new_buffer(pattern: Pattern | None, device: torch.device, bias: Pattern | None = None) -> Tensor:
    """Zeros in the shape of `content`. A layer that stores no pattern gets a short one, so all have this buffer."""
    if pattern is None:
        return blank(_SHORTEST, device)
    length = 1 + cached(pattern, _length)
    return blank(length if bias is None else length + 9 + cached(bias, _length), device)


def blank(length: int, device: torch.device) -> Tensor:
    """On a CPU it lies in pages of its own, which take no memory until something writes to them."""
    if device.type != "cpu" or 2 * length < mmap.PAGESIZE:
        return torch.zeros(length, dtype=torch.float16, device=device)
    return torch.frombuffer(mmap.mmap(-1, 2 * length, access=mmap.ACCESS_COPY), dtype=torch.float16)


def content(pattern: Pattern, device: torch.device, bias: Pattern | None) -> Tensor:
    """What a `state_dict` has in the buffer's place. From then on the pattern keeps its bytes."""
    data = cached(pattern, _to_bytes)
    if bias is not None:
        data = bytes([VERSION_WITH_BIAS]) + len(data).to_bytes(8, "little") + data + cached(bias, _to_bytes)
    return to_tensor(np.append(np.float16(1), _RUNGS[np.frombuffer(data, np.uint8)]), device)


def _length(pattern: Pattern) -> int:
    return len(_to_bytes(pattern))


def _to_bytes(pattern: Pattern) -> bytes:
    description, streams = pack(pattern._structure, pattern._metadata, for_checkpoint=True)
    description["streams"] = {name: len(stream) for name, stream in streams.items()}
    body = b"".join([json.dumps(description, separators=(",", ":")).encode(), b"\n", *streams.values()])
    step = max(_SHORTEST, 1 << max(len(body).bit_length() - 5, 0))
    body += bytes(-(len(body) + 6) % step)
    return bytes([VERSION if "factors" in description else 2]) + _crc(body) + body


def _crc(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")


def read(saved: Tensor, on_ladder: bool) -> tuple[Pattern, Pattern | None]:
    """The weight's pattern and the bias's, validated. Version 1 has each byte as its own number, off the ladder."""
    values = as_array(saved, "It").real.ravel().astype(np.float32)
    if not values.any():
        raise ValueError("It is blank, as a layer's own buffer is. Take the checkpoint from state_dict().")
    with np.errstate(all="ignore"):
        if on_ladder:
            values = values[1:] / values[:1]
            values = 2 * ((8 * np.log2(np.abs(values))).round() + 64) + (values < 0)
    numbers = np.nan_to_num(values, nan=-1).clip(-1, 256).round().astype(np.int16)
    versions = (2, VERSION) if on_ladder else (1,)
    try:
        if not on_ladder or numbers[:1].tolist() != [VERSION_WITH_BIAS]:
            return _from_numbers(numbers, versions), None
        end = 9 + int.from_bytes(numbers[1:9].astype(np.uint8).tobytes(), "little")
        return _from_numbers(numbers[9:end], versions), _from_numbers(numbers[end:], versions)
    except (MemoryError, *MALFORMED) as error:
        raise ValueError(str(error)) from None


def _from_numbers(numbers: Array, versions: tuple[int, ...]) -> Pattern:
    data = numbers.astype(np.uint8).tobytes()
    if data and data[0] not in versions:
        raise ValueError(
            f"It is damaged, or of version {numbers[0]} where this release reads version {versions[-1]}. Get the "
            "checkpoint again, or upgrade structmat."
        )
    if data[1:5] != _crc(data[5:]) or (numbers >> 8).any():
        raise ValueError(
            "It is damaged: its content does not match its checksum. Get the checkpoint again, and average only "
            "checkpoints of one pattern."
        )
    text, _, rest = data[5:].partition(b"\n")
    description, streams = json.loads(text), {}
    for name, size in description["streams"].items():
        streams[name], rest = rest[: as_int(size, name, minimum=0)], rest[size:]
    structure, metadata = unpack(description, streams.__getitem__, _allow)
    if structure.n_terms > max(64 * structure.shape[0] * structure.shape[1], 1 << 28):
        raise ValueError(f"It claims {structure.n_terms:,} terms. Get the checkpoint again.")
    return Pattern._of(structure, metadata)


def _allow(size: int, what: str) -> None:
    require_memory(4 * size, what, "Get the checkpoint again.")  # unpacking makes a few copies
