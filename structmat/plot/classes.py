"""What a caller says about each node: a number, or the label of its class."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._util.arrays import Array
from .._util.checks import as_array, is_scalar
from .common import label_text


class Classes(NamedTuple):
    """Node `i` is in the class `names[numbers[i]]`."""

    names: list[str]
    numbers: Array


def for_each_node(given: Any, nodes: Sequence[Hashable], name: str) -> list[Any]:
    """Plain Python items in the nodes' order, from a sequence, or from a mapping or a Series by node name."""
    if hasattr(given, "iloc") and given.ndim == 1 and all(node in given.index for node in nodes):
        given = given.to_dict()
    if isinstance(given, Mapping):
        for node in nodes:
            if node not in given:
                raise ValueError(f"{name} must cover every node, but has no {node!r}. Add it.")
        given = [given[node] for node in nodes]
    if isinstance(given, str | bytes | set | frozenset) or is_scalar(given):
        raise TypeError(
            f"{name} must have one item per node, but is {given!r}. Pass a list, or a dict by name."
        )
    items = _plain(given) if isinstance(given, Tensor | np.ndarray) else [_plain(item) for item in given]
    if len(items) != len(nodes):
        raise ValueError(
            f"{name} has {len(items)} items but there are {len(nodes)} nodes. Pass one per node."
        )
    return items


def _plain(item: Any) -> Any:
    return as_array(item, "A tensor").tolist() if isinstance(item, Tensor | np.ndarray | np.generic) else item


def classes_of(labels: list[Any], name: str) -> Classes:
    """Classes in sorted order, or as they first appear if labels do not compare. Missing labels come last."""
    labels = [None if isinstance(label, float) and np.isnan(label) else label for label in labels]
    try:
        distinct = dict.fromkeys(labels)
    except TypeError:
        raise TypeError(
            f"{name} must hold one label per node, but holds items such as {labels[0]!r}. Use strings, numbers "
            "or tuples."
        ) from None
    order = [label for label in distinct if label is not None]
    with suppress(TypeError):
        order = sorted(order)
    number = {label: k for k, label in enumerate(order)}
    names = [label_text(label) for label in order] + ["no label"] * (None in distinct)
    return Classes(names, np.array([number.get(label, len(order)) for label in labels], dtype=np.int64))
