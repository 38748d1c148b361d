"""linalg's preconditioners on each rank's own block, and a correction for what no block sees."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.cache import cached
from ..linalg.preconditioners import jacobi, make_preconditioner
from ..linalg.singular import require_anchored
from ..linalg.solver import Preconditioner
from ..linalg.solvers.auto import make_factors
from ..linalg.system import System
from ..pattern import Pattern
from ..pattern.submatrix import submatrix
from .ranks import Ranks

# Up to this many nodes, messages cost more than a block's exact factors.
_SMALL = 4000
# A cluster counts if it is held this many times more weakly than the preconditioner takes it to be.
_LOOSE = 10
# The thresholds are a factor of 10 apart, or further if there would be more of them than this.
_LEVELS = 14
# The iterations between two tests for the end. A test is one more reduction, and all ranks must make the same.
_STRIDE = 4


def on_blocks(
    ranks: Ranks, choice: str | Callable[[System], Preconditioner], system: System
) -> Preconditioner:
    if callable(choice):
        return Preconditioner(lambda r: _together(ranks, choice(system).apply, r))
    if choice == "jacobi" or (choice == "auto" and jacobi.is_dominant(system)):
        return jacobi.make(system)
    require_anchored(system)
    on_host = choice != "auto" or system.device.type == "cpu"
    inner = _together(ranks, _on_block, system, choice) if on_host else jacobi.make(system)
    if ranks.size == 1 and inner.faithful:
        return inner
    levels = _clusters(ranks, system, inner) if system.traits.laplacian and system.has_entries else []
    apply = partial(_corrected, ranks, levels, inner.apply) if levels else inner.apply
    return Preconditioner(apply, _STRIDE)


def _together(ranks: Ranks, function: Callable[..., Any], *arguments: Any) -> Any:
    with ranks.checking():
        result = function(*arguments)
    ranks.agree("preconditions")
    return result


def _own_columns(pattern: Pattern) -> Pattern:
    nodes = np.arange(pattern.shape[0])
    return Pattern._of(submatrix(pattern._structure, nodes, nodes))


def _on_block(system: System, choice: str) -> Preconditioner:
    """The block is the matrix with the other ranks' nodes fixed."""
    if not system.n:
        return Preconditioner(torch.clone)
    pattern = cached(system.pattern, _own_columns)
    block = System(pattern, system.backend, system.theta, system.fixed, system.dtype, system.exact)
    if choice == "auto" and not block.traits.laplacian and block.n <= _SMALL:
        factors = make_factors(block)
        return Preconditioner(lambda r: factors.solve(r, False))
    return make_preconditioner(block, choice)


class _Clusters(NamedTuple):
    """Regions of strong edges that hang on by weak ones: connected components of the edges above one threshold.

    Such a region moves as a whole, at almost no cost. If it lies across a cut, each block takes the other side for
    fixed, and so finds it stiff.
    """

    nodes: Tensor
    #: The cluster of each of those nodes. The first `crossing` are the same on all ranks.
    members: Tensor
    crossing: int
    #: Each cluster's 1ᵀ W 1.
    holds: Tensor


def _clusters(ranks: Ranks, system: Any, inner: Preconditioner) -> list[_Clusters]:
    weights, ones = (-system.values).clamp_(min=0), system.ones
    elsewhere = system.at_ends(ones * ranks.rank)[1] != ranks.rank
    stiffness = system.line_sums(weights * elsewhere) if inner.faithful else system.diagonal
    sizes, levels = torch.zeros_like(ones), []
    for threshold in _thresholds(ranks, weights[weights > 0]):
        parts = system.components_of(weights > threshold)
        leaving = system.line_sums(weights * torch.ne(*system.at_ends(parts.names)))
        columns = (system.sums.clamp(min=0) + leaving, stiffness, system.diagonal, ones, sizes)
        hold, stiff, volume, size, before = parts.totals(torch.cat(columns, -1)).unbind(1)
        is_loose = (_LOOSE * hold < stiff) & (hold > 16 * torch.finfo(hold.dtype).eps * volume)
        chosen = is_loose & (before != size**2)  # a cluster that the last threshold gave too counts once
        nodes, sizes = chosen[parts.labels].nonzero()[:, 0], parts.at_nodes(size[:, None])
        members, crossing = (chosen.cumsum(0) - 1)[parts.labels[nodes]], int(chosen[: parts.crossing].sum())
        levels.append(_Clusters(nodes, members, crossing, hold[chosen, None]))
    return [level for level in levels if len(level.holds)]


def _corrected(ranks: Ranks, levels: list[_Clusters], inner: Callable[[Tensor], Tensor], r: Tensor) -> Tensor:
    """`inner`, plus 1·1ᵀ / (1ᵀ W 1) on each cluster, with one reduction for all levels."""
    z, r = inner(r).contiguous(), r.flatten(0, 1)
    sums = [r.new_zeros(len(c.holds), r.shape[1]).index_add_(0, c.members, r[c.nodes]) for c in levels]
    shared = torch.cat([total[: c.crossing] for total, c in zip(sums, levels, strict=True)])
    parts = ranks.reduce(shared).split([c.crossing for c in levels])
    for c, total, part in zip(levels, sums, parts, strict=True):
        total[: c.crossing] = part
        z.flatten(0, 1).index_add_(0, c.nodes, (total / c.holds)[c.members])
    return z


def _thresholds(ranks: Ranks, weights: Tensor) -> list[float]:
    """Descending, down to one that every edge passes."""
    own = [float(end) for end in weights.aminmax()] if len(weights) else []
    ends = [end for pair in ranks.collect(own) for end in pair]
    if not ends:
        return []
    low = max(min(ends), max(ends) * 1e-28)
    count = min(math.ceil(math.log10(max(ends) / low)), _LEVELS)
    return [*np.geomspace(max(ends), low, count + 1)[1:-1], 0.0]
