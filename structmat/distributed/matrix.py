"""A sharded matrix as diag(left) · P(θ) · diag(right) + diag(diagonal), and the shapes that it is applied in.

Laplacians, multiples and shifts all have this form. So they share the pattern's exchanges, and θ is never copied.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.plan import accumulator
from ..operator.arithmetic import broadcast_batches
from .derivatives import Call, contract
from .rows import Rows


class Matrix(NamedTuple):
    """`theta` is `(..., n_params)`. The others are `(..., nodes)` or `(..., 1)`, or `None` where left out."""

    theta: Tensor
    left: Tensor | None = None
    right: Tensor | None = None
    diagonal: Tensor | None = None

    @property
    def batch(self) -> tuple[int, ...]:
        batch: tuple[int, ...] = ()
        for part in self:
            batch = batch if part is None else broadcast_batches(batch, part.shape[:-1])
        return batch

    def to(self, dtype: torch.dtype) -> Matrix:
        return Matrix._make(None if part is None else part.to(dtype) for part in self)

    def detach(self) -> Matrix:
        return Matrix._make(None if part is None else part.detach() for part in self)

    def rescaled(self, left: Tensor, right: Tensor | None = None) -> Matrix:
        """diag(left) · this · diag(right)."""
        diagonal = None if self.diagonal is None else times(right, left * self.diagonal)
        right = self.right if right is None else times(self.right, right)
        return Matrix(self.theta, times(self.left, left), right, diagonal)

    def shifted(self, d: Tensor) -> Matrix:
        return self._replace(diagonal=d if self.diagonal is None else self.diagonal + d)


def times(factors: Tensor | None, x: Tensor) -> Tensor:
    return x if factors is None else factors * x


def multiply(call: Call, matrix: Matrix, x: Tensor, transpose: bool = False) -> Tensor:
    """The product, differentiably, of a matrix and data that a `Layout` has arranged."""
    theta, left, right, diagonal = matrix
    if transpose:
        y = times(right, contract(call, theta, times(left, x), None))
    else:
        y = times(left, contract(call, theta, None, times(right, x)))
    return y if diagonal is None else torch.addcmul(y, diagonal, x)


def row_sums(call: Call, matrix: Matrix) -> Tensor:
    theta = matrix.theta
    ones = torch.ones(call.rows.nodes.count, dtype=theta.dtype, device=theta.device)
    layout = Layout(matrix.batch, ones.shape, 1)
    return layout.restore(multiply(call, layout.matrix(matrix), layout.data(ones)))


def laplacian(call: Call, normalization: str | None, matrix: Matrix) -> Matrix:
    dtype, ranks = matrix.theta.dtype, call.rows.ranks
    if normalization is None:
        d = row_sums(call, matrix)
        return matrix.rescaled(-d.new_ones(1)).shifted(d)
    d = row_sums(call, matrix.to(accumulator(dtype)))
    present = (d != 0).to(d.dtype)
    safe = d + (1 - present)  # keeps the factors of empty rows, and their gradients, finite
    if normalization == "rw":
        return matrix.rescaled(-present / safe).shifted(present).to(dtype)
    with ranks.checking():
        values = torch.func.debug_unwrap(d)
        if not d.is_complex() and bool((values < 0).any()):
            raise ValueError(
                f"'sym' needs degrees of at least 0, but a node has the negative degree {values.min().item():g}. "
                "Make the weights positive."
            )
    ranks.agree("normalises a Laplacian")
    factors = present * safe.rsqrt()
    return matrix.rescaled(-factors, factors).shifted(present).to(dtype)


class Layout:
    """Data as `(matrices, batch, nodes, features)`, where `batch` is all that shares a matrix.

    `batch` are the matrices' axes. They broadcast against all but the last `inner` axes of `shape`.
    """

    def __init__(self, batch: tuple[int, ...], shape: tuple[int, ...], inner: int) -> None:
        outer = broadcast_batches(batch, shape[:-inner])
        sizes = (1,) * (len(outer) - len(batch)) + batch
        self.batch, self.shape = batch, (*outer, *shape[-inner:])
        self.order = sorted(range(len(self.shape)), key=lambda axis: axis >= len(outer) or sizes[axis] == 1)
        shared = math.prod(size for size, own in zip(outer, sizes, strict=True) if own == 1)
        self.sizes = (math.prod(batch), shared, shape[-inner], shape[-1] if inner == 2 else 1)

    def data(self, x: Tensor) -> Tensor:
        return x.expand(self.shape).permute(self.order).reshape(self.sizes)

    def restore(self, y: Tensor) -> Tensor:
        back = [self.order.index(axis) for axis in range(len(self.order))]
        return y.reshape([self.shape[axis] for axis in self.order]).permute(back).contiguous()

    def per_node(self, values: Tensor) -> Tensor:
        """`(..., nodes)` as `(matrices, 1, nodes, 1)`."""
        return values.expand(*self.batch, -1).reshape(self.sizes[0], 1, values.shape[-1], 1)

    def matrix(self, matrix: Matrix) -> Matrix:
        theta = matrix.theta.expand(*self.batch, -1).reshape(self.sizes[0], matrix.theta.shape[-1])
        return Matrix(theta, *(None if part is None else self.per_node(part) for part in matrix[1:]))


def layout_for(
    rows: Rows, matrix: Matrix, data: Tensor, name: str, dim: int | None, fixed: Tensor | None = None
) -> Layout:
    """Check data that is shaped as x in `W @ x`, or with `dim=-1` as in `W.matvec(x)`."""
    n, theta, inner = rows.nodes.count, matrix.theta, 2 if dim is None and data.ndim > 1 else 1
    if data.shape[-inner:][:1] != (n,):
        raise ValueError(
            f"{name} has shape {tuple(data.shape)}, but this rank has {n} of the {rows.whole_nodes} nodes. Pass "
            f"the values at part.nodes: ({n},) or (..., {n}, features), or (..., {n}) for matvec and dim=-1."
        )
    if data.device != theta.device:
        raise ValueError(f"{name} is on device {data.device} but theta is on {theta.device}. Use .to().")
    if data.dtype != theta.dtype:
        raise TypeError(f"{name} has dtype {data.dtype} but theta has {theta.dtype}. Convert one with .to().")
    batches = [matrix.batch, () if fixed is None else tuple(fixed.shape[:-1])]
    if dim is not None and len({len(batch) for batch in (*batches, data.shape[:-1]) if batch}) > 1:
        raise ValueError(
            f"Along the last axis, the matrices and {name} must have equally many batch axes, but have "
            f"{max(batches, key=len)} and {tuple(data.shape[:-1])}. Add an axis of size 1 where values are shared."
        )
    return Layout(broadcast_batches(*batches), data.shape, inner)
