"""Whole models: making their layers sparse, making them dense again, and restoring them from a checkpoint."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from ..builders.masks import from_entries
from ..operator import Operator
from ..pattern import Pattern
from . import checkpoint, rewiring
from .linear import Linear, current
from .obstacles import Obstacles

M = TypeVar("M", bound=Module)


def sparsify(
    model: M, sparsity: float | None = None, *, include: Callable[[str, Module], bool] | None = None
) -> M:
    """Replace each plain `torch.nn.Linear` by an `sm.nn.Linear` that stores its pattern, in place.

    The model computes what it did, but for the weights that are dropped. Layers for which that is not certain
    stay dense, and one warning names them. Make the optimiser afterwards.

    Args:
        model: the model, which is returned.
        sparsity: the share of each layer's weights to drop, smallest first. By default its zeros are dropped.
        include: `include(name, module)` picks the layers.

    Examples:
        >>> sm.nn.sparsify(torch.nn.Sequential(torch.nn.Linear(20, 5)), 0.9)[0].weight.shape
        torch.Size([10])
    """
    real = isinstance(sparsity, Real) and not isinstance(sparsity, bool)
    if sparsity is not None and not (real and 0 <= sparsity <= 1):
        raise ValueError(f"sparsity must be a number from 0 to 1, but is {sparsity!r}. Pass 0.9 to drop 90%.")
    if include is not None and not callable(include):
        raise TypeError(f"include must be a function of (name, module), but is {include!r}. Pass a lambda.")
    layers = _layers(model, torch.nn.Linear)
    obstacles = Obstacles(model, torch.nn.Linear, ("weight",))

    def convert(layer: Any, names: list[str]) -> Module | str:
        reason = obstacles.of(layer, names) or (layer.weight.is_meta and "is on the meta device")
        return reason or _pruned(layer, sparsity)

    picked = {k: names for k, names in layers.items() if include is None or all(include(n, k) for n in names)}
    _convert_all(
        model, picked, convert, "sparsify left these layers dense", "Pass include= to skip them quietly."
    )
    return model


def densify(model: M) -> M:
    """Replace each `sm.nn.Linear` by the `torch.nn.Linear` with its matrix, in place, and return the model.

    Layers that `torch.nn.Linear` cannot stand in for stay as they are, and one warning names them.
    """
    layers = _layers(model, Linear)
    obstacles = Obstacles(model, Linear, ("weight", "pattern", "operator"))

    def convert(layer: Any, names: list[str]) -> Module | str:
        if reason := obstacles.of(layer, names) or (layer.dim != -1 and f"has dim={layer.dim}"):
            return reason
        dense = torch.nn.Linear(1, 1, device="meta")
        dense.out_features, dense.in_features = layer.pattern.shape
        theta = current(layer, "weight").detach()
        return _in_place_of(layer, dense, Operator(layer.pattern, theta).to_dense())

    _convert_all(
        model, layers, convert, "densify left these layers sparse", "Use layer.operator().to_dense()."
    )
    return model


def load(model: M, state_dict: Mapping[str, Any]) -> M:
    """Give the model's layers the patterns that a checkpoint stores, load it strictly, and return the model.

    Dense layers become sparse, and sparse ones are rewired. A failure leaves the model unchanged. Make the
    optimiser afterwards.

    Examples:
        >>> saved = sm.nn.sparsify(torch.nn.Sequential(torch.nn.Linear(20, 5)), 0.9).state_dict()
        >>> sm.nn.load(torch.nn.Sequential(torch.nn.Linear(20, 5)), saved)[0].pattern
        Pattern(shape=(5, 20), nnz=10, n_params=10)
    """
    layers = _layers(model, (torch.nn.Linear, Linear))
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must be a dictionary of tensors, but is a {type(state_dict).__name__}. Read the file "
            "with safetensors.torch.load_file or torch.load."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError(
            "The model has parameters on the meta device, which can hold no values. Call "
            "model.to_empty(device=...) first."
        )
    obstacles = Obstacles(model, torch.nn.Linear, ("weight",))
    with contextlib.ExitStack() as undo:
        for layer, names in layers.items():
            pattern = _saved_pattern(layer, names, state_dict)
            if pattern is not None and isinstance(layer, Linear):
                _repattern(layer, pattern, undo)
            elif pattern is not None:
                if reason := obstacles.of(layer, names):
                    raise ValueError(
                        f"The checkpoint has a sparse layer {names[0]!r}, but the model's {reason}. Load before "
                        "that is set up, or first replace the layer by any sm.nn.Linear of its shape."
                    )
                _require_unwrapped(model)
                sparse = _sparse(layer, pattern, layer.weight.new_zeros(pattern.n_params))
                undo.callback(_exchange, model, names, _exchange(model, names, sparse))
        _remember_values(model, undo)
        model.load_state_dict(_with_aliases(model, state_dict))
        undo.pop_all()
    return model


def _layers(model: Module, kind: Any) -> dict[Any, list[str]]:
    """Each layer of this kind, with all its names: one layer may be used in several places."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}. Pass the model.")
    layers: dict[Any, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, kind):
            layers.setdefault(module, []).append(name)
    return layers


