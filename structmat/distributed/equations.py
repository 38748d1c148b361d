"""`sm.linalg.solve` on a sharded operator: its arguments, and its derivatives, which are solves again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._util.checks import as_array, as_choice, as_flag, as_int
from .._util.torch_private import forward_mode_on
from ..kernels.derivatives import batch_first
from ..linalg.arguments import as_options
from ..linalg.iterative import DEFAULT_TOLERANCES, default_maxiter
from ..linalg.solver import Info
from ..operator import Operator, check_tensor
from .cg import Options, Solver
from .derivatives import Call, contract, describe, merge_mapped, primals, require_values, swapped, trained
from .matrix import Layout, Matrix, layout_for, multiply, times
from .preconditioners import Preconditioner
from .problem import Problem
from .ranks import Ranks


def solve(
    call: Call,
    matrix: Matrix,
    precise: Callable[[], Matrix],
    b: Tensor,
    *,
    fixed: Any = None,
    dim: int | None = None,
    method: str = "auto",
    rtol: float | None = None,
    maxiter: int | None = None,
    x0: Tensor | None = None,
    preconditioner: Any = "auto",
    nullspace: str | None = None,
    return_info: bool = False,
) -> Any:
    rows, ranks, dtype = call.rows, call.rows.ranks, matrix.theta.dtype
    with ranks.checking():
        if dtype not in DEFAULT_TOLERANCES:
            raise TypeError(f"A sharded solve needs float32 or float64, but theta is {dtype}. Convert it.")
        as_choice(method, "For a sharded operator, method", ("auto", "iterative", "cg"))
        checked = as_options(
            Operator(rows.block, matrix.theta), method, rtol, maxiter, preconditioner, nullspace
        )
        as_flag(return_info, "return_info")
        if dim is not None and as_int(dim, "dim") != -1:
            raise ValueError(f"dim must be None or -1, but is {dim!r}. Move the node axis with movedim.")
        _require_tensor(b, "b")
        fixed = None if fixed is None else _as_fixed(fixed, rows.nodes.count, b.device)
        layout = layout_for(rows, matrix, b, "b", dim, fixed)
        if x0 is not None:
            _require_tensor(x0, "x0")
            if x0.shape not in (b.shape, layout.shape) or (x0.dtype, x0.device) != (b.dtype, b.device):
                raise ValueError(
                    f"x0 must be like the solution, {layout.shape} in {b.dtype} on {b.device}, but is "
                    f"{tuple(x0.shape)} in {x0.dtype} on {x0.device}. Pass this rank's part of the guess."
                )
        if callable(preconditioner):
            preconditioner = _on_layout(preconditioner, layout, dtype, ranks)
        limit = default_maxiter(rows.whole_nodes) if checked.maxiter is None else checked.maxiter
        tolerance, eps = checked.rtol or DEFAULT_TOLERANCES[dtype][0], torch.finfo(dtype).eps
        options = Options(tolerance, rtol is not None, limit, preconditioner, nullspace is not None, eps)
    ranks.agree(
        f"solves in {dtype} with rtol={checked.rtol}, maxiter={limit}, nullspace={nullspace}, "
        f"preconditioner={'a function' if callable(preconditioner) else preconditioner}, "
        f"{'no' if x0 is None else 'an'} x0 and {'no' if fixed is None else 'a'} mask of fixed nodes"
    )
    matrix, data, known = layout.matrix(precise()), layout.data(b.double()), None
    if fixed is not None:
        fixed = layout.per_node(fixed)
        known = torch.where(fixed, data, 0)
        data = data - multiply(call, matrix, known)
    system = _System(call, options, first=True)
    x = _solve(system, data, None if x0 is None else layout.data(x0.detach()), fixed, matrix)
    x = layout.restore(x if known is None else x + known).to(dtype)
    return (x, system.kept["info"]) if return_info else x


def _require_tensor(data: Any, name: str) -> None:
    if not isinstance(data, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(data).__name__}. Use torch.as_tensor.")
    check_tensor(data)


def _as_fixed(fixed: Any, n: int, device: torch.device) -> Tensor:
    mask = fixed if isinstance(fixed, Tensor) else torch.tensor(as_array(fixed, "fixed").copy())
    if mask.dtype != torch.bool and mask.numel():
        raise TypeError(f"fixed must be a bool mask, but holds {mask.dtype}. Pass a mask, not indices.")
    if mask.shape[-1:] != (n,):
        raise ValueError(
            f"fixed has shape {tuple(mask.shape)} but this rank has {n} nodes. Pass fixed[..., part.nodes]."
        )
    return mask.to(device, torch.bool, copy=True)


def _on_layout(function: Any, layout: Layout, dtype: torch.dtype, ranks: Ranks) -> Preconditioner:
    """The caller's preconditioner, which takes and returns the solution's shape."""

    def once(r: Tensor) -> Tensor:
        r = r.to(dtype, copy=True)
        z = function(layout.restore(r))
        if not isinstance(z, Tensor) or (z.shape, z.dtype, z.device) != (layout.shape, r.dtype, r.device):
            got = (
                f"{tuple(z.shape)} in {z.dtype} on {z.device}" if isinstance(z, Tensor) else type(z).__name__
            )
            raise ValueError(
                f"The preconditioner must return a tensor like the residual, {layout.shape} in {r.dtype} on "
                f"{r.device}, but returned {got}. Convert its result."
            )
        return layout.data(z).double()

    def precondition(r: Tensor) -> Tensor:
        with ranks.checking():  # under vmap, several residuals lie side by side
            z = torch.cat([
                torch.cat([once(part) for part in block.split(layout.sizes[1], 1)], 1)
                for block in r.split(layout.sizes[0])
            ])  # fmt: skip
        ranks.agree("has applied its preconditioner")
        return z

    return precondition


@dataclass
class _System:
    """The solves of one call, forward and backward, which share a solver."""

    call: Call
    options: Options
    transpose: bool = False
    #: The caller's own solve, whose b is checked. A gradient that is not finite just passes through.
    first: bool = False
    name: str = ""
    kept: dict[str, Any] = field(default_factory=dict)


def _solve(system: _System, b: Tensor, guess: Tensor | None, fixed: Tensor | None, matrix: Matrix) -> Tensor:
    rows = system.call.rows
    name = f"call {rows.ranks.clock} of sharding {rows.name}{trained(b=b, **matrix._asdict())}"
    return _Solve.apply(replace(system, name=name), b, guess, fixed, *matrix)


def _require_finite(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and not tensor.isfinite().all():
            name = name if name in ("theta", "b", "x0") else "The matrix"
            raise ValueError(f"{name} must be finite, but holds NaN or infinity. Find the step that made it.")


class _Solve(Function):
    """x is zero at the fixed nodes. The matrix is symmetric, but its tangents need not be."""

    @staticmethod
    def forward(
        system: _System, b: Tensor, guess: Tensor | None, fixed: Tensor | None, *parts: Any
    ) -> Tensor:
        ranks, matrix, kept = system.call.rows.ranks, Matrix(*parts), system.kept
        with ranks.checking():
            require_values(b, guess, fixed, *matrix)
            if system.first:
                _require_finite(**matrix._asdict(), b=b, x0=guess)
        ranks.agree(f"solves for {describe(b)} ({system.name})")
        if not b.shape[0] * b.shape[1] * b.shape[3]:
            kept["info"] = Info("cg", 0, 0.0)
            return b.clone()
        if "solver" not in kept:
            problem = Problem(system.call, matrix.detach(), fixed, system.options.eps)
            kept["solver"] = Solver(problem, system.options)
        x, *outcome = kept["solver"].solve(b, guess, system.first)
        kept["info"] = Info("cg", *outcome)
        return x

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.system = replace(inputs[0], first=False)
        ctx.save_for_backward(output, *inputs[3:])
        ctx.save_for_forward(output, *inputs[3:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * 8
        system, call, needs = ctx.system, ctx.system.call, ctx.needs_input_grad[4:]
        with call.rows.ranks.checking():
            x, fixed, theta, left, right, diagonal = ctx.saved_tensors
        call.rows.ranks.agree(f"runs the backward pass of {system.name}")
        matrix = Matrix(theta, left, right, diagonal)
        db = _solve(replace(system, transpose=not system.transpose), grad, None, fixed, matrix)
        u, v = (x, -db) if system.transpose else (-db, x)  # the matrix's gradient is u vᵀ
        lu, rv = times(left, u), times(right, v)
        return (
            *(None, db, None, None),
            contract(call, None, lu, rv) if needs[0] else None,
            (u * contract(call, theta, None, rv)).sum_to_size(left.shape) if needs[1] else None,
            (v * contract(call, theta, lu, None)).sum_to_size(right.shape) if needs[2] else None,
            (u * v).sum_to_size(diagonal.shape) if needs[3] else None,
        )

    @staticmethod
    def jvp(ctx: Any, _: None, db: Tensor | None, *tangents: Any) -> Tensor:
        system, call = ctx.system, ctx.system.call
        with forward_mode_on():
            x, fixed, *parts = primals(ctx.saved_tensors)
            change = torch.zeros_like(x) if db is None else db
            for k, tangent in enumerate(tangents[2:5]):
                if tangent is not None:
                    moved = Matrix(*swapped(parts[:3], k, tangent))
                    change = change - multiply(replace(call, constants=k > 0), moved, x, system.transpose)
            if tangents[5] is not None:
                change = change - tangents[5] * x
            return _solve(system, change, None, fixed, Matrix(*parts))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], system: _System, *tensors: Any) -> tuple[Tensor, int]:
        size, dims = info.batch_size, in_dims[1:]
        if any(dim is not None for dim in dims[2:]):
            b, guess, fixed, *parts = merge_mapped(size, dims, tensors)
            return _solve(system, b, guess, fixed, Matrix(*parts)).unflatten(0, (size, -1)), 0
        b, guess = (  # one matrix for all: the mapped axis joins the batch
            None if data is None else batch_first(data, dim, size).transpose(0, 1).flatten(1, 2)
            for data, dim in zip(tensors[:2], dims, strict=False)
        )
        assert b is not None
        return _solve(system, b, guess, tensors[2], Matrix(*tensors[3:])).unflatten(1, (size, -1)), 1
