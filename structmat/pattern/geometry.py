"""Where a grid's nodes and parameters lie in the image."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._util.arrays import Array, to_tensor
from .._util.cache import Owner, cached
from .._util.memory import require_memory

Offset = tuple[int, ...]


@dataclass(eq=False)
class Geometry(Owner):
    """The arguments of `grid`, settled. Never changed after it is made."""

    shape: tuple[int, ...]
    offsets: tuple[Offset, ...]
    periodic: tuple[bool, ...]
    mask: Array | None
    symmetric: bool
    share: bool
    in_order: bool = True  # false once a transpose has moved a periodic axis's parameters

    def __post_init__(self) -> None:
        self._open_cache()
        self.masked = self.mask is not None
        self.n_nodes = math.prod(self.shape) if self.mask is None else int(np.count_nonzero(self.mask))
        self.boxes = tuple(self._box(offset) for offset in self.offsets)
        self.counts = tuple(
            int(np.count_nonzero(self.has_neighbour(k))) if self.masked else math.prod(b - a for a, b in box)
            for k, box in enumerate(self.boxes)
        )
        self.n_params = len(self.offsets) if self.share else sum(self.counts)

    def _equals(self, other: Any) -> bool:
        names = ("shape", "offsets", "periodic", "symmetric", "share", "in_order")
        return (
            isinstance(other, Geometry)
            and self.mask is other.mask
            and all(getattr(self, n) == getattr(other, n) for n in names)
        )

    def transposed(self) -> Geometry:
        """Each edge now starts at its other end. That keeps θ row-major, unless edges wrap around."""
        wraps = any(
            step % max(size, 1)
            for o in self.offsets
            for step, size, p in zip(o, self.shape, self.periodic, strict=True)
            if p
        )
        offsets = tuple(tuple(-step for step in offset) for offset in self.offsets)
        return replace(self, offsets=offsets, in_order=self.in_order != (wraps and not self.share))

    def _box(self, offset: Offset) -> tuple[tuple[int, int], ...]:
        """For each axis, the range of pixels whose neighbour at `offset` is inside the image."""
        return tuple(
            (0, size) if wraps else (0, 0) if abs(step) >= size else (max(0, -step), size - max(0, step))
            for size, step, wraps in zip(self.shape, offset, self.periodic, strict=True)
        )

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]

    def has_neighbour(self, k: int) -> Array:
        """Whether each pixel and the one at `offsets[k]` from it are both nodes."""
        if self.mask is None:
            inside = np.ones(self.shape, dtype=bool)
        else:
            moved, shift = self.mask, 0
            for axis, (step, stride) in enumerate(zip(self.offsets[k], self.strides, strict=True)):
                if self.periodic[axis] and step:
                    moved = np.roll(moved, -step, axis)
                else:
                    shift += step * stride  # what wraps around lies outside the box
            inside = np.roll(moved, -shift % max(moved.size, 1))
            inside &= self.mask
        for axis, (low, high) in enumerate(self.boxes[k]):
            lines = inside.swapaxes(0, axis)
            lines[:low] = lines[high:] = False
        return inside

    def node_ids(self) -> Array:
        """Each pixel's node number, or -1."""
        if self.mask is None:
            return np.arange(self.n_nodes).reshape(self.shape)
        ids = np.full(self.shape, -1)
        ids[self.mask] = np.arange(self.n_nodes)
        return ids

    def flatten(self, image: Tensor) -> Tensor:
        _require_trailing(image, self.shape, "image")
        flat = image.flatten(-len(self.shape))
        return flat.index_select(-1, self._index("nodes", image.device)) if self.masked else flat

    def unflatten(self, x: Tensor, fill: float) -> Tensor:
        _require_trailing(x, (self.n_nodes,), "x")
        if self.masked:
            x = _spread(x, self._index("nodes", x.device), math.prod(self.shape), fill)
        return x.unflatten(-1, self.shape)

    def from_fields(self, fields: Tensor) -> Tensor:
        if self.share:
            raise ValueError(
                "from_fields needs one parameter per edge, but this grid has one per offset. Build it with "
                "share=False."
            )
        _require_trailing(fields, (len(self.offsets), *self.shape), "fields")
        axes = len(self.shape)
        if self.masked or not self.offsets:
            return fields.flatten(-axes - 1).index_select(-1, self._index("edges", fields.device))
        parts = [
            field[_window(box)].flatten(-axes)
            for field, box in zip(fields.unbind(-axes - 1), self.boxes, strict=True)
        ]
        return torch.cat(parts, -1)

    def to_fields(self, theta: Tensor, fill: float) -> Tensor:
        _require_trailing(theta, (self.n_params,), "theta")
        if self.share and self.offsets:
            batch = theta.shape[:-1]
            theta = torch.cat([theta[..., k, None].expand(*batch, n) for k, n in enumerate(self.counts)], -1)
        if self.masked or not self.offsets:
            shape = (len(self.offsets), *self.shape)
            flat = _spread(theta, self._index("edges", theta.device), math.prod(shape), fill)
            return flat.unflatten(-1, shape)
        fields = []
        for part, box in zip(theta.split(list(self.counts), -1), self.boxes, strict=True):
            margins = [(low, size - high) for (low, high), size in zip(box, self.shape, strict=True)]
            part = part.unflatten(-1, [high - low for low, high in box])
            fields.append(F.pad(part, [side for pair in margins[::-1] for side in pair], value=fill))
        return torch.stack(fields, -len(self.shape) - 1)

    def _index(self, of: str, device: torch.device) -> Tensor:
        return cached(self, _flat_index, of, device)

    def symmetries(self) -> list[Array]:
        count = 2 ** len(self.shape) * math.factorial(len(self.shape))
        require_memory(
            24 * min(count, 48) * self.n_nodes, f"The symmetries of a grid {self.shape}", "Use a smaller one."
        )
        ids, axes = self.node_ids(), range(len(self.shape))
        stencil = set(self.offsets)
        if self.symmetric:
            stencil |= {tuple(-step for step in offset) for offset in self.offsets}
        found: dict[bytes, Array] = {}
        for order in itertools.permutations(axes):
            if any(
                (self.shape[a], self.periodic[a]) != (self.shape[b], self.periodic[b])
                for a, b in enumerate(order)
            ):
                continue
            for signs in itertools.product((1, -1), repeat=len(order)):
                if {tuple(signs[a] * offset[order[a]] for a in axes) for offset in stencil} != stencil:
                    continue
                moved = ids.transpose(order)[tuple(slice(None, None, sign) for sign in signs)]
                if np.array_equal(moved >= 0, ids >= 0):
                    permutation = moved[ids >= 0]
                    found.setdefault(permutation.tobytes(), permutation)
        return list(found.values())


def _flat_index(grid: Geometry, of: str, device: torch.device) -> Tensor:
    present = (
        grid.node_ids() >= 0 if of == "nodes" else [grid.has_neighbour(k) for k in range(len(grid.offsets))]
    )
    return to_tensor(np.flatnonzero(present), device)


def _window(box: tuple[tuple[int, int], ...]) -> tuple[Any, ...]:
    return (..., *[slice(low, high) for low, high in box])


def _spread(values: Tensor, index: Tensor, size: int, fill: float) -> Tensor:
    blank = values.new_full((*values.shape[:-1], size), fill)
    return blank.scatter(-1, index.expand(values.shape), values)


def _require_trailing(tensor: Tensor, shape: tuple[int, ...], name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}. Use torch.as_tensor.")
    if tuple(tensor.shape[-len(shape) :]) != shape:
        raise ValueError(
            f"{name} must end in the axes {shape} for this grid, but has shape {tuple(tensor.shape)}. "
            "Put batch and channel axes first."
        )
