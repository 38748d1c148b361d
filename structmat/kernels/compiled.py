"""The product as `torch.compile` sees it. Importing this module imports Dynamo, which takes seconds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import derivatives
from .calls import Call


@torch.compiler.allow_in_graph
def traced_product(theta: Tensor, x: Tensor, *call: Any) -> Tensor:
    """Opaque to Dynamo, which rejects a Function with a `jvp`, and traced by the stage after it."""
    return derivatives.apply_product(theta, x, Call.of(*call))


@torch.compiler.allow_in_graph
def traced_outer(g: Tensor, x: Tensor, batch_ndim: int, *call: Any) -> Tensor:
    return derivatives.apply_outer(g, x, Call.of(*call), batch_ndim)
