"""Dᵀ diag(θ) D for the incidence matrix D of some pairs of nodes, kept as those pairs."""

from __future__ import annotations

from dataclasses import dataclass

from .runs import concatenate
from .storage import COL, PARAM, ROW, Explicit, Storage


@dataclass(frozen=True, eq=False)
class Differences(Storage):
    """Its product adds θ (x[i] − x[j]) to node i and the negative to node j, and its dθ is (g[i] − g[j]) (x[i] − x[j]).

    `pairs` has one term `(i, j)` per parameter, with coefficient 1. Its layout subtracts first, so nothing cancels.
    """

    pairs: Storage
    is_described, is_symmetric, has_constants = True, True, False

    @property
    def n_terms(self) -> int:
        return 4 * self.pairs.n_terms

    def explicit(self) -> Explicit:
        pairs = self.pairs.explicit()
        ends = [pairs.with_axes(end, end, PARAM) for end in (ROW, COL)]
        return concatenate([*ends, pairs.times(-1.0), pairs.transposed().times(-1.0)])

    def transposed(self) -> Differences:
        return self
