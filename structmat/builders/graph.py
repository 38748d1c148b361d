"""Patterns from the edges of a graph."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from .._util.arrays import Array, count_pairs, group_starts, number_groups, sort_order
from .._util.checks import (
    MAX_SIZE,
    Labels,
    as_array,
    as_choice,
    as_flag,
    as_int,
    as_integers,
    as_labels,
    as_shape,
    check_range,
    is_scalar,
)
from .._util.modes import outside_graphs
from .._util.torch_private import depends_on_traced_input, has_storage, plain_tensors
from ..pattern import Pattern
from ..pattern.matrices import is_networkx, is_sparse
from ..pattern.state import Metadata
from ..pattern.structure import Structure
from ..pattern.terms import Listed
from ..pattern.terms.resident import Resident, stays_on_device

Ends = Array | list[Hashable]  # one end of every edge: integers, or names


@outside_graphs
def graph(
    edges: Any,
    *,
    n_nodes: int | tuple[int, int] | None = None,
    nodes: Sequence[Hashable] | None = None,
    sources: Sequence[Hashable] | None = None,
    targets: Sequence[Hashable] | None = None,
    unknown: str = "error",
    symmetric: bool | None = None,
    duplicates: str = "error",
) -> Pattern:
    """A graph's adjacency: the edge u → v is `W[v, u]`. θ is in the order of the edges.

    Args:
        edges: a networkx graph, a `(2, E)` tensor or array, a list of pairs of node numbers or names, or PyG's
            `EdgeIndex` or `Data`. A directed graph's tensor on a GPU is checked and planned there.
        n_nodes: the number of nodes, for numbered edges; by default PyG's own, or the highest number
            plus one. `(sources, targets)` makes a bipartite graph.
        nodes: the node names in order; by default networkx's order, or that of first appearance.
        sources: the column names of a bipartite graph, in order.
        targets: the row names of a bipartite graph, in order.
        unknown: `"error"` or `"drop"`, for an edge to a node that is not listed.
        symmetric: tie both directions; by default true only for an undirected networkx graph. An edge
            listed in both directions is then one edge, at its first place.
        duplicates: for a repeated edge, `"error"`, `"merge"` (one parameter) or `"keep"` (one each, summed).

    Returns:
        A pattern of shape `(nodes, nodes)`, or `(targets, sources)`, with one parameter per edge. `edge_params`
        gives each input edge's parameter.

    Raises:
        ValueError: if an edge repeats or has an unknown node, unless that is allowed, or `edges` could be read
            in two ways.
        TypeError: if `edges` is a matrix or a file name.

    Examples:
        >>> p = sm.graph([("a", "b"), ("b", "c"), ("c", "a")])
        >>> p.row_labels, p.index_map().tolist()
        (('a', 'b', 'c'), [[-1, -1, 2], [0, -1, -1], [-1, 1, -1]])
    """
    as_choice(unknown, "unknown", ("error", "drop"))
    as_choice(duplicates, "duplicates", ("error", "merge", "keep"))
    if n_nodes is None and nodes is None and sources is None and targets is None:
        edges, n_nodes = _from_pyg(edges)
    else:
        edges = _from_pyg(edges)[0]
    sizes: tuple[int | None, int | None] = (None, None)
    if n_nodes is not None and not is_scalar(n_nodes):
        sizes, n_nodes = as_shape(n_nodes), None
    if sizes[0] is not None and sizes[0] == sizes[1] and sources is None and targets is None:
        sizes, n_nodes = (None, None), sizes[0]
    count = None if n_nodes is None else as_int(n_nodes, "n_nodes", minimum=0)
    bipartite = sources is not None or targets is not None or sizes[0] is not None
    undirected = is_networkx(edges) and not edges.is_directed()
    symmetric = undirected and not bipartite if symmetric is None else as_flag(symmetric, "symmetric")
    if bipartite and (symmetric or nodes is not None or n_nodes is not None):
        raise ValueError(
            "sources=, targets= and a pair for n_nodes= make a bipartite graph, which takes no nodes=, single "
            "n_nodes= or symmetric=True. Pass one kind or the other."
        )
    if not symmetric and nodes is None and sources is None and targets is None:
        plain = _numbered(edges, sizes if bipartite else (count, count), duplicates == "keep")
        if plain is not None:
            return plain
    u, v = _ends(edges)
    row_labels: Labels | None
    col_labels: Labels | None
    if bipartite:
        col_labels = None if sources is None else as_labels(sources, "sources", sizes[0])
        row_labels = None if targets is None else as_labels(targets, "targets", sizes[1])
        if undirected:
            u, v = _oriented(list(u), list(v), col_labels, row_labels)
        (cols,), col_labels, n_cols = _number([u], col_labels, sizes[0], unknown, "sources")
        (rows,), row_labels, n_rows = _number([v], row_labels, sizes[1], unknown, "targets")
    else:
        nodes = list(edges.nodes) if nodes is None and is_networkx(edges) else nodes
        labels = None if nodes is None else as_labels(nodes, "nodes", count)
        (cols, rows), row_labels, n_rows = _number([u, v], labels, count, unknown, "nodes")
        col_labels, n_cols = row_labels, n_rows

    known = (rows >= 0) & (cols >= 0)
    if not known.all():
        rows, cols = rows[known], cols[known]
    repeats = _first_repeat(rows, cols, (n_rows, n_cols))
    if repeats is not None and duplicates == "error":
        edge = np.flatnonzero(known)[repeats]
        pair = tuple(end[edge].item() if isinstance(end, np.ndarray) else end[edge] for end in (u, v))
        raise ValueError(
            f"The edge {pair} is repeated. Pass duplicates='merge' for one parameter, or duplicates='keep' "
            "for one each, summed."
        )
    keep = repeats is not None and duplicates == "keep"
    params = np.arange(len(rows))
    if symmetric or (repeats is not None and not keep):
        params, heads = _merge(rows, cols, symmetric, keep)
        rows, cols = rows[heads], cols[heads]
    edge_params = np.full(len(known), -1)
    edge_params[known] = params
    terms = Listed.untied(rows, cols)
    structure = Structure((n_rows, n_cols), len(rows), terms.mirrored() if symmetric else terms, not keep)
    return Pattern._of(structure, Metadata(row_labels, col_labels, edge_params=edge_params))


def _from_pyg(edges: Any) -> tuple[Any, Any]:
    """The plain `edge_index` of PyG's objects, and the numbers of nodes that they know."""
    if type(edges) is torch.Tensor or not any(
        c.__module__.startswith("torch_geometric") for c in type(edges).__mro__
    ):
        return edges, None
    if isinstance(edges, torch.Tensor):
        index, (sources, targets) = edges.as_tensor(), edges.sparse_size()  # type: ignore[attr-defined]
        if sources is None and targets is None:
            return index, None
        highest = (
            [int(end.max()) + 1 if len(end) else 0 for end in index] if None in (sources, targets) else []
        )
        return index, (highest[0] if sources is None else sources, highest[1] if targets is None else targets)
    if getattr(edges, "edge_index", None) is None:
        raise TypeError(
            f"edges is a {type(edges).__name__} without an edge_index. Pass one edge type's edge_index, with "
            "n_nodes=(sources, targets)."
        )
    return _from_pyg(edges.edge_index)[0], edges.size()


