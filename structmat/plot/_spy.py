"""A matrix as an image."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, group_starts
from .._util.checks import Labels, as_choice
from ..nn import Linear
from ..operator import Operator
from ..pattern import Pattern
from ..pattern.binning import Bins, density, is_strip, scale_limits
from ..pattern.picture import DARKEST, LIGHTEST
from ..pattern.storage import CONSTANT, Listed
from ..pattern.structure import Structure
from . import _common as common

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

_MOST_BINS = 1024
_MOST_COLORS = 30  # more parameters than this cannot be told apart by colour alone
_SMALLEST_FONT = 5.0


def spy(obj: Pattern | Operator | Linear, *, color: str = "auto", ax: Axes | None = None) -> Axes:
    """Draw a matrix's entries, with node names on the axes, and return the Axes.

    A matrix with more rows or columns than the axes have pixels is drawn in bins, and is never made dense.

    Args:
        obj: a pattern, an operator or a layer.
        color: `"param"` (tied entries share a colour, and show their number if it fits), `"value"` (on a
            diverging scale if signed) or `"density"` (the share of a bin that is filled). `"auto"` is
            density if there are bins, and otherwise value for an operator or layer and param for a pattern.
        ax: the matplotlib Axes to draw on; by default those of a new figure.

    Examples:
        >>> [text.get_text() for text in sm.plot.spy(sm.symmetric(2)).texts]
        ['0', '1', '1', '2']
    """
    as_choice(color, "color", ("auto", "param", "value", "density"))
    pattern, theta = common.subject(obj, "spy")
    if color == "value" and theta is None:
        raise ValueError(
            "color='value' needs values, but a Pattern has none. Pass sm.Operator(pattern, theta)."
        )
    ax = common.axes_or_new(ax)
    structure, shape = pattern._structure, pattern.shape
    pixels = int(np.clip(min(common.size_in_points(ax)) * ax.figure.dpi / 72, 48, _MOST_BINS))
    # A bin is two pixels wide, so that a line of them is easy to see.
    bins = Bins.fitting(shape, pixels if max(shape) <= pixels else pixels // 2)
    if color == "auto":
        color = "density" if bins.area > 1 else "param" if theta is None else "value"
    if 0 not in shape:
        if color == "density":
            _draw_density(ax, structure, bins)
        elif theta is not None and color == "value":
            _draw_values(ax, structure, theta, bins)
        else:
            _draw_params(ax, structure, bins)
    _frame(ax, pattern, bins)
    return ax


def _show(ax: Axes, image: Array, bins: Bins, **options: Any) -> AxesImage:
    """The image in the matrix's own coordinates."""
    bottom, right = (count * size - 0.5 for count, size in zip(bins.counts, bins.size, strict=True))
    # Smoothing keeps thin lines from vanishing if the figure is later made smaller.
    smoothing = "nearest" if max(bins.counts) <= 64 else "antialiased"
    if smoothing != "nearest" and is_strip(bins.shape):  # a few stretched rows must not blur together
        for axis, count in enumerate(bins.counts):
            image = image.repeat(max(bins.counts) // count, axis)
    return ax.imshow(
        image,
        extent=(-0.5, right, bottom, -0.5),
        origin="upper",
        interpolation=smoothing,
        interpolation_stage="rgba",
        **options,
    )


def _draw_density(ax: Axes, structure: Structure, bins: Bins) -> None:
    from matplotlib.colors import LinearSegmentedColormap, LogNorm
    from matplotlib.ticker import LogLocator

    shares = density(structure, bins)
    low, top = scale_limits(shares)
    cmap = LinearSegmentedColormap.from_list("density", np.array([LIGHTEST, DARKEST]) / 255)
    image = _show(ax, np.ma.masked_equal(shares, 0), bins, cmap=cmap, norm=LogNorm(low, top))
    if bins.area > 1:
        common.add_colorbar(
            ax,
            image,
            f"density in bins of {bins.size[0]:,} × {bins.size[1]:,}",
            ticks=LogLocator(subs=(1, 2, 5) if top < 100 * low else (1,), numticks=12),
            format=lambda share, _: f"{100 * share:.3g}%",
        )


def _blocks(structure: Structure) -> Iterator[tuple[Listed, Array]]:
    """The terms in bounded pieces, each with the places at which its entries begin."""
    for terms in structure.store.chunks() if structure.distinct else structure.merged_blocks():
        yield terms, np.flatnonzero(group_starts(terms.rows, terms.cols))


def _draw_values(ax: Axes, structure: Structure, theta: Tensor, bins: Bins) -> None:
    wide = theta.to("cpu", torch.promote_types(theta.dtype, torch.float64))
    padded = np.append(wide.numpy(force=True), 1)  # parameter -1 stands for 1
    count, label = bins.counts[0] * bins.counts[1], "value"
    lowest, highest = np.full(count, np.inf), np.full(count, -np.inf)
    with np.errstate(invalid="ignore", over="ignore"):
        for terms, starts in _blocks(structure):
            values, label = common.real_values(np.add.reduceat(terms.coefs * padded[terms.params], starts))
            places = bins.of(terms.rows[starts], terms.cols[starts])
            np.minimum.at(lowest, places, values)
            np.maximum.at(highest, places, values)
    # A mean would hide a Laplacian, whose values cancel.
    values = np.where(-lowest > highest, lowest, highest).reshape(bins.counts)
    broken = ~np.isfinite(values) & ~(lowest > highest).reshape(bins.counts)
    scale = common.value_scale(np.concatenate([lowest, highest]))
    image = _show(ax, np.ma.masked_invalid(values), bins, cmap=scale.cmap, norm=scale.norm)
    common.add_colorbar(ax, image, label if bins.area == 1 else f"{label} furthest from 0 in each bin")
    _mark(ax, bins, [(broken, common.NOT_FINITE)])


def _mark(ax: Axes, bins: Bins, kinds: list[tuple[Array, tuple[str, str]]]) -> None:
    """Paint each mask in its `(colour, meaning)`, and name those that occur."""
    from matplotlib.colors import to_rgba

    kinds = [(mask, key) for mask, key in kinds if mask.any()]
    for mask, (color, _) in kinds:
        _show(ax, mask[..., None] * np.array(to_rgba(color)), bins)
    common.add_legend(ax, [key for _, key in kinds])


def _draw_params(ax: Axes, structure: Structure, bins: Bins) -> None:
    from matplotlib.colors import Normalize
    from matplotlib.ticker import MaxNLocator

    absent = common.SEVERAL - 1
    flat = np.full(bins.counts[0] * bins.counts[1], absent)
    for terms, starts in _blocks(structure):
        places = bins.of(terms.rows[starts], terms.cols[starts])
        np.maximum.at(flat, places, common.entry_params(starts, terms.params))
    params = flat.reshape(bins.counts)
    numbered = bins.area == 1 and _write_numbers(ax, structure, params)
    if numbered or (structure.n_params <= _MOST_COLORS and bins.area == 1):
        _show(ax, common.param_colors(params) * (params != absent)[..., None], bins)
    else:
        norm = Normalize(0, max(structure.n_params - 1, 1))
        image = _show(ax, np.ma.masked_less(params, 0), bins, cmap="viridis", norm=norm)
        label = "parameter" if bins.area == 1 else "highest parameter in each bin"
        common.add_colorbar(ax, image, label, ticks=MaxNLocator(5, integer=True))
    _mark(ax, bins, [(params == code, key) for code, key in common.GREYS.items()])


def _cell_points(ax: Axes, shape: tuple[int, int]) -> float:
    height, width = common.size_in_points(ax)
    return min(height / max(shape[0], 1), width / max(shape[1], 1))


def _write_numbers(ax: Axes, structure: Structure, params: Array) -> bool:
    """Write each entry's parameter in its cell, if they are all legible there."""
    cell = _cell_points(ax, structure.shape)
    if cell < 1.5 * _SMALLEST_FONT or max(structure.shape) > 32:
        return False
    words = {}
    for terms, starts in _blocks(structure):
        sums = np.add.reduceat(terms.coefs * (terms.params != CONSTANT), starts)
        constants = np.add.reduceat(terms.coefs, starts)
        entries = zip(terms.rows[starts].tolist(), terms.cols[starts].tolist(), sums, constants, strict=True)
        for row, col, coef, constant in entries:
            param = params[row, col]
            special = {CONSTANT: f"={constant:.2g}".replace("-", "−"), common.SEVERAL: "Σ"}
            words[row, col] = special.get(param, f"{'−' if coef < 0 else ''}{param}")
    longest = max(map(len, words.values()), default=1)
    size = min(12.0, 0.55 * cell, 1.2 * cell / longest)
    if size < _SMALLEST_FONT:
        return False
    for (row, col), word in sorted(words.items()):
        ink = "white" if params[row, col] == common.SEVERAL else "black"
        ax.text(col, row, word, ha="center", va="center_baseline", size=size, color=ink, clip_on=True)
    return True


def _frame(ax: Axes, pattern: Pattern, bins: Bins) -> None:
    n_rows, n_cols = (max(n, 1) for n in pattern.shape)
    strip, cell = is_strip(pattern.shape), _cell_points(ax, pattern.shape)
    ax.set(xlim=(-0.5, n_cols - 0.5), ylim=(n_rows - 0.5, -0.5), aspect="auto" if strip else "equal")
    ax.xaxis.tick_top()
    ax.grid(False)
    for spine in ax.spines.values():
        spine.set(color="0.6", zorder=-1)  # under the image, so that it hides no first or last row
    if bins.area == 1 and cell >= 6:
        rule: dict[str, Any] = {"colors": "0.92", "linewidths": 0.6}
        ax.hlines(np.arange(1, n_rows) - 0.5, -0.5, n_cols - 0.5, **rule)
        ax.vlines(np.arange(1, n_cols) - 0.5, -0.5, n_rows - 0.5, **rule)
    height, width = common.size_in_points(ax) if strip else (cell * n_rows, cell * n_cols)
    _ticks(ax.yaxis, pattern.shape[0], pattern.row_labels, height)
    _ticks(ax.xaxis, pattern.shape[1], pattern.col_labels, width)


def _ticks(axis: Any, count: int, labels: Labels | None, points: float) -> None:
    """Node names, or evenly spaced ones if not all fit; or node numbers."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axis.set_tick_params(labelsize=8, length=2, color="0.6")
    if not count:
        axis.set_ticks([])
    elif labels is None:
        most = int(np.clip(points // (8 + 6 * min(len(str(count - 1)), 5)), 1, 10))
        axis.set_major_locator(MaxNLocator(most, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        if count > 10**5:
            axis.set_major_formatter(EngFormatter(sep=""))
    else:
        places = range(0, count, -(-count // max(int(points / 7), 1)))
        names = [common.label_text(labels[place]) for place in places]
        room = points / len(places)
        size = float(np.clip(0.8 * room, 6, 9))
        upright = axis.axis_name == "x" and 0.7 * size * max(map(len, names)) > room
        axis.set_ticks(places, names, size=size, rotation=90 if upright else 0, **common.LITERAL)
