"""A matrix as nodes and edges."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._util.arrays import Array, find_pairs, group_starts
from .._util.checks import Labels, as_array
from ..nn import Linear
from ..operator import Operator
from ..operator.conversions import is_bipartite, is_undirected, node_names, plain_entries
from ..pattern import Pattern
from ..pattern.geometry import Geometry
from ..pattern.storage import concatenate
from . import _common as common

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_DRAWN = 300_000
_MOST_LAID_OUT = 3000
_MOST_NAMED = 100


def graph(obj: Pattern | Operator | Linear, *, pos: Any = None, ax: Axes | None = None) -> Axes:
    """Draw a matrix as nodes and edges, and return the Axes.

    `W[v, u]` is an arrow u → v, and a tied symmetric pair is one plain line. An operator's edges are
    coloured by weight, and a pattern's by parameter if edges share them.

    Args:
        obj: a pattern, an operator or a layer.
        pos: the nodes' `(x, y)`, as a mapping from their names (those of `to_networkx`) or an array `(nodes,
            2)`. By default a grid's pixel positions, two columns for a bipartite graph, or a networkx layout.
        ax: the matplotlib Axes to draw on; by default those of a new figure.

    Examples:
        >>> [text.get_text() for text in sm.plot.graph(sm.graph([("a", "b")])).texts]
        ['a', 'b']
    """
    pattern, theta = common.subject(obj, "graph")
    if max(pattern._structure.n_terms, *pattern.shape) > _MOST_DRAWN:
        raise ValueError(
            f"graph draws at most {_MOST_DRAWN:,} nodes and terms, but this matrix has the shape {pattern.shape} "
            f"and {pattern._structure.n_terms:,} terms. Use sm.plot.spy or sm.plot.fields, or select a part."
        )
    sources, targets = node_names(pattern)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(sources + targets))}
    names, directed = tuple(numbers), not is_undirected(pattern)
    rows, cols, data = _entries(pattern, theta)
    if not directed:
        rows, cols, data = (array[cols <= rows] for array in (rows, cols, data))
    u, v = cols, np.array([numbers[name] for name in targets], dtype=np.int64)[rows]

    grid = pattern._notes.grid if pos is None and not is_bipartite(pattern) else None
    two_sided = is_bipartite(pattern) and len(names) == sum(pattern.shape)
    bend = np.where((find_pairs(u, v, v, u) >= 0) & directed, 0.14, 0.0)
    if grid is not None:
        pixels = np.argwhere(grid.node_ids() >= 0)
        xy = _pixel_positions(pixels, grid)
        # A straight edge that skips a pixel would hide under the edges along its way.
        steps = np.gcd.reduce(pixels[u] - pixels[v], axis=1)
        bend = np.where(steps > 1, np.clip(0.7 / np.maximum(steps, 1), 0.01, 0.35), bend)
    elif pos is not None:
        xy = _given_positions(pos, names)
    else:
        xy = _two_columns(len(sources), len(targets)) if two_sided else _layout(len(names), u, v)

    ax = common.axes_or_new(ax)
    if grid is not None:  # as in an image
        ax.yaxis.set_inverted(True)
    extent = float(np.ptp(xy, axis=0).max()) if len(xy) else 0.0
    # The distance from a node to the next, in data units and in points.
    crowd = max(pattern.shape) if two_sided and pos is None else 1.6 * len(names) ** 0.5
    gap = 1.0 if grid is not None or not extent else extent / max(crowd, 3)
    points = min(common.size_in_points(ax)) * gap / (extent + gap)
    _draw_edges(ax, xy[u], xy[v], bend, directed, gap, points, _edge_colors(ax, data, theta is not None))
    sides = np.arange(len(names)) >= len(sources)
    if two_sided:  # an unlabelled side shows its plain numbers
        names = (*(pattern.col_labels or range(len(sources))), *(pattern.row_labels or range(len(targets))))
    _draw_nodes(ax, xy, names, points, sides if two_sided and pos is None else None)
    ax.update_datalim(np.concatenate([xy - 0.5 * gap, xy + 0.5 * gap]))
    ax.margins(0.02)
    ax.autoscale_view()
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax


def _entries(pattern: Pattern, theta: Tensor | None) -> tuple[Array, Array, Array]:
    """The rows, the columns, and the values or else the parameters."""
    if theta is not None:
        return plain_entries(pattern, theta)
    terms = concatenate([*pattern._structure.merged_blocks()]).listed()
    starts = np.flatnonzero(group_starts(terms.rows, terms.cols))
    return terms.rows[starts], terms.cols[starts], common.entry_params(starts, terms.params)


def _pixel_positions(pixels: Array, grid: Geometry) -> Array:
    """x is the last axis and y the one before. Earlier axes set slices side by side, each a little lower."""
    axes = np.zeros((len(grid.shape), 2))
    axes[-1], width = (1, 0), float(grid.shape[-1])
    if len(axes) > 1:
        axes[-2] = (0, 1)
    for axis in reversed(range(len(axes) - 2)):
        axes[axis] = (width + 0.5, 0.37 * width)
        width = (width + 0.5) * grid.shape[axis]
    return pixels @ axes


def _given_positions(pos: Any, names: Labels) -> Array:
    if isinstance(pos, Mapping):
        for name in names:
            if name not in pos:
                raise ValueError(f"pos must place every node, but has no {name!r}. Add its (x, y).")
        pos = [pos[name] for name in names] if names else np.zeros((0, 2))
    xy = as_array(pos, "pos")
    if xy.shape != (len(names), 2) or xy.dtype.kind not in "iuf" or not np.isfinite(xy).all():
        raise ValueError(
            f"pos must hold a finite (x, y) for each of {len(names)} nodes, but is {xy.dtype} of shape "
            f"{xy.shape}. Pass one pair of numbers a node."
        )
    return xy.astype(np.float64)


def _two_columns(n_sources: int, n_targets: int) -> Array:
    heights = [(count - 1) / 2 - np.arange(count) for count in (n_sources, n_targets)]
    x = np.repeat([0, max(1, 0.6 * max(n_sources, n_targets))], [n_sources, n_targets])
    return np.stack([x, np.concatenate(heights)], 1)


def _layout(count: int, u: Array, v: Array) -> Array:
    """The same on every call, and whatever the weights, so that pictures can be compared."""
    import networkx

    if count > _MOST_LAID_OUT:
        raise ValueError(
            f"graph lays out at most {_MOST_LAID_OUT:,} nodes, but there are {count:,}. Pass pos=, or use "
            "sm.plot.spy."
        )
    skeleton = networkx.empty_graph(count)
    skeleton.add_edges_from(zip(u[u != v].tolist(), v[u != v].tolist(), strict=True))
    if 1 < count <= _MOST_NAMED and networkx.is_connected(skeleton):
        places = networkx.kamada_kawai_layout(skeleton)
    else:
        places = networkx.spring_layout(skeleton, k=2 / max(count, 1) ** 0.5, seed=0)
    xy = np.array([places[node] for node in range(count)]).reshape(count, 2)
    return _parted(xy) if 1 < count <= _MOST_NAMED else xy


def _parted(xy: Array) -> Array:
    """Push apart nodes whose circles would overlap, as those with the same neighbours do."""
    least = 0.45 * np.ptp(xy, axis=0).max() / len(xy) ** 0.5
    for _ in range(30):
        apart = xy[:, None] - xy
        distance = np.linalg.norm(apart, axis=-1, keepdims=True)
        xy = xy + 0.3 * (apart / np.maximum(distance, 1e-9) * np.maximum(least - distance, 0)).sum(1)
    return xy


def _edge_colors(ax: Axes, data: Array, weighted: bool) -> Array:
    """RGBA for each edge, with the colour bar or the legend that explains it."""
    from matplotlib.colors import to_rgba

    if not weighted:
        params = data[data >= 0]
        if len(np.unique(params)) == len(params):
            return np.tile(to_rgba("0.45"), (len(data), 1))
        common.add_legend(ax, [key for code, key in common.GREYS.items() if code in data])
        # Deeper than in spy, since a pale line is hard to see.
        return common.param_colors(data) ** np.where(data >= 0, 1.8, 1)[:, None]
    values, label = common.real_values(data)
    scale = common.value_scale(values)
    common.add_colorbar(ax, scale, "weight" if label == "value" else label)
    colors, broken = scale.to_rgba(values), ~np.isfinite(values)
    colors[broken] = to_rgba(common.NOT_FINITE[0])
    common.add_legend(ax, [common.NOT_FINITE] if broken.any() else [])
    return colors


def _draw_edges(
    ax: Axes, start: Array, stop: Array, bend: Array, directed: bool, gap: float, points: float, colors: Array
) -> None:
    """Parabolas that bulge by `bend` times half their length, and circles for self-loops."""
    from matplotlib.collections import LineCollection

    along, loops = stop - start, (start == stop).all(1)
    across = along[:, ::-1] * (1, -1) * bend[:, None]
    t = np.linspace(0, 1, 21 if bend.any() or loops.any() else 2)[:, None]
    curves = start[:, None] + t * along[:, None] + 2 * t * (1 - t) * across[:, None]
    angle = 2 * np.pi * t + 1.25 * np.pi
    curves[loops] += 0.2 * gap * (np.hstack([np.cos(angle), np.sin(angle)]) + 0.5**0.5)
    width = float(np.clip(points / 14, 0.3, 2.2))
    ax.add_collection(LineCollection(list(curves), colors=colors, linewidths=width, zorder=1))
    if directed and not loops.all():
        t_head, keep = 0.62, ~loops
        heads = (start + t_head * along + 2 * t_head * (1 - t_head) * across)[keep]
        tangents = (along + 2 * (1 - 2 * t_head) * across)[keep]
        tangents /= np.hypot(*tangents.T)[:, None]
        size = float(np.clip(points / 4, 2, 9)) / 72
        ax.quiver(
            *heads.T,
            *tangents.T,
            color=colors[keep],
            angles="xy",
            pivot="middle",
            units="inches",
            scale_units="inches",
            scale=1 / size,
            width=size / 5,
            headwidth=4.5,
            headlength=5,
            headaxislength=4,
            zorder=2,
        )


def _draw_nodes(ax: Axes, xy: Array, names: Labels, points: float, sides: Array | None) -> None:
    """Short names go inside the nodes, and long ones above them, or outward in a two-column drawing."""
    texts = [common.label_text(name) for name in names] if len(names) <= _MOST_NAMED else []
    diameter = min(0.55 * points, 20)
    size = min(9, 1.3 * diameter / max([2, *map(len, texts)]))
    inside = bool(texts) and size >= 5.5
    if inside:
        ax.scatter(
            xy[:, 0], xy[:, 1], s=diameter**2, facecolors="white", edgecolors="0.3", linewidths=0.8, zorder=3
        )
    else:
        ax.scatter(xy[:, 0], xy[:, 1], s=min(0.25 * points, 7) ** 2, color="0.25", linewidths=0, zorder=3)
    for number, text in enumerate(texts if inside or points >= (16 if sides is None else 6) else []):
        style: dict[str, Any] = {"xytext": (0, 0), "ha": "center", "va": "center_baseline", "size": size}
        if not inside:
            style["size"] = min(8, 0.9 * points)
            style["bbox"] = {"boxstyle": "round,pad=0.1", "color": "white", "alpha": 0.75, "linewidth": 0}
            if sides is None:
                style.update(xytext=(0, 5), va="bottom")
            else:
                style.update(xytext=(7 if sides[number] else -7, 0), ha="left" if sides[number] else "right")
        ax.annotate(text, xy[number], textcoords="offset points", zorder=4, **style, **common.LITERAL)
