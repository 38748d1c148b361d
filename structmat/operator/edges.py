"""One number per parameter from the features at its ends: dot products and squared distances."""

from __future__ import annotations

import torch
from torch import Tensor

from .._util.cache import cached
from .._util.modes import is_exporting
from ..kernels import outer, resolve
from ..kernels.plan import accumulator
from ..pattern.index_maps import ends_by_param, pairs
from ..pattern.structure import Structure
from ..pattern.terms.differences import Differences
from .arithmetic import broadcast_batches
from .checks import DTYPES, agreeing, check_tensor


def dot(structure: Structure, a: Tensor, b: Tensor, backend: str) -> Tensor:
    for name, data, axis in (("a", a, 0), ("b", b, 1)):
        check_tensor(data, name)
        if data.dim() < 2 or data.shape[-2] != structure.shape[axis] or data.shape[-1] != a.shape[-1]:
            raise ValueError(
                f"dot on a pattern of shape {structure.shape} needs a as (..., {structure.shape[0]}, F) and b as "
                f"(..., {structure.shape[1]}, F), but {name} has shape {tuple(data.shape)}. Pass (nodes, heads, F) "
                "with .transpose(0, 1), and a vector with [:, None]."
            )
    a, b, device_type = agreeing(a, b, ("a", "b"))
    _check_dtype(a, "dot", "a")
    batch = broadcast_batches(a.shape[:-2], b.shape[:-2])
    if a.shape[:-2] != b.shape[:-2]:
        a, b = a.expand((*batch, *a.shape[-2:])), b.expand((*batch, *b.shape[-2:]))
    if _lies_features_first(a) and _lies_features_first(b):
        return outer(structure, resolve(backend, device_type), a.mT, b.mT, -1, len(batch))
    return outer(structure, resolve(backend, device_type), a, b, -2, len(batch))


def squared_distance(structure: Structure, h: Tensor, backend: str) -> Tensor:
    check_tensor(h, "h")
    if h.dim() < 2 or h.shape[-2] != structure.shape[0]:
        raise ValueError(
            f"squared_distance on a pattern of shape {structure.shape} needs h as (..., {structure.shape[0]}, F), "
            f"but h has shape {tuple(h.shape)}. Pass images as grid.flatten(images).mT, and a vector with [:, None]."
        )
    _check_dtype(h, "squared_distance", "h")
    if h.is_complex():
        return squared_distance(structure, h.real, backend) + squared_distance(structure, h.imag, backend)
    differences = cached(structure, _differences)
    if is_exporting() or torch.jit.is_tracing():
        rows, cols = cached(structure, _ends, h.device)
        wide = h.to(accumulator(h.dtype))
        return (wide.index_select(-2, rows) - wide.index_select(-2, cols)).square().sum(-1).to(h.dtype)
    h, dim = (h.mT, -1) if _lies_features_first(h) and cached(structure, _has_diagonal_pairs) else (h, -2)
    return outer(differences, resolve(backend, h.device.type), h, h, dim, h.dim() - 2)


def _check_dtype(data: Tensor, function: str, name: str) -> None:
    if data.dtype not in DTYPES:
        raise TypeError(
            f"{function} needs floating-point or complex tensors, but {name} has dtype {data.dtype}. Use .float()."
        )


def _lies_features_first(data: Tensor) -> bool:
    """As the channels of an image do. The kernels then read it as a batch of vectors, with no copy."""
    return not data.is_contiguous() and data.mT.is_contiguous()


def _differences(s: Structure) -> Structure:
    return Structure(s.shape, s.n_params, Differences(cached(s, pairs)))


def _has_diagonal_pairs(s: Structure) -> bool:
    """Other edges are read best with each node's features side by side."""
    runs = cached(s, pairs).as_runs()
    return runs is not None and runs.is_diagonal


def _ends(s: Structure, device: torch.device) -> tuple[Tensor, Tensor]:
    return ends_by_param(cached(s, pairs), device)
