"""The way in, and the one place that decides how a contraction runs: exported, compiled or eagerly."""

from __future__ import annotations

import torch
from torch import Tensor

from .._util.modes import is_exporting
from .._util.torch_private import runs_plainly
from ..pattern.structure import Structure
from . import derivatives
from .calls import Call
from .exported import exported_outer, exported_product


def product(
    structure: Structure,
    backend: str,
    theta: Tensor,
    x: Tensor,
    dim: int = -1,
    transpose: bool = False,
    constants: bool = True,
) -> Tensor:
    """W·x or Wᵀ·x along x's axis `dim`, which is negative.

    The caller has checked that θ and x agree in dtype and device, that their sizes fit the structure, and
    that θ's batch axes are the first axes of x. `backend` is resolved.
    """
    if x.is_complex():
        # The terms are real, so a complex product is two real ones, each on both parts of x.
        axis = theta.dim() - 1
        parts = torch.stack([x.real, x.imag], axis)
        a = product(structure, backend, theta.real, parts, dim, transpose, constants).unbind(axis)
        b = product(structure, backend, theta.imag, parts, dim, transpose, False).unbind(axis)
        return torch.complex(a[0] - b[1], a[1] + b[0])
    if structure.mirror is not None:
        structure, transpose = structure.mirror, not transpose
    if runs_plainly(theta, x):
        return derivatives.eager_product(theta, x, Call(structure, backend, dim, transpose, constants))
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        return derivatives.apply_product(theta, x, Call(structure, backend, dim, transpose, constants))
    if is_exporting() or torch.jit.is_tracing():
        return exported_product(structure, theta, x, dim, transpose, constants)
    from . import compiled

    return compiled.traced_product(
        theta, x, *structure._cache.handle.shape[1:], backend, dim, transpose, constants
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

    return compiled.traced_outer(
        g, x, batch_ndim, *structure._cache.handle.shape[1:], backend, dim, False, True
    )
