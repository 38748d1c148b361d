"""`layer.weight`: the matrix as a tensor that is made only when it is read, and cannot be written to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from .._util.modes import are_plain, outside_graphs
from .._util.torch_private import (
    changes,
    has_storage,
    last_node_is_only_read,
    map_tensors,
    never_traced,
    only_reverse_mode,
    tensor_without_memory,
    without_subclasses,
    writes,
)
from ..operator import Operator
from ..operator.freshness import STALE

READ_ONLY = (
    "The weight of an sm.nn.Linear is the matrix that its theta gives, so it cannot be written to, trained or "
    "replaced. Use layer.theta, which is the parameter; for a dense copy, use layer.weight.clone()."
)
_VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}
_SIZES = {"size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "__len__", "__hash__"}
_FREE = _SIZES | {"is_floating_point", "is_complex", "is_contiguous", "get_device", "storage_offset"}
#: What only a parameter can answer or take.
_OF_A_PARAMETER = {
    "grad",
    "requires_grad_",
    "register_hook",
    "register_post_accumulate_grad_hook",
    "retain_grad",
}


def weight_of(W: Operator) -> Tensor:
    """A graph, a tracer and a transform cannot see through a tensor without memory, so they get it dense."""
    if torch.compiler.is_dynamo_compiling():
        dense = W.to_dense().clone()
        if last_node_is_only_read():
            return dense
        del dense
    return _read_only_weight(W)


def _read_only_weight(W: Operator) -> Tensor:
    if torch.jit.is_tracing() or not (only_reverse_mode() and (W.theta.is_meta or are_plain(W.theta))):
        return _view(W.to_dense(), W)
    with torch.inference_mode(False), torch.set_grad_enabled(not W.theta.is_inference()):
        return _AsMatrix.apply(W.theta, W)


_read_only_weight = never_traced(_read_only_weight, READ_ONLY)


class ReadOnly(Tensor):
    """The matrix or a view of it. Functions get a dense copy, and raise if they write to that."""

    is_layer_weight = True  # `Operator` refuses it as θ
    operator: Operator
    _changes: int | None = None

    def dense(self) -> Tensor:
        if self._changes != changes(self.operator.theta):
            raise RuntimeError(STALE)
        with without_subclasses(), torch.inference_mode(False):
            return self.as_subclass(Tensor)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(READ_ONLY)

    apply_ = map_ = map2_ = set_ = _refuse  # writes that a copy's count of changes would not show

    @classmethod
    @outside_graphs
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (name, access), kwargs = _name_of(function), kwargs or {}
        is_whole = bool(args) and isinstance(args[0], Weight)
        if (access == "__set__" and (is_whole or name == "data")) or (is_whole and name in _OF_A_PARAMETER):
            raise RuntimeError(READ_ONLY)
        if any(isinstance(t, Weight) for t in _differentiated(function, args, kwargs)):
            raise RuntimeError(READ_ONLY)
        if name in _FREE or name in _OF_A_PARAMETER or (access and name not in _VIEWS):
            with without_subclasses():
                return function(*args, **kwargs)
        if function is F.linear and (y := _linear(*args, **kwargs)) is not None:
            return y
        if function is F.multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function"):
            return torch.overrides.redispatch_function(function, types, args, kwargs)  # down to its F.linear
        if is_whole and name in ("data_ptr", "untyped_storage", "storage"):
            raise RuntimeError(f"{name} needs memory, and this weight has none. {READ_ONLY}")
        return _on_copies(function, args, kwargs)


class Weight(ReadOnly):
    """The whole matrix. It has no memory, and follows θ as that trains."""

    def dense(self) -> Tensor:
        is_on = torch.is_grad_enabled() and not self.operator.theta.is_inference()
        with torch.inference_mode(False), torch.set_grad_enabled(is_on):  # inference tensors count no changes
            return self.operator.to_dense()

    @classmethod
    @outside_graphs
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers that pass `__torch_function__` by. Autograd has seen the call already."""
        if function is torch.ops.prim.device.default:
            return args[0].operator.device
        if writes(function) and isinstance(args[0], Weight):
            raise RuntimeError(READ_ONLY)
        args, kwargs = map_tensors(Weight, lambda w: w.operator.detach().to_dense(), (args, kwargs or {}))
        return function(*args, **kwargs)


class _AsMatrix(Function):
    """The node through which a custom `Function` that takes the weight reaches θ."""

    @staticmethod
    def forward(ctx: Any, theta: Tensor, W: Operator) -> Tensor:
        ctx.save_for_backward(theta)  # so that a change before the backward pass is noticed
        ctx.pattern = W.pattern
        weight = tensor_without_memory(Weight, W.shape, theta)
        weight.operator = W
        return weight

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        theta, builds_graph = ctx.saved_tensors[0].detach().requires_grad_(), torch.is_grad_enabled()
        with torch.enable_grad():
            dense = Operator(ctx.pattern, theta).to_dense()
        return torch.autograd.grad(dense, theta, g, create_graph=builds_graph)[0], None


def _name_of(function: Any) -> tuple[str, str | None]:
    """A function's name, or an attribute's with `"__get__"` or `"__set__"`."""
    name = getattr(function, "__name__", "")
    return (
        (getattr(function.__self__, "__name__", ""), name) if name in ("__get__", "__set__") else (name, None)
    )


def _differentiated(function: Any, args: Any, kwargs: Any) -> Any:
    """The tensors whose gradients this call asks for."""
    if function is torch.autograd.backward:
        return kwargs.get("inputs") or ()
    return args[1] if function is torch.autograd.grad else ()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not isinstance(weight, Weight) or isinstance(input, ReadOnly) or input.is_nested:
        return None
    if input.layout != torch.strided:
        return None
    y = weight.operator.matvec(input)
    return y if bias is None else y + bias.to(y.dtype)


def _on_copies(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    copies: list[tuple[Tensor, int | None, Operator]] = []

    def copy_of(weight: ReadOnly) -> Tensor:
        dense = weight.dense()
        copies.append((dense, changes(dense), weight.operator))
        return dense

    def protected(result: Tensor) -> Tensor:
        sources = (W for dense, _, W in copies if _shares_memory(result, dense))
        return result if (W := next(sources, None)) is None else _view(result, W)

    args, kwargs = map_tensors(ReadOnly, copy_of, (args, kwargs))
    with without_subclasses():
        result = function(*args, **kwargs)
    if any(changes(dense) != before for dense, before, _ in copies):
        raise RuntimeError(READ_ONLY)
    if isinstance(result, np.ndarray):
        result.flags.writeable = False
    return map_tensors(Tensor, protected, result)


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    a, b = torch.func.debug_unwrap(a), torch.func.debug_unwrap(b)
    return a.layout == torch.strided and has_storage(a) and a.untyped_storage() is b.untyped_storage()


def _view(dense: Tensor, W: Operator) -> Tensor:
    if type(dense) is not Tensor:  # fake or sharded
        return dense
    with torch.inference_mode(False):
        view = dense.as_subclass(ReadOnly)
    view.operator, view._changes = W, changes(W.theta)
    return view
