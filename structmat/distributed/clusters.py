"""The part of a Laplacian's inverse that no rank's own block sees.

A region of strong edges that hangs on by weak ones moves as a whole, at almost no cost. If it lies across a cut,
each block takes the other side for fixed, and so finds it stiff. Such regions are the connected components of
the edges above some threshold. Each adds 1·1ᵀ / (1ᵀ W 1), over its nodes, to the preconditioner.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array
from .components import Components
from .exchange import Index
from .problem import EPS, Problem, flat

# A cluster counts if it is held this many times more weakly than the preconditioner takes it to be.
_LOOSE = 10
# The thresholds are a factor of 10 apart, or further if there would be more of them than this.
_LEVELS = 14


class Clusters:
    """With `on_blocks`, for a preconditioner that inverts each rank's block; otherwise for the diagonal."""

    def __init__(self, problem: Problem, on_blocks: bool) -> None:
        self.ranks, (inner, outer) = problem.ranks, problem.links
        rows = [np.repeat(np.arange(part.shape[0]), np.diff(part.indptr)) for part in (inner, outer)]
        n, pivots = inner.shape[0], flat(problem.diagonal)
        stiffness = np.bincount(rows[1], -outer.data, n) if on_blocks else pivots
        leaks, sizes = flat(problem.sums).clip(min=0), np.zeros(n)
        levels: list[tuple[Array, Array, Array, Array]] = []
        for threshold in [] if on_blocks and self.ranks.size == 1 else _thresholds(problem):
            found = Components(problem, *(_strong(part, threshold) for part in (inner, outer)))
            labels = found.labels
            beyond = problem.at_halo(np.where(labels < found.crossing, labels, -1))
            leaving = sum(
                np.bincount(row, -part.data * (labels[row] != other[part.indices]), n)
                for part, row, other in zip((inner, outer), rows, (labels, beyond), strict=True)
            )
            columns = (leaks + leaving, stiffness, pivots, np.ones(n), sizes)
            totals = found.totals(torch.cat([problem.on_nodes(c.astype(float)) for c in columns], 1))
            hold, stiff, volume, size, before = totals[:, :, 0].numpy(force=True).T
            # A cluster that the last threshold gave too counts once, and one that floats not at all.
            chosen = (_LOOSE * hold < stiff) & (before != size**2) & (hold > 16 * EPS * volume)
            nodes, sizes = np.flatnonzero(chosen[labels]), size[labels]
            which = np.flatnonzero(chosen)
            levels.append(
                (nodes, (np.cumsum(chosen) - 1)[labels[nodes]], hold[which], which < found.crossing)
            )
        self._number(levels, problem.ones.device)

    def _number(self, levels: list[tuple[Array, Array, Array, Array]], device: torch.device) -> None:
        """Those that cross come first, and have the same numbers on every rank."""
        self.count = self.crossing = 0
        if not levels:
            return
        nodes, members, holds, crosses = zip(*levels, strict=True)
        firsts = np.cumsum([0, *map(len, holds)])[:-1]
        order = np.argsort(~np.concatenate(crosses), kind="stable")
        self.count, self.crossing = len(order), int(np.concatenate(crosses).sum())
        numbers = np.argsort(order)[np.concatenate([m + k for m, k in zip(members, firsts, strict=True)])]
        self.nodes, self.members = Index(np.concatenate(nodes)), Index(numbers)
        self.holds = torch.from_numpy(np.concatenate(holds)[order]).to(device)[:, None, None]

    def added_to(self, precondition: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def corrected(r: Tensor) -> Tensor:
            flattened = r.transpose(1, 2).flatten(0, 1)
            totals = r.new_zeros((self.count, *flattened.shape[1:]))
            self.members.add(totals, 0, self.nodes.take(flattened, 0))
            self.ranks.reduce(totals[: self.crossing])
            moves = self.nodes.add(torch.zeros_like(flattened), 0, self.members.take(totals / self.holds, 0))
            return precondition(r).add_(moves.unflatten(0, (len(r), r.shape[2])).transpose(1, 2))

        return corrected if self.count else precondition


def _thresholds(problem: Problem) -> list[float]:
    """Descending, down to one that every edge passes."""
    weights = [-part.data for part in problem.links]
    ends = [(part.min(initial=np.inf), part.max(initial=0)) for part in weights]
    lows, highs = zip(*(pair for pairs in problem.ranks.collect(ends) for pair in pairs), strict=True)
    if not max(highs):
        return []
    low = max(min(lows), max(highs) * 1e-28)
    count = min(math.ceil(math.log10(max(highs) / low)), _LEVELS)
    return [*np.geomspace(max(highs), low, count + 1)[1:-1], 0.0]


def _strong(links: Any, threshold: float) -> Any:
    return links < -threshold
