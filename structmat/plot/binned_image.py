"""An image of a matrix that is binned again for the part in view. Importing this imports matplotlib."""

from __future__ import annotations

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from .._util.arrays import Array
from ..pattern import Pattern
from ..pattern.binning import Bins, is_strip, window
from . import common
from .painters import Painter

_MOST_BINS = 1024
_LEAST_ENTRY = 0.45  # in points, for an entry that is drawn alone


def bins_for(
    shape: tuple[int, int], points: tuple[float, float], dpi: float, square: bool, least_bin: float
) -> Bins:
    """Bins that are at least a pixel wide where `shape` fills `points`, so that none is lost or blended."""
    cells = [max(length, 16) / max(n, 1) for length, n in zip(points, shape, strict=True)]
    cells = [min(cells)] * 2 if square else cells
    pixel = 72 / dpi
    height, width = (
        max(
            1 if cell >= max(pixel, _LEAST_ENTRY) else math.ceil(max(1.75 * pixel, least_bin) / cell),
            -(-n // (4 * _MOST_BINS if cell >= pixel else _MOST_BINS)),
        )
        for cell, n in zip(cells, shape, strict=True)
    )
    return Bins(shape, (max(height, width),) * 2 if square else (height, width))


def first_bins(ax: Axes, shape: tuple[int, int], least_bin: float = Painter.least_bin) -> Bins:
    """For the whole matrix, before the figure's layout is known."""
    return bins_for(shape, common.size_in_points(ax), ax.figure.dpi, not is_strip(shape), least_bin)


class BinnedImage(AxesImage):
    """Each pixel has the colour of one bin. Phases, and what has no place on the scale, are on an image above."""

    def __init__(self, ax: Axes, pattern: Pattern, painter: Painter, bins: Bins) -> None:
        values, marks = painter.paint(pattern._structure, bins)
        exact: dict[str, Any] = {"origin": "upper", "interpolation": "nearest"}
        super().__init__(ax, cmap=painter.scale.cmap, norm=painter.scale.norm, **exact)
        self.pattern, self.painter = pattern, painter
        self.overlay = AxesImage(ax, **exact) if marks or painter.scale.has_phase else None
        self._show((range(pattern.shape[0]), range(pattern.shape[1])), bins, values, marks)
        for image in filter(None, (self, self.overlay)):
            ax.add_image(image).set_clip_path(ax.patch)
        painter.add_bar(self, bins)
        common.add_legend(ax, list(marks))

    def _show(
        self, view: tuple[range, range], bins: Bins, values: Array, marks: dict[common.Key, Array]
    ) -> None:
        self.view, self.bins = view, bins
        (top, bottom), (left, right) = (
            (span.start - 0.5, span.start + count * size - 0.5)
            for span, count, size in zip(view, bins.counts, bins.size, strict=True)
        )
        self.set_data(common.real_values(values)[0])
        self.set_extent((left, right, bottom, top))
        if self.overlay is not None:
            self.overlay.set_data(self.painter.scale.overlay(values, marks))
            self.overlay.set_extent((left, right, bottom, top))

    def make_image(self, renderer: Any, magnification: float = 1.0, unsampled: bool = False) -> Any:
        """Matplotlib calls this on every draw, when the limits, the layout and the resolution are settled."""
        ax: Any = self.axes
        limits = (ax.get_ybound(), ax.get_xbound())
        rows, cols = (
            range(max(math.floor(low + 0.5), 0), min(math.ceil(high + 0.5), n))
            for (low, high), n in zip(limits, self.pattern.shape, strict=True)
        )
        if rows and cols:
            height, width = (
                pixels * 72 / ax.figure.dpi * len(span) / (high - low)
                for pixels, span, (low, high) in zip(ax.bbox.size[::-1], (rows, cols), limits, strict=True)
            )
            dpi = ax.figure.dpi * magnification
            bins = bins_for(
                (len(rows), len(cols)), (height, width), dpi, ax.get_aspect() == 1, self.painter.least_bin
            )
            # Bins of many entries are slow to count, and a tenth more or fewer makes no difference.
            near = all(
                abs(new - old) <= 0.1 * old for new, old in zip(bins.size, self.bins.size, strict=True)
            )
            if (rows, cols) != self.view or not near:
                before = self.bins
                self._show(
                    (rows, cols), bins, *self.painter.paint(window(self.pattern._structure, rows, cols), bins)
                )
                self.painter.update_bar(self, before, bins)
        return super().make_image(renderer, magnification, unsampled)
