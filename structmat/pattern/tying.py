"""What users say about each parameter: a label to tie it by, or a bool."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._util.arrays import Array, number_groups
from .._util.checks import Labels, as_array, as_mask, is_scalar


def as_param_mask(mask: Any, n_params: int) -> Array:
    given, chosen = as_array(mask, "mask"), as_mask(mask, "mask")
    if chosen.shape != (n_params,) or (given != chosen).any():
        raise ValueError(
            f"mask must hold one bool for each of {n_params} parameters, but is {given.dtype} of shape "
            f"{given.shape}. Pass a mask, not indices."
        )
    return chosen


def number_labels(labels: Any, n_params: int) -> tuple[Labels, Array]:
    """The sorted distinct labels, and each parameter's place among them. A table's rows count as tuples."""
    if isinstance(labels, Iterator):
        labels = list(labels)
    names = labels if isinstance(labels, list | tuple) else as_array(labels, "labels")
    shape = names.shape if isinstance(names, np.ndarray) else (len(names),)
    if shape[:1] != (n_params,) or 0 in shape[1:]:
        raise ValueError(
            f"labels has shape {shape} but there are {n_params} parameters. Pass one label per parameter."
        )
    return _numbered(names)


def _numbered(labels: Any) -> tuple[Labels, Array]:
    columns = _columns(labels)
    if columns is not None:
        parts = [_numbered(column) for column in columns]
        places, first = number_groups(*(place for _, place in parts))
        fields = ([names[k] for k in place[first].tolist()] for names, place in parts)
        return tuple(zip(*fields, strict=True)), places
    names = as_array(labels, "labels")
    mixed = names.dtype.kind in "UO" and len({isinstance(name, str) for name in labels}) > 1
    if mixed or (names != names).any() or (names.dtype.kind == "O" and any(n is None for n in names)):
        raise ValueError(
            "labels must be all numbers or all strings (in tuples, at each position), with no NaN or None. "
            "Convert them."
        )
    distinct, places = np.unique(names, return_inverse=True)
    return tuple(distinct.tolist()), places


def _columns(labels: Any) -> list[Any] | None:
    """The labels' first fields, their second fields and so on, or `None` if they are no tuples."""
    if isinstance(labels, np.ndarray) and (labels.ndim > 1 or labels.dtype != object):
        return list(labels.swapaxes(0, 1)) if labels.ndim > 1 else None
    if all(issubclass(kind, str | int | float) for kind in set(map(type, labels))):
        return None
    lengths = {None if is_scalar(x) or isinstance(x, str | bytes) else len(x) for x in labels}
    if lengths == {None}:
        return None
    if len(lengths) > 1 or 0 in lengths:
        found = " and ".join(sorted("single values" if n is None else f"length {n}" for n in lengths))
        raise ValueError(f"labels that are tuples must all have one length, but there are {found}. Pad them.")
    return [[label[k] for label in labels] for k in range(len(labels[0]))]
