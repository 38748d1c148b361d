"""Any graph's tree of boxes. METIS orders the nodes, and the elimination tree of that order shows its separators.

METIS ends the process on a self-loop, a one-way edge or an empty graph, so it is never given one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array

from ...._util.arrays import Array
from ....pattern import Pattern
from ....simd.launch import Table, address, inline, kernel
from ...entries import indices_of
from .ordering import Tree


def cut_graph(pattern: Pattern) -> tuple[Tree, Array, Array]:
    """The tree, and the size of each box's separator and ring."""
    (rows, cols, _), n = indices_of(pattern), pattern.shape[0]
    links = rows != cols
    graph = coo_array((np.ones(links.sum(), bool), (rows[links], cols[links])), (n, n)).tocsr()
    graph = graph + graph.T
    starts, neighbours = graph.indptr.astype(np.int64), graph.indices.astype(np.int64)
    order = ranks = np.arange(n)
    if len(neighbours):
        import pymetis

        adjacency = pymetis.CSRAdjacency(starts, neighbours)
        order, ranks = (np.array(part, np.int64) for part in pymetis.nested_dissection(adjacency))
    neighbours, tables = ranks[neighbours], np.zeros((8, n + 1), np.int64)
    _analyse(torch.float64)(1, 0, n, *map(address, (starts, neighbours, order, *tables)))

    parents, rings, tops, pivots, depths = tables[:5]
    is_top = tops == np.arange(n + 1)
    boxes = (is_top.cumsum() - 1)[tops]
    # A single component needs no further root above it.
    depths = depths[tops[ranks]] - (np.count_nonzero(parents[:n] == n) == 1)
    return Tree(boxes[ranks], depths, boxes[parents[is_top]]), pivots[is_top], rings[is_top]


@inline
def _cost(pivots: int, ring: int) -> float:
    """About the nanoseconds of a front in a step: its stored values, its update, its arithmetic and its rows."""
    p, r = float(pivots), float(ring)
    return 5 * p * (p + r) + 0.7 * r * r + p * (p + r) * (p + r) / 20 + 20 * r + 300


@inline
def _climb(links: Any, node: int) -> int:
    """The end of a node's chain of links, which is halved on the way."""
    while links[node] != node:
        links[node] = links[links[node]]
        node = links[node]
    return node


@kernel
def _analyse(
    begin: int,
    end: int,
    n: int,
    starts: Table,
    neighbours: Table,
    order: Table,
    parents: Table,
    rings: Table,
    tops: Table,
    pivots: Table,
    depths: Table,
    links: Table,
    latest: Table,
    postorder: Table,
) -> None:
    """Nodes go by their ranks, and node n is a root above all. A box goes by its last node, its *top*.

    It takes about one step per entry of the matrix, however large the factor is.
    """
    # The elimination tree, after Liu, with the size of each subtree in `pivots`.
    parents[n] = n
    for j in range(n):
        parents[j], links[j], pivots[j] = n, j, 1
        for e in range(starts[order[j]], starts[order[j] + 1]):
            root = _climb(links, min(neighbours[e], j))
            if root != j:
                parents[root] = links[root] = j
                pivots[j] += pivots[root]
    for j in range(n - 1, -1, -1):
        latest[j] = latest[parents[j]]
        latest[parents[j]] += pivots[j]
        postorder[latest[j] + pivots[j] - 1] = j

    # Column counts, after Gilbert, Ng and Peyton. Row i is in the rings on the paths from its entries up to i, so
    # it counts from each entry on, until that path meets the one before.
    for j in range(n + 1):
        links[j], latest[j], pivots[j] = j, j, j < n
    for k in range(n):
        j = postorder[k]
        for e in range(starts[order[j]], starts[order[j] + 1]):
            i = neighbours[e]
            if i > j:
                rings[j] += 1
                rings[_climb(links, latest[i])] -= 1
                latest[i] = j
        links[j] = parents[j]
        rings[parents[j]] += rings[j]
        depths[parents[j]] += 1  # for now, the number of children

    # An only child with its parent's whole front is part of the same separator. Then a box joins its parent's
    # wherever one front costs less than the two.
    for j in range(n + 1):
        links[j] = j
    for weighs in range(2):
        for j in range(n):
            if links[j] == j and parents[j] < n:
                above = _climb(links, parents[j])
                if weighs:
                    apart = _cost(pivots[j], rings[j]) + _cost(pivots[above], rings[above])
                    joins = _cost(pivots[j] + pivots[above], rings[above]) <= apart
                else:
                    joins = depths[above] == 1 and rings[j] == rings[above] + 1
                if joins:
                    links[j] = above
                    pivots[above] += pivots[j]
    tops[n], depths[n] = n, 0
    for j in range(n - 1, -1, -1):
        tops[j], depths[j] = _climb(links, j), depths[tops[parents[j]]] + 1
