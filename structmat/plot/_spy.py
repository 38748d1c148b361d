"""A matrix as an image."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._util.arrays import Array
from .._util.checks import as_choice, is_scalar
from ..nn import Linear
from ..operator import Operator
from ..operator.conversions import is_bipartite
from ..pattern import Pattern
from ..pattern.binning import Bins, density, entry_blocks, is_strip, looks_solid
from ..pattern.structure import Structure
from ..pattern.terms import CONSTANT
from . import common, ticks
from .classes import Classes, classes_of, for_each_node
from .painters import DensityPainter, Painter, ParamPainter, ValuePainter
from .placement import links_of
from .scales import Style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_RENUMBERED = 40  # so many reordered nodes are each marked with their own number
_SMALLEST_FONT = 5.0


def spy(
    obj: Pattern | Operator | Linear,
    *,
    color: str = "auto",
    groups: Any = None,
    order: str | None = None,
    cmap: Any = None,
    norm: Any = None,
    vmin: float | None = None,
    vmax: float | None = None,
    colorbar: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a matrix's entries, with node names on the axes.

    A matrix with more rows or columns than the axes have pixels is drawn in bins, and is never made dense.
    Zooming in bins it again.

    Args:
        obj: a pattern, an operator or a layer.
        color: `"param"` (each parameter has a colour of its own, with its number or its sign), `"value"` or
            `"density"` (the share of a bin that is filled). `"auto"` is value for an operator or layer and
            param for a pattern, but density where bins would make those meaningless.
        groups: a label for each node, as a sequence or a mapping from names; or a pair of those, for the rows
            and the columns. Nodes are ordered by group, and the groups are named and ruled off.
        order: `"rcm"` reorders the nodes by reverse Cuthill–McKee, within their groups if there are any. That
            gathers the entries of a mesh or a nearest-neighbour graph near the diagonal.
        cmap: a matplotlib colour map or its name.
        norm: a matplotlib `Normalize`, or a scale's name such as `"log"` or `"linear"`. By default values over
            several orders of magnitude get a log scale.
        vmin: the low end of the scale; by default it leaves out outliers.
        vmax: the high end, likewise.
        colorbar: whether to draw the colour bar; by default wherever colours stand for numbers.
        ax: the matplotlib Axes to draw on; by default those of a new figure.

    Returns:
        The matplotlib Axes.

    Raises:
        ValueError: if values are asked of a pattern, θ is a batch, or `groups` does not have one label per
            node.

    Examples:
        >>> [text.get_text() for text in sm.plot.spy(sm.symmetric(2)).texts]
        ['0', '1', '1', '2']
    """
    as_choice(color, "color", ("auto", "param", "value", "density"))
    as_choice(order, "order", (None, "rcm"))
    pattern, theta = common.subject(obj, "spy")
    style = Style.checked(cmap, norm, vmin, vmax, colorbar)
    if color == "value" and theta is None:
        raise ValueError(
            "color='value' needs values, but a Pattern has none. Pass sm.Operator(pattern, theta)."
        )
    classes = _groups(groups, pattern)
    if groups is not None or order is not None:
        pattern = _reordered(pattern, classes, order)
    from .binned_image import BinnedImage, first_bins

    ax = common.axes_or_new(ax)
    bins = first_bins(ax, pattern.shape)
    if 0 not in pattern.shape:
        BinnedImage(ax, pattern, _painter(ax, pattern._structure, theta, bins, color, style), bins)
    frame(ax, pattern, classes)
    if order is not None:
        ax.set_ylabel("in reverse Cuthill–McKee order", size=9)
    return ax


def _reordered(
    pattern: Pattern, classes: tuple[Classes | None, Classes | None], order: str | None
) -> Pattern:
    orders = [np.arange(n) for n in pattern.shape] if order is None else _cuthill_mckee(pattern)
    if order is not None and max(pattern.shape) <= _MOST_RENUMBERED:
        pattern = pattern.with_labels(
            pattern.row_labels or range(pattern.shape[0]), pattern.col_labels or range(pattern.shape[1])
        )
    return pattern.select(
        *(
            nodes if c is None else nodes[np.argsort(c.numbers[nodes], kind="stable")]
            for nodes, c in zip(orders, classes, strict=True)
        )
    )


