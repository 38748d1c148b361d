"""The optimisers, wrappers and modules that hold a parameter. Nothing points from it to them, so they are sought."""

from __future__ import annotations

import gc
from collections import defaultdict
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .obstacles import hooks_of


def alive(kind: type, attribute: str) -> list[Any]:
    """Those of the collector's objects that are fully made."""
    return [item for item in gc.get_objects() if issubclass(type(item), kind) and hasattr(item, attribute)]


def shared_outside(model: Module) -> set[Tensor]:
    """The model's parameters that a module outside it has too, as when it is a part of a larger one."""
    inside, own = set(map(id, model.modules())), set(model.parameters())

    def search() -> set[Tensor]:
        tables = (
            vars(each).get("_parameters", {}) for each in alive(Module, "__dict__") if id(each) not in inside
        )
        return {parameter for table in tables for parameter in table.values() if parameter in own}

    if not search():
        return set()
    gc.collect()  # that module may be garbage
    return search()


class Holders:
    """It searches once, on first need, for all the parameters that one call changes."""

    def __init__(self, optimizers: list[Optimizer] | None = None) -> None:
        self._given = optimizers

    @cached_property
    def _optimizers(self) -> dict[Tensor, list[tuple[Optimizer, dict[str, Any]]]]:
        found = defaultdict(list)
        for optimizer in alive(Optimizer, "param_groups") if self._given is None else self._given:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    found[parameter].append((optimizer, group))
        return found

    def optimizers(self, parameter: Tensor) -> list[tuple[Optimizer, dict[str, Any]]]:
        """Each with the group that has the parameter."""
        return self._optimizers.get(parameter, [])

    @cached_property
    def _wrappers(self) -> list[tuple[DistributedDataParallel, set[Tensor]]]:
        return [(each, set(each.parameters())) for each in alive(DistributedDataParallel, "reducer")]

    def wrappers(self, parameter: Tensor) -> list[DistributedDataParallel]:
        """Those that average its gradient, and so must lay out their buckets again if its shape changes."""
        if not (dist.is_available() and dist.is_initialized() and parameter.requires_grad):
            return []
        found = [wrapper for wrapper, parameters in self._wrappers if parameter in parameters]
        for wrapper in found:
            if (
                wrapper.process_group is not dist.group.WORLD
                or wrapper.static_graph
                or hooks_of(wrapper, "comm")
            ):
                raise RuntimeError(
                    "The number of parameters cannot change under a DistributedDataParallel with its own process "
                    "group, a communication hook or static_graph=True. Keep the number, or delete the wrapper first "
                    "and wrap the model again afterwards."
                )
        return found


def given(optimizer: Any, theta: Tensor) -> Holders:
    """A wrapper, such as `ZeroRedundancyOptimizer`, leaves the state to an optimiser that it holds."""
    if optimizer is None:
        return Holders([])
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, but is a {type(optimizer).__name__}. Pass the one that "
            "trains this layer."
        )
    holders = Holders([optimizer, *(o for o in vars(optimizer).values() if isinstance(o, Optimizer))])
    if type(theta) is torch.nn.Parameter and theta.requires_grad and not holders.optimizers(theta):
        raise ValueError(
            f"This {type(optimizer).__name__} does not train the layer's theta. Pass the optimiser that does."
        )
    return holders
