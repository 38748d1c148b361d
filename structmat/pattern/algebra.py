"""Structures made from structures. Runs stay runs wherever the result is regular, and a map on θ stays in front."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from .._util.arrays import Array
from .._util.checks import as_int
from .structure import Structure
from .terms import CONSTANT, PARAM, ROW, Listed, Runs, compacted, concatenate, require_terms
from .terms.degrees import ThetaSlice, WithDegrees
from .terms.parts import Part, assembled
from .terms.renumbered import renumbered_together

#: A structure, with its first row and column in a larger one.
Placed = tuple[Structure, int, int]


def laplacian_terms(s: Structure) -> Structure:
    """diag(row sums) - W, term by term. A self-loop cancels, and stays as an entry with coefficient 0."""
    if s.terms.source is not None and not s.has_degrees:
        return s.terms.derived(laplacian_terms(s.terms.source), s.n_params)
    terms = s.terms.explicit()
    return Structure(s.shape, s.n_params, concatenate([terms.with_axes(ROW, ROW, PARAM), terms.times(-1.0)]))


def laplacian(s: Structure) -> Structure:
    """diag(row sums) - W, as a map in front of W's own terms and a diagonal. There are no more rows than columns."""
    weights = s.without_constants() if s.has_constants else s
    return WithDegrees(with_diagonal(weights, False), (ThetaSlice(s.n_params, weights),)).structure()


def assemble(shape: tuple[int, int], parts: Sequence[Placed], disjoint: bool) -> Structure:
    """Structures placed at `(row, col)`, with their parameters one after another.

    Their maps move in front of the whole, so that their sources can share one layout.
    """
    structures = [part for part, _, _ in parts]

    def of(sources: Sequence[Structure]) -> Structure:
        return assemble(shape, [(s, *part[1:]) for s, part in zip(sources, parts, strict=True)], disjoint)

    if any(s.has_degrees for s in structures):
        sources = [s.terms.source or s if s.has_degrees else s for s in structures]
        return WithDegrees(of(sources), WithDegrees.slices_of(structures)).structure()
    firsts = [0, *itertools.accumulate(s.n_params for s in structures)]
    n_params = as_int(firsts[-1], "The number of parameters")
    return renumbered_together(structures, of) or Structure(
        shape,
        n_params,
        assembled([Part(*part, first) for part, first in zip(parts, firsts, strict=False)]),
        disjoint and all(s.distinct for s in structures),
    )


def with_diagonal(s: Structure, shared: bool) -> Structure:
    """The terms, and then the main diagonal on one more parameter or on one more per entry."""
    length = min(s.shape)
    count = 1 if shared else length
    if s.has_degrees and s.terms.source is not None:
        slices = WithDegrees.slices_of([s, count])
        return WithDegrees(with_diagonal(s.terms.source, shared), slices).structure()
    if terms := s.terms.with_diagonal(length, s.n_params, shared):
        return Structure(s.shape, s.n_params + count, terms, has_constants=s.has_constants)
    diagonal = Structure(s.shape, count, Runs.of((0, 0, 0), (1, 1, not shared), length), True)
    return assemble(s.shape, [(s, 0, 0), (diagonal, 0, 0)], disjoint=False)


def incidence(rows: Array, cols: Array, n_nodes: int, in_runs: bool) -> Structure:
    """Row `k` has the constants -1 at `rows[k]` and +1 at `cols[k]`."""
    edges = np.arange(len(rows))
    sides = [
        Listed(edges, ends, np.full(len(edges), CONSTANT), np.full(len(edges), sign))
        for ends, sign in ((rows, -1.0), (cols, 1.0))
    ]
    terms = concatenate([Runs.down_diagonals(side, 0) for side in sides] if in_runs else sides)
    return Structure((len(edges), n_nodes), 0, terms, bool((rows != cols).all()))


def diagonal(s: Structure) -> Structure:
    """The terms on the main diagonal, as a square matrix."""
    if s.terms.source is not None:
        return s.terms.derived(diagonal(s.terms.source), s.n_params)
    terms = concatenate([piece.on_diagonal() for piece in s.terms.pieces()])
    return Structure((min(s.shape), min(s.shape)), s.n_params, terms, s.distinct)


def untie(s: Structure) -> Structure:
    s = s.terms.source or s
    require_terms(s.n_terms, "One parameter per entry", 100)
    entries = s.terms.listed().numbered(s.shape, ROW, s.distinct)[0]
    return Structure(s.shape, entries.n_terms, compacted(entries, s.shape), True)
