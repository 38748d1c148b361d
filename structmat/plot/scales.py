"""From numbers to colours: the caller's choices, and defaults that are fitted to the numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .._util.arrays import Array
from .._util.checks import as_array, as_flag
from ..pattern import colors as palette
from . import common

if TYPE_CHECKING:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Colormap, Normalize

OFF_SCALE = ("0.65", "0 or less")
_GREYS = ("#b8b8b8", "#1a1a1a")
_LEVELS = 1023
_MOST_FITTED = 1 << 18


@dataclass(frozen=True)
class Style:
    """The colour arguments of a plot. `None` leaves a choice to the data."""

    cmap: Any = None
    norm: Any = None
    vmin: float | None = None
    vmax: float | None = None
    colorbar: bool | None = None

    @staticmethod
    def checked(cmap: Any, norm: Any, vmin: Any, vmax: Any, colorbar: Any) -> Style:
        from matplotlib import colormaps
        from matplotlib.colors import Normalize
        from matplotlib.scale import get_scale_names

        vmin, vmax = _as_limit(vmin, "vmin"), _as_limit(vmax, "vmax")
        names = [name for name in get_scale_names() if not name.startswith("function")]
        if isinstance(norm, Normalize):
            if (vmin, vmax) != (None, None):
                raise ValueError(
                    "vmin and vmax cannot go with a Normalize as norm. Give it the limits itself."
                )
        elif norm is not None and not (isinstance(norm, str) and norm in names):
            raise ValueError(f"norm must be a matplotlib Normalize or one of {names}, but is {norm!r}.")
        if vmin is not None and vmax is not None and vmin >= vmax:
            raise ValueError(f"vmin must be below vmax, but they are {vmin} and {vmax}. Swap or widen them.")
        if norm == "log" and any(limit is not None and limit <= 0 for limit in (vmin, vmax)):
            raise ValueError(
                f"norm='log' needs limits above 0, but vmin is {vmin} and vmax is {vmax}. Use norm='symlog'."
            )
        cmap = None if cmap is None else colormaps.get_cmap(cmap)
        return Style(cmap, norm, vmin, vmax, None if colorbar is None else as_flag(colorbar, "colorbar"))

    @property
    def sets_range(self) -> bool:
        return any(choice is not None for choice in (self.norm, self.vmin, self.vmax))

    @property
    def asks_for_scale(self) -> bool:
        return self.sets_range or self.cmap is not None or bool(self.colorbar)


def _as_limit(value: Any, name: str) -> float | None:
    if value is None:
        return None
    number = as_array(value, name)
    if number.ndim or number.dtype.kind not in "iuf" or not np.isfinite(number):
        raise ValueError(f"{name} must be a finite number, but is {value!r}. Pass one, or None.")
    return float(number)


@dataclass(frozen=True)
class Scale:
    """A colour map and a norm, with the least and the greatest of the numbers that they were made for."""

    cmap: Colormap
    norm: Normalize
    span: tuple[float, float]
    style: Style
    #: Whether the values are complex, and their phase is shown as a hue. The norm is for their magnitudes.
    has_phase: bool = False

    def marks(self, values: Array) -> dict[common.Key, Array]:
        """Where the values have no place on the scale, for each reason that occurs."""
        values = common.real_values(values)[0]
        finite = np.isfinite(values)
        masks = {common.NOT_FINITE: ~finite, OFF_SCALE: finite & np.ma.getmaskarray(self.norm(values))}
        return {key: mask for key, mask in masks.items() if mask.any()}

    def colors(self, values: Array) -> tuple[Array, list[common.Key]]:
        """RGBA for each value, and the keys that a legend needs."""
        from matplotlib.colors import to_rgba

        shares, marks = self.norm(common.real_values(values)[0]), self.marks(values)
        colors = self.cmap(shares).reshape(*values.shape, 4)
        if self.has_phase:
            colors[..., :3] = palette.of_complex(
                np.nan_to_num(values), np.nan_to_num(np.ma.filled(shares, 0))
            )
        for (color, _), mask in marks.items():
            colors[mask] = to_rgba(color)
        return colors, list(marks)

    def overlay(self, image: Array, marks: dict[common.Key, Array]) -> Array:
        """RGBA to lay over a masked image: its phases, and the marks. A mark's mask may be finer than the image."""
        from matplotlib.colors import to_rgba

        zoom = max((len(mask) // len(image) for mask in marks.values()), default=1)
        colors = np.zeros((zoom * image.shape[0], zoom * image.shape[1], 4), np.float32)
        if self.has_phase:
            colors[:] = self.colors(np.ma.filled(image, 1))[0] * ~np.ma.getmaskarray(image)[..., None]
        for (color, _), mask in marks.items():
            colors[np.kron(mask, np.ones((len(colors) // len(mask),) * 2, bool))] = to_rgba(color)
        return colors

    def add_bar(self, axes: Any, label: str, of: ScalarMappable | None = None, **options: Any) -> None:
        """A colour bar beside the axes, pointed at each end where values lie beyond it, and one for the phase."""
        from matplotlib.cm import ScalarMappable
        from matplotlib.colors import ListedColormap, Normalize

        if self.style.colorbar is False:
            return
        below, above = self.span[0] < self.norm.vmin, self.span[1] > self.norm.vmax  # type: ignore[operator]
        extend = ("neither", "min", "max", "both")[int(below) + 2 * int(above)]
        _add_bar(axes, of or ScalarMappable(self.norm, self.cmap), label=label, extend=extend, **options)
        if self.has_phase:
            hues = ListedColormap(palette.ramp(palette.PHASES, np.linspace(0, 1, 256)))
            bar = _add_bar(axes, ScalarMappable(Normalize(-np.pi, np.pi), hues), label="phase", **options)
            bar.set_ticks(np.linspace(-np.pi, np.pi, 5), labels=["−π", "−π/2", "0", "π/2", "π"])


def _add_bar(axes: Any, of: ScalarMappable, **options: Any) -> Any:
    bar = np.ravel(axes)[0].figure.colorbar(
        of, ax=axes, **{"fraction": 0.046, "pad": 0.03, "aspect": 28, **options}
    )
    bar.ax.tick_params(labelsize=8, length=2)
    bar.ax.tick_params(which="minor", labelsize=8, length=0)
    bar.ax.yaxis.label.set_size(9)
    bar.ax.yaxis.get_offset_text().set_size(8)
    bar.outline.set_visible(False)
    return bar


def fitted(values: Array, style: Style, *, grey: bool = False, from_zero: bool = True) -> Scale:
    """The scale for weights: about zero if signed, logarithmic if they are spread so, and without outliers.

    Args:
        values: numbers, of which NaN and infinity are ignored. Complex ones are scaled by their magnitudes.
        style: what the caller has fixed.
        grey: use shades of grey if there is only one sign.
        from_zero: start a linear scale of positive numbers at zero, and not at the least.
    """
    has_phase = values.dtype.kind == "c" and style.cmap is None
    finite = common.real_values(values[np.isfinite(values)])[0].astype(np.float64)
    span = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
    sizes = np.abs(sample(finite[finite != 0], _MOST_FITTED))
    sizes = np.sort(sizes) if len(sizes) else np.ones(1)
    signed = span[0] < 0 and (style.vmin is None or style.vmin < 0)
    kind = style.norm
    if kind is None:
        kind = "log" if not style.sets_range and _is_wide(sizes, signed) else "linear"
    if kind == "log" and signed:
        kind = "symlog"
    least, top = _log_limits(sizes)
    if kind != "symlog" and not _is_log(kind):
        least, top = 0.0, _linear_top(sizes)
        if not from_zero and 0 < span[0] < 0.999 * top:  # not if they differ only by rounding
            least = span[0]
    if signed and style.vmax is not None and style.vmax > 0:  # one limit moves both, so zero stays central
        top = style.vmax
    elif signed and style.vmin is not None:
        top = -style.vmin
    low = -top if signed and not _is_log(kind) else 0.0 if kind == "symlog" else least
    high = 0.0 if grey and signed and span[1] <= 0 else top
    norm = make_norm(kind, low, high, style, max(least, top / 1e6))
    return Scale(style.cmap or _default_cmap(norm, grey, has_phase), norm, span, style, has_phase)


def sample(values: Array, count: int) -> Array:
    """At most `count` of them, the same on every call. A stride could keep step with a stencil."""
    return (
        values if len(values) <= count else values[np.random.default_rng(0).integers(len(values), size=count)]
    )


def make_norm(kind: Any, low: float, high: float, style: Style, threshold: float = 1) -> Normalize:
    """A norm of that kind from `low` to `high`, unless the style or the norm has limits of its own."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize, SymLogNorm

    if style.vmin is not None:
        low, high = style.vmin, high if high > style.vmin else style.vmin + (abs(style.vmin) or 1)
    if style.vmax is not None:
        low, high = low if low < style.vmax else style.vmax - (abs(style.vmax) or 2) / 2, style.vmax
    if kind == "symlog":  # a power of ten, so that no tick crowds the one at zero
        return SymLogNorm(10.0 ** math.floor(math.log10(threshold)), vmin=low, vmax=high)
    norm: Any = Normalize() if kind == "linear" else ScalarMappable(kind).norm
    if kind == "logit":
        low, high = low if 0 < low < 1 else 0.001, high if 0 < high < 1 else 0.999
    norm.autoscale_None(np.array([low, high]))
    return norm


def _is_log(kind: Any) -> bool:
    from matplotlib.colors import LogNorm

    return kind == "log" or isinstance(kind, LogNorm)


def _quantile(sizes: Array, share: float) -> float:
    """Of sorted numbers, rounded to the one nearer the middle."""
    place = share * (len(sizes) - 1)
    return float(sizes[math.floor(place) if share > 0.5 else math.ceil(place)])


def _linear_top(sizes: Array) -> float:
    """The greatest size, unless a few stand far above the rest."""
    usual = sizes if len(sizes) < 8 else sizes[sizes / 5 <= _quantile(sizes, 0.9)]
    top = float(usual[math.ceil(0.98 * (len(usual) - 1))])
    return float(sizes[-1]) if sizes[-1] / 1.5 <= top else top


def _is_wide(sizes: Array, signed: bool) -> bool:
    """Whether more sizes are tiny than in any bell-shaped or even spread, which also comes close to zero."""
    top = _linear_top(sizes)
    many_small = np.mean(sizes < top / 50) >= 0.2
    long_tail = not signed and np.sum(sizes < top / 1000) >= max(3, 0.008 * len(sizes))
    return bool(sizes[0] <= sizes[-1] / 500 and (many_small or long_tail))


def _log_limits(sizes: Array) -> tuple[float, float]:
    """The least and the greatest size, unless a few lie decades from the rest."""
    low, top = float(sizes[0]), float(sizes[-1])
    if len(sizes) >= 20:
        usual_low = max(_quantile(sizes, 0.005), _quantile(sizes, 0.1) / 1e4)
        usual_top = min(_quantile(sizes, 0.995), _quantile(sizes, 0.9) * 1e4)
        low, top = low if low >= usual_low / 10 else usual_low, top if top / 10 <= usual_top else usual_top
    return min(low, top / 10), top


def _default_cmap(norm: Any, grey: bool, has_phase: bool) -> Colormap:
    """Blue and red on the two sides of zero, wherever the norm puts it; or one ramp, darker away from zero."""
    from matplotlib.colors import ListedColormap

    def ramp(colors: Any, count: int = 256) -> Array:
        return palette.ramp(colors, np.linspace(0, 1, count))

    if has_phase:
        return ListedColormap(palette.faded(ramp([palette.MAGNITUDE]), np.linspace(0, 1, 256)))
    if norm.vmin >= 0:
        return ListedColormap(ramp(_GREYS if grey else palette.ONE_SIGN))
    if norm.vmax <= 0:
        return ListedColormap(ramp(_GREYS if grey else palette.NEGATIVE)[::-1])
    zero = norm(0.0)
    levels, zero = (norm.Ncmap, int(zero)) if hasattr(norm, "Ncmap") else (_LEVELS, int(zero * _LEVELS))
    parts = (
        ramp(palette.NEGATIVE, zero)[::-1],
        ramp([palette.ZERO], 1),
        ramp(palette.POSITIVE, levels - zero - 1),
    )
    return ListedColormap(np.vstack(parts))
