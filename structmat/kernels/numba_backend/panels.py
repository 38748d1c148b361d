"""The CPU's plan for panels: its own kernel for a few vectors, and BLAS for many."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..._util.arrays import Array, offsets_of
from ..._util.memory import empty
from ...simd.launch import address
from ...simd.products import ROWS
from ...simd.registers import REGISTER
from ..layouts.panels import PanelPlan
from ..plan import Panels, Plan, Sizes, joined
from . import transposition
from .panel_kernels import SIDE, few_vectors
from .shares import count_blocks

# Up to this many vectors the kernel is quicker than BLAS: as they lie, and where they must be transposed for it.
_MOST, _MOST_FEATURES = 64, 16
_JOINED = 128  # enough vectors for BLAS's full speed
_GRAIN = 16  # tasks begin at multiples of this, so that they share no cache line of the output
# Panels are packed if that makes them at most this many times as large, and takes at most this many values.
_PACKED_GROWTH, _MOST_PACKED = 1.125, 1 << 23


class _Side:
    """The kernel's tables for W or its transpose. `spans` and `grain` are as the kernel takes them."""

    def __init__(self, spans: Array, n_values: int, n_in: int, n_out: int, grain: int) -> None:
        self.spans, self.n_values, self.sizes, self.grain = spans.copy(), n_values, (n_in, n_out), grain
        self.depths = spans[:, 1] - spans[:, 0]
        rise, fall = (np.bincount(spans[:, k], self.depths, n_out + 1) for k in (2, 3))
        places = np.append(np.arange(0, n_out, grain), n_out)
        self.work = offsets_of((rise - fall).cumsum().astype(np.int64))[places]
        self.n_tasks = count_blocks(n_values, len(places) - 1)
        self.arguments = (
            address(self.work),
            grain,
            self.n_tasks,
            address(self.spans),
            len(spans),
            n_values,
            n_in,
            n_out,
        )

    def in_strips(self, size: int) -> _Side:
        """For values that `pack` makes. There is room after them, since the kernel reads whole vectors."""
        counts = -(-self.spans[:, 3] // size) - self.spans[:, 2] // size
        firsts = offsets_of(counts * size * self.depths)
        return _Side(
            np.column_stack([self.spans[:, :4], firsts[:-1]]), int(firsts[-1]) + size, *self.sizes, size
        )

    def pack(self, panels: Sequence[Tensor]) -> Tensor:
        """From each panel as `(matrices, inputs, outputs)`."""
        packed, size = panels[0].new_zeros((len(panels[0]), self.n_values)), self.grain
        for panel, (top, bottom, left, right, first) in zip(panels, self.spans.tolist(), strict=True):
            skip, depth = left % size, bottom - top
            count = -(-(skip + right - left) // size)
            strips = packed[:, first : first + count * depth * size].view(-1, count, depth, size)
            padded = panel.new_zeros((len(panel), depth, count * size))
            transposition.copy(padded[..., skip : skip + right - left], panel)
            strips.copy_(padded.view(-1, depth, count, size).transpose(1, 2))
        return packed


class CpuPanelPlan(PanelPlan):
    #: In a plan for many products with one θ: for W and its transpose, the side and the values to multiply with.
    #: The key has the address of the panels' values, which the `GatherPlan` around this one keeps alive.
    packed: dict[tuple[int, bool], tuple[_Side, Tensor] | None] | None = None

    def __init__(self, panels: Panels, shape: tuple[int, int]) -> None:
        super().__init__(panels, shape)
        table, n_values = np.array(self.blocks, np.int64), int(panels.offsets[-1])
        self.sides = (
            _Side(table[:, [2, 3, 0, 1, 4]], n_values, shape[1], shape[0], _GRAIN),
            _Side(table, n_values, *shape, _GRAIN),
        )

    def prepared(self, for_many: bool) -> Plan:
        if not for_many:
            return self
        plan = copy.copy(self)
        plan.packed = {}
        return plan

    def _in_strips(
        self, theta: Tensor, matrices: int, transpose: bool, size: int
    ) -> tuple[_Side, Tensor] | None:
        plain = self.sides[transpose]
        side = plain.in_strips(size)
        if side.n_values > min(_PACKED_GROWTH * plain.n_values, _MOST_PACKED // matrices):
            return None
        panels = [
            panel.view(matrices, *panel.shape[-2:])
            for panel, *_ in self._panels(theta, Sizes(matrices, 1, 1))
        ]
        return side, side.pack(panels if transpose else [panel.mT for panel in panels])

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        (matrices, batch, features), y = sizes, out
        count, size, found = batch * features, SIDE * REGISTER // x.itemsize, None
        is_one_stream = count == 1 and transpose and self.is_whole  # BLAS then reads the matrix as it lies
        if count > (_MOST if features == 1 else _MOST_FEATURES) or is_one_stream or x.itemsize < 4:
            super().product(theta, x, out, sizes, transpose, constants)
            return
        if self.packed is not None and count >= ROWS:
            if (key := (theta.data_ptr(), transpose)) not in self.packed:
                self.packed[key] = self._in_strips(theta.detach(), matrices, transpose, size)
            found = self.packed[key]
        side, values = found or (self.sides[transpose], theta)
        if features > 1:
            x, y = transposition.contiguous(sizes.view(x).mT), empty((*sizes, self.shape[transpose]), x)
        few_vectors(x.dtype, size, transpose=transpose and not found, packed=found is not None)(
            matrices * side.n_tasks,
            matrices * side.n_values * max(count, ROWS) // 8,
            *side.arguments,
            count,
            values.data_ptr(),
            x.data_ptr(),
            y.data_ptr(),
        )
        if features > 1:
            transposition.copy(sizes.view(out), y.mT)

    def outers(self, gs: Sequence[Tensor], xs: Sequence[Tensor], out: Tensor, sizes: Sizes) -> None:
        """A few pairs at a time, whose copies stay in the cache."""
        step = -(-_JOINED // (sizes.batch * sizes.features))
        for first in range(0, len(xs), step):
            some = gs[first : first + step], xs[first : first + step]
            g, x = (joined(side, sizes) if step > 1 else side[0] for side in some)
            self._outer(g, x, out, sizes._replace(batch=len(some[0]) * sizes.batch), first > 0)
