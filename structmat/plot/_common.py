"""What the plots share: their subject, their axes and their colours."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._util.arrays import Array
from ..nn import Linear
from ..operator import Operator
from ..operator.conversions import require_one_matrix
from ..pattern import Pattern
from ..pattern.storage import CONSTANT

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable

#: Stands for a parameter number where an entry has more than one.
SEVERAL = CONSTANT - 1
GREYS = {CONSTANT: ("0.8", "constant"), SEVERAL: ("0.35", "several parameters")}
NOT_FINITE = ("#ff00ff", "NaN or infinite")
#: Text properties under which a label is never read as a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_LONGEST_LABEL = 24


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib, which could not be imported. Install it with: pip install matplotlib"
        ) from error


def subject(obj: Any, what: str) -> tuple[Pattern, Tensor | None]:
    """The pattern, and θ if there is one."""
    require_matplotlib()
    if isinstance(obj, Pattern):
        return obj, None
    if not isinstance(obj, Operator | Linear):
        raise TypeError(
            f"{what} draws a Pattern, an Operator or an sm.nn.Linear, but got a {type(obj).__name__}. Convert "
            "a matrix or a graph with sm.as_operator."
        )
    W = obj.operator() if isinstance(obj, Linear) else obj
    require_one_matrix(W.theta, what)
    return W.pattern, W.theta.detach()


def axes_or_new(ax: Axes | None) -> Axes:
    from matplotlib.axes import Axes

    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(layout="compressed")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, but is a {type(ax).__name__}. Pass one, or None.")
    return ax


def size_in_points(ax: Axes) -> tuple[float, float]:
    """The height and the width that the axes may take."""
    box = ax.get_position(original=True).transformed(ax.figure.transSubfigure)
    return box.height * 72 / ax.figure.dpi, box.width * 72 / ax.figure.dpi


def label_text(label: Hashable) -> str:
    text = " ".join(str(label).split())
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 9] + "…" + text[-8:]


def real_values(values: Array) -> tuple[Array, str]:
    """Complex values become magnitudes. The second result names what is shown."""
    return (np.abs(values), "magnitude") if values.dtype.kind == "c" else (values, "value")


def value_scale(values: Array) -> ScalarMappable:
    """Diverging about zero if any value is negative, and otherwise sequential from zero."""
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import ListedColormap, Normalize

    finite = values[np.isfinite(values)]
    top = float(np.abs(finite).max(initial=0)) or 1.0
    if (finite < 0).any():  # its middle is grey, so a zero differs from no entry
        return ScalarMappable(Normalize(-top, top), "coolwarm")
    # Large values are dark, and the palest yellow is left out, since it is lost on white paper.
    return ScalarMappable(Normalize(0, top), ListedColormap(colormaps["viridis"](np.arange(240)[::-1])))


def param_colors(params: Array) -> Array:
    """RGBA for parameter numbers, with neighbouring numbers far apart in hue, and grey for the others."""
    from matplotlib.colors import hsv_to_rgb, to_rgba

    hue = (0.58 + params * (3 - 5**0.5) / 2) % 1
    saturation, brightness = np.array([[0.58, 0.3, 0.45], [0.95, 1.0, 0.75]])[:, params // 5 % 3]
    colors = np.ones((*params.shape, 4))
    colors[..., :3] = hsv_to_rgb(np.stack([hue, saturation, brightness], -1))
    for code, (grey, _) in GREYS.items():
        colors[params == code] = to_rgba(grey)
    return colors


def entry_params(starts: Array, params: Array) -> Array:
    """Each entry's parameter, `CONSTANT` or `SEVERAL`, from terms whose entries begin at `starts`."""
    if not len(starts):
        return params
    highest = np.maximum.reduceat(params, starts)
    lowest = np.minimum.reduceat(np.where(params == CONSTANT, params.max(), params), starts)
    return np.where((highest == CONSTANT) | (lowest == highest), highest, SEVERAL)


def add_colorbar(ax: Axes, scale: ScalarMappable, label: str, **options: Any) -> None:
    bar: Any = ax.figure.colorbar(scale, ax=ax, label=label, fraction=0.046, pad=0.04, **options)
    bar.ax.tick_params(labelsize=8, length=2)
    bar.ax.yaxis.label.set_size(9)
    bar.outline.set_visible(False)
    bar.minorticks_off()


def add_legend(ax: Axes, items: list[tuple[str, str]]) -> None:
    """Name `(colour, meaning)` pairs under the axes."""
    from matplotlib.patches import Patch

    if items:
        handles = [Patch(color=color, label=meaning) for color, meaning in items]
        ax.legend(
            handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False, fontsize=8
        )
