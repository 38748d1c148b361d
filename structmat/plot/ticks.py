"""What stands along a matrix's axes: node numbers, node names or groups."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._util.arrays import offsets_of
from .._util.checks import Labels
from . import common
from .classes import Classes

_LINE = 7  # the least distance between two names, in points


def mark(axis: Any, count: int, labels: Labels | None, classes: Classes | None, points: float) -> None:
    """Put ticks on an axis that is about `points` long."""
    from matplotlib.ticker import MaxNLocator

    axis.set_tick_params(labelsize=8, length=2, color="0.6")
    if not count:
        axis.set_ticks([])
    elif labels is None and classes is None:
        most = int(np.clip(points // (8 + 6 * min(len(str(count - 1)), 5)), 1, 10))
        axis.set_major_locator(MaxNLocator(most, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        if count > 10**5:
            axis.set_major_formatter(_short)
    else:
        if classes is not None:
            rule = axis.axes.axvline if axis.axis_name == "x" else axis.axes.axhline
            edges = np.cumsum(np.bincount(classes.numbers))[:-1]
            for edge in edges if len(edges) < points / 2 else []:
                rule(edge - 0.5, color="0.25", linewidth=0.6 if len(edges) < 30 else 0.25)
        names = _Names(axis, count, labels, classes, points)
        names(axis.axes)
        axis.axes.callbacks.connect(f"{axis.axis_name}lim_changed", names)


def _short(place: float, _: Any) -> str:
    """Such as 200k, unless that would round it."""
    from matplotlib.ticker import EngFormatter

    return EngFormatter(sep="")(place) if float(f"{place:.4g}") == place else f"{place:,.0f}"


class _Names:
    """Chooses the names for the part in view, each time that it changes, until the user sets other ticks."""

    def __init__(
        self, axis: Any, count: int, labels: Labels | None, classes: Classes | None, points: float
    ) -> None:
        self.axis, self.count, self.labels, self.classes, self.points = axis, count, labels, classes, points
        self.locator = axis.get_major_locator()

    def __call__(self, _: Any) -> None:
        axis = self.axis
        low, high = sorted(axis.get_view_interval())
        view = range(max(math.ceil(low), 0), min(math.floor(high) + 1, self.count))
        if axis.get_major_locator() is not self.locator or not view:
            return
        cell = self.points / (high - low)
        if self.classes is None:
            assert self.labels is not None
            places: Any = view[:: math.ceil(_LINE / cell)]
            names, room = [common.label_text(self.labels[place]) for place in places], cell * places.step
        else:
            places, names, room = self._groups(self.classes, view, cell)
        size = float(np.clip(0.8 * room, 6, 9)) if self.classes is None else 8
        upright = axis.axis_name == "x" and 0.65 * size * max(map(len, names)) > room
        turn: dict[str, Any] = {"rotation": 90 * upright}
        if axis.axis_name == "x":  # slanted names take less height, but need more room between them
            slant = upright and room >= 13 and self.classes is not None
            turn["ha"], turn["rotation_mode"] = ("left", "anchor") if slant else ("center", "default")
            turn["rotation"] = 40 if slant else turn["rotation"]
        axis.set_ticks(places, names, size=size, **turn, **common.LITERAL)
        self.locator = axis.get_major_locator()
        if self.classes is not None:
            axis.set_tick_params(length=0)
            self._name_members(view if self.labels is not None and cell >= _LINE else range(0))

    def _groups(self, classes: Classes, view: range, cell: float) -> tuple[list[float], list[str], float]:
        """The middles and names of the groups, and their least distance. Of crowded names the largest stay."""
        edges = np.clip(offsets_of(np.bincount(classes.numbers)), view.start, view.stop)
        sizes, middles = np.diff(edges), (edges[:-1] + edges[1:] - 1) / 2
        kept: list[int] = []
        for group in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]:
            if (np.abs(middles[kept] - middles[group]) * cell >= _LINE + 1).all():
                kept.append(group)
        kept.sort()
        room = np.diff(middles[kept]).min(initial=len(view)) * cell
        return middles[kept].tolist(), [classes.names[group] for group in kept], room

    def _name_members(self, places: range) -> None:
        """Node names go on the side opposite to the groups' names."""
        axis, across = self.axis, self.axis.axis_name == "x"
        axis.remove_overlapping_locs = False
        sides = (
            {"labeltop": False, "labelbottom": True} if across else {"labelleft": False, "labelright": True}
        )
        axis.set_tick_params(which="minor", length=0, **sides)
        names = [common.label_text(self.labels[place]) for place in places] if self.labels else []
        axis.set_ticks(places, names, minor=True, size=6.5, rotation=90 * across, **common.LITERAL)
