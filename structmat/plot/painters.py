"""What a bin of a matrix shows: its density, a value or a parameter."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._util.arrays import Array
from ..pattern.binning import (
    Bins,
    density,
    entry_blocks,
    entry_values,
    extremes,
    padded_theta,
    row_stride,
    scale_limits,
)
from ..pattern.colors import DENSITY
from ..pattern.structure import Structure
from . import common
from .scales import Scale, Style, fitted, make_norm, sample

if TYPE_CHECKING:
    from matplotlib.image import AxesImage

#: A masked image, and a mask for each kind of entry that is present but not on the scale. A mask may be finer.
Painted = tuple[Array, dict[common.Key, Array]]
_SAMPLED = 1 << 18
# A minus sign fills this part of its cell. With more cells than this on an axis it would be lost, and fills all of it.
_MINUS, _MOST_WITH_MINUS = np.pad(np.ones((2, 4), bool), ((2, 2), (1, 1))), 80


class Painter:
    scale: Scale
    #: The least size of a bin in points, if there are bins. A lone entry's dot must be easy to see.
    least_bin = 1.26

    def paint(self, structure: Structure, bins: Bins) -> Painted:
        """For the whole matrix or a window of it."""
        raise NotImplementedError

    def label(self, bins: Bins) -> str:
        raise NotImplementedError

    def add_bar(self, image: AxesImage, bins: Bins) -> None:
        self.scale.add_bar(image.axes, self.label(bins), image)

    def update_bar(self, image: AxesImage, before: Bins, bins: Bins) -> None:
        """After a change of bins. A label that the user has set stays."""
        if image.colorbar is not None and image.colorbar.ax.get_ylabel() == self.label(before):
            image.colorbar.ax.yaxis.label.set_text(self.label(bins))


class DensityPainter(Painter):
    """The share of a bin's places that hold entries. Unless it is fixed, the scale follows the view."""

    def __init__(self, style: Style) -> None:
        self.style = style

    def paint(self, structure: Structure, bins: Bins) -> Painted:
        from matplotlib.colors import LinearSegmentedColormap

        shares = density(structure, bins)
        limits, image = scale_limits(shares), np.ma.masked_equal(shares, 0)
        if not hasattr(self, "scale"):
            blues = LinearSegmentedColormap.from_list("density", DENSITY)
            reaches_zero = any(end is not None and end <= 0 for end in (self.style.vmin, self.style.vmax))
            kind = self.style.norm or ("linear" if reaches_zero else "log")
            span = (image.min(), image.max()) if image.count() else limits
            self.scale = Scale(
                self.style.cmap or blues, make_norm(kind, *limits, self.style, limits[0]), span, self.style
            )
        elif not self.style.sets_range and (self.scale.norm.vmin, self.scale.norm.vmax) == self.limits:
            self.scale.norm.autoscale(np.array(limits))
        self.limits: tuple[float, float] = limits
        return image, {}

    def label(self, bins: Bins) -> str:
        return f"density in bins of {bins.size[0]:,} × {bins.size[1]:,}"

    def add_bar(self, image: AxesImage, bins: Bins) -> None:
        if bins.area > 1 or self.style.colorbar:
            self.scale.add_bar(image.axes, self.label(bins), image, format=_percent)
            self._place_ticks(image)

    def update_bar(self, image: AxesImage, before: Bins, bins: Bins) -> None:
        super().update_bar(image, before, bins)
        self._place_ticks(image)

    def _place_ticks(self, image: Any) -> None:
        from matplotlib.ticker import LogLocator

        if image.colorbar is not None and image.colorbar.ax.get_yscale() == "log":
            steps = (1, 2, 5) if image.norm.vmax < 100 * image.norm.vmin else (1,)
            image.colorbar.locator = LogLocator(subs=steps, numticks=12)
            image.colorbar.minorticks_off()


class CoarseDensityPainter(DensityPainter):
    """Bins so large that a pruned layer's noise averages out."""

    least_bin = 5.0


def _percent(share: float, _: Any) -> str:
    return f"{100 * share:.3g}%"


