"""Whole models: making their layers sparse, making them dense again, and restoring them from a checkpoint."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ..pattern import Pattern
from ..pattern.entries import is_one_to_one
from ..pattern.state import LABELS
from . import checkpoint, conversion, fingerprint
from .changes import Changes
from .containers import keys_in_turns
from .conv import Conv
from .holders import Holders, alive, shared_outside
from .linear import Linear
from .obstacles import Obstacles

M = TypeVar("M", bound=Module)


def sparsify(
    model: M, sparsity: float | None = None, *, include: Callable[[str, Module], bool] | None = None
) -> M:
    """Make each plain `torch.nn.Linear` an `sm.nn.Linear` that stores its pattern, in place.

    Each module and each `Parameter` stays the same object, so whatever holds them goes on working, optimisers too.
    GPT-2's `Conv1D` is converted as well, and a layer that is sparse already is pruned further. The model computes
    what it did, but for the weights that are dropped. One warning names every weight matrix that is left as it was.

    Args:
        model: the model, which is returned.
        sparsity: the share of each layer's matrix that is to be empty; the smallest weights go.
            By default its zeros are dropped.
        include: `include(name, module)` picks the layers.

    Returns:
        `model`.

    Raises:
        ValueError: if `sparsity` is not from 0 to 1, or the model is wrapped in `DistributedDataParallel`.

    Examples:
        >>> sm.nn.sparsify(torch.nn.Sequential(torch.nn.Linear(20, 5)), 0.9)[0].theta.shape
        torch.Size([10])
    """
    real = isinstance(sparsity, Real) and not isinstance(sparsity, bool)
    if sparsity is not None and not (real and 0 <= sparsity <= 1):
        raise ValueError(f"sparsity must be a number from 0 to 1, but is {sparsity!r}. Pass 0.9 to drop 90%.")
    if include is not None and not callable(include):
        raise TypeError(f"include must be a function of (name, module), but is {include!r}. Pass a lambda.")
    modules = _modules(model)
    _require_unwrapped(modules)
    obstacles, changes = Obstacles(model, shared_outside(model)), Changes(Holders())
    left = defaultdict[str, list[str]](list)
    for module, names in modules.items():
        if not _has_a_matrix(module) or not all(_is_picked(include, name, module) for name in names):
            continue
        if reason := _prune(module, sparsity, obstacles, changes):
            left[reason] += names
    _warn("sparsify left these layers as they were", left, "Pass include= to skip them quietly.")
    changes.make()
    _switch_fused_encoders(modules)
    return model


def _has_a_matrix(module: Module) -> bool:
    if isinstance(module, Linear) or conversion.dense_class(module):
        return True
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    is_parametrised = torch.nn.utils.parametrize.is_parametrized(module, "weight")
    return is_parametrised or any("weight" in name and (is_lazy(p) or p.dim() > 1) for name, p in own)


def _is_picked(include: Callable[[str, Module], bool] | None, name: str, module: Module) -> bool:
    """`include` may have been written for linear layers alone, and ask for their sizes."""
    with contextlib.suppress(*() if isinstance(module, torch.nn.Linear) else (AttributeError,)):
        return include is None or include(name, module)
    return False


def _prune(layer: Any, sparsity: float | None, obstacles: Obstacles, changes: Changes) -> str | None:
    """Prepare the change, or give the reason to leave the layer."""
    if isinstance(layer, Linear):
        if sparsity is not None and not conversion.excess(layer.pattern, sparsity):
            return None
        reason = obstacles.of(layer, Linear) or _without_values(layer.theta)
        reason = reason or (None if is_one_to_one(layer.pattern._structure) else "ties or fixes its entries")
        if reason is None:
            layer._require_match()
            conversion.prune_sparse(layer, sparsity, changes)
        return None if sparsity is None else reason
    if reason := _dense_obstacle(layer, obstacles):
        return reason
    conversion.prune_dense(layer, sparsity, changes)
    return None


def _dense_obstacle(layer: Any, obstacles: Obstacles) -> str | None:
    if (plain := conversion.dense_class(layer)) is None:
        return f"is a dense {type(layer).__name__}"
    if reason := obstacles.of(layer, plain) or _without_values(layer.weight):
        return reason
    return (
        "has its own forward"
        if plain is not torch.nn.Linear and not conversion.acts_as_linear(layer)
        else None
    )


def _without_values(weight: torch.Tensor) -> str | None:
    return "is on the meta device" if weight.is_meta else None


def densify(model: M) -> M:
    """Make each `sm.nn.Linear` the dense layer with its matrix, in place as `sparsify` does.

    Layers that a dense one cannot stand in for stay as they are, and one warning names them.

    Returns:
        `model`.

    Raises:
        ValueError: if the model is wrapped in `DistributedDataParallel`.

    Examples:
        >>> sm.nn.densify(torch.nn.Sequential(sm.nn.Linear(sm.triangular(4))))[0]
        Linear(in_features=4, out_features=4, bias=True)
    """
    modules = _modules(model)
    _require_unwrapped(modules)
    obstacles, changes = Obstacles(model, shared_outside(model)), Changes(Holders())
    left = defaultdict[str, list[str]](list)
    for layer, names in modules.items():
        if not isinstance(layer, Linear):
            continue
        of_bias = None if layer.bias_pattern is None else obstacles.of_bias(layer)
        if reason := obstacles.of(layer, Linear) or of_bias or (layer.dim != -1 and f"has dim={layer.dim}"):
            left[reason] += names
        else:
            conversion.make_dense(layer, changes)
    _warn("densify left these layers sparse", left, "Use layer.weight.")
    changes.make()
    _switch_fused_encoders(modules)
    return model


def load(model: M, state_dict: Mapping[str, Any]) -> M:
    """Give the model's layers the patterns that a checkpoint stores, and load it strictly.

    Dense layers become sparse, and sparse ones take the new pattern, in place as with `sparsify`. A failure
    leaves the model unchanged. An optimiser's state starts afresh for such a layer, so load that afterwards.

    Returns:
        `model`.

    Raises:
        ValueError: if a stored pattern is missing or damaged, or the model's layer cannot take it.
        RuntimeError: if keys or shapes do not match, as in `load_state_dict`.

    Examples:
        >>> saved = sm.nn.sparsify(torch.nn.Sequential(torch.nn.Linear(20, 5)), 0.9).state_dict()
        >>> sm.nn.load(torch.nn.Sequential(torch.nn.Linear(20, 5)), saved)[0].pattern
        Pattern(shape=(5, 20), nnz=10, n_params=10)
    """
    modules = _modules(model)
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
    obstacles, changes, masked = Obstacles(model, shared_outside(model)), Changes(Holders()), []
    biases: list[tuple[Linear, Pattern | None]] = []
    for layer, names in modules.items():
        if isinstance(layer, Linear | Conv) or conversion.dense_class(layer):
            prefix = next((p for n in names if checkpoint.is_sparse(state_dict, p := n and n + ".")), None)
            prefix = (names[0] and names[0] + ".") if prefix is None else prefix
            shape = None if isinstance(layer, Conv) else conversion.shape_of(layer)
            pattern, bias = checkpoint.stored_patterns(state_dict, prefix, shape)
            _prepare(layer, pattern, state_dict, prefix, obstacles, changes)
            if pattern is not None and shape is not None and _needs_bias(layer, bias, prefix, obstacles):
                biases.append((layer, bias))
            masked += [layer] * (prefix + "bias_mask" in state_dict and not hasattr(layer, "bias_mask"))
    with contextlib.ExitStack() as undo:
        undo.callback(changes.undo)
        changes.make()
        changes = Changes(changes.holders)  # each of those layers is sparse by now
        for layer, bias in biases:
            layer._take_blank_bias(bias, changes)
        undo.callback(changes.undo)
        changes.make()
        for layer in masked:
            conversion.mask_bias(layer, undo)
        _remember_values(model, undo)
        with keys_in_turns(model):
            model.load_state_dict(_with_aliases(model, state_dict))
        undo.pop_all()
    _switch_fused_encoders(modules)
    return model


def _prepare(
    layer: Any,
    pattern: Pattern | None,
    state: Mapping[str, Any],
    prefix: str,
    obstacles: Obstacles,
    changes: Changes,
) -> None:
    """Give the layer the pattern that the checkpoint's weights belong to. `pattern` is the stored one."""
    if isinstance(layer, Linear | Conv):
        own = layer.pattern
        was_dense = layer.store_pattern and checkpoint.was_left_dense(state, prefix)
        if was_dense and isinstance(layer, Linear) and layer.dim == -1 and not obstacles.of(layer, Linear):
            conversion.make_dense(layer, changes)
        elif pattern is None:
            if (found := checkpoint.match(own, state, prefix, layer.bias_pattern).pattern) is not own:
                layer._take_blank(found, changes)
        elif fingerprint.digest(pattern._structure) != fingerprint.digest(own._structure):
            if getattr(layer, layer._trained_name) in obstacles.shared:
                raise ValueError(
                    f"{checkpoint.subject(prefix)} has another pattern, but a module outside the model shares that "
                    f"layer's {layer._trained_name}. Load a model that holds both, or give the other a Parameter of "
                    "its own."
                )
            layer._take_blank(_with_labels_of(pattern, own), changes, stores=True)
        else:  # an equal one stays, with its plans and all that its builder knew
            labelled = _with_labels_of(own, pattern, replaces=True)
            if labelled is not own or not layer.store_pattern:
                layer._take_pattern(labelled, True, changes)
    elif pattern is not None:
        if reason := _dense_obstacle(layer, obstacles):
            raise ValueError(
                f"The checkpoint has a sparse layer {prefix[:-1]!r}, but the model's {reason}. Load before that is "
                "set up, or first replace the layer by any sm.nn.Linear of its shape."
            )
        conversion.make_blank(layer, pattern, changes)
    elif checkpoint.is_sparse(state, prefix) and type(layer).get_extra_state is Module.get_extra_state:
        raise ValueError(
            f"{checkpoint.subject(prefix)} is sparse, but does not hold its pattern. Build that layer with the "
            "pattern it was trained with, and save it with store_pattern=True in future."
        )


