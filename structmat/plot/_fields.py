"""A grid's weights as images."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array
from .._util.checks import as_integers, is_scalar
from ..nn import Linear
from ..operator import Operator
from ..pattern import Pattern
from ..pattern.geometry import Offset
from . import common
from .scales import Scale, Style, fitted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS = 128


def fields(
    grid: Pattern | Operator | Linear,
    theta: Tensor | None = None,
    *,
    at: int | Sequence[int] | None = None,
    axes: Any = None,
    cmap: Any = None,
    norm: Any = None,
    vmin: float | None = None,
    vmax: float | None = None,
    colorbar: bool | None = None,
) -> Figure:
    """Draw one image of weights for each of a grid's offsets, on one colour scale.

    Pixel `p` of image `k` is `W[p, p + offsets[k]]`, and is blank where `p` lacks that neighbour. Eight or more
    neighbours are arranged as a compass, each in its own direction from the middle.

    Args:
        grid: a pattern from `sm.grid`; or an operator or a layer on a grid's nodes, with the offsets of
            `Operator.to_fields`.
        theta: a pattern's parameters, `(n_params,)`.
        at: for a grid of more than two axes, the slice to draw, as an index on each axis but the last two;
            by default the middle one.
        axes: one matplotlib Axes per offset, in their order; by default those of a new figure.
        cmap: as in `spy`.
        norm: as in `spy`.
        vmin: as in `spy`.
        vmax: as in `spy`.
        colorbar: whether to draw the colour bar; by default it is drawn.

    Returns:
        The matplotlib Figure.

    Raises:
        ValueError: if the nodes are no grid's, there are too many offsets, or `at` or `axes` does not fit.
        TypeError: if a pattern comes without θ.

    Examples:
        >>> figure = sm.plot.fields(sm.grid((4, 4)), torch.rand(24))
        >>> figure.axes[0].get_title()
        'offset (0, 1)'
    """
    common.require_matplotlib()
    style = Style.checked(cmap, norm, vmin, vmax, colorbar)
    offsets, index, images, present = _images(grid, theta, at)
    scale, label = fitted(images[present], style, from_zero=False), common.real_values(images)[1]
    line = images.ndim == 2
    panels = _new_axes(offsets, images.shape[1:]) if axes is None else _given_axes(axes, len(offsets))
    for ax, offset, image, inside in zip(panels, offsets, images, present, strict=True):
        _draw(ax, np.atleast_2d(image), np.atleast_2d(inside), scale, line)
        ax.set_title(f"offset {offset[0] if line else offset}", size=9, pad=4)
    scale.add_bar(
        panels, label, panels[0].images[0], aspect=8 if line else 24, shrink=1 if len(panels) < 8 else 0.6
    )
    figure: Any = panels[0].figure.figure  # the root, if they are in a subfigure
    if index and axes is None:
        figure.suptitle(f"slice [{', '.join(map(str, index))}, :, :]")
    return figure


def _images(grid: Any, theta: Any, at: Any) -> tuple[Sequence[Offset], tuple[int, ...], Array, Array]:
    """The offsets, the slice, its images, and where they have entries."""
    bare = isinstance(grid, Pattern)
    if bare and theta is None:
        raise TypeError("fields needs values, but a Pattern has none. Pass its theta too, or an operator.")
    if isinstance(grid, Operator | Linear) and theta is not None:
        raise TypeError(
            f"theta goes with a Pattern, but this {type(grid).__name__} has its own. Leave it out."
        )
    pattern, theta = common.subject(Operator(grid, theta) if bare else grid, "fields")
    try:
        geometry = pattern._grid("fields", fields=bare)
    except AttributeError as error:
        raise ValueError(str(error)) from None
    index = _slice(at, geometry.shape[:-2])
    wide = theta.to("cpu", torch.promote_types(theta.dtype, torch.float32))

    def filled(fill: float) -> tuple[Sequence[Offset], Array]:
        offsets, found = (geometry.offsets, None) if bare else Operator(pattern, wide).to_fields(fill)
        if not 0 < len(offsets) <= _MOST_PANELS or 0 in geometry.shape:
            raise ValueError(
                f"fields draws 1 to {_MOST_PANELS} images with pixels in them, but this grid has {len(offsets)} "
                f"offsets and the shape {geometry.shape}. Use to_fields for the values."
            )
        found = pattern.to_fields(wide, fill) if found is None else found
        return offsets, np.stack([field[index].numpy(force=True) for field in found])

    # Any one fill, even NaN, could also be a weight.
    offsets, images = filled(0)
    return offsets, index, images, (images != 0) | (filled(1)[1] != 1)


def _slice(at: int | Sequence[int] | None, sizes: tuple[int, ...]) -> tuple[int, ...]:
    if at is None:
        return tuple(size // 2 for size in sizes)
    index = as_integers([at] if is_scalar(at) else at, "at").tolist()
    if len(index) != len(sizes) or not all(-n <= i < n for i, n in zip(index, sizes, strict=True)):
        raise ValueError(
            f"at must hold an index for each axis but the last two, of sizes {sizes}, but is {at!r}. Correct "
            "it, or leave it out."
        )
    return tuple(i % n for i, n in zip(index, sizes, strict=True))


def _cells(offsets: Sequence[Offset]) -> Array:
    """Each offset's row and column among the panels."""
    steps, count = np.array(offsets), len(offsets)
    if steps.shape[1] > 1 and count >= 8:
        cells = np.stack([np.unique(step, return_inverse=True)[1] for step in steps.T[-2:]], 1)
        if (
            len(np.unique(cells, axis=0)) == count >= (cells.max(0) + 1).prod() / 2
            and cells.max(0).min() >= 2
        ):
            return cells
    n_cols = 1 if steps.shape[1] == 1 else count if count <= 5 else math.ceil(math.sqrt(count))
    return np.stack(np.divmod(np.arange(count), n_cols), 1)


