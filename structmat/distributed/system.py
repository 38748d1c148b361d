"""A sharded operator as one more system for linalg's solvers: sums, maxima and components over all ranks."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import number_groups
from .._util.cache import cached
from ..linalg.components import Components, graph_of
from ..linalg.inverse import Inverse
from ..linalg.system import System, normal_draws
from ..linalg.tracing import readable, require_finite
from ..pattern.terms import require_terms
from .preconditioning import on_blocks
from .rows import Rows


class ShardedInverse(Inverse):
    def __init__(self, rows: Rows, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rows, self.size, self.clock = rows, rows.whole_nodes, rows.ranks.clock

    def system(self, theta: Tensor, fixed: Tensor | None) -> System:
        matrices = self.matrices(theta, fixed)
        return ShardedSystem(self.rows, self.pattern, self.backend, *matrices, self.dtype, self.exact)

    def at_columns(self, x: Tensor) -> Tensor:
        return self.rows.exchange(-2, "exchanges a solve's halo")(x)

    def from_columns(self, y: Tensor) -> Tensor:
        return self.rows.exchange(-2).transposed()(y)

    def apply(
        self,
        theta: Tensor,
        fixed: Tensor | None,
        b: Tensor,
        guess: Tensor | None,
        transpose: bool,
        strict: bool,
    ) -> Tensor:
        """What one rank alone can find wrong is checked first. After that, all ranks decide alike."""
        ranks, options = self.rows.ranks, self.options
        with ranks.checking():
            for name, tensor in {"theta": theta, "b": b, "x0": guess}.items():
                if tensor is not None and strict:
                    require_finite(readable(tensor), name)
            readable(b)
        choice = options.preconditioner
        ranks.agree(
            f"solves {tuple(b.shape[:-2])} systems with {b.shape[-1]} right-hand sides in {self.dtype} (call "
            f"{self.clock}) with rtol={options.rtol}, maxiter={options.maxiter}, strict="
            f"{not options.best_effort}, nullspace="
            f"{options.nullspace}, preconditioner={'a function' if callable(choice) else choice}, "
            f"{'no' if guess is None else 'an'} x0 and {'no' if fixed is None else 'a'} mask of fixed nodes"
        )
        if self.solver is None:
            blockwise = partial(on_blocks, ranks, choice)
            self.options = options._replace(preconditioner=blockwise, lenient=options.rtol is None)
        return super().apply(theta, fixed, b, guess, transpose, strict)


class ShardedSystem(System):
    """Reductions give every rank the same bits, so all stop, or raise, together."""

    def __init__(self, rows: Rows, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rows, self.ranks, self.size = rows, rows.ranks, rows.whole_nodes
        self.is_listable = self.ranks.agree("has its system", self.is_listable)[0]

    def total(self, partial: Tensor) -> Tensor:
        return self.ranks.reduce(partial)

    def highest(self, x: Tensor) -> Tensor:
        """A rank may have no nodes, and a transport may drop NaN."""
        lowest = -torch.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
        own = super().highest(x) if self.n else x.new_full((len(x), 1, x.shape[-1]), lowest)
        return self.ranks.reduce(own.nan_to_num(torch.inf, torch.inf, -torch.inf), "MAX")

    def at_columns(self, x: Tensor) -> Tensor:
        return self.rows.halo.extend(x)

    def from_columns(self, y: Tensor) -> Tensor:
        return self.rows.halo.fold(y)

    def node_numbers(self) -> Tensor:
        return torch.from_numpy(self.rows.nodes.listed()).to(self.device)[:, None]

    def components_of(self, edges: Tensor) -> Components:
        return ShardedComponents(self, edges)

    def noise(self) -> Tensor:
        return self.ones * cached(self.pattern._structure, normal_draws, self.ranks.rank, self.device)

    def advise(self, other_methods: str) -> str:
        return "Other methods need the whole matrix in one process, and equal copies of theta on all ranks."

    def _symmetry(self) -> tuple[Tensor, Tensor]:
        return self._probed_symmetry()


class ShardedComponents(Components):
    """Each rank finds its own pieces. Only those that touch another rank are joined, by all ranks alike.

    The first `crossing` labels mean the same on every rank, and the others lie wholly on this one. Edges count in
    both directions.
    """

    def __init__(self, system: ShardedSystem, edges: Tensor) -> None:
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        ranks, (n, width) = system.ranks, system.pattern.shape
        with ranks.checking():
            require_terms(edges.numel(), "This rank's block", 150)
            graph = graph_of(system.pattern, edges)
            count, piece = connected_components(
                graph[:, np.arange(graph.shape[1]) % width < n], directed=False
            )
        ranks.agree("has found its components")
        names = np.arange(count) * ranks.size + ranks.rank  # distinct over all ranks
        at_nodes = torch.from_numpy(names[piece]).view(system.ones.shape).to(system.device)
        rows, cols = graph.nonzero()
        outside = cols % width >= n
        beyond = system.at_columns(at_nodes).numpy(force=True).ravel()[cols[outside]]
        links = np.stack([names[piece[rows[outside]]], beyond])
        links = np.concatenate(ranks.collect(links[:, number_groups(*links)[1]]), axis=1)
        touching, ends = np.unique(links, return_inverse=True)
        joints = coo_array((np.ones(links.shape[1]), tuple(ends.reshape(links.shape))), (len(touching),) * 2)
        crossing, joined = connected_components(joints, directed=False)
        label, mine = crossing + np.arange(count), touching % ranks.size == ranks.rank
        label[touching[mine] // ranks.size] = joined[mine]
        super().__init__(crossing + count, label[piece], system.ones)
        self.ranks, self.crossing = ranks, crossing
        self.names = torch.where(self.names < crossing, self.names, self.names * ranks.size + ranks.rank)

    def totals(self, x: Tensor) -> Tensor:
        self.ranks.reduce((totals := super().totals(x))[: self.crossing])
        return totals

    def maxima(self, x: Tensor) -> Tensor:
        self.ranks.reduce((maxima := super().maxima(x))[: self.crossing], "MAX")
        return maxima