def _numbered(edges: Any, sizes: tuple[int | None, int | None], keep: bool) -> Pattern | None:
    """A valid `edge_index` tensor, where it lies. For anything else `None`, and the general way names the cause."""
    if not (
        type(edges) is torch.Tensor
        and edges.dtype in (torch.int64, torch.int32)
        and edges.layout == torch.strided
    ):
        return None
    if (
        edges.dim() != 2
        or edges.shape[0] != 2
        or not edges.shape[1]
        or edges.is_meta
        or not has_storage(edges)
        or depends_on_traced_input(edges)
    ):
        return None
    with plain_tensors():
        index = edges.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
        terms: Listed | Resident
        if stays_on_device(index):
            terms, lowest, highest = Resident.of(index[1], index[0])
        else:
            cols, rows = ends = index.numpy()
            terms = Listed.untied(rows, cols)
            lowest, highest = [int(ends.min())], ends.max(1).tolist()[::-1]
        n_cols, n_rows = (max(highest) + 1 if size is None else size for size in sizes)
        if (
            min(lowest) < 0
            or highest[0] >= n_rows
            or highest[1] >= n_cols
            or n_rows * n_cols >= 2**63
            or max(n_rows, n_cols) > MAX_SIZE
        ):
            return None
    shape, count = (n_rows, n_cols), terms.n_terms
    repeats = terms.per_entry > 1 if isinstance(terms, Resident) else count_pairs(rows, cols, shape) < count
    if repeats and not keep:
        return None
    metadata = Metadata(edge_params=np.arange(count) if terms.on_device else terms.listed().params)
    return Pattern._of(Structure(shape, count, terms, not repeats, has_constants=False), metadata)


def _ends(edges: Any) -> tuple[Ends, Ends]:
    if is_networkx(edges):
        pairs = list(edges.edges())
        return [u for u, _ in pairs], [v for _, v in pairs]
    if is_sparse(edges) or isinstance(edges, str | bytes | Mapping) or not isinstance(edges, Iterable):
        raise TypeError(
            f"edges must be a networkx graph, a (2, E) array or a list of pairs, but is a "
            f"{type(edges).__name__}. For a matrix use sm.from_mask, and for a file sm.read."
        )
    if isinstance(edges, torch.Tensor | np.ndarray):
        array = as_array(edges, "edges")
        if array.ndim != 2 or len(array) != 2:
            raise ValueError(
                f"edges must have shape (2, E), but has {array.shape}. Transpose a list of pairs."
            )
        return _one_end(array[0]), _one_end(array[1])
    items = list(edges)
    for item in items:
        if isinstance(item, str | bytes) or not hasattr(item, "__len__"):
            raise TypeError(f"Each edge must be a pair, but one is {item!r}. Pass (source, target) pairs.")
    if len(items) == 2 and len(items[0]) == len(items[1]):
        if len(items[0]) == 2 and not all(isinstance(item, tuple) for item in items):
            raise ValueError(
                f"edges is the 2×2 list {items}, which could be two pairs or a (2, E) edge_index. Pass a "
                "list of tuples for pairs, or a tensor for an edge_index."
            )
        if len(items[0]) != 2 and not (isinstance(edges, list) and isinstance(items[0], tuple)):
            return _one_end(items[0]), _one_end(items[1])
    for item in items:
        if len(item) != 2:
            raise ValueError(f"Each edge must be a pair, but one is {item!r}. Put weights in theta.")
    return _one_end([u for u, _ in items]), _one_end([v for _, v in items])


