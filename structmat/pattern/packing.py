"""A pattern as compressible bytes, for pattern files and checkpoints. docs/format.md describes them."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.checks import as_int, as_shape
from .state import LABELS, Metadata, from_state, metadata_state
from .structure import Structure
from .terms.kronecker import Kronecker

#: What reading raises, beside `ValueError`, if the data have the wrong form.
MALFORMED = (
    KeyError,
    TypeError,
    AttributeError,
    RuntimeError,
    OverflowError,
    zlib.error,
    json.JSONDecodeError,
)
_INTEGERS = ("rows", "cols", "params", "start", "step", "length", "edge_params")
_FIELDS = ("shape", "n_params", "grid", "has_fields")
_MOST_TERMS_TO_COMPARE = 2**24


def pack(
    structure: Structure, metadata: Metadata, for_checkpoint: bool = False
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """A description that suits JSON, and a zlib stream for each array.

    Labels that JSON cannot hold are an error. `for_checkpoint` leaves them out, and narrows the integers, since a
    layer packs its pattern each time that it is rewired.
    """
    state: dict[str, Any] = {"shape": structure.shape, "n_params": structure.n_params}
    terms = structure.terms
    operands = terms.operands if isinstance(terms, Kronecker) and terms.fixed is None else ()
    factors = [pack(operand, Metadata(), for_checkpoint) for operand in operands]
    state |= ({"coefs": None} if factors else terms.explicit().state()) | metadata_state(metadata)
    arrays = {name: state[name] for name in _INTEGERS if state.get(name) is not None}
    if state["coefs"] is not None:
        arrays["coefs"] = state["coefs"].view(np.int64)
    planes = {name: _planes(array, for_checkpoint) for name, array in arrays.items()}
    blobs = {name: own.tobytes() for name, own in planes.items()}
    for name in LABELS:
        try:
            if state[name] is not None:
                blobs[name] = to_json(state[name]).encode()
        except TypeError:
            if not for_checkpoint:
                raise
    if state["grid"] is not None and (mask := state["grid"].pop("mask")) is not None:
        blobs["mask"] = np.packbits(mask.ravel()).tobytes()
    sizes = {name: len(blob) for name, blob in blobs.items()}
    streams = {name: _deflate(blob) for name, blob in blobs.items()}
    widths = {"widths": {name: len(own) for name, own in planes.items()}} if for_checkpoint else {}
    description: dict[str, Any] = {name: state[name] for name in _FIELDS} | {"sizes": sizes} | widths
    if factors:
        description["factors"] = [inner for inner, _ in factors]
    for k, (_, own) in enumerate(factors):
        streams |= {f"{k}.{name}": stream for name, stream in own.items()}
    return description, streams


def unpack(
    description: Any, stream_of: Callable[[str], bytes], allow: Callable[[int, str], None]
) -> tuple[Structure, Metadata]:
    """The inverse of `pack`, for data that nobody vouches for. `allow(bytes, what)` refuses large claims."""
    sizes = {name: as_int(size, name, minimum=0) for name, size in description["sizes"].items()}
    shape = as_shape(description["shape"])
    widths = {name: np.dtype(f"<i{description.get('widths', {}).get(name, 8)}") for name in sizes}
    allow(sum(8 * sizes[name] // widths[name].itemsize for name in sizes), "The unpacked pattern")
    allow(8 * max(shape), f"One vector for a matrix of shape {shape}")
    blobs = {name: _inflate(stream_of(name), name, size) for name, size in sizes.items()}
    state: dict[str, Any] = {"version": 1, "distinct": False, "edge_params": None}
    state |= {name: description[name] for name in _FIELDS}
    state |= {name: _integers(blobs[name], widths[name]) for name in _INTEGERS if name in blobs}
    state |= {name: state[name].reshape(3, -1) for name in ("start", "step") if name in state}
    state |= {name: from_json(blobs[name]) for name in LABELS if name in blobs}
    state["coefs"] = _integers(blobs["coefs"], widths["coefs"]).view(np.float64) if "coefs" in blobs else None
    if (grid := state["grid"]) is not None:
        grid["mask"] = _mask(grid, blobs.get("mask"), allow)
    for k, inner in enumerate(description.get("factors", ())):
        factor, _ = unpack(inner, lambda name, k=k: stream_of(f"{k}.{name}"), allow)  # type: ignore[misc]
        state.setdefault("factors", []).append(factor.state())
    structure, metadata = from_state(state)
    if "factors" not in state:
        structure.distinct = _is_distinct(structure)
    return structure, metadata


def to_json(labels: Any) -> str:
    """Tuples become arrays; a list is never a label, so nothing is lost."""
    return json.dumps(labels, default=_plain, separators=(",", ":"))


def _plain(label: Any) -> Any:
    if isinstance(label, np.integer | np.floating | np.bool_):
        return label.item()
    raise TypeError(
        f"A file can hold labels that are strings, numbers or tuples of them, but one is {label!r}. Pass other "
        "labels to pattern.with_labels or pattern.tie."
    )


def from_json(text: str | bytes) -> Any:
    return _with_tuples(json.loads(text))


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _planes(array: Array, narrows: bool) -> Array:
    """Differences, with all their lowest bytes first: regular indices become long runs of one byte."""
    steps = np.diff(array.ravel(), prepend=0)
    largest = max(int(steps.max(initial=0)), -1 - int(steps.min(initial=0)))
    width = next(w for w in (1, 2, 4, 8) if largest < 1 << 8 * w - 1) if narrows else 8
    return steps.astype(f"<i{width}", copy=False).view(np.uint8).reshape(-1, width).T


def _integers(blob: bytes, dtype: np.dtype[Any]) -> Array:
    planes = np.frombuffer(blob, np.uint8).reshape(dtype.itemsize, -1)
    return np.cumsum(np.ascontiguousarray(planes.T).view(dtype), dtype=np.int64)


def _deflate(blob: bytes) -> bytes:
    """A thorough search is quick on regular bytes, and is slow and gains little on a random graph's."""
    quick = zlib.compress(blob, 1)
    if len(blob) < 2**16 or 16 * len(quick) < len(blob) < 2**24:
        return zlib.compress(blob, 9 if len(blob) < 2**16 else 6)
    return quick


def _inflate(stream: bytes, name: str, size: int) -> bytes:
    inflater = zlib.decompressobj()
    blob = inflater.decompress(stream, size + 1)
    if len(blob) != size or not inflater.eof:
        raise zlib.error(f"{name} does not unpack to the {size} bytes that it announces")
    return blob


def _mask(grid: dict[str, Any], bits: bytes | None, allow: Callable[[int, str], None]) -> Array | None:
    shape = [as_int(size, "The grid's shape", minimum=0) for size in grid["shape"]]
    if not 1 <= len(shape) <= 64:
        raise TypeError(f"a grid cannot have {len(shape)} axes")
    if bits is None:
        return None
    pixels = math.prod(shape)
    allow(pixels * max(len(grid["offsets"]), 1), "The masked grid")
    if len(bits) != -(-pixels // 8):
        raise TypeError(f"the mask does not have one bit for each of {pixels} pixels")
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=pixels).reshape(shape)


def _is_distinct(structure: Structure) -> bool:
    """Whether no two terms share an entry. False is always safe, and is the answer where proof is slow."""
    runs = structure.terms.as_runs()
    cheap = runs is None or runs.is_diagonal or structure.n_terms <= _MOST_TERMS_TO_COMPARE
    return cheap and structure.nnz == structure.n_terms
