"""Why a layer cannot be exchanged for another without changing what its model computes."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize, prune

_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)
# Their fast path reads weights, but models.py turns it off.
_EXEMPT = (Module, torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer)
# What θ shares with a weight matrix.
_HARMLESS = ("dtype", "device", "requires_grad", "is_cuda", "is_meta")
# Ways to reach a layer without naming it.
_WALKS = ("getattr", "get_submodule", "children", "named_children", "modules", "named_modules")
_PRUNED = ("weight_orig", "weight_mask", "bias_orig", "bias_mask")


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


class Obstacles:
    """For one model, whose layers of the class `plain` would lose the attributes `lost`."""

    def __init__(self, model: Module, plain: type[Module], lost: tuple[str, ...]) -> None:
        self.model, self.plain, self.lost = model, plain, lost
        self.reads: dict[type, _Reads] = {}
        self.spans = [
            (module, name, tensor, _span(tensor))
            for module in model.modules()
            for name, tensor in (
                *module.named_parameters(recurse=False, remove_duplicate=False),
                *module.named_buffers(recurse=False, remove_duplicate=False),
                *((name, value) for name, value in vars(module).items() if isinstance(value, Tensor)),
            )
        ]

    def of(self, layer: Module, names: list[str]) -> str | None:
        """The reason to leave the layer that has these names in the model, if there is one."""
        if has_own_forward(layer, self.plain):
            return "has its own forward"
        if parametrize.is_parametrized(layer):
            return "is parametrised"
        weight: Any = getattr(layer, "weight_orig", layer.weight)
        if torch.nn.parameter.is_lazy(weight):
            return "is not initialised yet"
        if any(not isinstance(hook, prune.BasePruningMethod) for hook in hooks_of(layer)):
            return "has hooks"
        if type(weight) is not torch.nn.Parameter:
            return f"has a weight that is a {type(weight).__name__}, not a plain Parameter"
        if self._is_tied(layer, weight):
            return "has a tied weight"
        if reader := next(filter(None, map(self._reader, names)), None):
            return f"has a weight that {reader} reads"
        return "holds more than a weight and a bias" if self._holds_more(layer) else None

    def _holds_more(self, layer: Module) -> bool:
        held = {
            name for name, _ in (*layer.named_parameters(), *layer.named_buffers(), *layer.named_children())
        }
        classes = [cls for cls in type(layer).__mro__ if cls not in self.plain.__mro__]
        added = {
            name for cls in classes for name in vars(cls) if not name.startswith("__") or name == "__call__"
        }
        return bool(held - {"weight", "bias", *_PRUNED} or added - {"reset_parameters", "extra_repr"})

    def _is_tied(self, layer: Module, weight: Tensor) -> bool:
        device, start, stop = _span(weight)
        return any(
            tensor is weight or (place == device and low < stop and start < high)
            for module, _, tensor, (place, low, high) in self.spans
            if module is not layer
        )

    def _reader(self, name: str) -> str | None:
        """The class of a module above this layer whose code reads what the layer would lose."""
        path = name.split(".") if name else []
        above = [self.model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        # `self.layers[0].weight` and `layer.weight` in a loop show only the container's name.
        own = next((path[d] for d in reversed(range(len(path))) if type(above[d]) not in _CONTAINERS), None)
        for module in above:
            for cls in type(module).__mro__:
                if cls not in self.reads:
                    self.reads[cls] = _Reads.of(cls, self.lost)
                reads = self.reads[cls]
                if (
                    path[-1] in reads.owners
                    or own in reads.nearby
                    or (reads.nearby and isinstance(module, _CONTAINERS))
                    or not reads.in_forward.isdisjoint(_WALKS)
                ):
                    return cls.__name__
        return None


def _span(tensor: Tensor) -> tuple[Any, int, int]:
    """The device and the addresses of a tensor's values. Two parameters may be views of the same memory."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not plain or tensor.is_nested or tensor.is_meta or not tensor.numel():
        return None, 0, 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.device, tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


@dataclass
class _Reads:
    """What a class's methods do with certain attributes of other objects, as far as their bytecode tells."""

    owners: set[str] = field(default_factory=set)  # `fc` for `anything.fc.weight`
    nearby: set[str] = field(default_factory=set)  # all names in a method that has `something.weight`
    in_forward: set[str] = field(default_factory=set)  # the same, for `forward` alone

    @staticmethod
    def of(cls: type, attributes: tuple[str, ...]) -> _Reads:
        reads = _Reads()
        for name, member in vars(cls).items() if cls not in _EXEMPT else ():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and "init" not in name and "reset" not in name:
                reads._scan(name, _with_helpers(function), attributes)
        return reads

    def _scan(self, method: str, codes: list[CodeType], attributes: tuple[str, ...]) -> None:
        for code in codes:
            if not set(attributes) & set(code.co_names):
                continue
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for k, step in enumerate(steps):
                if step.opname not in ("LOAD_ATTR", "LOAD_METHOD") or step.argval not in attributes:
                    continue
                owner, after = steps[k - 1], [later.argval for later in steps[k + 1 : k + 3]]
                if after[0] in _HARMLESS or after == ["torch", "Tensor"]:  # the latter is an isinstance
                    continue
                if owner.opname == "LOAD_ATTR":
                    self.owners.add(owner.argval)
                elif (owner.argval[-1] if isinstance(owner.argval, tuple) else owner.argval) != "self":
                    names = {name for each in codes for name in each.co_names}
                    self.nearby |= names
                    self.in_forward |= names if method == "forward" else set()


def _with_helpers(function: Any) -> list[CodeType]:
    """The code of a method, and of the functions of its module that it calls."""
    function = inspect.unwrap(function, stop=lambda f: not inspect.isfunction(vars(f)["__wrapped__"]))
    codes = list(_nested(function.__code__))
    helpers = [function.__globals__.get(name) for code in codes for name in code.co_names]
    return codes + [code for f in helpers if inspect.isfunction(f) for code in _nested(f.__code__)]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
