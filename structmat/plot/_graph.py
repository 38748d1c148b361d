"""A matrix as nodes and edges."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .._util.arrays import Array, find_pairs
from .._util.checks import Labels, as_array
from ..nn import Linear
from ..operator import Operator
from ..operator.conversions import is_bipartite, node_names
from ..pattern import Pattern
from ..pattern.geometry import Geometry
from . import common, placement
from .edges import draw_edges, edge_colors, edge_widths, edges_of
from .nodes import draw_nodes, node_areas, node_colors
from .scales import Style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_DRAWN = 300_000


def graph(
    obj: Pattern | Operator | Linear,
    *,
    pos: Any = None,
    node_color: Any = None,
    node_size: Any = None,
    width: Any = None,
    cmap: Any = None,
    norm: Any = None,
    vmin: float | None = None,
    vmax: float | None = None,
    colorbar: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a matrix as nodes and edges, and return the Axes.

    `W[v, u]` is an arrow u → v, and a symmetric matrix has plain lines. An operator's edges are coloured by
    weight, and a pattern's by parameter if edges share them.

    Args:
        obj: a pattern, an operator or a layer.
        pos: the nodes' `(x, y)`, as a mapping from their names (those of `to_networkx`) or an array `(nodes,
            2)`. By default a grid's pixel positions, two columns for a bipartite graph, or a networkx layout.
        node_color: one colour; or for each node, as a sequence or a mapping from names, a value (a float), a
            label (a string, a bool, or one of at most 20 integers) or a colour. Labels get a legend.
        node_size: the nodes' area in square points: one number, or one a node.
        width: the edges' width in points: one number, or one a parameter.
        cmap: as in `spy`. This and the next three are for the nodes' values if there are any, and otherwise
            for the edges' weights.
        norm: as in `spy`.
        vmin: as in `spy`.
        vmax: as in `spy`.
        colorbar: whether to draw colour bars; by default wherever colours stand for numbers.
        ax: the matplotlib Axes to draw on; by default those of a new figure.

    Examples:
        >>> [text.get_text() for text in sm.plot.graph(sm.graph([("a", "b")])).texts]
        ['a', 'b']
    """
    pattern, theta = common.subject(obj, "graph")
    style = Style.checked(cmap, norm, vmin, vmax, colorbar)
    if max(pattern._structure.n_terms, *pattern.shape) > _MOST_DRAWN:
        raise ValueError(
            f"graph draws at most {_MOST_DRAWN:,} nodes and terms, but this matrix has the shape {pattern.shape} "
            f"and {pattern._structure.n_terms:,} terms. Use sm.plot.spy or sm.plot.fields, or select a part."
        )
    sources, targets = node_names(pattern)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(sources + targets))}
    names = tuple(numbers)
    edges = edges_of(pattern, theta, np.array([numbers[name] for name in targets], dtype=np.int64))
    u, v = edges.u, edges.v
    paint = node_colors(node_color, names, style, edges.vary)
    areas, widths = node_areas(node_size, names), edge_widths(width, edges, pattern.n_params)

    grid = pattern._metadata.grid if pos is None and not is_bipartite(pattern) else None
    two_sided = is_bipartite(pattern) and len(names) == sum(pattern.shape)
    bend = np.where((find_pairs(u, v, v, u) >= 0) & edges.directed, 0.14, 0.0)
    xy = None
    if grid is not None:
        pixels = np.argwhere(grid.node_ids() >= 0)
        xy = _pixel_positions(pixels, grid)
        # A straight edge that skips a pixel would hide under the edges along its way.
        steps = np.gcd.reduce(pixels[u] - pixels[v], axis=1)
        bend = np.where(steps > 1, np.clip(0.7 / np.maximum(steps, 1), 0.01, 0.35), bend)
    elif pos is not None:
        xy = _given_positions(pos, names)
    elif two_sided:
        xy = _two_columns(len(sources), len(targets))
    elif len(names) > placement.MOST_NODES:
        raise ValueError(
            f"graph lays out at most {placement.MOST_NODES:,} nodes, but there are {len(names):,}. Pass pos=, or "
            "use sm.plot.spy."
        )

    ax = common.axes_or_new(ax)
    if paint.scale is not None:
        paint.scale.add_bar(ax, paint.label)
    edge_style = Style(colorbar=style.colorbar and None) if paint.takes_style else style
    colors, keys = edge_colors(ax, edges, edge_style, quiet=paint.varies)
    common.add_legend(ax, list(dict.fromkeys([*paint.keys, *keys])))
    room = np.array(common.size_in_points(ax)[::-1])
    if xy is None:
        xy = placement.positions(len(names), u, v, room[0] / room[1])
    if grid is not None:  # as in an image
        ax.yaxis.set_inverted(True)
    extent = np.ptp(xy, axis=0) if len(xy) else np.zeros(2)
    # The distance from a node to the next, in data units and in points.
    crowd = max(pattern.shape) if two_sided and pos is None else 1.6 * len(names) ** 0.5
    gap = 1.0 if grid is not None or not extent.any() else extent.max() / max(crowd, 3)
    points = float(min(room / (extent + gap))) * gap
    draw_edges(ax, edges, xy, bend, gap, points, colors, widths)
    sides = np.arange(len(names)) >= len(sources)
    if two_sided:  # an unlabelled side shows its plain numbers
        names = (*(pattern.col_labels or range(len(sources))), *(pattern.row_labels or range(len(targets))))
    draw_nodes(ax, xy, names, points, sides if two_sided and pos is None else None, paint.colors, areas)
    ax.update_datalim(np.concatenate([xy - 0.5 * gap, xy + 0.5 * gap]))
    ax.margins(0.01)
    ax.autoscale_view()
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax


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
