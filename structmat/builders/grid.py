"""Pixel adjacency in any number of axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._util.arrays import group_starts
from .._util.checks import as_array, as_flag, as_int, as_integers, as_mask, is_scalar
from .._util.memory import memory_size, require_memory
from .._util.modes import outside_graphs
from ..pattern import Pattern
from ..pattern.geometry import Geometry, Offset
from ..pattern.state import Metadata
from ..pattern.structure import Structure
from ..pattern.terms import Explicit, Runs, concatenate

_NEIGHBOUR_COUNTS = {2: {4: 1, 8: 2}, 3: {6: 1, 18: 2, 26: 3}}


@outside_graphs
def grid(
    shape: int | Sequence[int],
    *,
    connectivity: int = 1,
    radius: int = 1,
    offsets: Any = None,
    symmetric: bool = True,
    self_loops: bool = False,
    periodic: bool | Sequence[bool] = False,
    mask: Any = None,
    share: bool = False,
) -> Pattern:
    """The adjacency of an image's pixels, which are numbered row-major.

    θ runs offset after offset, each row-major over the pixels that have that neighbour.

    Args:
        shape: the image's size on each axis; an integer is a 1-D grid.
        connectivity: how many axes an offset may move along; also 4 or 8 in 2-D and 6, 18 or 26 in 3-D.
        radius: how far an offset may move along each axis.
        offsets: the neighbour offsets, in place of `connectivity` and `radius`.
        symmetric: tie `W[p, q]` to `W[q, p]`, and keep the positive offset of each ± pair.
        self_loops: include the zero offset; it comes first if `offsets` is given without it.
        periodic: wrap around, as circular convolution does; one flag, or one per axis.
        mask: true at the pixels that are nodes.
        share: one parameter per offset.

    Returns:
        A pattern of shape `(nodes, nodes)`, with one node per pixel that is not masked out.

    Raises:
        ValueError: if `connectivity`, `offsets`, `periodic` or `mask` does not fit the number or the sizes of
            the axes.

    Examples:
        >>> sm.grid((4, 4))
        Pattern(shape=(16, 16), nnz=48, n_params=24, grid=(4, 4))
    """
    sizes = tuple(as_int(size, "shape", minimum=0) for size in _each(shape))
    if not sizes:
        raise ValueError("shape must have at least one axis, but is empty. Pass (height, width), say.")
    as_int(math.prod(sizes), "The number of pixels")
    wraps = tuple(as_flag(flag, "periodic") for flag in _each(periodic, len(sizes)))
    if len(wraps) != len(sizes):
        raise ValueError(f"periodic has {len(wraps)} flags for {len(sizes)} axes. Pass one, or one per axis.")
    if mask is not None:
        mask = as_mask(mask, "mask")
        if mask.shape != sizes:
            raise ValueError(
                f"mask has shape {mask.shape} but the grid has {sizes}. Pass one value per pixel."
            )
    symmetric, self_loops = as_flag(symmetric, "symmetric"), as_flag(self_loops, "self_loops")
    if offsets is None:
        stencil = _neighbourhood(len(sizes), connectivity, radius, self_loops)
        stencil = [offset for offset in stencil if not symmetric or offset >= _opposite(offset)]
    elif (connectivity, radius) != (1, 1):
        raise ValueError(
            f"offsets replaces connectivity and radius, but they are {connectivity} and {radius}. Pass one "
            "or the other."
        )
    else:
        stencil = _given_offsets(offsets, len(sizes), symmetric, self_loops)
    geometry = Geometry(sizes, tuple(stencil), wraps, mask, symmetric, as_flag(share, "share"))
    return Pattern._of(_structure(geometry), Metadata(grid=geometry, has_fields=True))


def _each(value: Any, repeat: int = 1) -> tuple[Any, ...]:
    return (value,) * repeat if is_scalar(value) else tuple(value)


def _opposite(offset: Offset) -> Offset:
    return tuple(-step for step in offset)


def _neighbourhood(ndim: int, connectivity: int, radius: int, self_loops: bool) -> list[Offset]:
    aliases = _NEIGHBOUR_COUNTS.get(ndim, {})
    moves = aliases.get(as_int(connectivity, "connectivity"), connectivity)
    if not 1 <= moves <= ndim:
        raise ValueError(
            f"connectivity must be one of {[*range(1, ndim + 1), *aliases]} for {ndim} axes, but is "
            f"{connectivity}. Pass one of those, or offsets=."
        )
    radius = as_int(radius, "radius", minimum=1)
    count = sum(math.comb(ndim, k) * (2 * radius) ** k for k in range(moves + 1))
    require_memory(2000 * count, f"A stencil of {count:,} offsets", "Use a smaller radius.")
    steps = [step for step in range(-radius, radius + 1) if step]
    return sorted(
        offset
        for k in range(0 if self_loops else 1, moves + 1)
        for axes in itertools.combinations(range(ndim), k)
        for offset in itertools.product(*(steps if axis in axes else [0] for axis in range(ndim)))
    )


def _given_offsets(offsets: Any, ndim: int, symmetric: bool, self_loops: bool) -> list[Offset]:
    array = as_array(offsets, "offsets")
    if array.ndim == 1 and (ndim == 1 or not array.size):
        array = array.reshape(-1, ndim)
    if array.ndim != 2 or array.shape[1] != ndim:
        raise ValueError(f"offsets has shape {array.shape}. Pass a list of offsets, each of {ndim} integers.")
    stencil = [tuple(offset) for offset in as_integers(array, "offsets", ndim=2).tolist()]
    if len(set(stencil)) < len(stencil):
        raise ValueError(
            f"offsets must be distinct, but {max(stencil, key=stencil.count)} repeats. Drop one."
        )
    if self_loops and (0,) * ndim not in stencil:
        stencil.insert(0, (0,) * ndim)
    return list(dict.fromkeys(max(o, _opposite(o)) for o in stencil)) if symmetric else stencil


def _structure(grid: Geometry) -> Structure:
    _require_room(grid)
    parts: list[Explicit] = []
    first = 0
    for k, own in enumerate(_masked_runs(grid) if grid.masked else _unmasked_runs(grid)):
        offset = grid.offsets[k]
        for runs in own:
            params = np.full_like(runs.params, k) if grid.share else runs.params + first
            runs = runs.with_params(params)
            parts += [runs, runs.transposed()] if grid.symmetric and any(offset) else [runs]
        first += grid.counts[k]
    # Offsets meet on one entry only where they wrap around.
    distinct = not any(
        wraps and 2 * abs(step) >= size
        for offset in grid.offsets
        for step, size, wraps in zip(offset, grid.shape, grid.periodic, strict=True)
    )
    return Structure((grid.n_nodes, grid.n_nodes), grid.n_params, concatenate(parts), distinct)


def _require_room(grid: Geometry) -> None:
    """For the runs of all offsets together. They are counted only if as many runs as terms would not fit."""
    offsets, what = range(len(grid.offsets)), f"A grid of shape {grid.shape} with these offsets"
    each = 280 if grid.symmetric else 165
    require_memory(120 * grid.n_nodes * grid.masked, what, "Use a smaller grid.")
    if each * sum(grid.counts) > memory_size():
        if grid.masked:
            count = sum(len(runs.length) for (runs,) in _masked_runs(grid))
        else:
            count = sum(n_runs for k in offsets for _, _, n_runs in _regions(grid, k))
        require_memory(each * count, what, "Use a smaller grid or fewer offsets.")


def _masked_runs(grid: Geometry) -> Iterator[list[Runs]]:
    """Each offset's runs, with parameters from 0, in time that follows the nodes and not the pixels."""
    ids = grid.node_ids().ravel()
    pixels = np.flatnonzero(ids >= 0)
    axes = list(zip(grid.shape, grid.strides, grid.periodic, strict=True))
    places = [pixels // stride % size for size, stride, _ in axes] if len(pixels) else [pixels] * len(axes)
    for offset in grid.offsets:
        ends, inside = pixels, np.ones(len(pixels), bool)
        for step, place, (size, stride, wraps) in zip(offset, places, axes, strict=True):
            if step and wraps:
                ends = ends + stride * ((place + step % max(size, 1)) % max(size, 1) - place)
            elif step:
                ends = ends + stride * max(-size, min(step, size))
                inside &= place < size - step if step > 0 else place >= -step
        cols = ids.take(ends, mode="clip")
        rows = np.flatnonzero(inside & (cols >= 0))
        cols = cols[rows]
        first = np.flatnonzero(group_starts(rows - np.arange(len(rows)), cols - rows))
        starts = rows[first], cols[first], 0 if grid.share else first
        yield [Runs.of(starts, (1, 1, not grid.share), np.diff(first, append=len(rows)))]


def _unmasked_runs(grid: Geometry) -> Iterator[Iterator[Runs]]:
    return (_box_runs(grid, k) for k in range(len(grid.offsets)))


def _regions(grid: Geometry, k: int) -> Iterator[tuple[tuple[tuple[int, int, int], ...], int, int]]:
    """A box of pixels for each way in which offset `k` wraps around, the axis of its runs, and their number."""
    shape = grid.shape
    spans = []  # for each axis, ranges (low, high) over which the neighbour is a fixed step away
    for size, step, wraps, (low, high) in zip(
        shape, grid.offsets[k], grid.periodic, grid.boxes[k], strict=True
    ):
        turn = step % max(size, 1)
        options = [(0, size - turn, turn), (size - turn, size, turn - size)] if wraps else [(low, high, step)]
        spans.append([option for option in options if option[1] > option[0]])
    for region in itertools.product(*spans):
        # Trailing axes that are covered whole lie end to end, so one run passes through all of them.
        inner = max((axis for axis, size in enumerate(shape) if region[axis][:2] != (0, size)), default=0)
        yield region, inner, math.prod(high - low for low, high, _ in region[:inner])


def _box_runs(grid: Geometry, k: int) -> Iterator[Runs]:
    """Offset `k`'s runs, with parameters from 0."""
    box, ndim, node_strides = grid.boxes[k], len(grid.shape), grid.strides
    param_strides = [math.prod(high - low for low, high in box[axis + 1 :]) for axis in range(ndim)]
    for region, inner, _ in _regions(grid, k):
        heads = [
            np.arange(low, high if axis < inner else low + 1) for axis, (low, high, _) in enumerate(region)
        ]
        rows = functools.reduce(np.add.outer, [h * s for h, s in zip(heads, node_strides, strict=True)])
        places = [(h - low) * s for h, (low, _), s in zip(heads, box, param_strides, strict=True)]
        shift = sum(step * s for (_, _, step), s in zip(region, node_strides, strict=True))
        length = (region[inner][1] - region[inner][0]) * node_strides[inner]
        yield Runs.of(
            (rows, rows + shift, functools.reduce(np.add.outer, places)), (1, 1, not grid.share), length
        )
