"""What a sparse layer keeps in the tables of a `torch.nn.Module`."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from ..pattern import Pattern
from . import fingerprint, stored
from .checkpoint import FINGERPRINT, PACKED, renamed
from .weight import READ_ONLY


class Parameters(dict[str, Any]):
    """torch's older normalisations go straight to this table, where they would meet a bare `KeyError`."""

    def __missing__(self, name: str) -> NoReturn:
        raise RuntimeError(READ_ONLY) if name == "weight" else KeyError(name)

    def __delitem__(self, name: str) -> None:
        self[name]
        super().__delitem__(name)


def buffers(
    module: torch.nn.Module, pattern: Pattern, stores: bool, device: torch.device, bias: Pattern | None = None
) -> dict[str, Any]:
    """The module's tables of buffers, with those of a layer on this pattern, whose bias may have one too."""
    with torch.inference_mode(False):
        own = {
            FINGERPRINT: fingerprint.new_buffer(pattern, bias, device),
            PACKED: stored.new_buffer(pattern if stores else None, device, bias),
        }
    unsaved = module._non_persistent_buffers_set - {PACKED} | (set() if stores else {PACKED})
    return {"_buffers": module._buffers | own, "_non_persistent_buffers_set": unsaved}


def with_theta_renamed(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled layer in which θ is called `weight`, as one of today."""
    state = {renamed(name): value for name, value in state.items()}
    for table in ("_parameters", "_buffers"):
        state[table] = {renamed(name): value for name, value in state[table].items()}
    for hook in state["_forward_pre_hooks"].values():  # those of `prune` and the older normalisations
        for key in ("_tensor_name", "name"):
            if getattr(hook, key, None) == "weight":
                setattr(hook, key, "theta")
    return state
