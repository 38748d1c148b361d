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
from ..pattern.state import Notes
from ..pattern.structure import Structure
from ..pattern.terms import Listed, concatenate
from .request import Request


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
    """Each entry at its first place, with the sum of its values, which are added in place."""
    if max(listing.shape) < min(8 * len(listing.rows), 2**31):  # sorting bare keys finds the few suspects
        keys = listing.rows * listing.shape[1]
        keys += listing.cols
        keys.sort()
        repeating = np.zeros(listing.shape[1], bool)
        repeating[keys[1:][keys[1:] == keys[:-1]] % listing.shape[1]] = True
        del keys
        suspects = np.flatnonzero(repeating[listing.cols])
    else:
        suspects = np.arange(len(listing.rows))
    group, first = listing.take(suspects).groups()
    leaders = suspects[first[group]]
    again, leaders = suspects[leaders != suspects], leaders[leaders != suspects]
    if not len(again):
        return listing
    outcome = "merged" if listing.values is None else "summed"
    request.warn(f"{len(again)} repeated entries were {outcome}; the first is at {listing.place(again[0])}.")
    if listing.values is not None:
        np.add.at(listing.values, leaders, listing.values[again])
    kept = np.ones(len(listing.rows), bool)
    kept[again] = False
    return listing.take(kept)._replace(place=lambda i: listing.place(int(np.flatnonzero(kept)[i])))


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
        upper: Listed = pattern._structure.terms.listed()
        terms = concatenate([upper, upper.transposed().times(-1.0)])
        pattern = Pattern._of(Structure(listing.shape, len(rows), terms, True))
    return Operator(pattern, torch.tensor(values))


def with_given_labels(W: Operator, request: Request) -> Operator:
    """For a file without labels, `nodes`, `sources` and `targets` name the rows and columns in order."""
    request.refuse("a matrix without labels", "unknown")
    rows, cols = (request.targets, request.sources) if request.nodes is None else (request.nodes,) * 2
    for labels, size, axis in zip((rows, cols), W.pattern.shape, ("rows", "columns"), strict=True):
        if labels is not None and len(labels) != size:
            raise ValueError(
                f"The matrix has {size} {axis}, but {len(labels)} names were given for them. Pass one name each "
                "in nodes=, or in targets= for the rows and sources= for the columns."
            )
    return Operator(Pattern._of(W.pattern._structure, Notes(rows, cols)), W.theta)
