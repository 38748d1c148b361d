"""Which way searches a cloud, and asking again for the points whose lists are not complete."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array
from ..._util.memory import require_memory
from ...kernels import resolve
from .chunks import Chunks
from .clouds import Clouds, Found
from .trees import Trees

#: By the number of dimensions: the size of cloud from which a tree is faster than a scan of all pairs.
TREE_FROM = dict(enumerate((10_000, 11_000, 13_000, 16_000, 22_000, 32_000, 50_000, 90_000, 160_000), 1))
#: A scan sorts by insertion, which suits lists up to this length.
LONGEST_SCAN = 256
_FIRST_WIDTH, _GROWTH = 32, 4
_SAMPLE, _SAMPLED_FROM = 128, 4096
_BY_CHANCE = 4  # so many points of a sample may have long lists that few others have
_ENTRY_BYTES = 40


class Lists(NamedTuple):
    """The complete lists of some points, one after another in `cols`."""

    rows: Tensor
    counts: Tensor
    cols: Tensor


def all_neighbors(clouds: Clouds, places: Tensor | None, self_loops: bool) -> tuple[Tensor, Tensor]:
    """How many neighbours each point has, and those, point by point. Point `i` is called `places[i]` there."""
    n, device = len(clouds.points), clouds.points.device
    searcher = _Searcher(clouds)
    pieces = list(searcher.lists(np.arange(n), searcher.first_width(), 1)) if clouds.k else []
    if places is not None:
        pieces = [Lists(places[rows], counts, places[cols]) for rows, counts, cols in pieces]
    if len(pieces) == 1 and not self_loops and bool((pieces[0].rows.diff() == 1).all()):
        return pieces[0].counts, pieces[0].cols
    counts = torch.full((n,), int(self_loops), device=device)
    for piece in pieces:
        counts[piece.rows] += piece.counts
    stops = counts.cumsum(0)
    cols = counts.new_empty(int(counts.sum()))
    if self_loops:
        cols[stops - counts] = torch.arange(n, device=device)
    for piece in pieces:
        shifts = stops[piece.rows] - piece.counts.cumsum(0)
        shifts = shifts.repeat_interleave(piece.counts, output_size=len(piece.cols))
        cols[shifts + torch.arange(len(shifts), device=device)] = piece.cols
    return counts, cols


class _Searcher:
    def __init__(self, clouds: Clouds) -> None:
        self.clouds, self.trees, self.chunks = clouds, Trees(clouds), Chunks(clouds)

    def first_width(self) -> int:
        """A length that suits most lists. Within a radius a sample shows it, or that the graph is too large."""
        n, k, sizes = len(self.clouds.points), self.clouds.k, np.diff(self.clouds.starts)
        if self.clouds.radius == math.inf:
            _require_room(float(sizes @ np.minimum(sizes - 1.0, k)))
            return k
        if k <= _FIRST_WIDTH or n < _SAMPLED_FROM:
            return min(k, _FIRST_WIDTH)
        sample = np.unique(np.random.default_rng(0).integers(n, size=_SAMPLE))
        counts = torch.cat([piece.counts for piece in self.lists(sample, _FIRST_WIDTH, n / len(sample))])
        return min(k, int(1.25 * np.quantile(counts.numpy(force=True), 0.9)) + 2)

    def lists(self, rows: Array, width: int, stands_for: float) -> Iterator[Lists]:
        """A point is asked again, for a longer list, if it has more within the radius or a tie at its last place.

        Each of `rows` stands for so many points in the estimate of the graph's size.
        """
        k, entries = self.clouds.k, 0
        while len(rows):
            pending = []
            for found in self._found(rows, width):
                piece, unsettled = _settled(found, k)
                pending.append(unsettled)
                entries += len(piece.cols)
                yield piece
            rows = np.sort(torch.cat(pending).numpy(force=True))
            _require_room(entries + stands_for * (len(rows) - _BY_CHANCE) * min(width, k))
            width *= _GROWTH

    def _found(self, rows: Array, width: int) -> Iterator[Found]:
        points, starts = self.clouds.points, self.clouds.starts
        if not points.is_cpu:
            yield from self.chunks(rows, width)
            return
        sizes = np.repeat(np.diff(starts), np.diff(rows.searchsorted(starts)))
        scans = width <= LONGEST_SCAN and resolve("auto", "cpu") == "numba"
        in_tree = sizes >= TREE_FROM.get(points.shape[1], math.inf) / (1 if scans else 8)
        yield from self.trees(rows[in_tree], width)
        if in_tree.all():
            return
        if scans:
            from .scan import scan

            yield scan(self.clouds, rows[~in_tree], width)
        else:
            yield from self.chunks(rows[~in_tree], width)


def _settled(found: Found, k: int) -> tuple[Lists, Tensor]:
    """The lists that are complete, and the rows whose lists are not."""
    rows, cols, is_all = found
    if cols.shape[1] == k and cols.min() >= 0:
        return Lists(rows, torch.full_like(rows, k), cols.flatten()), rows[:0]
    taken = cols >= 0
    ranks = taken.cumsum(1)
    counts = ranks[:, -1].clamp(max=k)
    is_settled = is_all | (counts == k)
    taken &= (ranks <= k) & is_settled[:, None]
    return Lists(rows[is_settled], counts[is_settled], cols[taken]), rows[~is_settled]


def _require_room(entries: float) -> None:
    what = f"A graph of {entries:,.0f} or more neighbours"
    require_memory(entries * _ENTRY_BYTES, what, "Pass a smaller k or radius.")