def _needs_bias(layer: Any, stored: Pattern | None, prefix: str, obstacles: Obstacles) -> bool:
    """Whether the checkpoint's bias has another pattern than the layer's."""
    own = layer.bias_pattern if isinstance(layer, Linear) else None
    if (own and fingerprint.digest(own._structure)) == (stored and fingerprint.digest(stored._structure)):
        return False
    if reason := obstacles.of_bias(layer):
        raise ValueError(
            f"{checkpoint.subject(prefix)} has another pattern for its bias, but the model's layer {reason}. Build "
            "that layer with the bias that it was trained with."
        )
    return True


def _with_labels_of(pattern: Pattern, other: Pattern, replaces: bool = False) -> Pattern:
    """A checkpoint leaves out labels that it cannot hold, and the model's own then stay."""
    names = LABELS if replaces else LABELS[:2]  # the parameters of another pattern are others
    own, theirs = ({name: getattr(p, name) for name in names} for p in (pattern, other))
    taken = {
        k: v for k, v in theirs.items() if v is not None and v != own[k] and (replaces or own[k] is None)
    }
    return Pattern._of(pattern._structure, replace(pattern._metadata, **taken)) if taken else pattern


def _modules(model: Module) -> dict[Any, list[str]]:
    """Each module with all its names: one may be used in several places."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}. Pass the model.")
    modules: dict[Any, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        modules.setdefault(module, []).append(name)
    return modules


def _warn(what: str, left: dict[str, list[str]], advice: str) -> None:
    parts = [
        f"{', '.join(name or 'the model itself' for name in names)} ({'each ' * (len(names) > 1)}{why})"
        for why, names in left.items()
    ]
    if parts:
        warnings.warn(f"{what}: {'; '.join(parts)}. {advice}", stacklevel=3)


def _require_unwrapped(modules: dict[Any, list[str]]) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in modules):
        raise ValueError(
            "Layers cannot be converted inside DistributedDataParallel, which has laid out their gradients. "
            "Convert the model first, and wrap it afterwards."
        )


def _switch_fused_encoders(modules: dict[Any, list[str]]) -> None:
    """torch's fused kernel takes dense weights, and its attention takes nested tensors only for that kernel."""
    encoders = alive(torch.nn.TransformerEncoder, "layers")  # the model may be a part of one
    for module in (*modules, *(each for each in encoders if not modules.keys().isdisjoint(each.modules()))):
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = _fused_activation(module)
        elif isinstance(module, torch.nn.TransformerEncoder):
            own = vars(module)
            if any(isinstance(part, Linear) for part in module.modules()):
                own.setdefault("dense_use_nested_tensor", own.get("use_nested_tensor", False))
                own["use_nested_tensor"] = False
            elif "dense_use_nested_tensor" in own:
                own["use_nested_tensor"] = own.pop("dense_use_nested_tensor")


