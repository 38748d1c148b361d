"""A pattern's entries counted in a coarse image, without a dense matrix or a list of a run's terms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, group_starts, sort_order
from .structure import Structure
from .terms import CHUNK, COL, PARAM, ROW, Explicit, Listed, Runs, concatenate

# Runs that would be cut into more pieces than this, or overlapping runs of more terms, are estimated.
EXACT_LIMIT = 1 << 21
# Runs of more terms than this may be drawn from a sample of their rows.
WALK_LIMIT = 1 << 24
_PIECES_AT_ONCE = 1 << 17


class Bins(NamedTuple):
    """A matrix of `shape`, in bins of `size` rows and columns. The last on each axis may be smaller."""

    shape: tuple[int, int]
    size: tuple[int, int]

    @staticmethod
    def fitting(shape: tuple[int, int], most: int) -> Bins:
        """At most `most` bins per axis. They are square unless the matrix is a thin strip."""
        height, width = (max(1, -(-n // most)) for n in shape)
        return Bins(shape, (height, width) if is_strip(shape) else (max(height, width),) * 2)

    @property
    def counts(self) -> tuple[int, int]:
        """The number of bins on each axis."""
        return -(-self.shape[0] // self.size[0]), -(-self.shape[1] // self.size[1])

    @property
    def area(self) -> float:
        """The number of places in a whole bin."""
        return float(self.size[0]) * self.size[1]

    def of(self, rows: Array, cols: Array) -> Array:
        """The row-major number of each entry's bin."""
        return rows // self.size[0] * self.counts[1] + cols // self.size[1]


def is_strip(shape: tuple[int, int]) -> bool:
    """Whether the matrix is too thin to be drawn to scale."""
    return max(shape) > max(8 * min(shape), 32)


def window(structure: Structure, rows: range, cols: range) -> Structure:
    """The submatrix on consecutive rows and columns. Runs stay runs."""
    if (len(rows), len(cols)) == structure.shape:
        return structure
    if structure.terms.source is not None:
        return structure.terms.derived(window(structure.terms.source, rows, cols), structure.n_params)
    strips = (piece.clipped(ROW, rows.start, rows.stop) for piece in structure.terms.pieces())
    inside = concatenate([strip.clipped(COL, cols.start, cols.stop) for strip in strips])
    moved = inside.shifted(-rows.start, -cols.start, 0)
    return Structure((len(rows), len(cols)), structure.n_params, moved, structure.distinct)


