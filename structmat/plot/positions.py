"""Positions that the caller gives, in two or three dimensions, and edges that bend around the nodes in their way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.checks import Labels, as_array

# Points in space are seen with z up, from these angles, at which the nodes of a lattice do not hide each other.
_AZIMUTH, _ELEVATION = np.radians([-78, 21])
# In the order of trying. The first mostly clears a row of nodes, and arcs of one bend then nest without touching.
_BENDS = (0, 0.3, -0.3, 0.15, -0.15, 0.5, -0.5)
_MOST_PAIRS = 1 << 20  # of an edge and a node near it


def given_positions(pos: Any, names: Labels) -> Array:
    """`(nodes, 3)`: across, up, and towards the viewer."""
    if isinstance(pos, Mapping):
        for name in names:
            if name not in pos:
                raise ValueError(f"pos must place every node, but has no {name!r}. Add its (x, y).")
        pos = [pos[name] for name in names] if names else np.zeros((0, 2))
    points = as_array(pos, "pos")
    fits = points.shape in ((len(names), 2), (len(names), 3))
    if not fits or points.dtype.kind not in "iuf" or not np.isfinite(points).all():
        raise ValueError(
            f"pos must hold a finite (x, y) or (x, y, z) for each of {len(names)} nodes, but is {points.dtype} of "
            f"shape {points.shape}. Pass two or three numbers per node."
        )
    if (points[:, 2:] == points[:1, 2:]).all():
        return np.column_stack([points[:, :2], np.zeros(len(points))])
    across = np.array([-np.sin(_AZIMUTH), np.cos(_AZIMUTH), 0])
    towards = np.array(
        [*np.cos(_ELEVATION) * np.array([np.cos(_AZIMUTH), np.sin(_AZIMUTH)]), np.sin(_ELEVATION)]
    )
    return points @ np.column_stack([across, np.cross(towards, across), towards])


def nearness(depths: Array) -> Array:
    """A factor for the sizes at each node, which makes what is near look large."""
    return 0.4 + 1.1 * (depths - depths.min()) / np.ptp(depths) if depths.any() else np.ones(len(depths))


def bent_around_nodes(points: Array, u: Array, v: Array, bend: Array, clearance: float) -> Array:
    """Each edge's bend, raised to one with which it passes over the fewest nodes. One that is bent keeps its side.

    In a large graph only the nodes nearest to an edge's middle are looked at.
    """
    from scipy.spatial import KDTree

    edges = np.flatnonzero((points[u, :2] != points[v, :2]).any(1))
    if not len(edges):
        return bend
    start, along = points[u[edges]], points[v[edges]] - points[u[edges]]
    count = min(len(points), max(6, _MOST_PAIRS // len(edges)))
    near = points[KDTree(points).query(start + along / 2, count)[1]] - start[:, None]
    length = np.hypot(along[:, :1], along[:, 1:2])
    # Each node's place as a share of the way, and its distance to the side and in depth.
    t = (near[..., 0] * along[:, :1] + near[..., 1] * along[:, 1:2]) / length**2
    aside = (near[..., 0] * along[:, 1:2] - near[..., 1] * along[:, :1]) / length
    between = (np.minimum(t, 1 - t) * length > clearance) & (
        np.abs(near[..., 2] - t * along[:, 2:]) < clearance
    )
    bulge = 2 * t * (1 - t) * length
    tries = bend[edges] + np.where(bend[edges] > 0, np.abs(_BENDS)[:, None], np.array(_BENDS)[:, None])
    hidden = [(between & (np.abs(aside - each[:, None] * bulge) < clearance)).sum(1) for each in tries]
    bend = bend.copy()
    bend[edges] = tries[np.argmin(hidden, 0), np.arange(len(edges))]
    return bend
