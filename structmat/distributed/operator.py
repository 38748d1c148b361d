"""`ShardedOperator`: one rank's rows of a matrix."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.checks import as_choice
from .._util.modes import outside_graphs
from ..kernels import resolve
from ..kernels.plan import accumulator
from ..operator import Operator, check_tensor
from ..operator.arithmetic import broadcast_batches
from ..operator.freshness import Sources
from .derivatives import Call, replicated
from .matrix import Matrix, laplacian, layout_for, multiply, row_sums
from .rows import Rows

Scalar = int | float | complex | Tensor
Step = Callable[[Matrix], Matrix]


class ShardedOperator:
    """What `part.operator` returns. Node data holds this rank's nodes, and all ranks make each call together.

    Like an `Operator` it follows θ as that trains, and what is derived from it raises once it is stale.
    """

    __array_ufunc__ = None

    def __init__(self, rows: Rows, theta: Tensor, backend: str) -> None:
        self._rows, self._matrix, self._backend = rows, Matrix(theta), backend
        #: How the matrix came from θ, so that a solve can derive it again in float64.
        self._steps: tuple[Step, ...] = ()
        self._sources: Sources | None = None

    @property
    def shape(self) -> torch.Size:
        """`(..., nodes, nodes)` of the whole matrix."""
        return torch.Size((*self._matrix.batch, self._rows.whole_nodes, self._rows.whole_nodes))

    @property
    def dtype(self) -> torch.dtype:
        """θ's dtype."""
        return self._matrix.theta.dtype

    @property
    def device(self) -> torch.device:
        """θ's device."""
        return self._matrix.theta.device

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return resolve(self._backend, self.device.type)

    def _fresh(self) -> Matrix:
        if self._sources is not None:
            self._sources.check()
        check_theta(self._rows, self._matrix.theta)  # a parameter's data can be replaced
        return self._matrix

    def _derive(self, matrix: Matrix, step: Step, *inputs: Any) -> ShardedOperator:
        step = step if torch.is_grad_enabled() else partial(_without_history, step)
        result = ShardedOperator(self._rows, matrix.theta, self._backend)
        result._matrix, result._steps = step(matrix), (*self._steps, step)
        tensors = [item for item in (self._matrix.theta, *inputs) if isinstance(item, Tensor)]
        result._sources = Sources(tensors, [self._sources])
        return result

    @outside_graphs
    def __matmul__(self, x: Tensor) -> Tensor:
        """This rank's rows of the product, for x of shape `(nodes,)` or `(..., nodes, features)`."""
        return self._apply(x, None)

    @outside_graphs
    def matvec(self, x: Tensor) -> Tensor:
        """This rank's rows of the product along the last axis of x, as `Operator.matvec`."""
        return self._apply(x, -1)

    def _apply(self, x: Tensor, dim: int | None) -> Tensor:
        with self._rows.ranks.checking():
            matrix, kind = self._fresh(), self.device.type
            check_tensor(x)
            if torch.is_autocast_enabled(kind):
                low = torch.get_autocast_dtype(kind)
                matrix = matrix.to(low) if accumulator(self.dtype) == torch.float32 else matrix
                x = x.to(low) if x.is_floating_point() and x.dtype != torch.float64 else x
            layout = layout_for(self._rows, matrix, x, "x", dim)
            call = Call(self._rows, self.backend)
        return layout.restore(multiply(call, layout.matrix(matrix), layout.data(x)))

    @outside_graphs
    def degree(self) -> Tensor:
        """The row sums of this rank's nodes, `(..., nodes)`."""
        with self._rows.ranks.checking():
            matrix = self._fresh()
        return row_sums(Call(self._rows, self.backend), matrix)

    @outside_graphs
    def laplacian(self, normalization: str | None = None) -> ShardedOperator:
        """L = D − W, or with `"sym"` or `"rw"` its normalised forms, as `Operator.laplacian`."""
        ranks = self._rows.ranks
        with ranks.checking():
            as_choice(normalization, "normalization", (None, "sym", "rw"))
            matrix = self._fresh()
        ranks.agree(f"takes the Laplacian with normalization={normalization!r}")
        return self._derive(matrix, partial(laplacian, Call(self._rows, self.backend), normalization))

    @outside_graphs
    def add_diagonal(self, d: Scalar) -> ShardedOperator:
        """W + diag(d), for a tensor `(..., nodes)` on this rank's nodes, or a scalar that is the same on all."""
        ranks, n = self._rows.ranks, self._rows.nodes.count
        with ranks.checking():
            matrix, values = self._with(d, "d")
            length = values.shape[-1] if values.dim() else None
            if length not in (None, 1, n):
                raise ValueError(
                    f"d has shape {tuple(values.shape)} but this rank has {n} nodes. Pass a scalar, "
                    "d[..., part.nodes], or (..., 1) for one value a matrix."
                )
            broadcast_batches(matrix.batch, values.shape[:-1])
        # On a rank with one node, only the other ranks' shapes tell which is meant.
        per_node, scalar = ranks.agree(
            f"adds a diagonal with batch axes {tuple(values.shape[:-1])}", length == n, length in (None, 1)
        )
        if not (per_node or scalar):
            raise ValueError(
                "d must have one value a node on every rank, or be a scalar on every rank, but the ranks "
                "differ. Pass d[..., part.nodes] on each."
            )
        values = values if per_node else replicated(ranks, torch.atleast_1d(values))
        return self._derive(matrix, lambda m: m.shifted(values.to(m.theta.dtype)), d)

    def _with(self, value: Any, name: str) -> tuple[Matrix, Tensor]:
        """The matrix and the value, in the dtype of their product."""
        matrix = self._fresh()
        if isinstance(value, np.number):
            value = value.item()
        if not isinstance(value, numbers.Complex | Tensor):
            raise TypeError(
                f"{name} must be a number or a tensor, but is a {type(value).__name__}. Use torch.tensor."
            )
        if (
            isinstance(value, Tensor)
            and value.device != self.device
            and not (value.is_cpu and not value.dim())
        ):
            raise ValueError(f"{name} is on device {value.device} but theta is on {self.device}. Use .to().")
        dtype = torch.result_type(matrix.theta, value)  # type: ignore[arg-type]
        return matrix.to(dtype), torch.as_tensor(value, dtype=dtype, device=self.device)

    @outside_graphs
    def _scaled(self, a: Scalar, divide: bool) -> ShardedOperator:
        with self._rows.ranks.checking():
            matrix, factor = self._with(a, "The factor")
            if math.prod(factor.shape[-2:]) != 1:
                raise ValueError(
                    f"A sharded operator is scaled by one number a matrix, but the factor has shape "
                    f"{tuple(factor.shape)}. For a batch of factors pass a[..., None, None]."
                )
            broadcast_batches(matrix.batch, factor.shape[:-2])
        factor = replicated(self._rows.ranks, factor.reshape(*factor.shape[:-2], 1))
        power = -1 if divide else 1
        return self._derive(matrix, lambda m: m.rescaled(factor.to(m.theta.dtype) ** power), a)

    def __mul__(self, a: Scalar) -> ShardedOperator:
        return self._scaled(a, False)

    def __rmul__(self, a: Scalar) -> ShardedOperator:
        return self._scaled(a, False)

    def __truediv__(self, a: Scalar) -> ShardedOperator:
        return self._scaled(a, True)

    def __neg__(self) -> ShardedOperator:
        return self._scaled(-1, False)

    @outside_graphs
    def _solve(self, b: Tensor, **options: Any) -> Any:
        """For `sm.linalg.solve`. The solver loads SciPy, so it is imported here."""
        from .equations import solve

        with self._rows.ranks.checking():
            matrix = self._fresh()
        return solve(Call(self._rows, self.backend), matrix, self._precise, b, **options)

    def _precise(self) -> Matrix:
        """The matrix in float64. A degree that was rounded to float32 would outweigh a weak edge."""
        if self.dtype == torch.float64:
            return self._matrix
        matrix = Matrix(self._matrix.theta.double())
        for step in self._steps:
            matrix = step(matrix)
        return matrix

    def __reduce__(self) -> Any:
        raise TypeError(NOT_SAVED)

    def __repr__(self) -> str:
        ranks = self._rows.ranks
        return (
            f"ShardedOperator(shape={tuple(self.shape)}, rank={ranks.rank} of {ranks.size}, "
            f"rows={self._rows.nodes.count}, dtype={self.dtype}, device={self.device}, backend={self.backend!r})"
        )


def _without_history(step: Step, matrix: Matrix) -> Matrix:
    """What is derived under `no_grad` passes no gradient on later, although it shares θ's memory."""
    return step(matrix.detach()).detach()


NOT_SAVED = (
    "A shard belongs to its process group, and cannot be pickled. Save the pattern and "
    "part.gather_params(theta), and shard again after loading."
)


def check_theta(rows: Rows, theta: Any, backend: str = "auto") -> None:
    if torch.jit.is_tracing():
        raise NotImplementedError("A sharded operator cannot be traced. Gather θ, and trace an sm.Operator.")
    count = rows.params.count
    if isinstance(theta, Tensor) and theta.shape[-1:] != (count,):
        raise ValueError(
            f"theta has shape {tuple(theta.shape)} but this rank's rows use {count} of the pattern's "
            f"{rows.whole_params} parameters. Pass theta[..., part.params]."
        )
    Operator(rows.block, theta, backend=backend)
