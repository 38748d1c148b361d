"""From the entries that a file lists to an operator: repeats, mirror images and order."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from .._util.arrays import Array, number_groups
from .._util.checks import require_square
from ..builders.masks import from_entries
from ..operator import Operator
from ..pattern import Pattern
from ..pattern.storage import Listed, concatenate
from ..pattern.structure import Structure
from ._request import Request


class Listing(NamedTuple):
    """Entries as a file lists them. `place(i)` says where the file has entry `i`, for messages."""

    shape: tuple[int, int]
    rows: Array
    cols: Array
    values: Array | None  # None where the file has no weights
    place: Callable[[int], str]

    def take(self, which: Array) -> Listing:
        values = None if self.values is None else self.values[which]
        return Listing(self.shape, self.rows[which], self.cols[which], values, lambda i: self.place(which[i]))

    def weights(self) -> Array:
        return np.ones(len(self.rows)) if self.values is None else self.values

    def groups(self, *, unordered: bool = False) -> tuple[Array, Array]:
        """Number the distinct entries row-major: each listed one's number, and each number's first listing."""
        rows, cols = self.rows, self.cols
        if unordered:
            rows, cols = np.minimum(rows, cols), np.maximum(rows, cols)
        return number_groups(rows, cols)


def without_repeats(listing: Listing, request: Request) -> Listing:
    """Each entry at its first place, with the sum of its values."""
    group, first = listing.groups()
    if len(first) == len(group):
        return listing
    leader = first[group]
    again = leader != np.arange(len(group))
    outcome = "merged" if listing.values is None else "summed"
    request.warnings.append(
        f"{int(again.sum())} repeated entries were {outcome}; the first is at {listing.place(int(again.argmax()))}."
    )
    if listing.values is not None:
        values = listing.values.copy()
        np.add.at(values, leader[again], listing.values[again])
        listing = listing._replace(values=values)
    return listing.take(np.flatnonzero(~again))


def one_direction(listing: Listing) -> Listing:
    """Of distinct entries, each mirrored pair at its first place. The two values must agree."""
    require_square(listing.shape, "symmetric=True")
    group, first = listing.groups(unordered=True)
    leader, values = first[group], listing.weights()
    differ = ~np.isclose(values, values[leader], rtol=1e-12, atol=0, equal_nan=True)
    if differ.any():
        late = int(differ.argmax())
        raise ValueError(
            f"symmetric=True needs one weight for both directions, but {listing.place(leader[late])} gives "
            f"{values[leader[late]]} and {listing.place(late)} gives {values[late]}. Correct one, or pass "
            "symmetric=False."
        )
    return listing.take(np.sort(first))


def graph_operator(listing: Listing, request: Request) -> Operator:
    """θ is in the order of the edges."""
    listing = without_repeats(listing, request)
    if request.symmetric:
        listing = one_direction(listing)
    pattern = from_entries(listing.shape, listing.rows, listing.cols, bool(request.symmetric))
    return Operator(pattern, torch.tensor(listing.weights()))


def matrix_operator(listing: Listing, symmetric: bool | None, *, skew: bool = False) -> Operator:
    """Of distinct entries, with θ row-major: over the upper triangle, where mirrored entries are tied."""
    if symmetric:
        listing = one_direction(listing)
    listing = listing.take(listing.groups(unordered=bool(symmetric) or skew)[1])
    rows, cols, values = listing.rows, listing.cols, listing.weights()
    if symmetric or skew:
        values = np.where(rows > cols, -values, values) if skew else values
        rows, cols = np.minimum(rows, cols), np.maximum(rows, cols)
    pattern = from_entries(listing.shape, rows, cols, bool(symmetric))
    if skew:
        upper: Listed = pattern._structure.store.listed()
        terms = concatenate([upper, upper.transposed().times(-1.0)])
        pattern = Pattern._of(Structure(listing.shape, len(rows), terms, True))
    return Operator(pattern, torch.tensor(values))
