"""`Pattern.select`: its arguments as indices, and the selections that a pattern keeps."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from numbers import Integral, Number
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._util.arrays import Array
from .._util.cache import cached
from .._util.checks import Labels, as_array, as_integers, check_range, is_scalar
from .._util.modes import outside_graphs
from .submatrix import submatrix
from .terms import COL, ROW

if TYPE_CHECKING:
    from . import Pattern

KEPT_SELECTIONS = 4
_NAMES = ("rows", "cols")
_NUMBERS = (Number, np.bool_, np.ndarray, torch.Tensor, list)  # what is no label, in a list


def select(pattern: Pattern, rows: Any, cols: Any) -> Pattern:
    if torch.compiler.is_dynamo_compiling() and _is_literal(rows) and _is_literal(cols):
        return cached(pattern, _literal_selection, _as_literal(rows), _as_literal(cols))
    return _selected(pattern, rows, cols)


def _recent_selections(_: Pattern) -> dict[tuple[range | bytes, ...], Pattern]:
    return {}


@outside_graphs
def _selected(pattern: Pattern, rows: Any, cols: Any) -> Pattern:
    rows, cols = _as_indices(pattern, ROW, rows), _as_indices(pattern, COL, cols)
    key = tuple(indices if isinstance(indices, range) else indices.tobytes() for indices in (rows, cols))
    recent = cached(pattern, _recent_selections)
    found = recent.pop(key, None)
    if found is None:
        metadata = replace(
            pattern._metadata,
            row_labels=_picked(pattern.row_labels, rows),
            col_labels=_picked(pattern.col_labels, cols),
            grid=None,
            has_fields=False,
            sides=(None, None),
        )
        found = pattern._of(submatrix(pattern._structure, rows, cols), metadata)
    recent[key] = found
    for old in list(recent)[:-KEPT_SELECTIONS]:
        recent.pop(old, None)
    return found


def _as_indices(pattern: Pattern, axis: int, which: Any) -> Array | range:
    name, size = _NAMES[axis], pattern.shape[axis]
    if which is None or isinstance(which, slice):
        try:
            return range(size)[which or slice(None)]
        except TypeError:
            raise TypeError(f"A slice of {name} takes positions, but is {which}. List the labels.") from None
    if is_scalar(which) or isinstance(which, str):
        raise ValueError(f"{name} must be 1-D, but is the single value {which!r}. Pass [{which!r}].")
    if _has_names(which):
        which = _positions(pattern, axis, which)
    array = as_array(which, name)
    if array.dtype == bool:
        if array.shape != (size,):
            raise ValueError(f"A mask for {name} needs shape ({size},), but has {array.shape}. Resize it.")
        return np.flatnonzero(array)
    indices = as_integers(array, name)
    check_range(indices, name, size, hint="leave it out")
    return indices


def _has_names(which: Any) -> bool:
    if isinstance(which, list | tuple):
        return not all(issubclass(kind, _NUMBERS) for kind in set(map(type, which)))
    return not isinstance(which, torch.Tensor | range) and np.asarray(which).dtype.kind in "OUST"


def _positions(pattern: Pattern, axis: int, which: Any) -> list[Any]:
    """Integers stay as they are, since they are positions."""
    places, found = cached(pattern, _places, axis), []
    for item in which:
        if not isinstance(item, Integral) and not (isinstance(item, Hashable) and item in places):
            advice = (
                "Pass positions, or name the nodes with with_labels." if not places else "Check its spelling."
            )
            raise ValueError(
                f"{_NAMES[axis]} holds {item!r}, which is neither a position nor a label. {advice}"
            )
        found.append(item if isinstance(item, Integral) else places[item])
    return found


def _places(pattern: Pattern, axis: int) -> dict[Hashable, int]:
    return {label: place for place, label in enumerate((pattern.row_labels, pattern.col_labels)[axis] or ())}


def _picked(labels: Labels | None, indices: Array | range) -> Labels | None:
    """The selected labels; none if a node is taken twice, since labels are distinct."""
    if labels is None or (isinstance(indices, range) and indices == range(len(labels))):
        return labels
    places = indices if isinstance(indices, range) else indices.tolist()
    return tuple(labels[i] for i in places) if len(set(places)) == len(places) else None


def _is_literal(which: Any) -> bool:
    """Whether a compiled graph can hold this selection as a constant."""
    return which is None or isinstance(which, (slice, range, list, tuple))


def _as_literal(which: Any) -> tuple[Any, ...]:
    if which is None or isinstance(which, slice):
        return ("slice", None) if which is None else ("slice", which.start, which.stop, which.step)
    return ("mask" if len(which) and isinstance(which[0], bool) else "indices", *which)


def _literal_selection(pattern: Pattern, *literals: tuple[Any, ...]) -> Pattern:
    return _selected(pattern, *(slice(*rest) if kind == "slice" else rest for kind, *rest in literals))