def _fused_activation(block: torch.nn.TransformerEncoderLayer) -> int:
    """torch's number for the activation. With 0 this block does not hand its weights to the fused kernel."""
    if any(isinstance(part, Linear) for part in block.modules()):
        return 0
    kinds = ((F.relu, torch.nn.ReLU), (F.gelu, torch.nn.GELU))
    found = [block.activation is function or isinstance(block.activation, kind) for function, kind in kinds]
    return found.index(True) + 1 if any(found) else 0


def _with_aliases(model: Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A safetensors file holds a tied tensor under only one of its names."""
    tensors = [
        (f"{prefix}.{name}".lstrip("."), tensor)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    ]
    saved = {id(tensor): state[name] for name, tensor in tensors if name in state}
    aliases = {name: saved[id(t)] for name, t in tensors if name not in state and id(t) in saved}
    if not aliases:
        return state
    whole = OrderedDict(state, **aliases)
    vars(whole).update(getattr(state, "__dict__", {}))  # torch keeps its modules' versions there
    return whole


def _remember_values(model: Module, undo: contextlib.ExitStack) -> None:
    """`load_state_dict` copies all that fits before it reports what does not."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not is_lazy(tensor):
            undo.callback(tensor.detach().copy_, tensor.detach().clone())
    for module in model.modules():
        if type(module).set_extra_state is not Module.set_extra_state:
            undo.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
