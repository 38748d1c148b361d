"""Our own format: a pattern and θ in a safetensors file. docs/format.md describes it."""

from __future__ import annotations

import json
import math
import zlib
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, number_groups
from .._util.checks import as_int, as_shape
from ..operator import Operator
from ..pattern import Pattern
from ..pattern.state import STATE_VERSION, from_state, to_state
from ..pattern.storage import Listed
from ..pattern.structure import Structure
from ._labels import from_json, to_json
from ._request import Request

FORMAT_VERSION = 1
_INTEGERS = ("rows", "cols", "params", "start", "step", "length", "edge_params")
_LABELS = ("row_labels", "col_labels")
_MOST_TERMS_TO_COMPARE = 2**24


def write(stream: IO[bytes], W: Operator) -> None:
    from safetensors.torch import save

    state = to_state(W.pattern._structure, W.pattern._notes)
    grid = state["grid"]
    arrays = {name: state[name] for name in _INTEGERS if state.get(name) is not None}
    if state["coefs"] is not None:
        arrays["coefs"] = state["coefs"].view(np.int64)
    blobs = {name: _pack(array) for name, array in arrays.items()}
    blobs |= {name: to_json(state[name]).encode() for name in _LABELS if state[name] is not None}
    if grid is not None and (mask := grid.pop("mask")) is not None:
        blobs["mask"] = np.packbits(mask.ravel()).tobytes()
    theta = W._values().detach().cpu().resolve_conj().resolve_neg()
    description = {
        **{name: state[name] for name in ("shape", "n_params", "grid", "has_fields")},
        "complex": theta.is_complex(),
        "sizes": {name: len(blob) for name, blob in blobs.items()},
    }
    tensors = {
        name: torch.frombuffer(
            bytearray(zlib.compress(blob, 9 if len(blob) < 2**22 else 1)), dtype=torch.uint8
        )
        for name, blob in blobs.items()
    }
    theta = torch.view_as_real(theta) if theta.is_complex() else theta
    tensors["theta"] = theta.clone(memory_format=torch.contiguous_format)
    text = json.dumps(description)
    metadata = {"structmat": str(FORMAT_VERSION), "pattern": text, "crc32": checksum(text, tensors)}
    stream.write(save(tensors, metadata))


def checksum(description: str, tensors: dict[str, Tensor]) -> str:
    crc = zlib.crc32(description.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            crc = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _pack(array: Array) -> bytes:
    """Differences, with all their lowest bytes first: regular indices become long runs of one byte."""
    steps = np.diff(array.ravel(), prepend=0).astype("<i8", copy=False)
    return steps.view(np.uint8).reshape(-1, 8).T.tobytes()


def _unpack(blob: bytes) -> Array:
    planes = np.frombuffer(blob, np.uint8).reshape(8, -1)
    return np.cumsum(np.ascontiguousarray(planes.T).view("<i8"))


def read(data: bytes, request: Request) -> Operator:
    text, tensors = _open(data)
    try:
        description = json.loads(text)
        sizes = {name: as_int(size, name, minimum=0) for name, size in description["sizes"].items()}
        request.allow(sum(sizes.values()), "The unpacked pattern")
        request.allow_shape(as_shape(description["shape"]))
        blobs = {name: _inflate(tensors[name], name, size) for name, size in sizes.items()}
        structure, notes = from_state(_state(description, blobs, request))
        request.allow(structure.n_terms, f"At one byte each, the pattern's {structure.n_terms} terms")
        structure.distinct = _is_distinct(structure)
        theta = torch.view_as_complex(tensors["theta"]) if description["complex"] else tensors["theta"]
        return Operator(Pattern._of(structure, notes), theta)
    except (KeyError, TypeError, AttributeError, RuntimeError, zlib.error, json.JSONDecodeError) as error:
        raise ValueError(
            f"The file does not follow format {FORMAT_VERSION} ({type(error).__name__}: {error}). Save the "
            "operator again with sm.write."
        ) from None


def _open(data: bytes) -> tuple[str, dict[str, Tensor]]:
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        tensors = load(data)
    except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"This is no safetensors file, or it is damaged or cut short ({error}). Get the file again."
        ) from None
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    if "structmat" not in metadata:
        raise ValueError(
            f"This safetensors file was not made by sm.write; it holds {sorted(tensors)[:8]}. Load a model's "
            "checkpoint with safetensors.torch.load_file."
        )
    if metadata["structmat"] != str(FORMAT_VERSION):
        raise ValueError(
            f"The file has format version {metadata['structmat']:.20}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade structmat."
        )
    text = metadata.get("pattern", "")
    if metadata.get("crc32") != checksum(text, tensors):
        raise ValueError("The file is damaged: its content does not match its checksum. Get the file again.")
    return text, tensors


def _inflate(tensor: Tensor, name: str, size: int) -> bytes:
    stream = zlib.decompressobj()
    blob = stream.decompress(tensor.numpy().tobytes(), size + 1)
    if len(blob) != size or not stream.eof:
        raise zlib.error(f"{name} does not unpack to the {size} bytes that it announces")
    return blob


def _state(description: dict[str, Any], blobs: dict[str, bytes], request: Request) -> dict[str, Any]:
    state: dict[str, Any] = {"version": STATE_VERSION, "distinct": False, "edge_params": None}
    state |= {name: description[name] for name in ("shape", "n_params", "grid", "has_fields")}
    state |= {name: _unpack(blobs[name]) for name in _INTEGERS if name in blobs}
    state |= {name: state[name].reshape(3, -1) for name in ("start", "step") if name in state}
    state |= {name: from_json(blobs[name]) if name in blobs else None for name in _LABELS}
    state["coefs"] = _unpack(blobs["coefs"]).view(np.float64) if "coefs" in blobs else None
    if (grid := state["grid"]) is not None:
        shape = [as_int(size, "The grid's shape", minimum=0) for size in grid["shape"]]
        if not 1 <= len(shape) <= 64:
            raise TypeError(f"a grid cannot have {len(shape)} axes")
        grid["mask"], pixels = None, math.prod(shape)
        if "mask" in blobs:
            request.allow(pixels * max(len(grid["offsets"]), 1), "The masked grid")
            if len(blobs["mask"]) != -(-pixels // 8):
                raise TypeError(f"the mask does not have one bit for each of {pixels} pixels")
            grid["mask"] = np.unpackbits(np.frombuffer(blobs["mask"], np.uint8), count=pixels).reshape(shape)
    return state


def _is_distinct(structure: Structure) -> bool:
    """Whether no two terms share an entry. False is always safe, and is the answer where proof is slow."""
    store = structure.store
    if isinstance(store, Listed):
        return len(number_groups(store.rows, store.cols)[1]) == structure.n_terms
    cheap = store.is_diagonal or structure.n_terms <= _MOST_TERMS_TO_COMPARE
    return cheap and structure.nnz == structure.n_terms