def _convert_all(
    model: Module, layers: dict[Any, list[str]], convert: Callable[..., Module | str], left: str, advice: str
) -> None:
    """`convert` gives a layer's successor, or the reason to leave it. An error comes before any change."""
    _require_unwrapped(model)
    results = [(names, convert(layer, names)) for layer, names in layers.items()]
    reasons: dict[str, list[str]] = {}
    for names, result in results:
        if isinstance(result, str):
            reasons.setdefault(result, []).extend(name or "the model itself" for name in names)
    if reasons:
        listed = "; ".join(
            f"{', '.join(names)} ({'each ' * (len(names) > 1)}{why})" for why, names in reasons.items()
        )
        warnings.warn(f"{left}: {listed}. {advice}", stacklevel=3)
    for names, result in results:
        if isinstance(result, Module):
            _exchange(model, names, result)


def _require_unwrapped(model: Module) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError(
            "Layers cannot be replaced inside DistributedDataParallel, which would not average their gradients. "
            "Convert or load the model first, and wrap it afterwards."
        )


def _pruned(layer: torch.nn.Linear, sparsity: float | None) -> Linear:
    weight = current(layer, "weight").detach()
    flat = weight.flatten()
    if sparsity is None:
        kept = flat != 0
    else:
        smallest = flat.abs().topk(round(sparsity * len(flat)), largest=False, sorted=False).indices
        kept = torch.ones_like(flat, dtype=torch.bool).index_fill_(0, smallest, False)
    rows, cols = np.divmod(np.flatnonzero(kept.cpu().numpy()), max(weight.shape[1], 1))
    return _sparse(layer, from_entries(tuple(weight.shape), rows, cols, False), flat[kept])


def _sparse(layer: torch.nn.Linear, pattern: Pattern, theta: Tensor) -> Linear:
    return _in_place_of(layer, Linear(pattern, store_pattern=True, device="meta"), theta)


def _in_place_of(old: Module, new: M, weight: Tensor) -> M:
    """The bias stays the same parameter, which may be tied, and attributes that others set are kept."""
    new.weight = Parameter(weight, current(old, "weight").requires_grad)
    bias = current(old, "bias")
    if not isinstance(bias, Parameter | None):  # it was pruned
        bias = Parameter(bias.detach(), bias.requires_grad)
    new.register_parameter("bias", bias)
    own = ("weight", "bias", "pattern", "dim", "backend", "store_pattern") if isinstance(old, Linear) else ()
    for name, value in vars(old).items():
        if name not in own and not hasattr(new, name):
            vars(new)[name] = value
    return new.train(old.training)


