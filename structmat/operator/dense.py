"""An operator as a dense tensor."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._util.memory import require_memory
from ..kernels.plan import accumulator
from ..kernels.scatter import terms_on
from ..pattern import Pattern


def to_dense(pattern: Pattern, theta: Tensor) -> Tensor:
    n_rows, n_cols = pattern.shape
    wide = accumulator(theta.dtype)
    if not torch.compiler.is_compiling() and not theta.is_meta:
        _require_room((*theta.shape[:-1], n_rows, n_cols), wide, theta.device)
    terms = terms_on(pattern._structure, theta.device)
    values = terms.values(theta.to(wide))
    places = (terms.rows * n_cols + terms.cols).expand(values.shape)
    flat = values.new_zeros((*theta.shape[:-1], n_rows * n_cols)).scatter_add(-1, places, values)
    return flat.unflatten(-1, (n_rows, n_cols)).to(theta.dtype)


def _require_room(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    available = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    size = math.prod(shape) * dtype.itemsize
    require_memory(size, f"A dense matrix of shape {shape}", "Use W @ x or W.to_sparse() instead.", available)
