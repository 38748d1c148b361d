"""Moving a weight to another pattern, with all that torch keeps for it: gradient, optimiser state, DDP's buckets."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from numbers import Number
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..pattern import Pattern
from .obstacles import hooks_of


def move(weight: Tensor, old: Pattern, new: Pattern, optimizer: Optimizer | None) -> None:
    """All that can fail comes before the first change."""
    require_plain(weight)
    with torch.inference_mode(False), torch.no_grad():
        values = new.transfer(old, weight)
        grad = None if weight.grad is None else new.transfer(old, weight.grad)
        updates = [] if optimizer is None else _carried(optimizer, weight, old, new)
        if values.shape == weight.shape:
            weight.copy_(values)
            if weight.grad is not None and grad is not None:
                weight.grad.copy_(grad)  # it may be a view of DDP's bucket
        else:
            resize(weight, values, grad)
    for state, entries in updates:
        state.update(entries)


def require_plain(weight: Tensor) -> None:
    if type(weight) is not torch.nn.Parameter:
        raise TypeError(
            f"To change the pattern, weight must be a plain Parameter, but it is a {type(weight).__name__}: the "
            "layer is parametrised, pruned or sharded. Change the pattern before that is applied."
        )


def _carried(optimizer: Optimizer, weight: Tensor, old: Pattern, new: Pattern) -> list[tuple[Any, Any]]:
    """Each dictionary of state for this weight, with its new entries."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, but is a {type(optimizer).__name__}. Pass the one that "
            "trains this layer."
        )
    holders = [
        (each, group)
        for each in _with_inner(optimizer)
        for group in each.param_groups
        if any(parameter is weight for parameter in group["params"])
    ]
    if not holders and weight.requires_grad:
        raise ValueError(
            f"This {type(optimizer).__name__} does not train the layer's weight. Pass the optimiser that does, "
            "and make it after sparsify or load."
        )
    updates = []
    for each, group in holders:
        if isinstance(each, torch.optim.LBFGS):
            raise _cannot_carry(each, "history, which spans all parameters,")
        # What torch starts these at. From 0, Rprop would never move a new weight.
        starts = {"step_size": group.get("lr", 0)} if isinstance(each, torch.optim.Rprop) else {}
        if isinstance(each, torch.optim.Adagrad):
            starts["sum"] = each.defaults["initial_accumulator_value"]
        state, entries = each.state.get(weight, {}), {}
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == weight.shape and value.layout == torch.strided:
                start = float(starts.get(name, 0))
                fill: Any = complex(start, start) if value.is_complex() else start
                entries[name] = new.transfer(old, value, fill if start else 0)
            elif not (
                value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Number | str | None)
            ):
                raise _cannot_carry(each, f"state {name!r}, which is not one value a weight,")
        updates.append((state, entries))
    return updates


def _with_inner(optimizer: Optimizer) -> Iterator[Optimizer]:
    """A wrapper, such as `ZeroRedundancyOptimizer`, leaves the state to an optimiser that it holds."""
    yield optimizer
    yield from (inner for inner in vars(optimizer).values() if isinstance(inner, Optimizer))


def _cannot_carry(optimizer: Optimizer, what: str) -> ValueError:
    return ValueError(
        f"{type(optimizer).__name__}'s {what} cannot be carried to another pattern. Rewire without optimizer, and "
        "make a new one afterwards."
    )


def resize(weight: Tensor, values: Tensor, grad: Tensor | None) -> None:
    """Give a parameter values of another length, so that optimisers and hooks still refer to it."""
    wrappers = _wrappers_of(weight)
    weight.grad = None
    # While an earlier loss lives, autograd expects the old shape. Only a change of dtype makes it forget.
    weight.data = weight.new_empty(0, dtype=torch.float32 if weight.dtype == torch.float64 else torch.float64)
    weight.data = values
    weight.grad = grad
    torch.autograd.graph.increment_version(weight)
    for wrapper in wrappers:
        wrapper.__setstate__(wrapper.__getstate__())  # lays its buckets out again


def _wrappers_of(weight: Tensor) -> list[DistributedDataParallel]:
    """The DDP modules that average this weight's gradient. Nothing points from a parameter to them."""
    if not (dist.is_available() and dist.is_initialized() and weight.requires_grad):
        return []
    wrappers = [
        item
        for item in gc.get_objects()
        if issubclass(type(item), DistributedDataParallel)
        and hasattr(item, "reducer")
        and any(parameter is weight for parameter in item.parameters())
    ]
    for wrapper in wrappers:
        if wrapper.process_group is not dist.group.WORLD or wrapper.static_graph or hooks_of(wrapper, "comm"):
            raise RuntimeError(
                "The number of parameters cannot change under a DistributedDataParallel with its own process "
                "group, a communication hook or static_graph=True. Keep the number, or delete the wrapper first "
                "and wrap the model again afterwards."
            )
    return wrappers
