"""The connected components of a graph whose rows are spread over ranks."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from .._util.arrays import Array, number_groups
from .problem import Problem


class Components:
    """Each rank finds its own pieces. Only those that touch another rank are joined, by all ranks alike.

    `labels` has one component a node of each matrix. The first `crossing` labels mean the same on every rank,
    and the others lie wholly on this one.
    """

    def __init__(self, problem: Problem, inner: Any, outer: Any) -> None:
        self.ranks = ranks = problem.ranks
        count, piece = connected_components(inner, directed=False)
        names = np.arange(count) * ranks.size + ranks.rank  # distinct over all ranks
        rows, cols = outer.nonzero()
        links = np.stack([names[piece[rows]], problem.at_halo(names[piece])[cols]])
        links = np.concatenate(ranks.collect(links[:, number_groups(*links)[1]]), axis=1)
        touching, ends = np.unique(links, return_inverse=True)
        graph = coo_array((np.ones(links.shape[1]), tuple(ends.reshape(links.shape))), (len(touching),) * 2)
        self.crossing, joined = connected_components(graph, directed=False)
        label, mine = self.crossing + np.arange(count), touching % ranks.size == ranks.rank
        label[touching[mine] // ranks.size] = joined[mine]
        self.labels: Array = label[piece]
        self.count = self.crossing + count
        self._index = problem.on_nodes(self.labels)

    def totals(self, x: Tensor) -> Tensor:
        """Each component's sum of x over all ranks, `(components, batch, features)`."""
        values = x.transpose(1, 2).flatten(0, 1)
        totals = x.new_zeros((self.count, *values.shape[1:]))
        totals.scatter_add_(0, self._index.view(-1, 1, 1).expand(values.shape), values)
        self.ranks.reduce(totals[: self.crossing])
        return totals

    def sums(self, x: Tensor) -> Tensor:
        """At each node, the sum of x over its component."""
        return self.totals(x)[self._index[:, 0, :, 0]].transpose(1, 2)
