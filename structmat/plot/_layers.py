"""A model's sparse layers side by side."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._util.arrays import Array
from .._util.checks import as_choice
from ..nn import Conv, Linear
from ..pattern import Pattern
from ..pattern.binning import Bins, density
from . import common
from ._spy import frame, spy
from .painters import CoarseDensityPainter
from .scales import Style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANEL = 3.0  # inches
_MARGIN = 0.16  # the share of a panel that the rows' or the columns' densities add
_MOST_LINES, _MOST_STEPS = 1 << 14, 128  # rows or columns that are counted apart, and drawn apart


def layers(
    model: torch.nn.Module,
    *,
    color: str = "auto",
    cmap: Any = None,
    norm: Any = None,
    vmin: float | None = None,
    vmax: float | None = None,
    colorbar: bool | None = None,
) -> Figure:
    """Draw each `sm.nn.Linear` of a model as `spy` does, under its name and density.

    Beside it stands the density of each row, and under it that of each column. An `sm.nn.Conv` has a matrix for
    each entry, and is drawn by its pattern.

    Args:
        model: a module with sparse layers at any depth, or one such layer.
        color: `"value"`, or `"density"`, which has one scale for all layers. `"auto"` is value for a layer whose
            entries can be told apart, or if a range is given.
        cmap: as in `spy`.
        norm: as in `spy`.
        vmin: as in `spy`. Without limits each layer's values have a scale of their own.
        vmax: as in `spy`.
        colorbar: as in `spy`.

    Returns:
        The matplotlib Figure.

    Raises:
        ValueError: if the model has no such layer.

    Examples:
        >>> model = torch.nn.Sequential(sm.nn.Linear(sm.triangular(4)), torch.nn.ReLU())
        >>> sm.plot.layers(model).axes[0].get_title().splitlines()
        ['0', '4 × 4, density 62.5%']
    """
    common.require_matplotlib()
    from matplotlib import pyplot

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"layers draws a torch.nn.Module, but got a {type(model).__name__}. Use sm.plot.spy.")
    found = {name: module for name, module in model.named_modules() if isinstance(module, Linear | Conv)}
    if not found:
        raise ValueError(
            f"layers draws a model's sm.nn.Linear and Conv modules, but this {type(model).__name__} has none. Make its "
            "layers sparse with sm.nn.sparsify."
        )
    as_choice(color, "color", ("auto", "value", "density"))
    style = Style.checked(cmap, norm, vmin, vmax, colorbar)
    for layer in found.values():
        common.subject(layer.pattern if isinstance(layer, Conv) else layer, "layers")
    from .binned_image import BinnedImage, first_bins

    n_cols = len(found) if len(found) <= 3 else math.ceil(math.sqrt(len(found)))
    n_rows = math.ceil(len(found) / n_cols)
    size = (n_cols * (_PANEL + 1.4), n_rows * (_PANEL + 0.8))
    figure = pyplot.figure(figsize=size, layout="constrained")
    axes = [figure.add_subplot(n_rows, n_cols, number + 1) for number in range(len(found))]
    panels, coarse = list(zip(axes, found.values(), strict=True)), {}
    for ax, layer in panels:
        is_large = first_bins(ax, layer.pattern.shape).area > 1
        if color == "density" or (
            is_large and (isinstance(layer, Conv) or (color == "auto" and not style.sets_range))
        ):
            coarse[ax] = first_bins(ax, layer.pattern.shape, CoarseDensityPainter.least_bin)
    # A range is meant for values, unless densities were asked for.
    of_densities = style if color == "density" else replace(style, norm=None, vmin=None, vmax=None)
    shares = [density(layer.pattern._structure, coarse[ax]) for ax, layer in panels if ax in coarse]
    of_densities = of_densities if of_densities.sets_range else _with_common_range(of_densities, shares)
    for name, (ax, layer) in zip(found, panels, strict=True):
        pattern = layer.pattern
        _add_margins(ax, pattern)
        if ax in coarse and 0 not in pattern.shape:
            BinnedImage(ax, pattern, CoarseDensityPainter(of_densities), coarse[ax])
            frame(ax, pattern)
        elif isinstance(layer, Conv):
            spy(pattern, ax=ax)
        else:
            spy(layer, color="value", cmap=cmap, norm=norm, vmin=vmin, vmax=vmax, colorbar=colorbar, ax=ax)
        ax.set_aspect("auto")  # panels of one size; the title has the shape
        if (legend := ax.get_legend()) is not None:
            legend.set_bbox_to_anchor((0.5, -_MARGIN - 0.02))
        rows, cols = pattern.shape
        facts = f"{rows:,} × {cols:,}, density {100 * pattern.nnz / max(rows * cols, 1):.3g}%"
        if isinstance(layer, Conv):
            facts += f"\n{layer.in_channels:,} → {layer.out_channels:,} channels"
        title = common.label_text(name or type(layer).__name__, 48)
        ax.set_title(f"{title}\n{facts}", size=9, **common.LITERAL)
    return figure


def _with_common_range(style: Style, shares: list[Array]) -> Style:
    """A linear scale for these layers' bins, or a logarithmic one if some layers are far denser than others."""
    present = [each[each > 0] for each in shares if each.any()]
    if not present:
        return style
    usual, pooled = [np.median(each) for each in present], np.concatenate(present)
    if max(usual) > 20 * min(usual):
        return replace(style, vmin=min(usual) / 2, vmax=pooled.max())
    return replace(style, vmin=0, vmax=min(1, max(np.quantile(pooled, 0.98), 1.5 * np.median(pooled))))


def _add_margins(ax: Axes, pattern: Pattern) -> None:
    """Each row's and each column's density. Of several in one step, a line is the mean and a pale band the range."""
    if 0 in pattern.shape:
        return
    for axis, count in enumerate(pattern.shape):
        size = -(-count // _MOST_LINES)
        bins = Bins(pattern.shape, (pattern.shape[0], size) if axis else (size, pattern.shape[1]))
        shares = density(pattern._structure, bins).ravel()
        first = np.arange(0, len(shares), -(-len(shares) // _MOST_STEPS))
        edges, top = np.append(first * size, count) - 0.5, float(shares.max()) or 1.0
        low, high = np.minimum.reduceat(shares, first), np.maximum.reduceat(shares, first)
        mean = np.add.reduceat(shares, first) / np.diff(first, append=len(shares))
        if axis:
            side = ax.inset_axes(
                (0, -_MARGIN - 0.02, 1, _MARGIN), sharex=ax, ylim=(1.05 * top, 0), label="columns"
            )
        else:
            side = ax.inset_axes((1.02, 0, _MARGIN, 1), sharey=ax, xlim=(0, 1.05 * top), label="rows")
        look: dict[str, Any] = {"orientation": "vertical" if axis else "horizontal", "linewidth": 0.8}
        side.stairs(high, edges, fill=True, color="#d4e3f3", **look)
        side.stairs(low, edges, fill=True, color="#8fb3d9", **look)
        side.stairs(mean, edges, baseline=None, color="#08306b", **look)
        along, across = (side.xaxis, side.yaxis) if axis else (side.yaxis, side.xaxis)
        along.set_visible(False)
        across.set_ticks([top], [f"{100 * top:.2g}%" if top < 0.995 else "100%"], size=7)
        if size == 1 and (empty := np.count_nonzero(shares == 0)):
            across.set_label_text(f"{empty:,}\nempty", size=7, rotation=0, va="center" if axis else "top")
        across.set_tick_params(length=2, color="0.6")
        side.spines[:].set_visible(False)
        side.grid(False)
