"""The connected components of a system's graph, and sums over them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, offsets_of
from .._util.cache import cached
from ..pattern import Pattern
from .entries import indices_of


def graph_of(pattern: Pattern, edges: Tensor) -> Any:
    """The entries where `edges`, `(matrices, entries)`, is true, as one block diagonal SciPy matrix."""
    from scipy.sparse import csr_array

    rows, cols, places = indices_of(pattern, len(edges))
    kept, shape = edges.numpy(force=True).ravel()[places], [len(edges) * size for size in pattern.shape]
    starts = offsets_of(np.bincount(rows[kept], minlength=shape[0]))
    return csr_array((np.ones(starts[-1]), cols[kept], starts), tuple(shape))


def components_in(pattern: Pattern, edges: Tensor, connection: str, like: Tensor) -> Components:
    """Those of `graph_of`. Where no entry is missing they are the pattern's, and nothing goes to the host."""
    if not edges.all():
        return Components(*_search(pattern, connection, edges), like)
    count, labels = cached(pattern, _search, connection)
    return Components(len(edges) * count, (labels + count * np.arange(len(edges))[:, None]).ravel(), like)


def _search(pattern: Pattern, connection: str, edges: Tensor | None = None) -> tuple[int, Array]:
    from scipy.sparse.csgraph import connected_components

    edges = torch.ones(1, pattern.nnz, dtype=torch.bool, device="cpu") if edges is None else edges
    return connected_components(graph_of(pattern, edges), connection=connection)


class Components:
    """`labels` has the component, below `count`, of each node of each matrix. `like` is one value per node."""

    def __init__(self, count: int, labels: Array, like: Tensor) -> None:
        self.count, self.labels = count, torch.from_numpy(labels).to(like.device, torch.int64)
        #: At each node, a number that only the nodes of its component have.
        self.names = self.labels.view(like.shape).to(like.dtype)

    def totals(self, x: Tensor) -> Tensor:
        """Each component's sum of node data, `(components, k)`."""
        return x.new_zeros(self.count, x.shape[-1]).index_add_(0, self.labels, x.flatten(0, 1))

    def maxima(self, x: Tensor) -> Tensor:
        """Each component's largest value, `(components, 1)`, of one value per node."""
        lowest = x.new_full((self.count,), -torch.inf)
        return lowest.scatter_reduce_(0, self.labels, x.flatten(), "amax")[:, None]

    def at_nodes(self, values: Tensor) -> Tensor:
        """From `(components, k)` to node data."""
        return values[self.labels].view(*self.names.shape[:2], values.shape[-1])

    def sums(self, x: Tensor) -> Tensor:
        """At each node, the sum of x over its component."""
        return self.at_nodes(self.totals(x))
