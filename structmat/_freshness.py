"""Noticing that a tensor from which values were computed has since been changed in place."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ._caching import is_exporting

_keys = itertools.count(2)
_alive: weakref.WeakValueDictionary[int, Sources] = weakref.WeakValueDictionary()


class Sources:
    """Tensors with the versions that they had. Inference tensors have no version, and are not watched."""

    def __init__(self, tensors: Iterable[Tensor], earlier: Iterable[Sources | None] = ()) -> None:
        self.watched: dict[int, tuple[Tensor, int]] = {
            key: item for sources in earlier if sources for key, item in sources.watched.items()
        }
        for tensor in tensors:
            while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                tensor = torch._C._functorch.get_unwrapped(tensor)
            if not tensor.is_inference():
                self.watched[id(tensor)] = (tensor, tensor._version)
        self._register()
        _watch_optimisers()

    def _register(self) -> None:
        self.key = next(_keys)
        _alive[self.key] = self

    def check(self) -> None:
        for tensor, version in self.watched.values():
            if tensor._version != version:
                raise RuntimeError(
                    f"This was computed from a tensor of shape {tuple(tensor.shape)} that has since been "
                    "changed in place (by an optimiser step, say), so its values are stale. Derive it again "
                    "after each change, for example inside forward()."
                )

    def guard(self, values: Tensor) -> Tensor:
        """`values`, if they are fresh. A compiled graph checks each time that it runs."""
        if torch.compiler.is_compiling() and not is_exporting():
            return values * torch.ops.structmat.one_if_fresh(values.detach(), self.key)
        if not torch.compiler.is_dynamo_compiling():
            self.check()
        return values

    def __getstate__(self) -> bool:
        """A copy is a snapshot, which no longer depends on the sources."""
        self.check()
        return True

    def __setstate__(self, state: bool) -> None:
        self.watched = {}
        self._register()


@functools.cache
def _watch_optimisers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimiser writes to its parameters without raising their versions, so its steps are noted here."""
    if torch.compiler.is_compiling() or not _alive:
        return
    fused = (p for group in optimiser.param_groups if group.get("fused") for p in group["params"])
    stepped = {_memory(p) for p in fused if p.grad is not None}
    for reference in _alive.valuerefs() if stepped else ():
        if (sources := reference()) is not None:
            changed = {key: (t, -1) for key, (t, _) in sources.watched.items() if _memory(t) in stepped}
            sources.watched.update(changed)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _one_if_fresh(values: Tensor, key: int) -> Tensor:
    if (sources := _alive.get(key)) is not None:
        sources.check()
    return values.new_ones(())


_library = torch.library.Library("structmat", "FRAGMENT")
_library.define("one_if_fresh(Tensor values, SymInt key) -> Tensor")
_library.impl("one_if_fresh", _one_if_fresh, "CompositeExplicitAutograd")
torch.library.register_fake("structmat::one_if_fresh", lambda values, key: values.new_empty(()), lib=_library)
