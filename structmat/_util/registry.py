"""The one registry: how a compiled graph, which holds only tensors and numbers, finds our objects."""

from __future__ import annotations

import itertools
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .torch_private import plain_tensors

# Keys start above any usual size, because Dynamo assumes that sizes which are equal now stay equal.
_keys = itertools.count(1_000_000_007)
_alive: dict[int, weakref.ref[Any]] = {}
_META = torch.device("meta")


def register(item: Any) -> int:
    """A key that names `item` for as long as something else keeps it alive."""
    key = next(_keys)
    _alive[key] = weakref.ref(item, partial(_alive.pop, key))
    return key


def find(key: int) -> Any:
    item = _alive[key]() if key in _alive else None
    if item is None:
        raise RuntimeError(
            "A compiled graph uses a pattern or an operator that no longer exists in this process. Keep a "
            "reference to it while the graph is in use, and use torch.export to move a model elsewhere."
        )
    return item


def numbers_as_shape(*numbers: int) -> Tensor:
    """A tensor without elements, whose sizes after the first are `numbers`.

    Dynamo compiles again for each value of an integer that it reaches through a module or a global, but
    lets a tensor's sizes vary. So keys and sizes enter a graph this way.
    """
    shape, strides = (0, *numbers), (0,) * (1 + len(numbers))
    with plain_tensors():
        return torch.empty_strided(shape, strides, dtype=torch.uint8, device=_META)


def keeper(key: int, device: torch.device) -> Tensor:
    """A tensor whose memory keeps the item alive. A graph saves it for backward, as it cannot save the item."""
    tensor = torch.empty(1, dtype=torch.uint8, device=device)
    vars(tensor.untyped_storage())["item"] = find(key)
    return tensor
