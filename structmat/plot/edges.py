"""A graph's edges: which there are, their colours and widths, and their lines."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, find_pairs, group_starts
from .._util.checks import as_array
from ..operator.conversions import is_bipartite, plain_entries
from ..pattern import Pattern
from ..pattern.terms import concatenate
from . import common
from .scales import Style, fitted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOOP = ("0.55", "self-loop beyond the scale")
_MANY = 500
_MOST_WITH_LOOPS = 100


class Edges(NamedTuple):
    """Edge `k` runs from node `u[k]` to node `v[k]`. They are in the order of drawing, the strongest last."""

    u: Array
    v: Array
    params: Array
    values: Array | None
    #: False for a line that stands for both entries of a symmetric pair.
    directed: Array
    #: The sign of the coefficient, for a pattern's entry that has one parameter. Otherwise 0.
    signs: Array

    def take(self, which: Array) -> Edges:
        return Edges(*(None if field is None else field[which] for field in self))  # type: ignore[arg-type]

    @property
    def scaled(self) -> Array:
        """Which edges set the colour range. Self-loops, often a sum of the others, do so only if they are alone."""
        return (self.u != self.v) | (self.u == self.v).all()

    @property
    def vary(self) -> bool:
        return self.values is not None and len(np.unique(self.values[self.scaled])) > 1

    @property
    def flipped(self) -> Array:
        """Which edges are the negative of another that they are tied to."""
        return (self.signs < 0) & np.isin(self.params, self.params[self.signs > 0])


def edges_of(pattern: Pattern, theta: Tensor | None, node_of_row: Array) -> Edges:
    """One edge per entry, or per pair of entries that are equal."""
    terms = concatenate([*pattern._structure.merged_blocks()]).listed()
    starts = np.flatnonzero(group_starts(terms.rows, terms.cols))
    rows, cols, params = terms.rows[starts], terms.cols[starts], common.entry_params(starts, terms.params)
    mirror, values = find_pairs(rows, cols, cols, rows), None
    if theta is None:  # entries that are equal for a random θ are tied
        drawn = np.random.default_rng(0).uniform(1, 2, pattern.n_params + 1)
        compared, rounding = np.add.reduceat(terms.coefs * drawn[terms.params], starts), 0.0
    else:  # row-major too; a symmetric normalisation rounds the two entries of a pair differently
        compared = values = plain_entries(pattern, theta)[2]
        rounding = min(8 * torch.finfo(theta.dtype).eps, 0.01)
    equal = np.isclose(compared, np.where(mirror < 0, 0, compared[mirror]), rounding, 0, equal_nan=True)
    plain = equal & equal[mirror] & ((mirror >= 0) | equal.all()) & (not is_bipartite(pattern))
    kept = np.flatnonzero((cols <= rows) | (mirror < 0) | ~plain)
    if values is not None:
        kept = kept[np.argsort(np.abs(values[kept]), kind="stable")]
    signs = np.sign(terms.coefs[starts]) * ((params >= 0) & (theta is None))
    return Edges(cols, node_of_row[rows], params, values, ~plain, signs).take(kept)


def thinned(
    edges: Edges, n_nodes: int, strongest: int | None, self_loops: bool | None
) -> tuple[Edges, list[common.Key]]:
    """The edges to draw, and notes on those that are left out."""
    loops, kept, notes = edges.u == edges.v, np.ones(len(edges.u), bool), []
    if self_loops is None:  # small loops on most nodes would look like the nodes' own colours
        self_loops = n_nodes <= _MOST_WITH_LOOPS or loops.all() or 2 * loops.sum() < n_nodes
        notes += [] if self_loops else ["self-loops are left out"]
    kept[loops] = self_loops
    if strongest is not None and strongest < len(between := np.flatnonzero(~loops)):
        kept[between[: len(between) - strongest]] = False
        notes.append(f"the {strongest:,} strongest of {len(between):,} edges")
    return edges.take(kept), [("none", note) for note in notes]


def edge_widths(width: Any, edges: Edges, n_params: int) -> Array | None:
    """An edge without a parameter of its own takes the mean."""
    if width is None:
        return None
    widths = as_array(width, "width")
    if widths.shape not in ((), (n_params,)) or widths.dtype.kind not in "iuf":
        raise ValueError(
            f"width must be one number, or one for each of {n_params} parameters, but is {widths.dtype} of shape "
            f"{widths.shape}. Pass widths in points."
        )
    if not (np.isfinite(widths) & (widths >= 0)).all():
        raise ValueError(f"width must be finite and at least 0, but holds {widths.min()}. Pass its abs().")
    if not widths.ndim:
        return widths[None]
    return np.append(widths, widths.mean() if n_params else 1)[np.maximum(edges.params, -1)]


def edge_colors(ax: Axes, edges: Edges, style: Style, quiet: bool) -> tuple[Array, list[common.Key]]:
    """RGBA for each edge and the legend's keys, with a colour bar. `quiet` leaves the hues to the nodes."""
    from matplotlib.colors import to_rgba

    count = len(edges.u)
    grey = np.tile(to_rgba("0.45", 0.6 if quiet or count > _MANY else 1), (count, 1))
    if edges.values is None:
        params = edges.params[edges.params >= 0]
        if style.sets_range or style.cmap is not None:
            scale = fitted(params, style)
            scale.add_bar(ax, "parameter")
            colors, keys = scale.colors(np.where(edges.params < 0, 1, edges.params))
            colors[edges.params < 0] = common.param_colors(edges.params[edges.params < 0])
        elif quiet or len(np.unique(params)) == len(params):
            return grey, []
        else:  # deeper than in spy, since a pale line is hard to see
            colors, keys = (
                common.param_colors(edges.params) ** np.where(edges.params >= 0, 1.8, 1)[:, None],
                [],
            )
        return colors, keys + [key for code, key in common.GREYS.items() if code in edges.params]
    values, (sizes, label) = edges.values, common.real_values(edges.values)
    if (quiet or count > _MANY) and not (edges.vary or style.asks_for_scale) and np.isfinite(values).all():
        return grey, []
    scale = fitted(values[edges.scaled], style, grey=quiet)
    scale.add_bar(ax, "weight" if label == "value" else label)
    colors, keys = scale.colors(values)
    beyond = ~edges.scaled & np.isfinite(values) & ((sizes < scale.norm.vmin) | (sizes > scale.norm.vmax))
    colors[beyond] = to_rgba(_LOOP[0])
    return colors, keys + [_LOOP] * bool(beyond.any())