def _cuthill_mckee(pattern: Pattern) -> list[Array]:
    """The orders of the rows and of the columns. Those of a bipartite matrix are nodes of one graph."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    (n_rows, n_cols), terms = pattern.shape, pattern._structure.terms.listed()
    first_col = n_rows if is_bipartite(pattern) else 0
    if not terms.n_terms:
        return [np.arange(n_rows), np.arange(n_cols)]
    nodes = reverse_cuthill_mckee(links_of(first_col + n_cols, terms.rows, first_col + terms.cols), True)
    return [nodes[nodes < n_rows], nodes[nodes >= first_col] - first_col]


def _groups(groups: Any, pattern: Pattern) -> tuple[Classes | None, Classes | None]:
    """The classes of the rows and of the columns."""
    if groups is None:
        return None, None
    nodes = (pattern.row_labels or range(pattern.shape[0]), pattern.col_labels or range(pattern.shape[1]))
    paired = isinstance(groups, tuple) and len(groups) == 2
    if not (paired and not all(isinstance(part, str) or is_scalar(part) for part in groups)):
        if pattern.shape[0] != pattern.shape[1] and not hasattr(groups, "keys"):
            raise ValueError(
                f"groups must be a pair for a matrix of shape {pattern.shape}, but is a {type(groups).__name__}. "
                "Pass (row_groups, column_groups), with None for an axis that keeps its order."
            )
        groups = (groups, groups) if hasattr(groups, "__len__") or is_scalar(groups) else (list(groups),) * 2
    rows, cols = (
        None if labels is None else classes_of(for_each_node(labels, names, "groups"), "groups")
        for labels, names in zip(groups, nodes, strict=True)
    )
    return rows, cols


def _painter(
    ax: Axes, structure: Structure, theta: Tensor | None, bins: Bins, color: str, style: Style
) -> Painter:
    if theta is not None and color in ("auto", "value"):
        values = ValuePainter(structure, theta, bins, style)
        if color == "value" or bins.area == 1 or style.sets_range or _says_more(values, structure, bins):
            return values
    if color == "density" or (color == "auto" and bins.area > 1):
        return DensityPainter(style)
    numbered = bins.area == 1 and not style.asks_for_scale and _write_numbers(ax, structure)
    return ParamPainter(structure.n_params, style, marks_signs=not numbered)


def _says_more(values: ValuePainter, structure: Structure, bins: Bins) -> bool:
    """Whether binned values say more than density: not if all are equal, or make a sparse matrix look solid."""
    least, greatest = values.scale.span
    if least < 0 or values.broken or values.scale.norm.vmin != 0:  # signs, NaN, or a log scale
        return True
    return (least < greatest or values.scale.has_phase) and not looks_solid(density(structure, bins))


def _cell_points(ax: Axes, shape: tuple[int, int]) -> float:
    height, width = common.size_in_points(ax)
    return min(height / max(shape[0], 1), width / max(shape[1], 1))


def _write_numbers(ax: Axes, structure: Structure) -> bool:
    """Write each entry's parameter in its cell, if they are all legible there."""
    cell = _cell_points(ax, structure.shape)
    if cell < 1.5 * _SMALLEST_FONT or max(structure.shape) > 32:
        return False
    words = {}
    for terms, starts in entry_blocks(structure):
        sums = common.entry_coefs(starts, terms)
        constants = np.add.reduceat(terms.coefs, starts)
        places = zip(terms.rows[starts].tolist(), terms.cols[starts].tolist(), strict=True)
        params = common.entry_params(starts, terms.params)
        for place, param, coef, constant in zip(places, params, sums, constants, strict=True):
            special = {CONSTANT: f"={constant:.2g}".replace("-", "−"), common.SEVERAL: "Σ"}
            words[place] = special.get(param, f"{'−' if coef < 0 else ''}{param}"), param
    longest = max((len(word) for word, _ in words.values()), default=1)
    size = min(12.0, 0.55 * cell, 1.2 * cell / longest)
    if size < _SMALLEST_FONT:
        return False
    for (row, col), (word, param) in sorted(words.items()):
        ink = common.ink_on(common.param_colors(np.array([param]))[0])
        ax.text(col, row, word, ha="center", va="center_baseline", size=size, color=ink, clip_on=True)
    return True


def frame(ax: Axes, pattern: Pattern, classes: tuple[Classes | None, Classes | None] = (None, None)) -> None:
    n_rows, n_cols = (max(n, 1) for n in pattern.shape)
    strip, cell = is_strip(pattern.shape), _cell_points(ax, pattern.shape)
    ax.set(xlim=(-0.5, n_cols - 0.5), ylim=(n_rows - 0.5, -0.5), aspect="auto" if strip else "equal")
    ax.xaxis.tick_top()
    ax.grid(False)
    for spine in ax.spines.values():
        spine.set(color="0.6", zorder=-1)  # under the image, so that it hides no first or last row
    if cell >= 6:
        rule: dict[str, Any] = {"colors": "0.92", "linewidths": 0.6}
        ax.hlines(np.arange(1, n_rows) - 0.5, -0.5, n_cols - 0.5, **rule)
        ax.vlines(np.arange(1, n_cols) - 0.5, -0.5, n_rows - 0.5, **rule)
    lengths = common.size_in_points(ax) if strip else (cell * n_rows, cell * n_cols)
    labels = (pattern.row_labels, pattern.col_labels)
    for k, axis in enumerate((ax.yaxis, ax.xaxis)):
        ticks.mark(axis, pattern.shape[k], labels[k], classes[k], lengths[k])
