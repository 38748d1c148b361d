"""The graph of each point's nearest neighbours."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array, group_starts, sort_order, to_tensor
from ..._util.checks import as_array, as_flag, as_int, as_integers, is_scalar
from ..._util.modes import outside_graphs
from ..._util.torch_private import depends_on_traced_input, has_storage, plain_tensors
from ...kernels.scatter import widest
from ...pattern import Pattern
from ...pattern.structure import Structure
from ...pattern.terms import Compressed
from ...pattern.terms.resident import Resident, stays_on_device
from ..masks import from_entries
from .clouds import Clouds
from .search import all_neighbors

# Coordinates in float64 are scaled to about this power of two, so that squares neither overflow nor vanish.
_MAGNITUDE = 400


@outside_graphs
def neighbors(
    points: Any,
    k: int | None = None,
    *,
    radius: float | None = None,
    batch: Any = None,
    symmetric: bool = False,
    self_loops: bool = False,
) -> Pattern:
    """Each point's nearest other points: row `i` has an entry for each one. θ goes row by row, nearest first.

    The search is exact. Distances are Euclidean and compared in float64, whatever the points' dtype. Of points that
    are equally far, the one with the lower index comes first. Points on a GPU are searched there.

    Args:
        points: `(n, d)` coordinates or features. They get no gradient.
        k: how many neighbours each point takes. A cloud that is too small gives what it has.
        radius: take the points at this distance or less; with `k`, the nearest `k` of those.
        batch: `(n,)` integers in any order. Only points with the same one are joined.
        symmetric: join two points if either chose the other. θ then has one value per pair, sorted by the pair's
            lower and then its higher node.
        self_loops: add each point itself, first and in addition to the `k`.

    Returns:
        A pattern of shape `(n, n)`.

    Raises:
        ValueError: if a point holds NaN or infinity, or neither `k` nor `radius` is given.
        MemoryError: if the graph would not fit.

    Examples:
        >>> points = torch.tensor([[0.0], [1.0], [3.0]])
        >>> sm.neighbors(points, 2).index_map().tolist()
        [[-1, 0, 1], [2, -1, 3], [5, 4, -1]]
        >>> sm.neighbors(points, radius=2, symmetric=True).index_map().tolist()
        [[-1, 0, -1], [0, -1, 1], [-1, 1, -1]]
    """
    if k is None and radius is None:
        raise ValueError("neighbors needs k or radius, but both are None. Pass one of them, or both.")
    symmetric, self_loops = as_flag(symmetric, "symmetric"), as_flag(self_loops, "self_loops")
    reach, points = _as_radius(radius), _as_points(points)
    n = len(points)
    k = n if k is None else as_int(k, "k", minimum=0)
    order, starts = _grouped(batch, n)
    with plain_tensors():
        points, reach = _in_range(points, reach)
        places = None if order is None else to_tensor(order, points.device)
        points = points.contiguous() if places is None else points.index_select(0, places)
        clouds = Clouds(points, starts, min(k, int(np.diff(starts).max(initial=1)) - 1), reach)
        counts, cols = all_neighbors(clouds, places, self_loops)
        if symmetric:
            return _pairs(np.repeat(np.arange(n), counts.numpy(force=True)), cols.numpy(force=True), n)
        terms: Compressed | Resident
        if stays_on_device(cols):
            rows = torch.repeat_interleave(counts, output_size=len(cols))
            terms = Resident.of(rows, cols)[0]
        else:
            terms = Compressed.of((n, n), counts.numpy(), cols.numpy())
    return Pattern._of(Structure((n, n), len(cols), terms, True))


def _as_radius(radius: Any) -> float:
    if radius is None:
        return math.inf
    if not is_scalar(radius) or as_array(radius, "radius").dtype.kind not in "iuf":
        raise TypeError(f"radius must be one real number, but is {radius!r}. Pass a float.")
    if not (reach := float(as_array(radius, "radius"))) >= 0:
        raise ValueError(f"radius must be at least 0, but is {reach}. Pass a distance.")
    return reach


def _as_points(points: Any) -> Tensor:
    """In float32 where that holds them exactly, and else in float64."""
    stays = (
        isinstance(points, Tensor)
        and stays_on_device(points)
        and widest(points.device) == torch.float64
        and points.layout == torch.strided
        and has_storage(points)
        and not depends_on_traced_input(points)
    )
    given: Any = points if stays else as_array(points, "points")
    if given.is_complex() if stays else given.dtype.kind not in "biuf":
        raise TypeError(f"points must hold real numbers, but holds {given.dtype}. Convert it.")
    if given.ndim != 2 or not given.shape[1]:
        raise ValueError(
            f"points must have shape (n, d) with d at least 1, but has {tuple(given.shape)}. For points on a line "
            "pass points[:, None]; for several clouds concatenate them, and pass batch=."
        )
    if not stays:  # torch takes neither the other byte order, which FITS files have, nor long doubles
        given = given.astype(f"{given.dtype.kind}{min(given.itemsize, 8)}", copy=False)
    with plain_tensors():
        points = given.detach() if stays else to_tensor(given)
        if points.is_floating_point():
            return points if points.dtype == torch.float64 else points.float()
        # Large integers, such as times in nanoseconds, are exact in float64 only as differences.
        whole, rounded = points.long(), points.double()
        differences = rounded - rounded[:1]
        return torch.where(differences.abs() < 2**62, (whole - whole[:1]).double(), differences)


def _in_range(points: Tensor, radius: float) -> tuple[Tensor, float]:
    """The points, which must be finite, and the radius, both times a power of two."""
    low, high = torch.stack(points.aminmax()).tolist() if len(points) else (0, 0)
    if not (math.isfinite(low) and math.isfinite(high)):
        point, axis = (~points.isfinite()).nonzero()[0].tolist()
        raise ValueError(
            f"points must be finite, but point {point} has {float(points[point, axis])} as its coordinate {axis}. "
            "Drop that point, or replace the value."
        )
    if points.dtype != torch.float64:
        return points, radius
    factor = 2.0 ** min(_MAGNITUDE - math.frexp(max(-low, high))[1], 1000)
    return points * factor, radius * factor


def _grouped(batch: Any, n: int) -> tuple[Array | None, Array]:
    """The order that puts each cloud's points together, unless they are so already, and where each cloud starts."""
    if batch is None:
        return None, np.array([0, n])
    batch = as_integers(batch, "batch")
    if len(batch) != n:
        raise ValueError(f"batch has {len(batch)} values but there are {n} points. Pass one per point.")
    order = None if (batch[1:] >= batch[:-1]).all() else sort_order(batch)
    return order, np.append(np.flatnonzero(group_starts(batch if order is None else batch[order])), n)


def _pairs(rows: Array, cols: Array, n: int) -> Pattern:
    keys = np.minimum(rows, cols) * n + np.maximum(rows, cols)
    keys.sort()
    lower, higher = np.divmod(keys[group_starts(keys)], max(n, 1))
    return from_entries((n, n), lower, higher, symmetric=True)
