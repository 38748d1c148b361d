"""One layer from dense to sparse and back, in place: the module and its `Parameter` stay the same objects."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import prune

from .._util.modes import without_autocast
from ..builders.masks import from_entries
from ..operator import Operator
from ..pattern import Pattern
from .changes import Changes
from .checkpoint import FINGERPRINT, PACKED
from .linear import Linear, current
from .tables import Parameters, buffers

_OF_A_SPARSE_LAYER = ("pattern", "bias_pattern", "dim", "backend", "_transposed_class")


def dense_class(module: Module) -> type[Module] | None:
    """The plain class that a convertible dense layer should behave as, or `None` for any other module."""
    if isinstance(module, torch.nn.Linear):
        return torch.nn.Linear
    is_named_so = type(module).__name__ == "Conv1D" and hasattr(module, "nf") and hasattr(module, "bias")
    return type(module) if is_named_so and getattr(getattr(module, "weight", None), "ndim", 0) == 2 else None


def is_transposed(layer: Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer whose weight is `(in, out)`."""
    return not isinstance(layer, torch.nn.Linear)


def acts_as_linear(layer: Any) -> bool:
    """A class is known here by its name only, so it is tried on a few inputs."""
    weight = layer.weight.detach()
    x = torch.arange(3.0 * len(weight), device=weight.device).sin().to(weight.dtype).view(1, 3, -1)
    with torch.no_grad(), without_autocast(x):
        try:
            y, want = layer.forward(x), torch.addmm(layer.bias, x[0], weight)[None]
        except (RuntimeError, TypeError, ValueError):
            return False
    return y.shape == want.shape and bool((y - want).abs().max() <= 0.02 * want.abs().max())


def shape_of(layer: Any) -> tuple[int, int]:
    """`(out, in)`."""
    if isinstance(layer, Linear | torch.nn.Linear):
        return layer.out_features, layer.in_features
    return layer.weight.shape[1], layer.weight.shape[0]


def without_smallest(values: Tensor, count: int) -> Tensor:
    """True for all but the `count` that are smallest in magnitude."""
    smallest = values.abs().topk(count, largest=False, sorted=False).indices
    return torch.ones_like(values, dtype=torch.bool).index_fill_(0, smallest, False)


def prune_dense(layer: Any, sparsity: float | None, changes: Changes) -> None:
    weight = current(layer, "weight").detach()
    if sparsity is None:
        kept = weight != 0
    else:
        kept = without_smallest(weight.flatten(), round(sparsity * weight.numel())).view(weight.shape)
        kept &= getattr(layer, "weight_mask", kept) != 0

    def oriented(matrix: Tensor) -> Tensor:
        return matrix.T if is_transposed(layer) else matrix

    shape, kept = shape_of(layer), oriented(kept)
    rows, cols = np.divmod(np.flatnonzero(kept.cpu().numpy()), max(shape[1], 1))
    changes.move(_weight_of(layer), lambda values, _: oriented(values)[kept], oriented(weight)[kept])
    _become_sparse(layer, from_entries(shape, rows, cols, False), changes)


def make_blank(layer: Any, pattern: Pattern, changes: Changes) -> None:
    """Make a dense layer sparse, for weights that are about to be loaded."""
    changes.move(_weight_of(layer), lambda old, fill: old.new_full((pattern.n_params,), fill))
    _become_sparse(layer, pattern, changes)


def _weight_of(layer: Any) -> Tensor:
    return layer.weight_orig if hasattr(layer, "weight_orig") else layer.weight


def _become_sparse(layer: Any, pattern: Pattern, changes: Changes) -> None:
    """A mask on the weight is now the pattern. One on the bias stays, as do attributes that others have set."""
    weight = _weight_of(layer)
    attributes = vars(layer) | buffers(layer, pattern, True, weight.device)
    attributes.pop("weight", None)
    attributes["_buffers"].pop("weight_mask", None)
    others = {name: value for name, value in layer._parameters.items() if value is not weight}
    hooks = {key: hook for key, hook in layer._forward_pre_hooks.items() if hook._tensor_name != "weight"}
    attributes |= {
        "_parameters": Parameters({"theta": weight, **others}),
        "_forward_pre_hooks": OrderedDict(hooks),
        "pattern": pattern,
        "out_features": pattern.shape[0],
        "in_features": pattern.shape[1],
        "dim": -1,
        "backend": "auto",
        "_transposed_class": type(layer) if is_transposed(layer) else None,
    }
    changes.become(layer, Linear, attributes)
    changes.call(lambda: Linear._register(layer))


def prune_sparse(layer: Linear, sparsity: float | None, changes: Changes) -> None:
    """For a layer with one parameter per entry. `sparsity` is a share of the whole matrix."""
    old, theta = layer.pattern, layer.theta.detach()
    kept = theta != 0 if sparsity is None else without_smallest(theta, excess(old, sparsity))
    if not kept.all():
        changes.move(layer.theta, lambda values, _: values[kept.to(values.device)])
        layer._take_pattern(old.prune(~kept), True, changes)


def excess(pattern: Pattern, sparsity: float) -> int:
    """How many entries must go to reach this sparsity."""
    size = pattern.shape[0] * pattern.shape[1]
    return max(0, pattern.nnz - size + round(sparsity * size))


def _spread(pattern: Pattern, shape: tuple[int, ...], values: Tensor, fill: Any) -> Tensor:
    """Each entry's parameter's value."""
    rows, cols, params, _ = (index.to(values.device) for index in pattern.terms)
    padded = torch.cat([values, values.new_full((1,), fill)])
    return values.new_full(pattern.shape, fill).index_put_((rows, cols), padded[params]).view(shape)


def make_dense(layer: Linear, changes: Changes) -> None:
    """An entry takes the gradient and the optimiser's state of its parameter."""
    pattern, kind = layer.pattern, layer._transposed_class
    pattern = pattern if kind is None else pattern.T
    matrix = Operator(pattern, layer.operator().theta.detach()).to_dense()
    changes.move(layer.theta, partial(_spread, pattern, pattern.shape), matrix)
    if layer.bias_pattern is not None and layer.bias is not None:
        vector = Operator(layer.bias_pattern, layer.bias.detach()).to_dense().flatten()
        changes.move(layer.bias, partial(_spread, layer.bias_pattern, vector.shape), vector)
    attributes = {name: value for name, value in vars(layer).items() if name not in _OF_A_SPARSE_LAYER}
    attributes |= {
        "_parameters": {"weight" if name == "theta" else name: p for name, p in layer._parameters.items()},
        "_buffers": {name: b for name, b in layer._buffers.items() if name not in (FINGERPRINT, PACKED)},
        "_non_persistent_buffers_set": layer._non_persistent_buffers_set - {PACKED},
    }
    changes.become(layer, kind or torch.nn.Linear, attributes)


def mask_bias(layer: Any, undo: contextlib.ExitStack) -> None:
    """Set the bias up for a checkpoint's mask, as `torch.nn.utils.prune` does."""
    prune.identity(layer, "bias")
    undo.callback(prune.remove, layer, "bias")
    undo.callback(lambda: layer.bias_mask.fill_(1))
