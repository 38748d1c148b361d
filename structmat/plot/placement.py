"""Places for a graph's nodes: networkx lays out each component, and the components are packed into the frame.

The result is the same on every call, and whatever the weights, so that pictures can be compared.
Distances are in units of the usual gap between two nodes.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .._util.arrays import Array, offsets_of

MOST_NODES = 50_000
# networkx takes time as the square of the nodes, so a larger component is contracted to about this many.
_MOST_BY_FORCES, _MOST_BY_HOPS = 480, 100
_FEW = {1: np.zeros((1, 2)), 2: np.array([[0, 0], [0.9, 0]])}


def positions(count: int, u: Array, v: Array, aspect: float) -> Array:
    """`(count, 2)` for the edges `u`–`v`, about `aspect` times as wide as high."""
    from scipy.sparse.csgraph import connected_components

    if not count:
        return np.zeros((0, 2))
    links = links_of(count, u, v)
    component = connected_components(links, directed=False)[1]
    order, edges = np.argsort(component, kind="stable"), offsets_of(np.bincount(component))
    links = links[order][:, order]
    spans = sorted(zip(edges[:-1], edges[1:], strict=True), key=lambda span: span[0] - span[1])
    parts = [_component(links[a:b, a:b]) if b - a > 2 else _FEW[b - a] for a, b in spans]
    xy = np.empty((count, 2))
    for (a, b), part in zip(spans, _packed(parts, aspect), strict=True):
        xy[order[a:b]] = part
    return xy


def links_of(count: int, u: Array, v: Array) -> Any:
    """The symmetric adjacency without self-loops, which counts repeated edges."""
    from scipy.sparse import csr_array

    u, v = u[u != v], v[u != v]
    return csr_array((np.ones(2 * len(u)), (np.append(u, v), np.append(v, u))), shape=(count, count))


def _component(links: Any) -> Array:
    """A connected graph, lying along x, with its corner at the origin."""
    from scipy.sparse.csgraph import shortest_path

    count, (u, v) = links.shape[0], links.nonzero()
    # Hop distances draw a small graph, a mesh or a chain well. Where all nodes are near, forces show more.
    by_hops = (
        count <= _MOST_BY_HOPS or shortest_path(links, unweighted=True, indices=0).max() > 0.6 * count**0.5
    )
    xy = _placed(links.sign(), by_hops)
    xy = xy if by_hops else _evened(xy)
    xy = xy - xy.mean(0)
    xy = xy @ np.linalg.eigh(xy.T @ xy)[1][:, ::-1]
    edge, radius = np.hypot(*(xy[u] - xy[v]).T).mean(), np.sqrt((xy**2).sum(1).mean())
    xy *= max(0.42 * count**0.5 / radius, 0.9 / edge)
    xy = _parted(xy)
    return xy - xy.min(0)


def _placed(links: Any, by_hops: bool) -> Array:
    import networkx

    count = links.shape[0]
    most = _MOST_BY_HOPS if by_hops else _MOST_BY_FORCES
    if count > most:
        return _through_contraction(links, most, by_hops)
    graph = networkx.from_scipy_sparse_array(links)
    places = dict(enumerate(_by_distance(links)))
    if by_hops:
        places = networkx.kamada_kawai_layout(graph, pos=places, weight=None)
    else:
        places = networkx.spring_layout(
            graph, pos=networkx.rescale_layout_dict(places, 0.5), iterations=50, seed=0
        )
    return np.array([places[node] for node in range(count)], dtype=np.float64)


def _by_distance(links: Any) -> Array:
    """A start without folds: the two main axes of the nodes' hop distances."""
    from scipy.sparse.csgraph import shortest_path

    squares = shortest_path(links, unweighted=True) ** 2
    squares -= squares.mean(0)
    values, vectors = np.linalg.eigh(squares.mean(1, keepdims=True) - squares)
    xy = vectors[:, -2:] * np.sqrt(np.abs(values[-2:]))
    return xy + np.random.default_rng(0).normal(0, 0.005, xy.shape)


def _through_contraction(links: Any, most: int, by_hops: bool) -> Array:
    """Merge each node with a close neighbour, lay out what is left, and let nodes settle among their neighbours."""
    from scipy.sparse.csgraph import connected_components

    count, degree, edges = links.shape[0], links.sum(1), links.tocoo()
    rng = np.random.default_rng(0)
    closeness = links.copy()
    closeness.data = edges.data / degree[edges.col] * rng.uniform(1, 1.1, links.nnz)
    # Only as many nodes merge as must, and those with the fewest links first.
    movers = np.argsort(degree * rng.uniform(1, 1.1, count))[: max(count // 8, min(count // 2, count - most))]
    size, group = connected_components(links_of(count, movers, closeness.argmax(1)[movers]), directed=False)
    coarse = links_of(size, group[edges.row], group[edges.col]) / 2
    start = _placed(coarse, by_hops)[group] if size > 2 else rng.normal(size=(count, 2))
    xy = start
    held = 0.2 if by_hops else 0.4
    for _ in range(5):
        xy = held * start + (1 - held) * (links @ xy) / degree[:, None]
    return xy + rng.normal(0, (0.001 if by_hops else 0.1) * xy.std() / count**0.5, xy.shape)


def _evened(xy: Array) -> Array:
    """Open up crowded cores and draw in long arms: along each of a few directions, move towards even spacing."""
    even = np.linspace(-(3**0.5), 3**0.5, len(xy))
    for angle in np.arange(12) * 5 * np.pi / 12:
        direction = np.array([np.cos(angle), np.sin(angle)])
        along = xy @ direction
        wanted = along.mean() + along.std() * even[np.argsort(np.argsort(along))]
        xy = xy + 0.4 * np.outer(wanted - along, direction)
    return xy


def _parted(xy: Array) -> Array:
    """Push apart nodes that would hide each other."""
    from scipy.spatial import KDTree

    least = 0.7
    for _ in range(60):
        distance, near = KDTree(xy).query(xy, range(2, min(len(xy), 8) + 1))
        push = np.maximum(least - distance, 0) / np.maximum(distance, 1e-9)
        if not (push > 0.05).any():
            break
        xy = xy + 0.5 * (push[..., None] * (xy[:, None] - xy[near])).sum(1)
    return xy


def _packed(parts: list[Array], aspect: float) -> list[Array]:
    """The parts in columns, from the first at the top left, stretched a little to fit the frame."""
    sizes = np.array([part.max(0) + (1.2 if len(part) > 1 else 0.8) for part in parts])
    least = max(sizes[:, 1].max(), (sizes.prod(1).sum() / aspect) ** 0.5)
    tries = [_in_columns(sizes, least * factor) for factor in (1, 1.1, 1.25, 1.5, 2)]
    corners = min(tries, key=lambda found: max((found + sizes).max(0) / (aspect, 1)))
    width, height = (corners + sizes).max(0)
    stretch = float(np.clip(aspect * height / width, 1 / 1.4, 1.4)) if len(parts[0]) > 12 else 1
    return [(part + corner) * (stretch, -1) for part, corner in zip(parts, corners, strict=True)]


def _in_columns(sizes: Array, height: float) -> Array:
    """The corners of boxes that fill rows within a column, and columns from left to right."""
    corners = np.zeros_like(sizes)
    left = width = x = y = row = 0.0
    for k, (w, h) in enumerate(sizes.tolist()):
        if x + w > width:
            x, y, row = 0.0, y + row, 0.0
        if y + h > height:
            left, width, x, y, row = left + width, 0.0, 0.0, 0.0, 0.0
        corners[k] = left + x, y
        x, width, row = x + w, max(width, w), max(row, h)
    return corners
