"""The contractions as `torch.library` operators, for whatever traces or intercepts tensor operations."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import calls
from .calls import Call

_CALL = (
    "SymInt key, SymInt n_rows, SymInt n_cols, SymInt n_params, "
    "str backend, int dim, bool transpose, bool constants"
)
library = torch.library.Library("structmat", "FRAGMENT")


def _define(name: str, schema: str, real: Any, fake: Any) -> Any:
    library.define(name + schema)
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"structmat::{name}", fake, lib=library)
    return getattr(torch.ops.structmat, name).default


product = _define(
    "product",
    f"(Tensor theta, Tensor x, {_CALL}) -> Tensor",
    lambda theta, x, *call: calls.product(theta, x, Call(*call)),
    lambda theta, x, *call: x.new_empty(Call(*call).output_shape(x)),
)
outer = _define(
    "outer",
    f"(Tensor g, Tensor x, int batch_ndim, {_CALL}) -> Tensor",
    lambda g, x, batch_ndim, *call: calls.outer(g, x, Call(*call), batch_ndim),
    lambda g, x, batch_ndim, *call: x.new_empty((*x.shape[:batch_ndim], Call(*call).n_params)),
)
backward = _define(
    "backward",
    f"(Tensor theta, Tensor g, Tensor x, {_CALL}) -> (Tensor, Tensor)",
    lambda theta, g, x, *call: calls.backward(theta, g, x, Call(*call)),
    lambda theta, g, x, *call: (theta.new_empty(theta.shape), x.new_empty(x.shape)),
)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def can_bypass(*tensors: Tensor) -> bool:
    """Whether these are ordinary tensors that nobody is watching, so that the dispatcher can be skipped."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.is_meta or not torch._C._has_storage(tensor):
            return False
    return not torch._C._len_torch_dispatch_stack()
