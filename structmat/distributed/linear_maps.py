"""Linear maps that communicate, as differentiable functions: the derivative of each is its adjoint.

Gradients are those of the sum of all ranks' losses. The copies of a parameter or a scalar stand for one value,
so making them is the identity, and its adjoint gives each copy the sum of all copies' gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._util.modes import are_plain
from .._util.torch_private import forward_mode_on
from .ranks import Ranks


@dataclass(frozen=True)
class LinearMap:
    """Both functions take any leading axes. Only the size of the axis `dim`, which is negative, differs by rank."""

    ranks: Ranks
    #: What the ranks must agree that they are doing.
    action: str
    forward: Callable[[Tensor], Tensor]
    #: It may overwrite its argument.
    adjoint: Callable[[Tensor], Tensor]
    dim: int | None = None
    #: Whether `forward` sends nothing, and so needs no agreement.
    is_silent: bool = False
    #: Whether only our own products see the result, so that no one else holds its gradient.
    is_private: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return _Apply.apply(
            x, replace(self, action=f"{self.action} (call {self.ranks.clock}{trained(it=x)})")
        )

    def transposed(self, overwrites: bool = False) -> LinearMap:
        def forward(y: Tensor) -> Tensor:
            keep = not (overwrites and y.is_contiguous())
            return self.adjoint(y.clone(memory_format=torch.contiguous_format) if keep else y)

        return LinearMap(self.ranks, f"backwards {self.action}", forward, self.forward, self.dim)


def trained(**tensors: Any) -> str:
    """Names those that need a gradient: all ranks must take part in the same backward pass."""
    names = [name for name, tensor in tensors.items() if getattr(tensor, "requires_grad", False)]
    return f", with requires_grad on {' and '.join(names)}" if names and torch.is_grad_enabled() else ""


class _Apply(Function):
    @staticmethod
    def forward(x: Tensor, linear: LinearMap) -> Tensor:
        with linear.ranks.checking():
            if not are_plain(x):
                raise NotImplementedError(
                    "A sharded operator needs ordinary tensors with values, but got a meta, fake or subclassed "
                    "one, or runs under export, a dispatch mode or is_grads_batched. Call it eagerly, and batch "
                    "with torch.func."
                )
        if not linear.is_silent:
            shape = ", ".join(
                "·" if axis - x.ndim == linear.dim else str(n) for axis, n in enumerate(x.shape)
            )
            linear.ranks.agree(f"{linear.action} with shape ({shape}) in {x.dtype} on {x.device.type}")
        return linear.forward(x).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.linear = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        overwrites = ctx.linear.is_private and not torch.is_grad_enabled()
        return _Apply.apply(grad, ctx.linear.transposed(overwrites)), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        with forward_mode_on():
            return _Apply.apply(tangent, ctx.linear)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], x: Tensor, linear: LinearMap) -> tuple[Tensor, int]:
        return _Apply.apply(x.movedim(in_dims[0], 0), linear), 0
