"""A matrix as nodes and edges."""

from __future__ import annotations

from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._util.arrays import Array, find_pairs
from .._util.checks import as_flag, as_int
from ..nn import Linear
from ..operator import Operator
from ..operator.conversions import is_bipartite, node_names
from ..pattern import Pattern
from ..pattern.geometry import Geometry
from ..pattern.terms import require_terms
from . import common, placement
from .edges import draw_edges, edge_colors, edge_widths, edges_of, thinned
from .nodes import default_areas, draw_nodes, node_areas, node_colors
from .positions import bent_around_nodes, given_positions, nearness
from .scales import Style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_DRAWN = 300_000


def graph(
    obj: Pattern | Operator | Linear,
    *,
    pos: Any = None,
    strongest: int | None = None,
    self_loops: bool | None = None,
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
    """Draw a matrix as nodes and edges.

    `W[v, u]` is an arrow u → v, and a pair of equal entries is one plain line. An operator's edges are coloured
    by weight, and a pattern's by parameter if edges share them.

    Args:
        obj: a pattern, an operator or a layer.
        pos: the nodes' `(x, y)` or `(x, y, z)`, as a mapping from their names (those of `to_networkx`) or as an
            array. Edges bend around nodes in their way. By default a grid's pixel positions, two columns for a
            bipartite graph, or positions from networkx.
        strongest: draw only this many edges, those of the largest magnitude. networkx then places only
            their nodes.
        self_loops: whether to draw them; by default not if most of more than 100 nodes have one.
        node_color: one colour; or for each node, as a sequence or a mapping from names, a value (a float), a
            label (a string, a bool, or one of at most 20 integers) or a colour. Labels get a legend.
        node_size: the nodes' area in square points: one number, or one per node.
        width: the edges' width in points: one number, or one per parameter.
        cmap: as in `spy`. This and the next three are for the nodes' values if there are any, and otherwise
            for the edges' weights.
        norm: as in `spy`.
        vmin: as in `spy`.
        vmax: as in `spy`.
        colorbar: whether to draw colour bars; by default wherever colours stand for numbers.
        ax: the matplotlib Axes to draw on; by default those of a new figure.

    Returns:
        The matplotlib Axes.

    Raises:
        ValueError: if the graph is too large to draw, or an argument does not have one item per node.

    Examples:
        >>> [text.get_text() for text in sm.plot.graph(sm.graph([("a", "b")])).texts]
        ['a', 'b']
    """
    pattern, theta = common.subject(obj, "graph")
    style = Style.checked(cmap, norm, vmin, vmax, colorbar)
    _require_drawable(pattern, theta, strongest)
    sources, targets = node_names(pattern)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(sources + targets))}
    names = tuple(numbers)
    edges = edges_of(pattern, theta, np.array([numbers[name] for name in targets], dtype=np.int64))
    self_loops = None if self_loops is None else as_flag(self_loops, "self_loops")
    edges, notes = thinned(edges, len(names), strongest, self_loops)
    paint, areas = node_colors(node_color, names, style, edges.vary), node_areas(node_size, names)

    grid = pattern._metadata.grid if pos is None and not is_bipartite(pattern) else None
    two_sided = is_bipartite(pattern) and len(names) == sum(pattern.shape)
    has_places = grid is not None or pos is not None or two_sided
    if strongest is not None and not has_places:  # nodes that have lost their edges would fill the frame
        shown = np.isin(np.arange(len(names)), np.stack([edges.u, edges.v])[:, edges.u != edges.v])
        edges, number = edges.take(shown[edges.u]), shown.cumsum() - 1
        edges, names = edges._replace(u=number[edges.u], v=number[edges.v]), tuple(compress(names, shown))
        paint = (
            paint._replace(colors=paint.colors[shown]) if paint.colors is not None and paint.varies else paint
        )
        areas = None if areas is None else areas[shown]
    if not has_places and len(names) > placement.MOST_NODES:
        raise ValueError(
            f"graph lays out at most {placement.MOST_NODES:,} nodes, but there are {len(names):,}. Pass pos=, or "
            "use sm.plot.spy."
        )
    u, v, widths = edges.u, edges.v, edge_widths(width, edges, pattern.n_params)
    given = None if pos is None else given_positions(pos, names)

    ax = common.axes_or_new(ax)
    if paint.scale is not None:
        paint.scale.add_bar(ax, paint.label)
    edge_style = Style(colorbar=style.colorbar and None) if paint.takes_style else style
    colors, keys = edge_colors(ax, edges, edge_style, quiet=paint.varies)
    notes += [("none", "dashed: negative coefficient")] * bool(edges.flipped.any())
    common.add_legend(ax, list(dict.fromkeys([*paint.keys, *keys, *notes])))
    room = np.array(common.size_in_points(ax)[::-1])
    bend = np.where((find_pairs(u, v, v, u) >= 0) & edges.directed, 0.14, 0.0)
    if grid is not None:
        pixels = np.argwhere(grid.node_ids() >= 0)
        xy = _pixel_positions(pixels, grid)
        # A straight edge that skips a pixel would hide under the edges along its way.
        steps = np.gcd.reduce(pixels[u] - pixels[v], axis=1)
        bend = np.where(steps > 1, np.clip(0.7 / np.maximum(steps, 1), 0.01, 0.35), bend)
        ax.yaxis.set_inverted(True)  # as in an image
    elif given is not None:
        xy = given[:, :2]
    elif two_sided:
        xy = _two_columns(len(sources), len(targets))
    else:
        xy = placement.positions(len(names), u, v, room[0] / room[1])
    extent = np.ptp(xy, axis=0) if len(xy) else np.zeros(2)
    # The distance from a node to the next, in data units and in points.
    crowd = max(pattern.shape) if two_sided and pos is None else 1.6 * len(names) ** 0.5
    gap = 1.0 if grid is not None or not extent.any() else extent.max() / max(crowd, 3)
    points = float(min(room / (extent + gap))) * gap
    sides = np.arange(len(names)) >= len(sources)
    if two_sided:  # an unlabelled side shows its plain numbers
        names = (*(pattern.col_labels or range(len(sources))), *(pattern.row_labels or range(len(targets))))
    near = np.ones(len(names)) if given is None else nearness(given[:, 2])
    areas = default_areas(names, points, paint.colors is not None, near) if areas is None else areas
    if given is not None and names:
        bend = bent_around_nodes(given, u, v, bend, 0.65 * max(np.median(areas), 1) ** 0.5 * gap / points)
    draw_edges(ax, edges, xy, bend, gap, points, colors, widths, near)
    draw_nodes(ax, xy, names, points, sides if two_sided and pos is None else None, paint.colors, areas)
    ax.update_datalim(np.concatenate([xy - 0.5 * gap, xy + 0.5 * gap]))
    ax.margins(0.01)
    ax.autoscale_view()
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax


def _require_drawable(pattern: Pattern, theta: Tensor | None, strongest: int | None) -> None:
    count = pattern._structure.n_terms
    if strongest is not None:
        if theta is None:
            raise ValueError(
                "strongest needs values, but a Pattern has none. Pass sm.Operator(pattern, theta)."
            )
        require_terms(count, "Finding this matrix's strongest edges", 200)
        count = min(count, as_int(strongest, "strongest", minimum=0))
    if max(count, *pattern.shape) > _MOST_DRAWN:
        raise ValueError(
            f"graph draws at most {_MOST_DRAWN:,} nodes and terms, but this matrix has the shape {pattern.shape} "
            f"and {count:,} terms. Use sm.plot.spy or sm.plot.fields, pass strongest=, or select a part."
        )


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


def _two_columns(n_sources: int, n_targets: int) -> Array:
    heights = [(count - 1) / 2 - np.arange(count) for count in (n_sources, n_targets)]
    x = np.repeat([0, max(1, 0.6 * max(n_sources, n_targets))], [n_sources, n_targets])
    return np.stack([x, np.concatenate(heights)], 1)
