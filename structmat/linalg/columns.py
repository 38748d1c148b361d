"""Bringing node data from the caller's shape to the one that solvers take, and back."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_int
from ..operator import Operator
from ..operator.arithmetic import broadcast_batches
from .arguments import check_data


class Columns:
    """Node data as `(matrices, n, count)`: whatever shares a matrix goes into its columns.

    They have the dtype `working`. If that is real, a complex column has its real parts and then its imaginary ones.
    The data lies on W's rows. `others` has the batch axes of any further arguments that the matrices depend on.
    """

    def __init__(
        self, data: Tensor, name: str, dim: Any, W: Operator, working: torch.dtype, **others: tuple[int, ...]
    ) -> None:
        if dim is not None and as_int(dim, "dim") != -1:
            raise ValueError(
                f"dim must be None, for {name} shaped as in W @ x, or -1, as in W.matvec(x), but is {dim!r}. "
                "Move the node axis with movedim."
            )
        n, inner = W.shape[-2], 2 if dim is None and data.ndim > 1 else 1
        if not data.ndim or data.shape[-inner] != n:
            unit = "nodes" if n == W.shape[-1] else "rows"
            raise ValueError(
                f"{name} has shape {tuple(data.shape)}, but the matrix has {n} {unit}. Pass ({n},) or "
                f"(..., {n}, k), or (..., {n}) with dim=-1."
            )
        batches = {"theta": W.shape[:-2], **others}
        if dim is not None:
            _require_equally_many({**batches, name: data.shape[:-1]})
        batch = functools.reduce(broadcast_batches, others.values(), tuple(W.shape[:-2]))
        outer = broadcast_batches(batch, data.shape[:-inner])
        #: The solution's.
        self.shape = (*outer, *data.shape[-inner:])
        sizes = (1,) * (len(outer) - len(batch)) + batch
        self._axes = [*(axis for axis, size in enumerate(sizes) if size != 1), len(outer)]
        self._front = list(range(len(self._axes)))
        rest = [size for axis, size in enumerate(self.shape) if axis not in self._axes]
        self._moved = (*(self.shape[axis] for axis in self._axes), *rest)
        self.matrices, self.n, self.count = math.prod(batch), n, math.prod(rest)
        self.dtype, self.working = W.dtype, working
        self._in_order = self.shape == data.shape and math.prod(outer) == self.matrices

    def resized(self, n: int) -> Columns:
        """The same for `n` nodes, as on the other side of a matrix that is not square."""
        other, axis, place = copy.copy(self), self._axes[-1], len(self._axes) - 1
        other.n, other.shape = n, (*self.shape[:axis], n, *self.shape[axis + 1 :])
        other._moved, other._in_order = (*self._moved[:place], n, *self._moved[place + 1 :]), False
        return other

    def gather(self, data: Tensor) -> Tensor:
        moved = data if self._in_order else data.expand(self.shape).movedim(self._axes, self._front)
        columns = moved.reshape(self.matrices, self.n, self.count)
        if self.working is self.dtype:
            return columns
        splits = self.dtype.is_complex and not self.working.is_complex
        return (torch.cat([columns.real, columns.imag], -2) if splits else columns).to(self.working)

    def guess(self, x0: Tensor | None, b: Tensor) -> Tensor | None:
        """A start for iterations, checked. Its batch axes are b's or the solution's."""
        if x0 is None:
            return None
        check_data(x0, "x0", b.dtype, b.device)
        like_b = list(b.shape)
        like_b[self._axes[-1] - len(self.shape)] = self.n
        if x0.shape not in (tuple(like_b), self.shape):
            raise ValueError(
                f"x0 has shape {tuple(x0.shape)} but the solution has {self.shape}. Pass one guess per "
                "right-hand side."
            )
        return self.gather(x0.detach())

    def restore(self, columns: Tensor) -> Tensor:
        if self.working is not self.dtype:
            columns = from_real(columns, self.dtype)
        if self._in_order:
            return columns.reshape(*self.shape).contiguous()
        return columns.reshape(self._moved).movedim(self._front, self._axes).contiguous()


def from_real(data: Tensor, dtype: torch.dtype) -> Tensor:
    return (
        torch.complex(*data.tensor_split(2, -2)) if dtype.is_complex and not data.is_complex() else data
    ).to(dtype)


def _require_equally_many(batches: dict[str, tuple[int, ...]]) -> None:
    batches = {name: tuple(batch) for name, batch in batches.items() if batch}
    if len({len(batch) for batch in batches.values()}) > 1:
        fewest = min(batches, key=lambda name: len(batches[name]))
        raise ValueError(
            f"With dim=-1, arguments that have batch axes must have equally many, but they are {batches}. Add "
            f"an axis of size 1 where values are shared, as in {fewest}[:, None]."
        )
