"""What the plots share: their subject, their axes, their text and the colours of parameters."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._util.arrays import Array
from ..nn import Linear
from ..operator import Operator
from ..operator.conversions import require_one_matrix
from ..pattern import Pattern
from ..pattern import colors as palette
from ..pattern.terms import CONSTANT, Listed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: A colour and what it means.
Key = tuple[Any, str]

#: Stands for a parameter number where an entry has more than one.
SEVERAL = CONSTANT - 1
GREYS = {CONSTANT: ("0.8", "constant"), SEVERAL: ("0.35", "several parameters")}
MINUS = ("#00000090", "negative coefficient")
NOT_FINITE = (palette.NOT_FINITE, "NaN or infinite")
#: Text properties under which a label is never read as a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_LONGEST_LABEL = 24
# Control characters, and the other code points that XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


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
    if ax.name == "3d":
        raise TypeError(
            "ax must be a flat Axes, but is a 3-D one. Leave out projection=; graph projects 3-D positions."
        )
    return ax


def size_in_points(ax: Axes) -> tuple[float, float]:
    """The height and the width that the axes may take."""
    box = ax.get_position(original=True).transformed(ax.figure.transSubfigure)
    return box.height * 72 / ax.figure.dpi, box.width * 72 / ax.figure.dpi


def label_text(label: Hashable, longest: int = _LONGEST_LABEL) -> str:
    """One short line, in which a control character is spelt as its escape."""
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], " ".join(str(label).split()))
    return (
        text if len(text) <= longest else text[: longest - longest // 3 - 1] + "…" + text[-(longest // 3) :]
    )


def real_values(values: Array) -> tuple[Array, str]:
    """Complex values become magnitudes. The second result names what is shown."""
    return (np.abs(values), "magnitude") if values.dtype.kind == "c" else (values, "value")


def param_colors(params: Array) -> Array:
    """RGBA for parameter numbers, and grey for the others.

    Hue, saturation and brightness each step by an irrational share of their range. So no colour comes back, and
    numbers that are close get colours that are far apart.
    """
    from matplotlib.colors import hsv_to_rgb, to_rgba

    hue = (0.58 + params * (3 - 5**0.5) / 2) % 1
    saturation = 0.28 + 0.45 * ((0.6 + params * 22**0.5) % 1)
    brightness = 1 - 0.3 * ((0.1 + params * 19**0.5) % 1)
    colors = np.ones((*params.shape, 4))
    colors[..., :3] = hsv_to_rgb(np.stack([hue, saturation, brightness], -1))
    for code, (grey, _) in GREYS.items():
        colors[params == code] = to_rgba(grey)
    return colors


def ink_on(color: Array) -> str:
    """The colour of text on this RGBA."""
    return "white" if (1 - color[:3] @ (0.3, 0.59, 0.11)) * color[3] > 0.5 else "black"


def entry_params(starts: Array, params: Array) -> Array:
    """Each entry's parameter, `CONSTANT` or `SEVERAL`, from terms whose entries begin at `starts`."""
    if not len(starts):
        return params
    highest = np.maximum.reduceat(params, starts)
    lowest = np.minimum.reduceat(np.where(params == CONSTANT, params.max(), params), starts)
    return np.where((highest == CONSTANT) | (lowest == highest), highest, SEVERAL)


def entry_coefs(starts: Array, terms: Listed) -> Array:
    """Each entry's sum of coefficients, without its constants."""
    return np.add.reduceat(terms.coefs * (terms.params != CONSTANT), starts)


def add_legend(ax: Axes, keys: Sequence[Key]) -> None:
    """Name colours under the axes, in as many columns as fit."""
    from matplotlib.lines import Line2D

    if not keys:
        return
    handles = [
        Line2D(
            [],
            [],
            color=key[0],
            marker="_" if key == MINUS else "o",
            markersize=6,
            mew=1 + (key == MINUS),
            ls="",
        )
        for key in keys
    ]
    fitting = max(1, int(size_in_points(ax)[1] // (20 + 4.2 * max(len(meaning) for _, meaning in keys))))
    legend = ax.legend(
        handles,
        ["?"] * len(keys),  # matplotlib would drop a label that starts with an underscore
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=-(-len(keys) // -(-len(keys) // fitting)),
        frameon=False,
        fontsize=8,
        handlelength=1,
        handletextpad=0.4,
        columnspacing=1.2,
    )
    for text, (_, meaning) in zip(legend.texts, keys, strict=True):
        text.set(text=meaning, **LITERAL)
