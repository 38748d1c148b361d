"""The way in, and the one place that decides how a contraction runs: exported, compiled or eagerly."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._util.cache import handle_of
from .._util.modes import is_exporting, under_autocast, uses_tf32
from .._util.torch_private import decided, runs_plainly
from ..pattern.structure import Structure
from . import derivatives
from .calls import KEPT_FORMS, Call
from .exported import exported_outer, exported_product

#: Takes `product`'s first six arguments, and gives the backend, θ and x to go on with.
Check = Callable[[Structure, str, Tensor, Tensor, int, bool], tuple[str, Tensor, Tensor]]


def product(
    structure: Structure,
    backend: str,
    theta: Tensor,
    x: Tensor,
    dim: int = -1,
    transpose: bool = False,
    constants: bool = True,
    check: Check | None = None,
) -> Tensor:
    """W·x or Wᵀ·x along x's axis `dim`, which is negative.

    The caller, or else its `check`, makes sure that θ and x agree in dtype and device, that their sizes fit the
    structure, that θ's batch axes are the first axes of x, and that `backend` is resolved. All that is decided
    here follows from the arguments and the tensors' form, so a repeated call is one look-up.
    """
    owner, flipped = (structure, transpose) if structure.mirror is None else (structure.mirror, not transpose)
    key = (product, backend, dim, flipped, constants, check)
    if not is_dynamo_compiling() and (found := decided(owner._cache.entries.get(key, ()), theta, x)):
        _, planned, step = found
        if planned.tf32 is None or planned.tf32 == uses_tf32():
            return derivatives.eager_product(theta, x, owner, planned, step)
    given = theta, x
    if check is not None:
        backend, theta, x = check(structure, backend, theta, x, dim, transpose)
    if x.is_complex():
        # The terms are real, so a complex product is two real ones, each on both parts of x.
        axis = theta.dim() - 1
        parts = torch.stack([x.real, x.imag], axis)
        a = product(structure, backend, theta.real, parts, dim, transpose, constants).unbind(axis)
        b = product(structure, backend, theta.imag, parts, dim, transpose, False).unbind(axis)
        return torch.complex(a[0] - b[1], a[1] + b[0])
    structure, transpose = owner, flipped
    if runs_plainly(theta, x):
        planned = Call(structure, backend, dim, transpose, constants).planned(x, theta.dim() - 1)
        test, step = planned.known(False, theta, x, None) or planned.decide(False, theta, x, None)
        # Autocast's dtype is no part of a form.
        if test and theta is given[0] and x is given[1] and not under_autocast(x):
            entries = structure._cache.entries
            entries[key] = ((test, planned, step), *entries.get(key, ()))[:KEPT_FORMS]
        return derivatives.eager_product(theta, x, structure, planned, step)
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        return derivatives.apply_product(theta, x, Call(structure, backend, dim, transpose, constants))
    if is_exporting() or torch.jit.is_tracing():
        return exported_product(structure, theta, x, dim, transpose, constants)
    from . import compiled

    return compiled.traced_product(
        theta, x, *handle_of(structure).shape[1:], backend, dim, transpose, constants
    )


def outer(structure: Structure, backend: str, g: Tensor, x: Tensor, dim: int, batch_ndim: int) -> Tensor:
    """dθ, with g on W's rows and x on its columns along `dim`, and no conjugation.

    The first `batch_ndim` axes are kept. The caller has checked all that it would for `product`.
    """
    if x.is_complex():
        parts = [
            outer(structure, backend, a, b, dim, batch_ndim)
            for a in (g.real, g.imag)
            for b in (x.real, x.imag)
        ]
        return torch.complex(parts[0] - parts[3], parts[1] + parts[2])
    if structure.mirror is not None:
        structure, g, x = structure.mirror, x, g
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        return derivatives.apply_outer(g, x, Call(structure, backend, dim, False, True), batch_ndim)
    if is_exporting() or torch.jit.is_tracing():
        return exported_outer(structure, g, x, dim, batch_ndim)
    from . import compiled

    return compiled.traced_outer(g, x, batch_ndim, *handle_of(structure).shape[1:], backend, dim, False, True)
