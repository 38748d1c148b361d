"""Why a layer cannot be converted without changing what its model computes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize, prune

from .checkpoint import FINGERPRINT, PACKED

_USUAL = {"weight", "weight_orig", "weight_mask", "theta", "bias", "bias_orig", "bias_mask"}

#: A storage, or a tensor that has no memory of its own, with a first and an end address.
Span = tuple[Any, int, int]


def has_own_forward(layer: Module, plain: type[Module]) -> bool:
    return getattr(layer.forward, "__func__", None) is not plain.forward


def hooks_of(module: Module, kind: str = "") -> list[Any]:
    """torch has no way to list a module's hooks, but keeps each kind in an attribute that is named so."""
    tables = [table for name, table in vars(module).items() if name.endswith("_hooks") and kind in name]
    return [
        hook
        for t in tables
        if isinstance(t, dict | list)
        for hook in (t.values() if isinstance(t, dict) else t)
    ]


def has_hooks(module: Module, kind: str = "") -> bool:
    """Other than those of `torch.nn.utils.prune`, which are understood."""
    return any(not isinstance(hook, prune.BasePruningMethod) for hook in hooks_of(module, kind))


def _parameter_of(layer: Module) -> Any:
    """The one that holds the matrix, if the layer has such a one."""
    own = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
    return next((own[name] for name in ("theta", "weight_orig", "weight") if name in own), None)


class Obstacles:
    """For the layers of one model. `shared` has those of its parameters that other models hold too."""

    def __init__(self, model: Module, shared: set[Tensor]) -> None:
        self.shared = shared
        holders: dict[Span, list[Module]] = defaultdict(list)
        for module in model.modules():
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values())
            for tensor in (item for item in own if isinstance(item, Tensor)):
                holders[_span(tensor)].append(module)
        self.holders, self.neighbours = holders, _overlapping(holders)

    def of(self, layer: Module, plain: type[Module]) -> str | None:
        """The reason to leave a layer that should be a plain one of this class, if there is one."""
        if has_own_forward(layer, plain):
            return "has its own forward"
        if parametrize.is_parametrized(layer):
            return "is parametrised"
        weight = _parameter_of(layer)
        if torch.nn.parameter.is_lazy(weight):
            return "is not initialised yet"
        if has_hooks(layer) or getattr(weight, "_backward_hooks", None):
            return "has hooks"
        if type(weight) is not torch.nn.Parameter:
            return "has a weight that is no plain Parameter"
        if weight in self.shared or self._is_tied(layer, weight):
            return "has a tied weight"
        return "holds more than a weight and a bias" if _holds_more(layer, plain) else None

    def of_bias(self, layer: Any) -> str | None:
        """The reason why a layer's bias cannot change its length, if there is one."""
        if layer.bias is None:
            return None
        if type(layer.bias) is not torch.nn.Parameter:
            return "has a bias that is no plain Parameter"
        return "has a tied bias" if layer.bias in self.shared or self._is_tied(layer, layer.bias) else None

    def _is_tied(self, layer: Module, weight: Tensor) -> bool:
        _, start, stop = own = _span(weight)
        spans = (span for span in self.neighbours.get(own, ()) if span[1] < stop and start < span[2])
        return any(module is not layer for span in spans for module in self.holders[span])


def _overlapping(spans: Iterable[Span]) -> dict[Span, list[Span]]:
    """For each span, all that a chain of overlaps joins it to. Thousands of layers may lie in one flat buffer."""
    groups, latest = {}, dict[Any, tuple[list[Span], int]]()
    for span in sorted(spans, key=lambda span: span[1]):
        memory, start, stop = span
        group, reach = latest.get(memory, ([], 0))
        groups[span] = group = group if start < reach else []
        group.append(span)
        latest[memory] = group, max(reach, stop)
    return groups


def _holds_more(layer: Module, plain: type[Module]) -> bool:
    held = {name for name, _ in (*layer.named_parameters(), *layer.named_buffers(), *layer.named_children())}
    classes = [cls for cls in type(layer).__mro__ if cls not in plain.__mro__]
    added = {name for cls in classes for name in vars(cls) if not name.startswith("__") or name == "__call__"}
    return bool(held - _USUAL - {FINGERPRINT, PACKED} or added - {"reset_parameters", "extra_repr"})


def _span(tensor: Tensor) -> Span:
    """A tensor's memory, and where its values lie in that. Two parameters may be views of the same memory."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not plain or tensor.is_nested or tensor.is_meta or not tensor.numel():
        return id(tensor), 0, 1
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.device, tensor.untyped_storage().data_ptr()
    return memory, tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