def _exchange(model: Module, names: list[str], new: Module) -> Module:
    """Put a layer in these places, and return the one that was there."""
    old = model.get_submodule(names[0])
    if old is model:  # it has no parent, so the two trade their contents
        (old.__class__, old.__dict__), (new.__class__, new.__dict__) = (
            (type(new), vars(new)),
            (type(old), vars(old)),
        )
        return new
    for name in names:
        path, _, last = name.rpartition(".")
        parent = model.get_submodule(path)
        setattr(parent, last, new)
        if isinstance(parent, torch.nn.TransformerEncoderLayer):
            parent.activation_relu_or_gelu = _fused_activation(parent)
    return old


def _fused_activation(block: torch.nn.TransformerEncoderLayer) -> int:
    """torch's number for the activation. With 0 this block does not hand its weights to the fused kernel."""
    if isinstance(block.linear1, Linear) or isinstance(block.linear2, Linear):
        return 0
    kinds = ((F.relu, torch.nn.ReLU), (F.gelu, torch.nn.GELU))
    found = [block.activation is function or isinstance(block.activation, kind) for function, kind in kinds]
    return found.index(True) + 1 if any(found) else 0


def _saved_pattern(layer: Any, names: list[str], state: Mapping[str, Any]) -> Pattern | None:
    prefix = names[0] and names[0] + "."
    if prefix + checkpoint.PACKED not in state:
        if prefix + checkpoint.FINGERPRINT in state and type(layer) is torch.nn.Linear:
            raise ValueError(
                f"{checkpoint.subject(prefix)} is sparse, but does not hold its pattern. Build that layer with "
                "the pattern it was trained with, and save it with store_pattern=True in future."
            )
        if isinstance(layer, Linear) and layer.pattern._structure.has_degrees:
            pattern = checkpoint.saved_pattern(layer.pattern, state, prefix)
            return None if pattern is layer.pattern else pattern
        return None
    pattern = checkpoint.stored_pattern(state, prefix, (layer.out_features, layer.in_features))
    weight = state.get(prefix + "weight")
    if isinstance(weight, Tensor) and weight.shape != (pattern.n_params,):
        raise ValueError(
            f"{checkpoint.subject(prefix)} has a weight of shape {tuple(weight.shape)} for a pattern of "
            f"{pattern.n_params} parameters. Get the checkpoint again."
        )
    return pattern


def _repattern(layer: Linear, pattern: Pattern, undo: contextlib.ExitStack) -> None:
    old, weight = layer.pattern, layer.weight
    undo.callback(vars(layer).update, pattern=old, store_pattern=layer.store_pattern)
    layer.store_pattern = True
    if pattern.n_params != old.n_params:
        rewiring.require_plain(weight)
        before = weight.detach(), weight.grad
        rewiring.resize(weight, weight.new_zeros(pattern.n_params), None)
        undo.callback(rewiring.resize, weight, *before)
    labels = [(p.row_labels, p.col_labels, p.param_labels) for p in (old, pattern)]
    if labels[0] != labels[1] or not checkpoint.fingerprint(old).equal(checkpoint.fingerprint(pattern)):
        layer.pattern = pattern  # an equal one stays, with its plans and all that its builder knew


def _with_aliases(model: Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A safetensors file holds a tied tensor under only one of its names."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    saved = {id(tensor): state[name] for name, tensor in tensors if name in state}
    aliases = {name: saved[id(t)] for name, t in tensors if name not in state and id(t) in saved}
    if not aliases:
        return state
    whole = OrderedDict(
        {**state, **{name: aliases[name] for name in aliases.keys() & model.state_dict().keys()}}
    )
    vars(whole).update(getattr(state, "__dict__", {}))  # torch keeps its modules' versions there
    return whole


def _remember_values(model: Module, undo: contextlib.ExitStack) -> None:
    """`load_state_dict` copies all that fits before it reports what does not."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not torch.nn.parameter.is_lazy(tensor):
            undo.callback(tensor.detach().copy_, tensor.detach().clone())
    for module in model.modules():
        if type(module).set_extra_state is not Module.set_extra_state:
            undo.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
