"""A graph's nodes: their colours and sizes, and their dots and names."""

from __future__ import annotations

from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._util.arrays import Array
from .._util.checks import Labels, as_array, is_scalar
from . import common
from .classes import classes_of, for_each_node
from .scales import Scale, Style, fitted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED = 100
_MOST_NUMBERED_CLASSES = 20
_MOST_IN_LEGEND = 40


class NodeColors(NamedTuple):
    """RGBA for each node or for all, and what explains it."""

    colors: Array | None = None
    keys: tuple[common.Key, ...] = ()
    scale: Scale | None = None
    label: str = ""
    takes_style: bool = False  # whether the colour arguments were spent on the nodes

    @property
    def varies(self) -> bool:
        return self.colors is not None and len(self.colors) > 1


def node_colors(given: Any, names: Labels, style: Style, edges_vary: bool) -> NodeColors:
    """Classes take the colour map only if the edges have no use for it."""
    from matplotlib.colors import CSS4_COLORS, is_color_like, to_rgba_array

    if given is None or not names:
        return NodeColors()
    if isinstance(given, str) or (
        isinstance(given, tuple | list) and len(given) != len(names) and is_color_like(given)
    ):
        if not is_color_like(given):
            raise ValueError(
                f"node_color must be a colour, but is {given!r}. Pass one such as 'tab:red', or one per node."
            )
        return NodeColors(to_rgba_array(given))
    items = for_each_node(given, names, "node_color")
    if all(isinstance(item, Number) for item in items):
        values = np.array(items)
        many = len(np.unique(values)) > _MOST_NUMBERED_CLASSES
        if values.dtype.kind in "fc" or many or (style.sets_range and not edges_vary):
            scale = fitted(values, style, from_zero=False)
            colors, keys = scale.colors(1.0 * values)
            return NodeColors(
                colors, tuple(keys), scale, f"node {common.real_values(values)[1]}", takes_style=True
            )

    def is_color(item: Any) -> bool:
        """Not "b" or "1", which matplotlib would read as colours, but which are likelier labels."""
        if isinstance(item, str):
            return (item in CSS4_COLORS or item.startswith(("#", "tab:"))) and is_color_like(item)
        return (
            isinstance(item, list | tuple) and all(isinstance(x, float) for x in item) and is_color_like(item)
        )

    if all(map(is_color, items)):
        return NodeColors(to_rgba_array(items))
    classes = classes_of(items, "node_color")
    cmap = None if edges_vary else style.cmap
    palette = _palette(len(classes.names), cmap)
    largest = np.sort(np.argsort(-np.bincount(classes.numbers), kind="stable")[:_MOST_IN_LEGEND])
    keys = [(tuple(palette[k]), classes.names[k]) for k in largest]
    if rest := len(palette) - len(keys):
        keys.append(("none", f"and {rest:,} more"))
    return NodeColors(palette[classes.numbers], tuple(keys), takes_style=cmap is not None)


def _palette(count: int, cmap: Any) -> Array:
    from matplotlib import colormaps

    if cmap is not None:
        return cmap(np.arange(count) if count <= cmap.N <= 20 else np.linspace(0, 1, count))
    # Dark before pale, and without the greys, which are the edges'.
    order = [k for k in (*range(0, 20, 2), *range(1, 20, 2)) if k not in (14, 15)]
    return colormaps["tab20"](order[:count]) if count <= len(order) else common.param_colors(np.arange(count))


def node_areas(given: Any, names: Labels) -> Array | None:
    if given is None:
        return None
    areas = as_array(given if is_scalar(given) else for_each_node(given, names, "node_size"), "node_size")
    if areas.ndim > 1 or areas.dtype.kind not in "iuf" or not (np.isfinite(areas) & (areas >= 0)).all():
        raise ValueError(
            f"node_size must hold finite areas of at least 0, but is {np.array2string(areas, threshold=6)}. Pass "
            "square points, such as 30."
        )
    return np.broadcast_to(areas, len(names))


def _name_size(names: Labels, diameter: float) -> float:
    """The font size with which the names fit inside nodes, or 0."""
    size = min(9, 1.3 * diameter / max([2, *map(len, _texts(names))]))
    return size if _texts(names) and size >= 5.5 else 0


def _texts(names: Labels) -> list[str]:
    return [common.label_text(name) for name in names] if len(names) <= _MOST_NAMED else []


def default_areas(names: Labels, points: float, is_colored: bool, nearness: Array) -> Array:
    """Discs that hold the names, or else dots. `points` is the usual distance between nodes."""
    if _name_size(names, diameter := min(0.55 * points, 20)):
        return np.full(len(names), diameter**2)
    return (
        nearness * (np.clip(0.66 * points, 2.2, 11) if is_colored else np.clip(0.3 * points, 1.5, 7))
    ) ** 2


def draw_nodes(
    ax: Axes, xy: Array, names: Labels, points: float, sides: Array | None, colors: Array | None, areas: Array
) -> None:
    """Short names go inside the nodes, and long ones above them, or outward in a two-column drawing."""
    texts, diameter = _texts(names), float(areas.min(initial=1e4)) ** 0.5
    size = _name_size(names, diameter)
    inside = size > 0
    if inside:
        look: dict[str, Any] = {"facecolors": "white", "edgecolors": "0.3", "linewidths": 0.8}
    else:
        look = {"facecolors": "0.15", "edgecolors": "white", "linewidths": min(0.05 * diameter, 0.6)}
    if colors is not None:
        look["facecolors"] = colors = np.broadcast_to(colors, (len(xy), 4))
    ax.scatter(xy[:, 0], xy[:, 1], s=areas, zorder=3, **look)
    for number, text in enumerate(texts if inside or points >= (16 if sides is None else 6) else []):
        style: dict[str, Any] = {"xytext": (0, 0), "ha": "center", "va": "center_baseline", "size": size}
        if inside and colors is not None:
            style["color"] = common.ink_on(colors[number])
        elif not inside:
            away = 2 + areas[number] ** 0.5 / 2
            style["size"] = min(8, 0.9 * points)
            style["bbox"] = {"boxstyle": "round,pad=0.1", "color": "white", "alpha": 0.75, "linewidth": 0}
            if sides is None:
                style.update(xytext=(0, away), va="bottom")
            else:
                style.update(
                    xytext=(away + 2 if sides[number] else -away - 2, 0),
                    ha="left" if sides[number] else "right",
                )
        ax.annotate(text, xy[number], textcoords="offset points", zorder=4, **style, **common.LITERAL)
