"""What all layers share: a pattern, and the buffers that tie a checkpoint's weights to it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from .._util.checks import as_choice, as_flag
from .._util.modes import are_plain, can_inspect, outside_graphs
from ..kernels import BACKENDS, resolve
from ..pattern import Pattern
from . import checkpoint, fingerprint, stored
from .changes import Changes
from .checkpoint import FINGERPRINT, PACKED
from .tables import buffers

#: Every layer that lives, so that `rewire` finds those that share its θ.
LAYERS: weakref.WeakSet[Layer] = weakref.WeakSet()


class Layer(torch.nn.Module):
    """A subclass makes its parameters, and then calls `_fill_buffers`."""

    pattern: Pattern
    #: The bias's pattern, or `None` if the bias is a plain vector or absent.
    bias_pattern: Pattern | None = None
    pattern_fingerprint: Tensor
    #: The name of the parameter whose last axis follows the pattern's parameters.
    _trained_name: ClassVar[str]
    #: What to do in place of assigning the pattern.
    _how_to_change: ClassVar[str]

    def __init__(self, pattern: Pattern, backend: str) -> None:
        super().__init__()
        require_pattern(pattern)
        as_choice(backend, "backend", ("auto", *BACKENDS))
        resolve(backend, "meta")  # it must be installed; the layer may yet move to its device
        vars(self).update(pattern=pattern)
        self.backend = backend

    def _take_pattern(self, pattern: Pattern, stores: bool, changes: Changes) -> None:
        attributes = vars(self) | buffers(
            self, pattern, stores, self.pattern_fingerprint.device, self.bias_pattern
        )
        changes.become(self, type(self), attributes | {"pattern": pattern})
        changes.call(self._register)

    def _require_match(self) -> None:
        fingerprint.require_match(self.pattern, self.pattern_fingerprint, self.bias_pattern)

    def _register(self) -> None:
        """After its pattern has changed."""
        fingerprint.forget_checks()
        LAYERS.add(self)

    @outside_graphs
    def _fill_buffers(self, device: torch.device, stores: bool) -> None:
        vars(self).update(buffers(self, self.pattern, stores, device, self.bias_pattern))
        LAYERS.add(self)

    @property
    def store_pattern(self) -> bool:
        """Whether the `state_dict` holds the pattern itself. It can be set."""
        return PACKED not in self._non_persistent_buffers_set

    @store_pattern.setter
    def store_pattern(self, stores: bool) -> None:
        self._require_match()
        self._fill_buffers(self.pattern_fingerprint.device, as_flag(stores, "store_pattern"))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "pattern":
            raise AttributeError(
                "A layer's pattern cannot be assigned, since its weights would land on other entries. "
                + self._how_to_change
            )
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The buffers only move: `to_empty` must not wipe them, and a cast would gain nothing."""
        before = self._buffers[FINGERPRINT], self._buffers[PACKED]
        super()._apply(fn, recurse)
        for name, old in zip((FINGERPRINT, PACKED), before, strict=True):
            if (new := self._buffers[name]) is not old and old is not None and new is not None:
                if old.is_meta:
                    self._fill_buffers(new.device, self.store_pattern)
                    break
                self._buffers[name] = old.to(new.device)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the blank buffer has taken memory, so it is replaced."""
        super().__setstate__(state)
        if (packed := self._buffers.get(PACKED)) is not None and can_inspect(packed):
            with torch.inference_mode(False):
                self._buffers = self._buffers | {PACKED: stored.blank(len(packed), packed.device)}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Weights that were mixed with another pattern's must not pass for that pattern's."""
        fingerprint.guard(self.pattern, self.pattern_fingerprint, self.bias_pattern)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        place = destination.get(prefix + PACKED)
        if place is not None and are_plain(place) and not torch.jit.is_tracing():
            destination[prefix + PACKED] = stored.content(self.pattern, place.device, self.bias_pattern)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """`state_dict` is torch's own copy of the dictionary."""
        is_vouched_for = checkpoint.is_sparse(state_dict, prefix)
        self._accept(state_dict, prefix)
        state_dict.pop(prefix + PACKED, None)
        # The layer's own buffers take the place of the saved ones, which may have been averaged.
        device = getattr(
            state_dict.get(prefix + self._trained_name), "device", self.pattern_fingerprint.device
        )
        own = buffers(self, self.pattern, self.store_pattern, device, self.bias_pattern)["_buffers"]
        if (packed := self._buffers[PACKED]) is None or packed.is_meta or packed.shape != own[PACKED].shape:
            packed = self._buffers[PACKED] = own[PACKED]
        if is_vouched_for:
            state_dict[prefix + FINGERPRINT] = own[FINGERPRINT]
        if self.store_pattern:  # copying a tensor to itself writes nothing
            state_dict[prefix + PACKED] = packed.to(device)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _accept(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Refuse the weights of another pattern, and bring an older checkpoint up to date."""
        checkpoint.match(self.pattern, state_dict, prefix)

    def _take_blank(
        self, pattern: Pattern, changes: Changes, values: Tensor | None = None, stores: bool = False
    ) -> None:
        """A pattern whose weights are about to be loaded."""
        trained = getattr(self, self._trained_name)
        changes.move(
            trained, lambda old, fill: old.new_full((*old.shape[:-1], pattern.n_params), fill), values
        )
        self._take_pattern(pattern, stores or self.store_pattern, changes)


def require_pattern(pattern: Any) -> None:
    if not isinstance(pattern, Pattern):
        raise TypeError(f"pattern must be a Pattern, but is a {type(pattern).__name__}. Use a builder.")
