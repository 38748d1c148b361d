"""`shard`, and the `Shard` that it returns."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_int
from .._util.memory import require_memory
from .._util.modes import outside_graphs
from ..operator import Operator, check_tensor
from ..pattern import Pattern
from .linear_maps import LinearMap
from .operator import NOT_SAVED, ShardedOperator
from .ranks import Ranks
from .rows import Rows
from .spans import Spans


@outside_graphs
def shard(pattern: Pattern, *, owners: Any = None, group: Any = None) -> Shard:
    """Take this rank's rows of a square pattern. All ranks of the group call it together, with equal arguments.

    Without a process group there is one rank.

    Args:
        pattern: the whole structure. The result does not keep it.
        owners: each node's rank in the group; by default consecutive blocks with about equally many entries.
        group: a `torch.distributed` process group; by default all processes.

    Returns:
        A `Shard`, which lists this rank's nodes and parameters and makes its operators.

    Raises:
        ValueError: on every rank, if the pattern is not square, `owners` does not name a rank for each node, or
            the ranks' patterns or owners differ.

    Examples:
        >>> part = sm.distributed.shard(sm.grid(3))
        >>> W = part.operator(torch.tensor([2.0, 3.0])[part.params])
        >>> part.gather_nodes(W @ torch.tensor([1.0, 10.0, 100.0])[part.nodes])
        tensor([ 20., 302.,  30.])
    """
    return Shard(Rows(pattern, owners, Ranks(group)))


class Shard:
    """One rank's rows of a pattern, as `shard` returns them. All ranks call its methods together.

    Examples:
        >>> part = sm.distributed.shard(sm.grid(3))
        >>> part.nodes, part.params
        (tensor([0, 1, 2]), tensor([0, 1]))
    """

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    @property
    def nodes(self) -> Tensor:
        """The nodes that this rank owns, ascending, as a fresh CPU tensor."""
        return torch.from_numpy(self._rows.nodes.listed())

    @property
    def params(self) -> Tensor:
        """The parameters that this rank's rows use, ascending, as a fresh CPU tensor."""
        return torch.from_numpy(self._rows.params.listed())

    @property
    def n_nodes(self) -> int:
        """`len(part.nodes)`, without listing them."""
        return self._rows.nodes.count

    @property
    def n_params(self) -> int:
        """`len(part.params)`, without listing them."""
        return self._rows.params.count

    @outside_graphs
    def operator(self, theta: Tensor, *, backend: str = "auto") -> ShardedOperator:
        """This rank's rows of the matrix.

        Gradients are those of the sum of all ranks' losses. A parameter that several ranks use gets the same
        whole gradient on each.

        Args:
            theta: `(..., n_params)`, the values of `part.params`.
            backend: as for `Operator`.

        Returns:
            A `ShardedOperator`.

        Raises:
            ValueError: on every rank, if θ has the wrong length on any of them.

        Examples:
            >>> part = sm.distributed.shard(sm.grid(3))
            >>> part.operator(torch.ones(part.n_params)).shape
            torch.Size([3, 3])
        """
        rows = self._rows
        with rows.ranks.checking():
            _check_length(rows, theta)
            local = Operator(rows.pattern, theta, backend=backend)
        rows.ranks.agree(
            f"makes an operator of sharding {rows.name} with batch axes {tuple(theta.shape[:-1])} in {theta.dtype}"
        )
        return ShardedOperator(rows, local, False)

    @outside_graphs
    def gather_nodes(self, x: Tensor, *, dim: int | None = None) -> Tensor:
        """The values of all nodes, on every rank.

        Args:
            x: the values of this rank's nodes, in any dtype.
            dim: the node axis. By default it is that of `W @ x`, or else that of `W.matvec(x)`, whichever
                has the right size on every rank.

        Returns:
            A tensor like x, with all nodes on its node axis.

        Raises:
            ValueError: if no axis of x has this rank's number of nodes.

        Examples:
            >>> part = sm.distributed.shard(sm.grid(3))
            >>> part.gather_nodes(part.nodes)
            tensor([0, 1, 2])
        """
        rows, n = self._rows, self.n_nodes
        with rows.ranks.checking():
            check_tensor(x)
            axes = [-min(x.ndim, 2), -1] if dim is None else [_as_axis(dim, x)]
            if n not in [x.shape[axis] for axis in axes]:
                raise ValueError(
                    f"x has shape {tuple(x.shape)} but this rank has {n} nodes. Pass the values at part.nodes, "
                    "and name their axis with dim= unless it is one of the last two."
                )
        fits = rows.ranks.agree(f"gathers nodes on axis {axes[0]}", *(x.shape[axis] == n for axis in axes))
        if not any(fits):
            raise ValueError("The ranks' x have their nodes on different axes. Name the axis with dim=.")
        return self._gather(x, axes[fits.index(True)], rows.nodes, rows.whole_nodes, False)

    @outside_graphs
    def gather_params(self, theta: Tensor) -> Tensor:
        """The whole θ, on every rank. Gradients and optimiser state are gathered in the same way.

        Args:
            theta: the values of `part.params` on its last axis, in any dtype.

        Returns:
            `(..., pattern.n_params)`. A parameter that no term uses is 0.

        Raises:
            ValueError: on every rank, if θ has the wrong length, or the ranks' copies of a parameter differ.

        Examples:
            >>> part = sm.distributed.shard(sm.grid(3))
            >>> part.gather_params(torch.tensor([2.0, 3.0])[part.params])
            tensor([2., 3.])
        """
        rows = self._rows
        with rows.ranks.checking():
            check_tensor(theta)
            _check_length(rows, theta)
        return self._gather(theta, -1, rows.params, rows.whole_params, True)

    def _gather(self, values: Tensor, dim: int, mine: Spans, size: int, of_params: bool) -> Tensor:
        ranks, copies = self._rows.ranks, self._rows.copies

        def forward(part: Tensor) -> Tensor:
            shape = list(part.shape)
            shape[dim] = size
            with ranks.checking():
                if part.is_cpu:
                    need = math.prod(shape) * part.itemsize + 8 * mine.count
                    require_memory(need, f"The whole tensor {tuple(shape)}", "Save each rank's part instead.")
                index = torch.from_numpy(mine.listed()).to(part.device)
                whole = part.new_zeros(shape).index_copy_(dim, index, part)
            ranks.agree("has room for the whole tensor")
            if of_params:
                echoes = copies.echoes.on(part.device)
                whole.index_fill_(dim, index[echoes], 0)
            # Each byte comes from one rank and is 0 on the others, so their sum is exact in any dtype.
            ranks.reduce(whole.view(-1).view(torch.uint8))
            if of_params:
                _require_equal_copies(ranks, part[..., echoes], whole[..., index[echoes]])
            return whole

        def adjoint(whole: Tensor) -> Tensor:
            return ranks.reduce(whole).index_select(dim, torch.from_numpy(mine.listed()).to(whole.device))

        name = f"gathers the {'parameters' if of_params else 'nodes'} of sharding {self._rows.name}"
        return LinearMap(ranks, name, forward, adjoint, dim)(values)

    def __deepcopy__(self, memo: dict[int, Any]) -> Shard:
        return self

    def __reduce__(self) -> Any:
        raise TypeError(NOT_SAVED)

    def __repr__(self) -> str:
        rows = self._rows
        return (
            f"Shard(rank={rows.ranks.rank} of {rows.ranks.size}, nodes={self.n_nodes} of {rows.whole_nodes}, "
            f"params={self.n_params} of {rows.whole_params}, halo={rows.halo.count})"
        )


