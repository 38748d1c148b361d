"""A model's sparse layers side by side."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from ..nn import Conv, Linear
from . import common
from ._spy import spy
from .scales import Style

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANEL = 3.0  # inches


def layers(
    model: torch.nn.Module,
    *,
    cmap: Any = None,
    norm: Any = None,
    vmin: float | None = None,
    vmax: float | None = None,
    colorbar: bool | None = None,
) -> Figure:
    """Draw each `sm.nn.Linear` of a model as `spy` does, under its name and density, and return the Figure.

    An `sm.nn.Conv` has a matrix for each entry, and is drawn by its pattern.

    Args:
        model: a module with sparse layers at any depth, or one such layer.
        cmap: as in `spy`.
        norm: as in `spy`.
        vmin: as in `spy`. Without limits each layer has a scale of its own.
        vmax: as in `spy`.
        colorbar: as in `spy`.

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
    Style.checked(cmap, norm, vmin, vmax, colorbar)
    for layer in found.values():
        common.subject(layer.pattern if isinstance(layer, Conv) else layer, "layers")

    n_cols = len(found) if len(found) <= 3 else math.ceil(math.sqrt(len(found)))
    n_rows = math.ceil(len(found) / n_cols)
    size = (n_cols * (_PANEL + 1.1), n_rows * (_PANEL + 0.5))
    figure = pyplot.figure(figsize=size, layout="constrained")
    for number, (name, layer) in enumerate(found.items(), 1):
        ax = figure.add_subplot(n_rows, n_cols, number)
        if isinstance(layer, Conv):
            spy(layer.pattern, ax=ax)
        else:
            spy(layer, cmap=cmap, norm=norm, vmin=vmin, vmax=vmax, colorbar=colorbar, ax=ax)
        ax.set_aspect("auto")  # panels of one size; the title has the shape
        rows, cols = layer.pattern.shape
        facts = f"{rows:,} × {cols:,}, density {100 * layer.pattern.nnz / max(rows * cols, 1):.3g}%"
        if isinstance(layer, Conv):
            facts += f"\n{layer.in_channels:,} → {layer.out_channels:,} channels"
        title = common.label_text(name or type(layer).__name__, 48)
        ax.set_title(f"{title}\n{facts}", size=9, **common.LITERAL)
    return figure
