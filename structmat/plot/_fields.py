"""A grid's weights as images."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .._util.checks import as_integers, is_scalar
from ..operator import Operator
from ..operator.conversions import require_one_matrix
from ..pattern import Pattern
from . import _common as common

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 128


def fields(grid: Pattern, theta: Tensor, *, at: int | Sequence[int] | None = None) -> Figure:
    """Draw one image of weights for each of a grid's offsets, on one colour scale, and return the Figure.

    Pixel `p` of image `k` is `W[p, p + offsets[k]]`, and is blank where `p` lacks that neighbour.

    Args:
        grid: a pattern from `sm.grid`.
        theta: its parameters, `(n_params,)`.
        at: for a grid of more than two axes, the slice to draw, as an index on each axis but the last two;
            by default the middle one.

    Examples:
        >>> figure = sm.plot.fields(sm.grid((4, 4)), torch.rand(24))
        >>> figure.axes[0].get_title()
        'offset (0, 1)'
    """
    common.require_matplotlib()
    from matplotlib import pyplot
    from matplotlib.colors import to_rgba
    from matplotlib.ticker import MaxNLocator

    if not isinstance(grid, Pattern):
        raise TypeError(
            f"grid must be a Pattern, but is a {type(grid).__name__}. Pass a pattern and its θ, as in "
            "fields(W.pattern, W.theta)."
        )
    try:
        geometry = grid._grid("fields", fields=True)
    except AttributeError as error:
        raise ValueError(str(error)) from None
    require_one_matrix(Operator(grid, theta).theta, "fields")
    count = len(geometry.offsets)
    if not 0 < count <= _MOST_PANELS or 0 in geometry.shape:
        raise ValueError(
            f"fields draws 1 to {_MOST_PANELS} images with pixels in them, but this grid has {count} offsets "
            f"and the shape {geometry.shape}. Use grid.to_fields(theta) for the values."
        )
    index = _slice(at, geometry.shape[:-2])
    wide = theta.detach().to("cpu", torch.promote_types(theta.dtype, torch.float32))
    images, label = common.real_values(np.stack([f[index].numpy(force=True) for f in grid.to_fields(wide)]))
    present = np.stack([geometry.has_neighbour(k)[index] for k in range(count)])
    scale = common.value_scale(images[present])

    line = len(geometry.shape) == 1
    n_cols = 1 if line else count if count <= 4 else math.ceil(math.sqrt(count))
    n_rows = math.ceil(count / n_cols)
    width = 6 if line else min(3, 11 / n_cols)
    height = 0.7 if line else width * float(np.clip(images.shape[1] / images.shape[2], 0.3, 2))
    figure, panels = pyplot.subplots(
        n_rows,
        n_cols,
        figsize=(n_cols * width + 1.2, n_rows * (height + 0.3) + 0.4),
        squeeze=False,
        layout="compressed",
    )
    for ax in panels.flat[count:]:
        ax.remove()
    for k, ax in enumerate(panels.flat[:count]):
        image, inside = np.atleast_2d(images[k], present[k])
        aspect = "auto" if line else "equal"
        shown = np.ma.masked_where(~inside | ~np.isfinite(image), image)
        ax.imshow(shown, cmap=scale.cmap, norm=scale.norm, origin="upper", aspect=aspect)
        if (broken := inside & ~np.isfinite(image)).any():
            ax.imshow(
                broken[..., None] * np.array(to_rgba(common.NOT_FINITE[0])), origin="upper", aspect=aspect
            )
            ax.set_xlabel(f"magenta: {common.NOT_FINITE[1]}", size=8)
        ax.set_title(f"offset {geometry.offsets[k][0] if line else geometry.offsets[k]}", size=10)
        ax.grid(False)
        ax.tick_params(labelsize=8, length=2, labelleft=k % n_cols == 0, labelbottom=k + n_cols >= count)
        ax.spines[:].set_color("0.6")
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        if line:
            ax.set_yticks([])
    figure.colorbar(scale, ax=list(panels.flat[:count]), label=label, aspect=8 if line else 20)
    if index:
        figure.suptitle(f"slice [{', '.join(map(str, index))}, :, :]")
    return figure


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
