"""The differentiable product, for every dtype and for eager, compiled and exported code."""

from __future__ import annotations

import torch
from torch import Tensor

from .._caching import cached, device_name, is_exporting
from .._structure import Structure
from . import derivatives
from .calls import Call
from .scatter import TermTensors, standard_product, term_tensors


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
    n_rows, n_cols = structure.shape
    compiling = torch.compiler.is_compiling()
    if (compiling and is_exporting()) or torch.jit.is_tracing():
        terms = terms_on(structure, x.device)
        if not constants:
            count = terms.n_trainable
            coefs = None if terms.coefs is None else terms.coefs[:count]
            terms = TermTensors(terms.rows[:count], terms.cols[:count], terms.params[:count], coefs, count)
        return standard_product(terms, n_cols if transpose else n_rows, theta, x, dim, transpose)
    numbers = (structure.key, n_rows, n_cols, structure.n_params, backend, dim, transpose, constants)
    if compiling:
        from . import compiled

        return compiled.product(theta, x, *numbers)
    return derivatives.product(theta, x, Call(*numbers, structure))


def terms_on(structure: Structure, device: torch.device) -> TermTensors:
    """The terms as tensors, cached on the structure."""
    return cached(structure, f"_terms_{device_name(device)}", term_tensors, device)
