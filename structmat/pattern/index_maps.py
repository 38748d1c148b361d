"""From parameters to entries and back: endpoints, the dense index map, and least squares."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._util.arrays import Array, find_pairs, number_groups, to_tensor
from .._util.cache import cached
from .._util.checks import as_array, require_constant
from .._util.memory import require_memory
from .entries import has_own_params
from .matrices import entries_of, is_sparse
from .structure import Structure
from .terms import COL, CONSTANT, PARAM, ROW, Listed, Runs, Storage, require_terms


def endpoints(s: Structure) -> tuple[Array, Array]:
    require_terms(s.n_terms + s.n_params, "endpoints", 100)
    terms = s.terms.listed()
    terms = terms.take(terms.params != CONSTANT) if s.has_constants else terms
    rows, cols = np.full((2, s.n_params), -1)
    for which in (slice(None), terms.rows <= terms.cols):  # the upper entry of a pair is written last
        rows[terms.params[which]], cols[terms.params[which]] = terms.rows[which], terms.cols[which]
    row, col = rows[terms.params], cols[terms.params]
    fits = ((row == terms.rows) & (col == terms.cols)) | ((row == terms.cols) & (col == terms.rows))
    if not fits.all():
        k = fits.argmin()
        raise ValueError(
            f"endpoints needs one entry or one symmetric pair per parameter, but parameter {terms.params[k]} "
            f"is shared by ({row[k]}, {col[k]}) and ({terms.rows[k]}, {terms.cols[k]}). Use .terms, or "
            ".untie() first."
        )
    if (rows < 0).any():
        raise ValueError(
            f"endpoints needs an entry for every parameter, but parameter {rows.argmin()} has none. "
            "Use .terms, or .untie() first."
        )
    return rows, cols


def endpoints_on(s: Structure, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """As new tensors. A graph on a device gives them without a copy to the host."""
    if s.terms.on_device and cached(s, has_own_params) and s.n_terms == s.n_params:
        return ends_by_param(s.terms, device)
    rows, cols = endpoints(s)
    return to_tensor(rows, device), to_tensor(cols, device)


def ends_by_param(terms: Storage, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows and columns of terms that have one parameter each, in the parameters' order."""
    rows, cols, params = (terms.index(axis, device) for axis in (ROW, COL, PARAM))
    return rows.index_copy(0, params, rows), cols.index_copy(0, params, cols)


def pairs(s: Structure) -> Storage:
    """One term per parameter at its endpoints, either way round. Runs stay runs, and a graph stays on its device."""
    if cached(s, has_own_params) and s.n_terms == s.n_params:
        return s.terms
    runs = s.terms.as_runs()
    if runs and runs.is_diagonal and not s.has_constants and runs.step[PARAM].all():
        ends = np.sort(runs.start[:PARAM], 0)
        first = number_groups(runs.params, runs.length, *ends)[1]
        upper = Runs.of((*ends[:, first], runs.params[first]), (1, 1, 1), runs.length[first])
        if upper.n_terms == s.n_params and upper.has_own_params():
            return upper
    return Listed.untied(*endpoints(s))


def index_map(s: Structure) -> Array:
    require_memory(8 * s.shape[0] * s.shape[1], f"The index map of shape {s.shape}", "Use .terms instead.")
    ids = np.full(s.shape, -1, dtype=np.int64)
    for terms in s.terms.chunks():
        terms = terms.take(terms.params != CONSTANT)
        before = ids[terms.rows, terms.cols]
        ids[terms.rows, terms.cols] = terms.params
        clash = (ids[terms.rows, terms.cols] != terms.params) | ((before >= 0) & (before != terms.params))
        if clash.any():
            k = clash.argmax()
            raise ValueError(
                f"index_map needs at most one parameter per entry, but ({terms.rows[k]}, {terms.cols[k]}) "
                "has several. Use .terms instead."
            )
    return ids


def nearest_params(s: Structure, matrix: Any) -> torch.Tensor:
    """The least-squares θ, of least norm where several fit equally well."""
    if not isinstance(matrix, torch.Tensor) and not is_sparse(matrix):
        listed = isinstance(matrix, list | tuple)
        require_constant(matrix, "matrix")
        matrix = torch.tensor(matrix) if listed else as_array(matrix, "matrix")
    if tuple(matrix.shape) != s.shape:
        raise ValueError(
            f"matrix has shape {tuple(matrix.shape)} but the pattern has {s.shape}. Pass one of that shape."
        )
    terms = s.terms.listed()
    entry, first = number_groups(terms.rows, terms.cols)
    values = _values_at(matrix, terms.rows[first], terms.cols[first])
    dtype = values.dtype if values.is_floating_point() or values.is_complex() else torch.get_default_dtype()
    fixed = terms.params == CONSTANT
    target = values.cpu().to(torch.promote_types(dtype, torch.float64))
    target = target - to_tensor(np.bincount(entry[fixed], terms.coefs[fixed], len(first)))
    entry, params, coefs = entry[~fixed], terms.params[~fixed], terms.coefs[~fixed]
    if np.bincount(entry).max(initial=0) <= 1:
        norms = np.bincount(params, coefs**2, s.n_params)
        weights = to_tensor(coefs / np.where(norms > 0, norms, 1)[params])
        theta = target.new_zeros(s.n_params).index_add(0, to_tensor(params), weights * target[entry])
    else:
        theta = to_tensor(_least_squares(entry, params, coefs, target.numpy(force=True), s.n_params))
    return theta.to(dtype).to(matrix.device if isinstance(matrix, torch.Tensor) else "cpu")


def _values_at(matrix: Any, rows: Array, cols: Array) -> torch.Tensor:
    if not is_sparse(matrix):
        return matrix[rows, cols] if isinstance(matrix, torch.Tensor) else to_tensor(matrix[rows, cols])
    require_constant(matrix, "A sparse matrix")
    entries = entries_of(matrix, "matrix")
    padded = np.concatenate([entries.values, np.zeros(1, entries.values.dtype)])
    values = to_tensor(padded[find_pairs(entries.rows, entries.cols, rows, cols)])
    return (
        values.to(matrix.dtype) if isinstance(matrix, torch.Tensor) and matrix.is_floating_point() else values
    )


def _least_squares(entry: Array, params: Array, coefs: Array, target: Array, n_params: int) -> Array:
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import lsqr

    if not np.isfinite(target).all():
        raise ValueError("matrix holds NaN or infinity on an entry of the pattern. Replace those values.")
    design = csr_array((coefs.astype(target.dtype), (entry, params)), shape=(len(target), n_params))
    theta, reason = lsqr(design, target, atol=0, btol=0, conlim=0, iter_lim=20 * n_params + 100)[:2]
    if reason == 7:
        raise RuntimeError(
            "params_from did not converge: the pattern's coefficients are too badly scaled. Bring them "
            "closer together with .scale()."
        )
    return theta
