"""Each row's largest or smallest `W[i, j] * x[j]`, which is no contraction.

A kernel finds which entry wins. Given that, the result is a plain gather, and so has every derivative.
"""

from __future__ import annotations

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from .._util import registry
from .._util.arrays import offsets_of, sort_order
from .._util.cache import cached, handle_of
from .._util.memory import empty
from .._util.modes import in_memory, is_exporting, outside_graphs
from .._util.streams import lasting
from .._util.torch_private import runs_plainly
from ..pattern.structure import Structure
from ..pattern.terms import Resident
from .backends import kernels_for
from .derivatives import batch_first
from .ops import define, library
from .plan import Extremes, RowTable, Sizes
from .row_extremes import ChunkedExtremes, RowTensors


def extreme(structure: Structure, backend: str, theta: Tensor, x: Tensor, sign: int) -> Tensor:
    """The maxima for `sign` 1, and the minima for -1. Each entry is one term with its own parameter.

    θ is `(matrices, n_params)` and x is `(matrices, batch, cols, features)`, both float32 or float64.
    """
    if torch.jit.is_tracing() or (torch.compiler.is_compiling() and is_exporting()):
        winners = cached(structure, _row_tensors, x.device).winners(theta.detach(), x.detach(), sign, None)[1]
    elif runs_plainly(theta, x):
        return _Fused.apply(theta, x, structure, backend, sign)
    else:
        key, n_rows = handle_of(structure).shape[1:3]
        winners = _winners_op(theta.detach(), x.detach(), key, n_rows, backend, sign)
    return _gathered(structure, theta, x, winners)


def _compressed(structure: Structure) -> RowTable:
    terms = structure.terms.listed()
    order = sort_order(terms.rows, terms.cols)
    starts = offsets_of(np.bincount(terms.rows, minlength=structure.shape[0]))
    return RowTable(starts, terms.cols[order], terms.params[order], structure.shape[1])


def _by_entry(structure: Structure, device: torch.device) -> Resident:
    return cast(Resident, structure.terms).to(device).by_entry(structure.shape)


def _row_tensors(structure: Structure, device: torch.device) -> RowTensors:
    if not structure.terms.on_device:
        return RowTensors.of(cached(structure, _compressed), device)
    rows, cols, params = (axis.values for axis in cached(structure, _by_entry, device).axes)
    return RowTensors(
        torch.searchsorted(rows, torch.arange(structure.shape[0], device=device)), rows, cols, params
    )


def _plan(structure: Structure, backend: str, device: torch.device) -> Extremes:
    def tensors() -> RowTensors:
        return lasting(device, lambda: cached(structure, _row_tensors, device))

    kernels = kernels_for(backend, device)
    if structure.terms.on_device:
        starts, terms = tensors().starts, cached(structure, _by_entry, device)
        fused = kernels.resident_extremes(terms, starts, structure.shape, structure.n_params)
    else:
        fused = kernels.extremes(cached(structure, _compressed))
    return fused or ChunkedExtremes(tensors())


def _gathered(structure: Structure, theta: Tensor, x: Tensor, winners: Tensor) -> Tensor:
    table, found = cached(structure, _row_tensors, x.device), winners >= 0
    entry = (table.starts[:, None] + winners) * found
    weights = theta.gather(1, table.params[entry].flatten(1)).view(entry.shape)
    # Both factors are masked, so that an empty row's gradient is 0 whatever entry 0 holds.
    return torch.where(found, weights, 0) * torch.where(found, x.gather(2, table.cols[entry]), 0)


def _ready(structure: Structure, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Sizes]:
    """Kernels check no bounds, and a saved tensor's data can be replaced."""
    fits = x.dim() == 4 and x.shape[2] == structure.shape[1] and theta.shape == (len(x), structure.n_params)
    if not fits or (theta.dtype, theta.device) != (x.dtype, x.device):
        raise RuntimeError("A tensor's data was replaced after the forward pass. Run the forward pass again.")
    return in_memory(theta).contiguous(), in_memory(x).contiguous(), Sizes(x.shape[0], x.shape[1], x.shape[3])


def _run(structure: Structure, backend: str, theta: Tensor, x: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    theta, x, sizes = _ready(structure, theta, x)
    shape = (*sizes[:2], structure.shape[0], sizes.features)
    out, winners = empty(shape, x), empty(shape, x).view(_index_type(x))
    cached(structure, _plan, backend, x.device).forward(theta, x, out, winners, sizes, sign)
    return out, winners


def _index_type(x: Tensor) -> torch.dtype:
    return torch.int64 if x.dtype == torch.float64 else torch.int32


class _Fused(Function):
    """For plain eager code: the kernel's own values, and its own backward pass if it has one."""

    @staticmethod
    def forward(ctx: Any, theta: Tensor, x: Tensor, structure: Structure, backend: str, sign: int) -> Tensor:
        out, winners = _run(structure, backend, theta, x, sign)
        ctx.structure, ctx.backend = structure, backend
        ctx.save_for_backward(theta, x, winners)
        return out

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g: Tensor) -> Any:
        (theta, x, winners), structure, needs = ctx.saved_tensors, ctx.structure, ctx.needs_input_grad[:2]
        plan = cached(structure, _plan, ctx.backend, x.device)
        if plan.has_backward and not torch.is_grad_enabled() and runs_plainly(g):
            theta, x, sizes = _ready(structure, theta, x)
            grads = [
                empty(t.shape, t).zero_() if needed else None
                for t, needed in zip((theta, x), needs, strict=True)
            ]
            plan.backward(theta, x, winners, in_memory(g).contiguous(), grads[0], grads[1], sizes)
            return *grads, None, None, None
        with torch.enable_grad():
            inputs = [t.view_as(t) for t in (theta, x)]
            y = _gathered(structure, inputs[0], inputs[1], winners)
        wanted = [t for t, needed in zip(inputs, needs, strict=True) if needed]
        found = iter(torch.autograd.grad(y, wanted, g, create_graph=torch.is_grad_enabled()))
        return *(next(found) if needed else None for needed in needs), None, None, None


def _mapped_winners(
    info: Any, in_dims: tuple[Any, ...], theta: Tensor, x: Tensor, *rest: Any
) -> tuple[Tensor, int]:
    theta, x = batch_first(theta, in_dims[0], info.batch_size), batch_first(x, in_dims[1], info.batch_size)
    return _winners_op(theta.flatten(0, 1), x.flatten(0, 1), *rest).unflatten(0, x.shape[:2]), 0


_winners_op = define(
    "winners",
    "(Tensor theta, Tensor x, SymInt key, SymInt n_rows, str backend, int sign) -> Tensor",
    lambda theta, x, key, n_rows, backend, sign: _run(registry.find(key), backend, theta, x, sign)[1],
    lambda theta, x, key, n_rows, *_: x.new_empty((*x.shape[:2], n_rows, x.shape[3]), dtype=_index_type(x)),
)
torch.library.register_vmap("structmat::winners", _mapped_winners, lib=library)
