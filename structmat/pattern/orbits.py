"""Tying the parameters that permutations of the nodes map onto each other. The terms are walked in blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from .._util.arrays import Array, find_pairs, group_starts
from .structure import Structure
from .terms import CHUNK, CONSTANT, Listed
from .terms.renumbered import renumbered
from .transfer import prune


def tie_orbits(s: Structure, permutations: Sequence[Array]) -> tuple[Structure, Array]:
    """The tied structure, and each parameter's orbit. One that must equal its own negative is removed, with -1."""
    # An entry with several terms (a Laplacian's diagonal) does not say which goes to which. Usually the
    # other entries settle it. Only if they do not are all of its parameters tied.
    for ties_sums in (False, True):
        orbits, is_settled = _Orbits(s.n_params), True
        for ours, theirs in _beside_images(s, permutations):
            first = [np.flatnonzero(group_starts(terms.rows, terms.cols)) for terms in (ours, theirs)]
            sizes = np.diff(first[0], append=ours.n_terms)
            alone = np.repeat((sizes == 1) & (np.diff(first[1], append=theirs.n_terms) == 1), sizes)
            theirs = theirs.take(np.repeat(first[1], sizes))
            trained = (ours.params != CONSTANT) & (theirs.params != CONSTANT)
            flips = alone & trained & (ours.coefs == -theirs.coefs) & (ours.coefs != 0)
            links = trained & (alone | ties_sums)
            orbits.link(ours.params[links], theirs.params[links], flips[links])
            alike = (trained | (ours.params == theirs.params)) & (flips | (ours.coefs == theirs.coefs))
            is_settled &= bool((alone & alike).all())
        orbit, signs = orbits.numbered()
        tied = renumbered(
            prune(s, orbit < 0)[0], orbit[orbit >= 0], signs[orbit >= 0], orbit.max(initial=-1) + 1
        )
        if is_settled or all(ours.equals(theirs) for ours, theirs in _beside_images(tied, permutations)):
            return tied, orbit
    raise ValueError(
        "No tying makes W commute with these permutations: they map entries onto others with different "
        "coefficients or constants. Tie the orbits before scale() or freeze()."
    )


def _beside_images(s: Structure, permutations: Sequence[Array]) -> Iterator[tuple[Listed, Listed]]:
    """Blocks of merged terms, each with the terms that a permutation maps its entries onto, moved back."""
    read = s.terms.row_reader()
    for number, permutation in enumerate(permutations):
        back = np.argsort(permutation)
        for ours in s.merged_blocks():
            theirs = read(np.sort(permutation[ours.rows[group_starts(ours.rows)]]))
            theirs = replace(theirs, rows=back[theirs.rows], cols=back[theirs.cols]).merged()
            entries = [terms.take(group_starts(terms.rows, terms.cols)) for terms in (ours, theirs)]
            if not all(np.array_equal(entries[0].first[axis], entries[1].first[axis]) for axis in (0, 1)):
                raise _no_symmetry(number, permutation, *entries)
            yield ours, theirs


def _no_symmetry(number: int, permutation: Array, ours: Listed, theirs: Listed) -> ValueError:
    found = find_pairs(theirs.rows, theirs.cols, ours.rows, ours.cols)
    terms, k, stray = ours, found.argmin(), "second"
    if found[k] >= 0 if len(found) else True:
        terms, k, stray = theirs, find_pairs(ours.rows, ours.cols, theirs.rows, theirs.cols).argmin(), "first"
    row, col = terms.rows[k], terms.cols[k]
    return ValueError(
        f"Permutation {number} maps the entry ({row}, {col}) to ({permutation[row]}, {permutation[col]}), but the "
        f"{stray} is not in the pattern. Pass only symmetries of the pattern."
    )


class _Orbits:
    """Connected components of the parameters and their negatives, which are the nodes `2k` and `2k + 1`."""

    def __init__(self, n_params: int) -> None:
        self.lowest = np.arange(2 * n_params)
        self.waiting: list[Array] = []

    def link(self, a: Array, b: Array, flips: Array) -> None:
        ends = self.lowest[np.stack([2 * a, 2 * b + flips])]
        self.waiting.append(ends[:, ends[0] != ends[1]])
        if sum(ends.size for ends in self.waiting) > max(CHUNK, len(self.lowest)):
            self._merge()

    def _merge(self) -> None:
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        ends, self.waiting = np.concatenate([np.zeros((2, 0), np.int64), *self.waiting], 1), []
        ends = np.concatenate([ends, self.lowest[ends ^ 1]], 1)
        graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=self.lowest.shape * 2)
        component = connected_components(graph, directed=False)[1]
        self.lowest = np.unique(component, return_index=True)[1][component[self.lowest]]

    def numbered(self) -> tuple[Array, Array]:
        """Each parameter's orbit, counted by their lowest parameters, and its sign beside that one."""
        self._merge()
        plus, minus = self.lowest[::2], self.lowest[1::2]
        orbit, kept = np.full(len(plus), CONSTANT), plus != minus
        orbit[kept] = np.unique(plus[kept] // 2, return_inverse=True)[1]
        return orbit, 1.0 - 2 * (plus % 2)
