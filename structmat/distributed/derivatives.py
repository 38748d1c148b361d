"""Derivative and batching rules across ranks.

Gradients are those of the sum of all ranks' losses. A parameter's copies stand for one value: its tangent and
its gradient are the same on each. With that, the derivative of each contraction is the other two, as in one
process, so the rules hold to any order.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from .._util.modes import are_plain
from .._util.torch_private import forward_mode_on, only_reverse_mode
from ..kernels.derivatives import batch_first
from .ranks import Ranks
from .rows import Rows

THETA, G, X = range(3)
_NAMES = ("dθ", "W·x", "Wᵀ·g")
Map = Callable[[Tensor], Tensor]


@dataclass
class Call:
    """A contraction's arguments other than its tensors."""

    rows: Rows
    backend: str
    constants: bool = True
    #: Tells the ranks apart that run the backward passes of different calls.
    name: str = ""
    #: x at the halo, which a product leaves here for its backward pass.
    halo: Tensor | None = None


def contract(call: Call, theta: Tensor | None, g: Tensor | None, x: Tensor | None) -> Tensor:
    """Σ coef · θ[param] · g[row] · x[col], with the factor that is `None` left open.

    So it is dθ, W·x or Wᵀ·g. θ is `(matrices, n_params)`, and data is `(matrices, batch, nodes, features)`.
    """
    name = f"call {call.rows.ranks.clock} of sharding {call.rows.name}{trained(theta=theta, g=g, x=x)}"
    return _Contraction.apply(theta, g, x, replace(call, name=name, halo=None))


def trained(**tensors: Tensor | None) -> str:
    """Names those that need a gradient: all ranks must take part in the same backward pass."""
    names = [name for name, tensor in tensors.items() if tensor is not None and tensor.requires_grad]
    return f", with requires_grad on {' and '.join(names)}" if names and torch.is_grad_enabled() else ""


def require_values(*tensors: Tensor | None) -> None:
    if not are_plain(*(tensor for tensor in tensors if tensor is not None)):
        raise NotImplementedError(
            "A sharded operator needs ordinary tensors with values, but got a meta, fake or subclassed one, or "
            "runs under export, a dispatch mode or is_grads_batched. Call it eagerly, and batch with torch.func."
        )


def describe(data: Tensor) -> str:
    """All that decides the size of a node's message."""
    matrices, batch, _, features = data.shape
    return f"{matrices} matrices, batch {batch} and {features} features in {data.dtype} on {data.device.type}"


