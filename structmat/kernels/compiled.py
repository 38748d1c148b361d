"""The product as `torch.compile` sees it. Importing this module imports Dynamo, which takes seconds."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._util import registry
from .._util.cache import cached
from .._util.modes import are_plain
from . import derivatives
from .backends import chooser_for
from .calls import Call
from .plan import Sizes


def _plan_ahead(x: Tensor, batch_ndim: int, numbers: tuple[Any, ...]) -> None:
    """Make the plan for the call being traced, from the sizes that it has now and without guarding on them.

    A plan made in the graph's first run would put its tables in the memory pool of `reduce-overhead`.
    """
    if are_plain(x) or not (x.is_cpu or x.is_cuda and torch.cuda.is_available()):
        return
    hints = [n.node.hint if isinstance(n, torch.SymInt) else n for n in (*numbers[:3], *x.shape)]
    if not all(hints):  # nothing to compute, or a size that depends on data
        return
    key, shape, call = hints[0], hints[3:], Call.of(*numbers)
    node = len(shape) + call.dim
    sizes = Sizes(*map(math.prod, (shape[:batch_ndim], shape[batch_ndim:node], shape[node + 1 :])))
    cached(registry.find(key), chooser_for, call.backend, x.device).plan(sizes, x)


@torch.compiler.allow_in_graph
def traced_product(theta: Tensor, x: Tensor, *call: Any) -> Tensor:
    """Opaque to Dynamo, which rejects a Function with a `jvp`, and traced by the stage after it."""
    _plan_ahead(x, theta.dim() - 1, call)
    return derivatives.apply_product(theta, x, Call.of(*call))


@torch.compiler.allow_in_graph
def traced_outer(g: Tensor, x: Tensor, batch_ndim: int, *call: Any) -> Tensor:
    _plan_ahead(x, batch_ndim, call)
    return derivatives.apply_outer(g, x, Call.of(*call), batch_ndim)