def _new_axes(offsets: Sequence[Offset], shape: tuple[int, ...]) -> list[Axes]:
    """Panels that zoom together, with tick labels only where no other panel is in the way."""
    from matplotlib import pyplot

    cells = _cells(offsets)
    n_rows, n_cols = cells.max(0) + 1
    width = 6 if len(shape) == 1 else min(3.6, 11 / n_cols, 8 / n_rows)
    height = 0.7 if len(shape) == 1 else width * float(np.clip(shape[0] / shape[1], 0.3, 2))
    figure = pyplot.figure(
        figsize=(n_cols * width + 1.2, n_rows * (height + 0.25) + 0.3), layout="compressed"
    )
    spec = figure.add_gridspec(n_rows, n_cols)
    panels: list[Axes] = []
    for row, col in cells:
        first = panels[0] if panels else None
        panels.append(figure.add_subplot(spec[row, col], sharex=first, sharey=first))
        panels[-1].tick_params(
            labelleft=col == cells[cells[:, 0] == row, 1].min(),
            labelbottom=row == cells[cells[:, 1] == col, 0].max(),
        )
    return panels


def _given_axes(axes: Any, count: int) -> list[Axes]:
    from matplotlib.axes import Axes

    panels = np.ravel(np.array([axes] if is_scalar(axes) else list(axes), dtype=object)).tolist()
    for ax in panels:
        if not isinstance(ax, Axes):
            raise TypeError(
                f"axes must hold matplotlib Axes, but holds a {type(ax).__name__}. Use plt.subplots."
            )
    if len(panels) != count or len(set(panels)) != count:
        raise ValueError(
            f"axes must hold one Axes for each of {count} offsets, but holds {len(panels)}, of which "
            f"{len(set(panels))} differ. Use plt.subplots(1, {count})."
        )
    return panels


def _draw(ax: Axes, image: Array, inside: Array, scale: Scale, line: bool) -> None:
    from matplotlib.ticker import MaxNLocator

    # Smoothing would blend weights into colours that are not on the bar.
    exact: dict[str, Any] = {
        "origin": "upper",
        "aspect": "auto" if line else "equal",
        "interpolation": "nearest",
    }
    marks = {key: mask & inside for key, mask in scale.marks(image).items() if (mask & inside).any()}
    image = np.ma.masked_where(~inside | ~np.isfinite(image), image)
    ax.imshow(common.real_values(image)[0], scale.cmap, scale.norm, **exact)
    if marks or scale.has_phase:
        ax.imshow(scale.overlay(image, marks), **exact)
    if marks:
        names = (f"{'magenta' if key == common.NOT_FINITE else 'grey'}: {key[1]}" for key in marks)
        ax.set_xlabel(", ".join(names), size=8)
    ax.grid(False)
    ax.tick_params(labelsize=8, length=2, color="0.6")
    ax.spines[:].set_color("0.6")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    if line:
        ax.set_yticks([])
