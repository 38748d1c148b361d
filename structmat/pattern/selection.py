"""The arguments of `select`, as indices."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.checks import Labels, as_array, as_integers, check_range
from .._util.memory import require_memory

KEPT_SELECTIONS = 4


def as_selection(which: Any, name: str, size: int) -> Array:
    if which is None or isinstance(which, slice):
        span = range(size)[which or slice(None)]
        require_memory(40 * len(span), f"Selecting {len(span):,} {name}", "Select fewer.")
        return np.arange(span.start, span.stop, span.step)
    array = as_array(which, name)
    if array.dtype == bool:
        if array.shape != (size,):
            raise ValueError(f"A mask for {name} needs shape ({size},), but has {array.shape}. Resize it.")
        return np.flatnonzero(array)
    indices = as_integers(array, name)
    check_range(indices, name, size, hint="leave it out")
    return indices


def picked_labels(labels: Labels | None, indices: Array) -> Labels | None:
    """The selected labels; none if a node is taken twice, since labels are distinct."""
    if labels is None or len(np.unique(indices)) < len(indices):
        return None
    return tuple(labels[i] for i in indices.tolist())


def is_literal(which: Any) -> bool:
    """Whether a compiled graph can hold this selection as a constant."""
    return which is None or isinstance(which, (slice, range, list, tuple))


def as_literal(which: Any) -> tuple[Any, ...]:
    if which is None or isinstance(which, slice):
        return ("slice", None) if which is None else ("slice", which.start, which.stop, which.step)
    return ("mask" if len(which) and isinstance(which[0], bool) else "indices", *which)


def from_literal(literal: tuple[Any, ...]) -> Any:
    return slice(*literal[1:]) if literal[0] == "slice" else list(literal[1:])
