"""Products of operators, and an operator's entries as images."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import number_groups
from .._util.cache import cached, cached_pair
from .._util.memory import require_memory
from ..kernels import product
from ..pattern import Pattern
from ..pattern.geometry import Offset
from ..pattern.multiply import multiply, require_factor_fits
from ..pattern.state import Metadata, common_labels
from ..pattern.structure import Structure
from ..pattern.terms import CHUNK, PARAM, Explicit
from .arithmetic import Matrix, broadcast_batches, entries, homogeneous, split


def compose(a: Matrix, b: Matrix, backend: str) -> Matrix:
    """A·B. Its values are one product, in which B's θ stands in x's place."""
    (left, theta), (right, x) = a, homogeneous(*b)
    if cached(right._structure, _shares_along_runs):
        cached(right._structure, require_factor_fits)
        right, x = entries(right, x, backend)
    batch = broadcast_batches(theta.shape[:-1], x.shape[:-1])
    if theta.dim() > 1:
        theta = theta.expand((*batch, theta.shape[-1]))
    pattern = cached_pair(left, _product_pattern, right)
    helper = cached_pair(left, _product_helper, right)
    return pattern, product(helper, backend, theta, x.expand((*batch, x.shape[-1])))


def _shares_along_runs(s: Structure) -> bool:
    """With one parameter per entry in place of these, the helper is made of diagonal runs too."""
    runs = s.terms.explicit().as_runs()
    return runs is not None and runs.is_diagonal and not runs.step[PARAM].all()


def _multiplied(a: Pattern, b: Pattern) -> tuple[Explicit, Structure]:
    common_labels(a.col_labels, b.row_labels)
    return multiply(a._structure, b._structure)


def _product_helper(a: Pattern, b: Pattern) -> Structure:
    return cached_pair(a, _multiplied, b)[1]


def _product_pattern(a: Pattern, b: Pattern) -> Pattern:
    store, shape = cached_pair(a, _multiplied, b)[0], (a.shape[0], b.shape[1])
    rows, cols = a._metadata.grid or a._metadata.sides[0], b._metadata.grid or b._metadata.sides[1]
    # A factor that is no grid's, but square, leaves the nodes as they are.
    rows = rows or (b._metadata.grid if a.shape[0] == a.shape[1] else None)
    cols = cols or (a._metadata.grid if b.shape[0] == b.shape[1] else None)
    same = (
        rows is not None
        and cols is not None
        and (rows is cols or np.array_equal(rows.node_ids(), cols.node_ids()))
    )
    metadata = Metadata(
        a.row_labels, b.col_labels, rows if same else None, sides=(None, None) if same else (rows, cols)
    )
    return Pattern._of(Structure(shape, store.n_terms, store, True), metadata)


def to_fields(
    pattern: Pattern, theta: Tensor, fill: float, backend: str
) -> tuple[tuple[Offset, ...], Tensor]:
    grid = pattern._grid("to_fields")
    offsets, places = cached(pattern, _field_places, theta.device)
    values, shape = entries(pattern, theta, backend)[1], (len(offsets), *grid.shape)
    blank = values.new_full((*values.shape[:-1], math.prod(shape)), fill)
    return offsets, blank.scatter(-1, places.expand(values.shape), values).unflatten(-1, shape)


def _field_places(pattern: Pattern, device: torch.device) -> tuple[tuple[Offset, ...], Tensor]:
    """The offsets, and each entry's place in the flattened fields. One that wraps around is the shortest."""
    grid, entries = pattern._grid("to_fields"), split(pattern)[0]._structure
    pixels, count = np.flatnonzero(grid.node_ids() >= 0), math.prod(grid.shape)
    places, met = np.empty(entries.n_terms, np.int64), dict[Offset, int]()
    for terms in entries.terms.chunks():
        here, there = (np.unravel_index(pixels[nodes], grid.shape) for nodes in (terms.rows, terms.cols))
        steps = [
            (b - a + (size - 1) // 2) % size - (size - 1) // 2 if wraps else b - a
            for a, b, size, wraps in zip(here, there, grid.shape, grid.periodic, strict=True)
        ]
        field, first = number_groups(*steps)
        offsets = zip(*(step[first].tolist() for step in steps), strict=True)
        numbers = np.array([met.setdefault(offset, len(met)) for offset in offsets], np.int64)
        places[terms.params] = numbers[field] * count + pixels[terms.rows]
        require_memory(
            8 * len(met) * count, f"{len(met):,} fields of shape {grid.shape}", "Use to_sparse instead."
        )
    # The fields were numbered as they were met, and go in ascending order.
    moves = (np.argsort([met[offset] for offset in sorted(met)]) - np.arange(len(met))) * count
    for start in range(0, len(places), CHUNK):
        places[start : start + CHUNK] += moves[places[start : start + CHUNK] // count]
    return tuple(sorted(met)), torch.from_numpy(places).to(device)
