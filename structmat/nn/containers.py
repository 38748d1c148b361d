"""Loading a module with very many children, such as a list of experts, in time that is linear in their number.

`load_state_dict` searches all of a module's keys for each of its children. So a wide module's keys are sorted out
once, and it is shown only those of the child whose turn it is.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

_MANY_CHILDREN = 32


class _Turns:
    """The hooks for one wide module."""

    def __init__(self) -> None:
        self.shown: dict[str, Any] = {}
        self.waiting: deque[tuple[Module, dict[str, Any]]] = deque()

    def begin(self, module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """The module's own keys stay for now, as do those that belong to nobody, which torch reports."""
        children = {name: child for name, child in module._modules.items() if child is not None}
        keys: dict[str, dict[str, Any]] = {name: {} for name in children}
        rest: dict[str, Any] = {}
        for key, value in state.items():
            name, dot, _tail = key.removeprefix(prefix).partition(".")
            (keys.get(name, rest) if dot and key.startswith(prefix) else rest)[key] = value
        self.shown, self.waiting = state, deque(zip(children.values(), keys.values(), strict=True))
        self._show(rest | self.waiting[0][1])

    def advance(self, child: Module, _: Any) -> None:
        """A child may also be used elsewhere in the model, and is then loaded out of turn."""
        if self.waiting and self.waiting[0][0] is child:
            self.waiting.popleft()
            self._show(self.waiting[0][1] if self.waiting else {})

    def _show(self, keys: dict[str, Any]) -> None:
        self.shown.clear()
        self.shown.update(keys)


@contextlib.contextmanager
def keys_in_turns(model: Module) -> Iterator[None]:
    """For one call of `model.load_state_dict`. A module that reads its keys in a way of its own is left alone."""
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            children = list(module.children())
            is_plain = type(module)._load_from_state_dict is Module._load_from_state_dict
            if len(children) > _MANY_CHILDREN and is_plain:
                turns = _Turns()
                hooks.enter_context(module.register_load_state_dict_pre_hook(turns.begin))
                for child in children:
                    hooks.enter_context(child.register_load_state_dict_post_hook(turns.advance))
        yield