def _one_end(values: Any) -> Ends:
    if isinstance(values, torch.Tensor | np.ndarray):
        array = as_array(values, "edges")
        if array.dtype.kind in "OUS" or (
            array.dtype.kind in "iu" and _are_names(array.max(initial=0), array.min(initial=0))
        ):
            return array.tolist()
        return as_integers(array, "edges")
    values = [value.item() if isinstance(value, torch.Tensor | np.generic) else value for value in values]
    numbers = all(isinstance(value, Real) for value in values)
    if (
        numbers
        and all(isinstance(value, int) for value in values)
        and _are_names(max(values, default=0), min(values, default=0))
    ):
        return values
    return as_integers(values, "edges") if numbers else values


def _are_names(highest: int, lowest: int) -> bool:
    """Integers such as 19-digit ids cannot be positions."""
    return max(int(highest), -int(lowest)) > MAX_SIZE


def _oriented(
    u: list[Any], v: list[Any], sources: Labels | None, targets: Labels | None
) -> tuple[Ends, Ends]:
    """Turn undirected edges so that they run from a source to a target."""
    starts, stops = set(sources or ()), set(targets or ())
    pairs = [
        (b, a) if (b in starts) + (a in stops) > (a in starts) + (b in stops) else (a, b)
        for a, b in zip(u, v, strict=True)
    ]
    return [a for a, _ in pairs], [b for _, b in pairs]


def _number(
    ends: list[Ends], labels: Labels | None, count: int | None, unknown: str, name: str
) -> tuple[list[Array], Labels | None, int]:
    """Each end as a node number (-1 if dropped), with the labels and the number of nodes.

    Integer ends are positions, unless the labels hold integers too.
    """
    arrays = [end for end in ends if isinstance(end, np.ndarray)]
    if len(arrays) == len(ends) and not any(isinstance(label, Integral) for label in labels or ()):
        if labels is not None:
            count = len(labels)
        elif count is None:
            count = max(int(end.max(initial=-1)) for end in arrays) + 1
        for end in arrays:
            check_range(end[end < 0] if unknown == "drop" else end, "edges", count, hint="n_nodes")
        return [np.where(end < count, end, -1) for end in arrays], labels, count
    names = [end.tolist() if isinstance(end, np.ndarray) else end for end in ends]
    if labels is None:
        seen = dict.fromkeys(node for edge in zip(*names, strict=True) for node in edge)
        labels = as_labels(list(seen), name, count)
    position = {label: number for number, label in enumerate(labels)}
    numbers = [np.fromiter((position.get(node, -1) for node in end), np.int64, len(end)) for end in names]
    for named, found in zip(names, numbers, strict=True):
        if unknown == "error" and (found < 0).any():
            raise ValueError(
                f"An edge names the node {named[found.argmin()]!r}, which is not in {name}. Add it, or pass "
                "unknown='drop' to skip such edges."
            )
    return numbers, labels, len(labels)


def _first_repeat(rows: Array, cols: Array, shape: tuple[int, int]) -> int | None:
    """The position of the first edge that was listed before in the same direction."""
    if shape[0] * shape[1] < 2**63 and count_pairs(rows, cols, shape) == len(rows):
        return None
    group, first = number_groups(rows, cols)
    again = first[group] != np.arange(len(rows))
    return int(again.argmax()) if again.any() else None


def _merge(rows: Array, cols: Array, symmetric: bool, keep: bool) -> tuple[Array, Array]:
    """Each edge's parameter, and a mask of the edges that are the first of theirs."""
    keys = [np.minimum(rows, cols), np.maximum(rows, cols)] if symmetric else [rows, cols]
    place = np.arange(len(rows))
    if keep:  # the k-th u → v goes with the k-th v → u
        order = sort_order(rows, cols)
        occurrence = np.empty_like(place)
        occurrence[order] = place - np.maximum.accumulate(place * group_starts(rows[order], cols[order]))
        keys.append(occurrence)
    group, first = number_groups(*keys)
    leader = first[group]
    heads = leader == place
    return (np.cumsum(heads) - 1)[leader], heads
