"""`ShardedOperator`: an `Operator` for one rank's rows, and the exchanges around it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_choice
from .._util.modes import outside_graphs
from .._util.torch_private import plain_tensors
from ..linalg.arguments import check_data
from ..linalg.solving import solve_with
from ..operator import Operator, Scalar, check_tensor, history
from .linear_maps import LinearMap, trained
from .rows import Rows
from .system import ShardedInverse

NOT_SAVED = (
    "A shard belongs to its process group, and cannot be pickled. Save the pattern and "
    "part.gather_params(theta), and shard again after loading."
)


class ShardedOperator:
    """One rank's rows of a matrix, as `Shard.operator` returns them. All ranks make each call together.

    Its methods take the arguments of `Operator`'s, with this rank's nodes on the node axis. An error on one
    rank is raised on all. Like an `Operator` it follows θ as that trains, and what is derived from it raises
    once θ has changed.

    Examples:
        >>> part = sm.distributed.shard(sm.grid(3))
        >>> part.operator(torch.tensor([2.0, 3.0])[part.params]).laplacian().add_diagonal(1.0).degree()
        tensor([1., 1., 1.])
    """

    __array_ufunc__ = None

    def __init__(self, rows: Rows, local: Operator, is_derived: bool) -> None:
        self._rows, self._ranks, self._operator, self._is_derived = rows, rows.ranks, local, is_derived

    @property
    def shape(self) -> torch.Size:
        """`(..., nodes, nodes)` of the whole matrix."""
        return torch.Size((*self._operator.shape[:-2], self._rows.whole_nodes, self._rows.whole_nodes))

    @property
    def dtype(self) -> torch.dtype:
        """θ's dtype."""
        return self._operator.dtype

    @property
    def device(self) -> torch.device:
        """θ's device."""
        return self._operator.device

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return self._operator.backend

    def _local(self) -> Operator:
        """This rank's rows. Their gradients are summed over the copies where θ enters, under this grad mode."""
        if torch.jit.is_tracing():
            raise NotImplementedError(
                "A sharded operator cannot be traced. Gather θ, and trace an sm.Operator."
            )
        W = self._operator
        if self._is_derived:
            W._values()  # it may be stale
            return W
        local = self._rows.shared(W)
        # A solve repeats this in double precision, since the ranks' shares of its gradient nearly cancel.
        if W.dtype in history.SINGLE:
            history.record(local, W, self._rows.shared, (), {})
        return local

    def _together(self, action: str, function: Callable[[Operator], Any]) -> Any:
        """`function` of this rank's rows. If it raises on one rank, or the actions differ, all raise."""
        with self._ranks.checking():
            result = function(self._local())
        self._ranks.agree(action + trained(theta=self._operator._theta))
        return result

    def _derive(self, action: str, function: Callable[[Operator], Operator]) -> ShardedOperator:
        return ShardedOperator(self._rows, self._together(action, function), True)

    def _require_nodes(self, data: Any, name: str, dim: int | None) -> int:
        """The node axis of data that is shaped as in `W @ x`, or with a `dim` as in `W.matvec(x)`."""
        check_tensor(data, name)
        n, axis = self._rows.nodes.count, -2 if dim is None and data.ndim > 1 else -1
        if data.shape[axis] != n:
            raise ValueError(
                f"{name} has shape {tuple(data.shape)}, but this rank has {n} of the {self.shape[-1]} nodes. Pass "
                f"the values at part.nodes, on axis {axis}."
            )
        return axis

    def _extended(self, x: Tensor, dim: int | None) -> tuple[Operator, Tensor]:
        with self._ranks.checking():
            W, axis = self._local(), self._require_nodes(x, "x", dim)
            check_data(x, "x", x.dtype if torch.is_autocast_enabled(x.device.type) else W.dtype, W.device)
        action = f"takes a product of {tuple(W.shape[:-2])} matrices{trained(theta=W._theta)}"
        return W, self._rows.exchange(axis, action)(x)

    @outside_graphs
    def __matmul__(self, x: Tensor) -> Tensor:
        """This rank's rows of the product, for x of shape `(nodes,)` or `(..., nodes, features)`."""
        return Operator.__matmul__(*self._extended(x, None))

    @outside_graphs
    def matvec(self, x: Tensor) -> Tensor:
        """This rank's rows of the product along the last axis of x, as `Operator.matvec`."""
        return Operator.matvec(*self._extended(x, -1))

    @outside_graphs
    def degree(self) -> Tensor:
        """The row sums of this rank's nodes, `(..., nodes)`."""
        return self._together("takes the degrees", Operator.degree)

    @outside_graphs
    def laplacian(self, normalization: str | None = None) -> ShardedOperator:
        """L = D − W, or with `"sym"` or `"rw"` its normalised forms, as `Operator.laplacian`."""

        def derive(W: Operator) -> Operator:
            as_choice(normalization, "normalization", (None, "sym", "rw"))
            return W._laplacian(normalization, self._rows.exchange(-1, "normalises a Laplacian"))

        return self._derive(f"takes the Laplacian with normalization={normalization!r}", derive)

    @outside_graphs
    def add_diagonal(self, d: Scalar) -> ShardedOperator:
        """W + diag(d), for a tensor `(..., nodes)` on this rank's nodes, or a scalar that is the same on all."""
        shape = d.shape if isinstance(d, Tensor) else ()
        per_node, scalar = shape[-1:] == (self._rows.nodes.count,), shape[-1:] in ((), (1,))
        with self._ranks.checking():
            if not (per_node or scalar):
                self._require_nodes(d, "d", -1)
        # On a rank with one node, only the other ranks' shapes tell which is meant.
        per_node, scalar = self._ranks.agree(
            f"adds a diagonal of batch {tuple(shape[:-1])}", per_node, scalar
        )
        if not (per_node or scalar):
            raise ValueError(
                "d must have one value per node on every rank, or be a scalar on every rank, but the ranks "
                "differ. Pass d[..., part.nodes] on each."
            )
        if per_node:
            return self._derive(f"adds one value per node{trained(d=d)}", lambda W: W.add_diagonal(d))
        return self._with_scalar(Operator.add_diagonal, d)

    @outside_graphs
    def _with_scalar(self, method: Callable[[Operator, Any], Operator], a: Scalar) -> ShardedOperator:
        """All ranks have a copy of `a`, and each gets the whole gradient."""
        ranks = self._ranks

        def total(grad: Tensor) -> Tensor:
            return ranks.reduce(grad.to(self.device)).to(grad.device)

        def derive(W: Operator) -> Operator:
            copy = a
            value: Any = a
            if isinstance(a, Tensor):
                copy = LinearMap(ranks, "uses a scalar", Tensor.detach, total, is_silent=True)(a)
            if (result := method(W, copy)) is NotImplemented:
                raise TypeError(
                    f"The factor must be a number or a tensor, but is a {type(a).__name__}. Convert it."
                )
            if isinstance(a, Tensor):
                with plain_tensors():
                    value = (
                        f"{torch.func.debug_unwrap(a).resolve_conj().resolve_neg().tolist()}{trained(it=a)}"
                    )
            advice = (
                "Pass the same on every rank: reduce a local statistic first, or pass one value per node."
            )
            ranks.agree(f"uses the scalar {value}", advice=advice)
            return result

        return self._derive(f"calls {method.__name__}", derive)

    def __mul__(self, a: Scalar) -> ShardedOperator:
        return self._with_scalar(Operator.__mul__, a)

    __rmul__ = __mul__

    def __truediv__(self, a: Scalar) -> ShardedOperator:
        return self._with_scalar(Operator.__truediv__, a)

    def __neg__(self) -> ShardedOperator:
        return self * -1

    def _solve(self, b: Tensor, fixed: Any, dim: int | None, method: str, *options: Any) -> Any:
        """For `sm.linalg.solve`."""

        def solve(W: Operator) -> Any:
            if W.dtype not in (torch.float32, torch.float64):
                raise TypeError(
                    f"A sharded solve needs float32 or float64, but theta is {W.dtype}. Convert it."
                )
            as_choice(method, "For a sharded operator, method", ("auto", "iterative", "cg"))
            self._require_nodes(b, "b", dim)
            return solve_with(partial(ShardedInverse, self._rows), W, b, fixed, dim, "cg", *options)

        return self._together(f"has solved{trained(b=b)}", solve)

    def __reduce__(self) -> Any:
        raise TypeError(NOT_SAVED)

    def __repr__(self) -> str:
        return (
            f"ShardedOperator(shape={tuple(self.shape)}, rank={self._ranks.rank} of {self._ranks.size}, "
            f"rows={self._rows.nodes.count}, dtype={self.dtype}, device={self.device}, backend={self.backend!r})"
        )