def conj(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.conj()


def swapped(tensors: list[Any], place: int, tensor: Tensor | None) -> list[Any]:
    return [*tensors[:place], tensor, *tensors[place + 1 :]]


def primals(tensors: tuple[Tensor | None, ...]) -> list[Any]:
    """For a `jvp` rule under `forward_mode_on`: the tensors without this level's tangent."""
    return [None if tensor is None else forward_ad.unpack_dual(tensor).primal for tensor in tensors]


def merge_mapped(size: int, in_dims: tuple[Any, ...], tensors: tuple[Tensor | None, ...]) -> list[Any]:
    """For a `vmap` rule: the mapped axis joins the matrices."""
    return [
        None if tensor is None else batch_first(tensor, dim, size).flatten(0, 1)
        for tensor, dim in zip(tensors, in_dims, strict=False)
    ]


class _Contraction(Function):
    @staticmethod
    def forward(theta: Any, g: Any, x: Any, call: Call) -> Tensor:
        rows, wanted = call.rows, [factor is None for factor in (theta, g, x)].index(True)
        with rows.ranks.checking():
            require_values(theta, g, x)
        rows.ranks.agree(f"takes {_NAMES[wanted]} of {describe(g if x is None else x)} ({call.name})")
        if wanted == THETA:
            return rows.outer(call.backend, g, x)
        if wanted == X:
            return rows.transposed(call.backend, theta, g, call.constants)
        y, halo = rows.product(call.backend, theta, x, call.constants)
        call.halo = halo.detach()
        return y

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *factors, ctx.call = inputs
        ctx.open, needs = [factor is None for factor in factors].index(True), ctx.needs_input_grad
        # Each factor is needed only for the other's gradient.
        ctx.save_for_backward(*(f if sum(needs) > needs[k] else None for k, f in enumerate(factors)))
        ctx.save_for_forward(*factors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, None
        call, needs = ctx.call, ctx.needs_input_grad[:3]
        rows = call.rows
        with rows.ranks.checking():
            factors = [conj(factor) for factor in ctx.saved_tensors]
        factors[ctx.open] = grad
        theta, g, x = factors
        direct = (
            call.halo is not None
            and needs[THETA]
            and not (torch.is_grad_enabled() or grad.is_complex())
            and only_reverse_mode()
            and are_plain(grad, x)
        )
        rows.ranks.agree(f"runs the backward pass of {call.name}" + ("" if direct else ", step by step"))
        if direct and needs[X]:
            dtheta, dx = rows.backward(call.backend, theta, g, x, call.halo, call.constants)
            return dtheta, None, dx, None
        if direct:
            return rows.outer(call.backend, g, x, call.halo), None, None, None
        call = replace(call, constants=call.constants and ctx.open != THETA)
        grads = [contract(call, *swapped(factors, k, None)) if needs[k] else None for k in range(3)]
        return *grads, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        """The product rule. The constant terms drop out where a tangent stands in θ's place."""
        with forward_mode_on():
            factors, parts = primals(ctx.saved_tensors), []
            for k, tangent in enumerate(tangents[:3]):
                if tangent is not None:
                    call = replace(ctx.call, constants=ctx.call.constants and k != THETA)
                    parts.append(contract(call, *swapped(factors, k, tangent)))
            return sum(parts[1:], parts[0])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        result = contract(inputs[3], *merge_mapped(info.batch_size, in_dims, inputs[:3]))
        return result.unflatten(0, (info.batch_size, len(result) // info.batch_size)), 0


def linear(ranks: Ranks, name: str, x: Tensor, forward: Map, adjoint: Map, dim: int | None = None) -> Tensor:
    """`forward(x)`, for a linear map that communicates and takes any leading axes.

    x has the same shape on every rank, except on the axis `dim`, which is negative.
    """
    return _Linear.apply(
        x, _Pair(ranks, f"{name} (call {ranks.clock}{trained(it=x)})", forward, adjoint, dim)
    )


@dataclass
class _Pair:
    ranks: Ranks
    name: str
    forward: Map
    adjoint: Map
    dim: int | None


class _Linear(Function):
    @staticmethod
    def forward(x: Tensor, pair: _Pair) -> Tensor:
        with pair.ranks.checking():
            require_values(x)
        shape = ", ".join(
            "·" if axis - x.ndim == pair.dim else str(size) for axis, size in enumerate(x.shape)
        )
        pair.ranks.agree(f"{pair.name} with shape ({shape}) in {x.dtype} on {x.device.type}")
        return pair.forward(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pair = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        pair = ctx.pair
        back = replace(pair, name=f"backwards {pair.name}", forward=pair.adjoint, adjoint=pair.forward)
        return _Linear.apply(grad, back), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        with forward_mode_on():
            return _Linear.apply(tangent, ctx.pair)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], x: Tensor, pair: _Pair) -> tuple[Tensor, int]:
        return _Linear.apply(x.movedim(in_dims[0], 0), pair), 0


def total(ranks: Ranks, tensor: Tensor) -> Tensor:
    """A fresh sum over the ranks."""
    return ranks.reduce(tensor.clone(memory_format=torch.contiguous_format))


def replicated(ranks: Ranks, value: Tensor) -> Tensor:
    """A value of which every rank has a copy, so that each copy gets the whole gradient."""

    def same(copy: Tensor) -> Tensor:
        ranks.agree(
            f"uses the scalar {copy.resolve_conj().resolve_neg().tolist()}",
            advice="Pass the same on every rank: reduce a local statistic first, or pass one value a node.",
        )
        return copy.clone()

    return linear(ranks, "uses a scalar", value, same, lambda grad: total(ranks, grad))
