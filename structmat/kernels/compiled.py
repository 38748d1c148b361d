"""The product as `torch.compile` sees it. Importing this module imports Dynamo, which takes seconds."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from .._util import registry
from .._util.cache import cached
from .._util.modes import are_plain
from . import derivatives, ops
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


def _traced_call(x: Tensor, numbers: tuple[Any, ...]) -> Call:
    keeper = ops.keeper_op(numbers[0], x.device) if torch.is_grad_enabled() else None
    if keeper is not None and (mode := get_proxy_mode()) is not None:
        # Activation checkpointing would make the keeper again in backward, when the pattern has gone.
        for node in mode.tracer.graph.find_nodes(op="call_function", target=ops.keeper_op):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return Call.of(*numbers, keeper)


@torch.compiler.allow_in_graph
def traced_product(theta: Tensor, x: Tensor, *call: Any) -> Tensor:
    """Opaque to Dynamo, which rejects a Function with a `jvp`, and traced by the stage after it."""
    _plan_ahead(x, theta.dim() - 1, call)
    return derivatives.apply_product(theta, x, _traced_call(x, call))


@torch.compiler.allow_in_graph
def traced_outer(g: Tensor, x: Tensor, batch_ndim: int, *call: Any) -> Tensor:
    _plan_ahead(x, batch_ndim, call)
    return derivatives.apply_outer(g, x, _traced_call(x, call), batch_ndim)