def _check_length(rows: Rows, theta: Any) -> None:
    if isinstance(theta, Tensor) and theta.shape[-1:] != (rows.params.count,):
        raise ValueError(
            f"theta has shape {tuple(theta.shape)} but this rank's rows use {rows.params.count} of the pattern's "
            f"{rows.whole_params} parameters. Pass theta[..., part.params]."
        )


def _as_axis(dim: Any, x: Tensor) -> int:
    axis = as_int(dim, "dim")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"dim must be an axis of x, which has shape {tuple(x.shape)}, but is {axis}. Pass one."
        )
    return axis % x.ndim - x.ndim


def _require_equal_copies(ranks: Ranks, own: Tensor, taken: Tensor) -> None:
    """Rounding may differ with a value's place in its vector, so only more than that counts."""
    inexact = own.is_floating_point() or own.is_complex()
    slack = torch.finfo(own.dtype).eps ** 0.5 if inexact else 0.0
    scale = float(taken.abs().nan_to_num(0, 0).max()) if inexact and taken.numel() else 0.0
    if not ranks.agree("compares copies", torch.allclose(own, taken, 0, slack * scale, equal_nan=True))[0]:
        raise ValueError(
            "Ranks hold different copies of a parameter that they share, so no one θ is what all of them trained. "
            "Start the copies equal, as theta[part.params] does, and update each value from its own gradient alone: "
            "clip gradients by value, not by norm."
        )
