"""The contractions as `torch.library` operators, for whatever traces or intercepts tensor operations."""

from __future__ import annotations

from typing import Any

import torch

from .._util import registry
from . import calls
from .calls import Call

_CALL = (
    "SymInt key, SymInt n_rows, SymInt n_cols, SymInt n_params, "
    "str backend, int dim, bool transpose, bool constants, Tensor? keeper=None"
)
library = torch.library.Library("structmat", "FRAGMENT")


def define(name: str, schema: str, real: Any, fake: Any, in_cuda_graphs: bool = True) -> Any:
    library.define(name + schema, tags=() if in_cuda_graphs else (torch.Tag.cudagraph_unsafe,))
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"structmat::{name}", fake, lib=library)
    return getattr(torch.ops.structmat, name).default


product_op = define(
    "product",
    f"(Tensor theta, Tensor x, {_CALL}) -> Tensor",
    lambda theta, x, *call: calls.run_product(theta, x, Call.of(*call)),
    lambda theta, x, *call: x.new_empty(Call.of(*call).output_shape(x)),
)
outer_op = define(
    "outer",
    f"(Tensor g, Tensor x, int batch_ndim, {_CALL}) -> Tensor",
    lambda g, x, batch_ndim, *call: calls.run_outer(g, x, Call.of(*call), batch_ndim),
    lambda g, x, batch_ndim, *call: x.new_empty((*x.shape[:batch_ndim], Call.of(*call).structure.n_params)),
)
backward_op = define(
    "backward",
    f"(Tensor theta, Tensor g, Tensor x, {_CALL}) -> (Tensor, Tensor)",
    lambda theta, g, x, *call: calls.run_backward(theta, g, x, Call.of(*call)),
    lambda theta, g, x, *call: (theta.new_empty(theta.shape), x.new_empty(x.shape)),
)
keeper_op = define(
    "keeper",
    "(SymInt key, Device device) -> Tensor",
    registry.keeper,
    lambda key, device: torch.empty(1, dtype=torch.uint8, device=device),
)
