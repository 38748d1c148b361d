"""Conversion and validation of what users pass in."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch

from .arrays import Array
from .torch_private import depends_on_traced_input, is_mapped, plain_tensors

Labels = tuple[Hashable, ...]

# Sums and differences of a few indices must stay inside int64.
MAX_SIZE = 2**60
_BLOCKED = -9000  # attention masks add -10,000, -1e9 or the lowest float, perhaps rounded


def as_int(value: Any, name: str, *, minimum: int = -MAX_SIZE) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}. Pass a whole number.") from None
    if not minimum <= number <= MAX_SIZE:
        bound = f"at least {minimum}" if number < minimum else "at most 2**60"
        raise ValueError(f"{name} must be {bound}, but is {number}. Pass a value in that range.")
    return number


def as_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but is {value!r}. Pass a bool.")
    return bool(value)


def as_choice(value: Any, name: str, choices: tuple[Any, ...]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")


def is_scalar(value: Any) -> bool:
    return not isinstance(value, Iterable) or getattr(value, "ndim", None) == 0


def as_shape(shape: Any) -> tuple[int, int]:
    """An integer means square."""
    sizes = (shape, shape) if is_scalar(shape) else tuple(shape)
    if len(sizes) != 2:
        raise ValueError(f"shape must have two sizes, but is {shape!r}. Pass (rows, cols) or one integer.")
    return as_int(sizes[0], "shape", minimum=0), as_int(sizes[1], "shape", minimum=0)


def as_array(value: Any, name: str) -> Array:
    """A NumPy view or copy of a tensor on any device, an array or a list."""
    if isinstance(value, torch.Tensor):
        if value.is_meta:
            raise ValueError(f"{name} is on the meta device and has no values. Create it with device='cpu'.")
        if is_mapped(value):
            raise ValueError(f"{name} cannot be mapped by vmap: a pattern is fixed. Map over theta instead.")
        if depends_on_traced_input(value):
            raise ValueError(
                f"{name} may change with the inputs, but a traced or exported program holds one fixed "
                "pattern. Build the pattern beforehand, or use torch.compile, which builds it on each call."
            )
        with plain_tensors():
            value = value if value.layout == torch.strided else widened(value).to_dense()
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if is_masked(value) and value.mask.any():
        raise ValueError(
            f"{name} is a masked array, whose masked cells have no value. Say what they are, with {name}.filled(0)."
        )
    if _starts_with_tensor(value):
        value = [as_array(item, name) for item in value]
    try:
        return np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths. Pass a rectangular array.") from None


def is_masked(value: Any) -> bool:
    return isinstance(value, np.ndarray) and type(value) is not np.ndarray and np.ma.isMaskedArray(value)


def _starts_with_tensor(value: Any) -> bool:
    listed = isinstance(value, list | tuple) and len(value) > 0
    return listed and (isinstance(value[0], torch.Tensor) or _starts_with_tensor(value[0]))


def widened(sparse: torch.Tensor) -> torch.Tensor:
    """With small integers as int64, so that adding repeated entries does not wrap around."""
    exact = sparse.is_floating_point() or sparse.is_complex() or sparse.dtype == torch.bool
    return sparse if exact else sparse.to(torch.int64)


def as_integers(value: Any, name: str, *, ndim: int = 1) -> Array:
    """A fresh int64 array."""
    array = as_array(value, name)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(
            f"{name} must hold integers, but holds {array.dtype} values such as {array.flat[0]}. "
            "Convert it to an integer type."
        )
    if array.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-D, but has shape {array.shape}. Reshape it.")
    if array.size and max(int(array.max()), -int(array.min())) > MAX_SIZE:
        raise ValueError(f"{name} must lie within ±2**60, but spans {array.min()} to {array.max()}.")
    return np.array(array, dtype=np.int64, order="C")


def check_range(indices: Array, name: str, stop: int, *, start: int = 0, hint: str = "the shape") -> None:
    if indices.size and (indices.min() < start or indices.max() >= stop):
        place = int(np.argmax((indices < start) | (indices >= stop)))
        raise ValueError(
            f"{name} must lie in [{start}, {stop}), but {indices.flat[place]} at position {place} is out of "
            f"range. Correct it or {hint}."
        )


def as_reals(value: Any, name: str, length: int, each: str) -> Array:
    """A fresh, finite float64 vector. A scalar is repeated."""
    require_constant(value, name)
    array = as_array(value, name)
    if array.size and array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, but holds {array.dtype}. Put other values in theta.")
    if array.ndim and array.shape != (length,):
        raise ValueError(f"{name} has shape {array.shape} but needs {length} values. Pass one {each}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds {array[~np.isfinite(array)][0]}. Replace it.")
    return np.array(np.broadcast_to(array, (length,)), dtype=np.float64)


def as_mask(value: Any, name: str) -> Array:
    """A fresh bool array, true at the non-zeros."""
    array = as_array(value, name)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold bools or real numbers, but holds {array.dtype}. Convert it.")
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise ValueError(f"{name} holds NaN, which is neither true nor false. Replace it with 0 or 1.")
    low = array.min(initial=0) if array.dtype.kind in "if" else 0
    if low == -np.inf or (low <= _BLOCKED and ((array == 0) | (array == low)).all()):
        raise ValueError(
            f"{name} holds {low}, as an additive attention mask does, in which 0 means present and -inf or a large "
            f"negative number absent. Here every non-zero means present, so pass {name} == 0 or {name} > {low}."
        )
    if array.dtype.kind == "f" and np.isinf(array).any():
        raise ValueError(
            f"{name} holds inf, which may mean present or absent. Pass bools, such as isfinite({name})."
        )
    return np.asarray(array != 0, order="C")


def as_labels(labels: Any, name: str, length: int | None = None) -> Labels:
    if isinstance(labels, str | bytes | set | frozenset) or is_scalar(labels):
        raise TypeError(f"{name} must list node names in order, but is {labels!r}. Pass a list.")
    names = tuple(labels.tolist() if isinstance(labels, np.ndarray | torch.Tensor) else labels)
    if length is not None and len(names) != length:
        raise ValueError(f"{name} has {len(names)} labels but there are {length} nodes. Pass one per node.")
    try:
        distinct = len(set(names))
    except TypeError as error:
        raise TypeError(f"{name} must hold hashable names ({error}). Use strings or tuples.") from None
    if distinct != len(names):
        repeated = Counter(names).most_common(1)[0][0]
        raise ValueError(f"{name} must be distinct, but {repeated!r} is repeated. Rename or remove one.")
    return names


def require_square(shape: tuple[int, int], what: str) -> None:
    if shape[0] != shape[1]:
        raise ValueError(f"{what} needs a square matrix, but the shape is {tuple(shape)}. Use a square one.")


def require_constant(value: Any, name: str) -> None:
    """For a value that is about to become a constant."""
    if isinstance(value, list | tuple):
        trained = any(
            isinstance(item, torch.Tensor) and item.requires_grad
            for row in value
            for item in (row if isinstance(row, list | tuple) else (row,))
        )
    else:
        trained = isinstance(value, torch.Tensor) and value.requires_grad
    if trained and torch.is_grad_enabled():
        raise ValueError(
            f"{name} needs a gradient, but would become a constant and get none. Multiply it into theta to train "
            "it, or pass it with .detach()."
        )


def require_version(state: dict[str, Any], newest: int, what: str) -> None:
    """For a pickle's state. One without a version is older than all."""
    if state.get("version", 0) not in range(newest + 1):
        raise ValueError(
            f"This {what} was saved in format {state['version']!r}, and this release reads format {newest}. "
            "Upgrade structmat."
        )
