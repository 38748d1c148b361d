"""Noticing that a tensor from which values were computed has since been changed in place."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._util import registry
from .._util.cache import Owner, handle_of
from .._util.modes import is_exporting, outside_graphs
from .._util.torch_private import PLAIN_TYPES, base, has_storage, plain_tensors, trace_name, version
from ..kernels.ops import define

STALE = (
    "This was computed from a tensor that has since been changed in place (by an optimiser step or rewire), so "
    "its values are stale. Derive it again after each change, for example inside forward()."
)
_watched_memory: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class _Watch(NamedTuple):
    """A tensor's count of changes, which keeps neither the tensor nor its memory alive."""

    counter: Tensor
    changes: int
    tensor: weakref.ref[Tensor]
    memory: weakref.ref[Any]


def _memory(tensor: Tensor) -> torch.UntypedStorage | None:
    dense = tensor.layout == torch.strided and type(tensor) in PLAIN_TYPES
    return tensor.untyped_storage() if dense and has_storage(tensor) else None


def _watch(tensor: Tensor) -> _Watch:
    memory = _memory(tensor)
    if memory is None:  # sparse or sharded: all that can be done is to hold it
        return _Watch(tensor, version(tensor), weakref.ref(tensor), weakref.ref(tensor))
    _watched_memory.add(memory)
    with plain_tensors():
        counter = tensor.detach()
        counter.data = counter.new_empty(0)
    return _Watch(counter, version(tensor), weakref.ref(tensor), weakref.ref(memory))


class Sources(Owner):
    """The tensors that some values came from. Inference tensors count no changes, and are not watched."""

    def __init__(self, tensors: Sequence[Tensor], earlier: Sequence[Sources | Snapshots | None] = ()) -> None:
        # What has been freed can change no more, so a long chain of derivations watches only a few tensors.
        self.watches: dict[int, _Watch] = {
            key: watch
            for sources in earlier
            if sources is not None
            for key, watch in sources.settled().watches.items()
            if watch.memory() is not None or version(watch.counter) != watch.changes
        }
        for tensor in tensors:
            tensor = base(torch.func.debug_unwrap(tensor))
            known = self.watches.get(id(tensor))
            if not tensor.is_inference() and (known is None or known.tensor() is not tensor):
                if known is not None:  # a freed tensor's id was reused
                    self.watches[id(known.counter)] = known
                self.watches[id(tensor)] = _watch(tensor)
        self._open_cache()
        _watch_optimisers()

    def settled(self) -> Sources:
        return self

    def check(self) -> None:
        for watch in self.watches.values():
            if version(watch.counter) != watch.changes:
                raise RuntimeError(STALE)

    def guard(self, values: Tensor) -> Tensor:
        """`values`, if they are fresh. A compiled graph checks each time that it runs."""
        if torch.compiler.is_compiling() and not is_exporting():
            return values * torch.ops.structmat.one_if_fresh(values.detach(), handle_of(self).shape[1])
        if not torch.compiler.is_dynamo_compiling():
            self.check()
        return values

    def leaves(self) -> list[Tensor]:
        """What a copy must watch the copies of. Other sources cannot be copied, or be reached by anyone."""
        self.check()
        tensors = (watch.tensor() for watch in self.watches.values())
        return [tensor for tensor in tensors if tensor is not None and tensor.is_leaf]


def moves(theta: Tensor) -> int:
    """How often this parameter was moved to another pattern. It stays the same object when its layer is rewired."""
    return getattr(theta, "_structmat_moves", 0)


def count_move(parameter: Tensor) -> None:
    parameter._structmat_moves = moves(parameter) + 1  # type: ignore[attr-defined]
    torch.autograd.graph.increment_version(parameter)


class Snapshots:
    """`Sources` for values derived inside a compiled graph, which cannot read a count of changes.

    It has a copy of each tensor, to compare with on its first use outside that graph. If it never leaves the
    graph, the compiler drops the copies.
    """

    def __init__(self, tensors: Sequence[Tensor], earlier: Sequence[Sources | Snapshots | None]) -> None:
        self.graph = trace_name()
        self.pairs = [(tensor, tensor.detach().clone()) for tensor in tensors]
        self.sources: list[Sources] = []
        for item in earlier:
            if isinstance(item, Snapshots):
                self.pairs += [
                    pair for pair in item.pairs if not any(pair[0] is own[0] for own in self.pairs)
                ]
                self.sources += [s for s in item.sources if not any(s is own for own in self.sources)]
            elif item is not None:
                self.sources.append(item)

    def settled(self) -> Sources:
        if self.pairs or len(self.sources) != 1:
            for tensor, copy in self.pairs:
                _require_unchanged(torch.func.debug_unwrap(tensor), torch.func.debug_unwrap(copy))
            self.sources, self.pairs = [Sources([tensor for tensor, _ in self.pairs], self.sources)], []
        return self.sources[0]

    def guard(self, values: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return self.settled().guard(values)
        if self.graph != trace_name() and not is_exporting():
            for tensor, copy in self.pairs:
                values = values * torch.ops.structmat.one_if_equal(values.detach(), tensor.detach(), copy)
            for sources in self.sources:
                values = sources.guard(values)
        return values


def _require_unchanged(tensor: Tensor, copy: Tensor) -> None:
    alike = (tensor.shape, tensor.dtype, tensor.device) == (copy.shape, copy.dtype, copy.device)
    if not alike or not (tensor.is_meta or torch.allclose(tensor, copy, 0, 0, equal_nan=True)):
        raise RuntimeError(STALE)


@functools.cache
def _watch_optimisers() -> None:
    register_optimizer_step_post_hook(_count_fused_steps)


@outside_graphs
def _count_fused_steps(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimiser writes to its parameters without counting a change, so it is counted here."""
    for group in optimiser.param_groups:
        for parameter in group["params"] if group.get("fused") else ():
            memory = None if parameter.grad is None else _memory(parameter)
            if parameter.grad is not None and (memory is None or memory in _watched_memory):
                torch.autograd.graph.increment_version(parameter)


def _one_if_fresh(values: Tensor, key: int) -> Tensor:
    registry.find(key).check()
    return values.new_ones(())


def _one_if_equal(values: Tensor, tensor: Tensor, copy: Tensor) -> Tensor:
    _require_unchanged(tensor, copy)
    return values.new_ones(())


# They run Python each time, so a CUDA graph must leave them out.
define(
    "one_if_fresh",
    "(Tensor values, SymInt key) -> Tensor",
    _one_if_fresh,
    lambda values, key: values.new_empty(()),
    in_cuda_graphs=False,
)
define(
    "one_if_equal",
    "(Tensor values, Tensor tensor, Tensor copy) -> Tensor",
    _one_if_equal,
    lambda values, *_: values.new_empty(()),
    in_cuda_graphs=False,
)