class ValuePainter(Painter):
    """A bin's value furthest from zero. The scale is the same in any view."""

    def __init__(self, structure: Structure, theta: Tensor, bins: Bins, style: Style) -> None:
        self.theta = padded_theta(theta)
        share = min(1, _SAMPLED * row_stride(structure, bins) / max(structure.n_terms, 1))
        some, ends, self.broken = [], self.theta[:0], False
        for _, values in entry_values(structure, self.theta, bins):
            finite = np.isfinite(values)
            values, self.broken = values[finite], self.broken or not finite.all()
            some.append(sample(values, int(np.ceil(share * len(values)))))
            if share < 1 and len(values):
                sizes = common.real_values(values)[0]
                ends = np.append(ends, values[[sizes.argmin(), sizes.argmax()]])
        ends = ends[np.argsort(common.real_values(ends)[0])]
        self.scale = fitted(np.concatenate([*some, ends[:1], ends[-1:]]), style)

    def paint(self, structure: Structure, bins: Bins) -> Painted:
        values, lowest = extremes(structure, self.theta, bins)
        values, empty = np.ma.filled(values, 1), np.ma.getmaskarray(values)
        # A zero that a larger value hides now needs its key for when the view narrows.
        marks = dict.fromkeys(self.scale.marks(np.ma.compressed(lowest)), np.zeros_like(empty))
        marks |= {
            key: mask & ~empty for key, mask in self.scale.marks(values).items() if (mask & ~empty).any()
        }
        return np.ma.masked_where(empty | ~np.isfinite(values), values), marks

    def label(self, bins: Bins) -> str:
        what = common.real_values(self.theta[:0])[1]
        if bins.area == 1:
            return what
        return f"{what} furthest from 0 in bins of {bins.size[0]:,} × {bins.size[1]:,}"


class ParamPainter(Painter):
    """A bin's highest parameter, in a colour of its own. If a scale is asked for, the colours run along θ."""

    def __init__(self, n_params: int, style: Style, marks_signs: bool) -> None:
        from matplotlib import colormaps

        self.distinct, self.marks_signs, last = not style.asks_for_scale, marks_signs, max(n_params - 1, 1)
        low = 1 if style.norm == "log" else 0
        norm = make_norm(style.norm or "linear", low, max(last, low + 1), style)
        style = replace(style, colorbar=False) if self.distinct else style
        self.scale = Scale(style.cmap or colormaps["viridis"], norm, (0, last), style)

    def paint(self, structure: Structure, bins: Bins) -> Painted:
        absent, seen = common.SEVERAL - 1, set()
        signed = np.full(bins.counts, 2 * absent)  # twice the parameter, plus 1 with a positive coefficient
        for terms, starts in entry_blocks(structure, row_stride(structure, bins)):
            found = common.entry_params(starts, terms.params)
            plus = (found < 0) | (common.entry_coefs(starts, terms) >= 0)
            np.maximum.at(signed.ravel(), bins.of(terms.rows[starts], terms.cols[starts]), 2 * found + plus)
            seen |= {key for code, key in common.GREYS.items() if code in found}
            seen |= set() if plus.all() or not self.marks_signs else {common.MINUS}
        params = signed >> 1
        marks = {key: params == code for code, key in common.GREYS.items() if key in seen}
        if common.MINUS in seen:
            minus = (params >= 0) & (signed & 1 == 0)
            marks[common.MINUS] = np.kron(minus, _MINUS) if max(bins.counts) <= _MOST_WITH_MINUS else minus
        if self.distinct:
            return common.param_colors(params) * (params != absent)[..., None], marks
        marks |= self.scale.marks(np.where(params < 0, 1, params))
        return np.ma.masked_less(params, 0), marks

    def label(self, bins: Bins) -> str:
        return "parameter" if bins.area == 1 else "highest parameter in each bin"

    def add_bar(self, image: AxesImage, bins: Bins) -> None:
        from matplotlib.ticker import MaxNLocator

        ticks = MaxNLocator(5, integer=True) if self.scale.style.norm is None else None
        self.scale.add_bar(image.axes, self.label(bins), image, ticks=ticks)