def draw_edges(
    ax: Axes,
    edges: Edges,
    xy: Array,
    bend: Array,
    gap: float,
    points: float,
    colors: Array,
    widths: Array | None,
    nearness: Array,
) -> None:
    """Parabolas that bulge by `bend` times half their length, and circles for self-loops.

    `gap` is the usual distance between nodes in the data's units, and `points` the same on paper. Unless `widths`
    are given, the nodes' `nearness` scales them.
    """
    from matplotlib.collections import LineCollection

    start, stop = xy[edges.u], xy[edges.v]
    along, loops = stop - start, (start == stop).all(1)
    across = along[:, ::-1] * (1, -1) * bend[:, None]
    t = np.linspace(0, 1, 21 if bend.any() or loops.any() else 2)[:, None]
    curves = start[:, None] + t * along[:, None] + 2 * t * (1 - t) * across[:, None]
    angle = 2 * np.pi * t + 1.25 * np.pi
    curves[loops] += 0.24 * gap * (np.hstack([np.cos(angle), np.sin(angle)]) + 0.5**0.5)
    # Lines are thinned until they would cover the picture about once, but never until they fade.
    ink = np.hypot(*along.T).sum() / gap / max(len(xy), 1)
    usual = np.clip(min(points / 14, 1.5 * points / max(ink, 1)), 0.4, 2.2)
    usual = usual * (nearness[edges.u] + nearness[edges.v]) / 2
    if widths is None and len(loops) > _MANY and edges.vary:  # in a crowd, the strongest tenth stands out
        sizes = np.abs(edges.values)  # type: ignore[arg-type]
        rank = np.searchsorted(sizes, sizes) / len(sizes)
        widths = np.maximum(usual * (0.6 + 1.6 * rank**12), 0.4)
    widths = usual if widths is None else widths
    styles: Any = np.where(edges.flipped, "dashed", "solid").tolist() if edges.flipped.any() else "solid"
    ax.add_collection(
        LineCollection(list(curves), colors=colors, linewidths=widths.tolist(), linestyles=styles, zorder=2)
    )
    if (keep := edges.directed & ~loops).any():
        t_head = 0.62
        heads = (start + t_head * along + 2 * t_head * (1 - t_head) * across)[keep]
        tangents = (along + 2 * (1 - 2 * t_head) * across)[keep]
        tangents /= np.hypot(*tangents.T)[:, None]
        size = max(float(np.clip(points / 4, 2.5, 9)), 3.5 * float(widths.mean())) / 72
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
            zorder=1,
        )
