"""Index tables of a pattern's entries, for data that has one value per entry."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, index_type, sort_order
from .._util.cache import cached
from ..operator.arithmetic import split
from ..pattern import Pattern
from ..pattern.structure import Structure


class Indices(NamedTuple):
    """A pattern's entries in row-major order, and each one's place among the values."""

    rows: Array
    cols: Array
    places: Array


def indices_of(pattern: Pattern, count: int = 1) -> Indices:
    """Those of `count` matrices, as blocks along a diagonal."""
    indices = cached(pattern, _row_major)
    if count == 1:
        return indices
    sizes, shift = (*pattern.shape, len(indices.places)), np.arange(count)[:, None]
    return Indices(*((index + shift * size).ravel() for index, size in zip(indices, sizes, strict=True)))


def _row_major(pattern: Pattern) -> Indices:
    terms = split(pattern)[0]._structure.terms.listed()
    terms = terms.take(sort_order(terms.rows, terms.cols))
    return Indices(terms.rows, terms.cols, terms.params)


def mirror_places(pattern: Pattern, device: torch.device) -> Tensor:
    """The place of each entry's mirror image, or the number of entries if it has none."""
    return cached(split(pattern)[0]._structure, _mirror_places, device)


def _mirror_places(entries: Structure, device: torch.device) -> Tensor:
    from scipy.sparse import csr_array

    terms, kind = entries.terms.listed(), index_type(entries.n_params + 1, *entries.shape)
    rows, cols = terms.rows.astype(kind), terms.cols.astype(kind)
    places = np.empty(entries.n_params, kind)
    if len(places):
        found = csr_array((terms.params.astype(kind) + 1, (rows, cols)), entries.shape)[cols, rows]
        places[terms.params] = np.where(found, found - 1, len(places))
    return torch.from_numpy(places).to(device)


def take(values: Tensor, places: Tensor) -> Tensor:
    """`values[:, places]`. On a CPU `index_select` is fast only for a vector."""
    if len(values) == 1:
        return values[0].index_select(0, places)[None]
    return values.gather(1, places.long().expand(len(values), -1))


def equal_their_mirror_images(values: Tensor, mirrors: Tensor) -> bool:
    """It compares in pieces that stay in the cache."""
    if len(mirrors) and mirrors.max() == len(mirrors):
        return False
    pieces = zip(values.split(1 << 17, 1), mirrors.split(1 << 17), strict=True)
    return all(torch.equal(own, take(values, places)) for own, places in pieces)