def row_stride(structure: Structure, bins: Bins) -> int:
    """`entry_blocks` visits one row in this many: all, unless a short θ fills very many entries."""
    if structure.n_terms <= max(WALK_LIMIT, 8 * structure.n_params):
        return 1
    if not (structure.terms.is_described or structure.terms.explicit().as_runs()):
        return 1
    return min(bins.size[0], 4 * structure.n_terms // WALK_LIMIT)


def entry_blocks(structure: Structure, stride: int = 1) -> Iterator[tuple[Listed, Array]]:
    """The terms, or a sample from every `stride`-th row, in bounded pieces, each with its entries' starts."""
    if stride > 1 and (runs := structure.terms.find_runs()):
        down = runs.step[ROW] == 1
        # Where that still leaves too many, and no entry is a sum, neighbouring runs take those rows in turns.
        turns = min(4 * runs.n_terms // (stride * WALK_LIMIT), stride // 8) if structure.distinct else 1
        period = stride * max(turns, 1)
        skipped = down * ((stride * np.arange(len(down)) - runs.start[ROW]) % period)
        factor = np.where(down, period, 1)
        length = -((skipped - runs.length) // factor)
        length[(runs.step[ROW] == 0) & (runs.start[ROW] % stride > 0)] = 0
        thinned = Runs(runs.start + skipped * runs.step, runs.step * factor, length, runs.coefs)
        structure = Structure(
            structure.shape, structure.n_params, thinned.take(length > 0), structure.distinct
        )
    elif stride > 1:
        structure = _sampled(structure, stride)
    for terms in structure.terms.chunks() if structure.distinct else structure.merged_blocks():
        terms = terms if stride == 1 else terms.take(terms.rows % stride == 0)
        if terms.n_terms:
            yield terms, np.flatnonzero(group_starts(terms.rows, terms.cols))


def _sampled(structure: Structure, stride: int) -> Structure:
    """Every `stride`-th row, of a long one only evenly spread entries."""
    read, rows = structure.terms.row_reader(), np.arange(0, structure.shape[0], stride)
    count = structure.n_terms // stride
    parts, step = [], -(-4 * count // WALK_LIMIT)
    for some in np.array_split(rows, min(len(rows), 1 + count // CHUNK)):
        terms = read(some).merged()
        parts.append(terms.take(group_starts(terms.rows, terms.cols).cumsum() % step == 0))
    return Structure(structure.shape, structure.n_params, Listed.joined(parts), structure.distinct)


def density(structure: Structure, bins: Bins) -> Array:
    """The share of each bin's places that hold an entry."""
    while structure.terms.source is not None:
        structure = structure.terms.source
    if structure.terms.is_described and structure.n_terms > EXACT_LIMIT and not structure.terms.as_runs():
        edges = (
            np.minimum(size * np.arange(count + 1), n)
            for n, size, count in zip(*bins, bins.counts, strict=True)
        )
        found = np.diff(np.diff(structure.terms.counts_before(*edges), axis=0), axis=1).clip(0)
    else:
        found = np.zeros(bins.counts[0] * bins.counts[1])
        for rows, cols, weights in _weighted_entries(structure, bins):
            np.add.at(found, bins.of(rows, cols), weights)
    heights, widths = (
        np.minimum(size, n - size * np.arange(count)).astype(np.float64)
        for n, size, count in zip(bins.shape, bins.size, bins.counts, strict=True)
    )
    return np.minimum(found.reshape(bins.counts) / np.outer(heights, widths), 1)


def entry_values(structure: Structure, theta: Array, bins: Bins) -> Iterator[tuple[Array, Array]]:
    """Each entry's bin and value, in bounded pieces. `theta` ends in a 1, for the constants."""
    for terms, starts in entry_blocks(structure, row_stride(structure, bins)):
        with np.errstate(invalid="ignore", over="ignore"):
            values = terms.coefs * theta[terms.params]
            if len(starts) < terms.n_terms:
                values, terms = np.add.reduceat(values, starts), terms.take(starts)
        yield bins.of(terms.rows, terms.cols), values


def padded_theta(theta: Tensor) -> Array:
    """A copy for `entry_values`, so that training does not change a picture."""
    wide = theta.detach().to("cpu").to(torch.promote_types(theta.dtype, torch.float32))
    return np.append(wide.numpy(force=True), np.float32(1))


def extremes(structure: Structure, theta: Array, bins: Bins) -> tuple[Array, Array]:
    """Each bin's value furthest from zero, since a mean would hide a Laplacian; and its lowest value or magnitude.

    Both are masked where a bin is empty. NaN wins.
    """
    lowest, highest = np.full(bins.counts, np.inf), np.full(bins.counts, -np.inf)
    largest = np.zeros(bins.counts, np.complex128)
    with np.errstate(invalid="ignore"):
        for places, values in entry_values(structure, theta, bins):
            keys = np.abs(values) if values.dtype.kind == "c" else values
            np.minimum.at(lowest.ravel(), places, keys)
            np.maximum.at(highest.ravel(), places, keys)
            if keys is not values:
                wins = (keys == highest.ravel()[places]) | np.isnan(keys)
                largest.ravel()[places[wins]] = values[wins]
    found = largest if theta.dtype.kind == "c" else np.where(-lowest > highest, lowest, highest)
    return np.ma.masked_where(lowest > highest, found), np.ma.masked_where(lowest > highest, lowest)


def looks_solid(shares: Array) -> bool:
    """Whether one value in each bin would make a sparse matrix look full."""
    return bool(np.mean(shares > 0) > max(0.75, 2 * shares.mean()))


def scale_limits(shares: Array) -> tuple[float, float]:
    """The ends of a log scale on which a thin line is dark, an even sprinkling pale, and a lone dot plain."""
    present = shares[shares > 0]
    if not len(present):
        return 0.1, 1.0
    top = min(1.0, max(float(present.max()), 10 * float(shares.mean())))
    low = float(present.min()) / (3 if len(present) < shares.size / 2 else 1)
    return min(low, top / 10), top


def _weighted_entries(structure: Structure, bins: Bins) -> Iterator[tuple[Array, Array, Array | float]]:
    """Entries `(rows, cols)`, each with the number of entries of its bin that it stands for."""
    terms: Explicit = structure.terms.explicit()
    if (runs := terms.as_runs()) and not structure.distinct:
        if (runs.step[:PARAM] == 1).all():
            terms = runs.union()[0]
        else:
            terms = Runs(
                runs.start, runs.step, np.where(runs.step[:PARAM].any(0), runs.length, 1), runs.coefs
            )
            terms = terms.listed() if terms.n_terms <= EXACT_LIMIT else terms
    if (runs := terms.as_runs()) is None:
        for block, starts in entry_blocks(
            Structure(structure.shape, structure.n_params, terms, structure.distinct)
        ):
            yield block.rows[starts], block.cols[starts], 1.0
        return
    # Each run's coefficient now holds its weight, which cutting keeps.
    runs = Runs(runs.start, runs.step, runs.length, np.ones(len(runs.length)))
    if _pieces(runs, bins).sum() > EXACT_LIMIT:
        runs = _representatives(runs, bins)
    edges = np.flatnonzero(group_starts(np.cumsum(_pieces(runs, bins)) // _PIECES_AT_ONCE)).tolist()
    for start, stop in zip(edges, [*edges[1:], len(runs.length)], strict=False):
        pieces = runs.take(slice(start, stop)).cut(ROW, bins.size[0]).cut(COL, bins.size[1])
        yield pieces.start[ROW], pieces.start[COL], pieces.length * pieces.coefs


def _pieces(runs: Runs, bins: Bins) -> Array:
    """About how many bins each run passes through."""
    size = np.array(bins.size)[:, None]
    return (runs.last[:PARAM] // size - runs.start[:PARAM] // size).sum(0) + 1


def _representatives(runs: Runs, bins: Bins) -> Runs:
    """One run for all that go the same way between the same quarters of bins, weighted by their terms."""
    quarter = np.maximum(np.array(bins.size) // 4, 1)[:, None]
    below = runs.start[ROW] > runs.start[COL]  # diagonals on both sides of the main one share its corners
    keys = (*runs.step[:PARAM], *runs.start[:PARAM] // quarter, *runs.last[:PARAM] // quarter, below * 1)
    order = sort_order(*keys)
    first = np.flatnonzero(group_starts(*(key[order] for key in keys)))
    middle = runs.take(order[first + np.diff(first, append=len(order)) // 2])
    return middle.times(np.add.reduceat(runs.length[order].astype(np.float64), first) / middle.length)
