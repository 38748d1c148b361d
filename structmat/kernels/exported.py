"""The contractions in standard operators, for programs that leave this process."""

from __future__ import annotations

import torch
from torch import Tensor

from .._util.cache import cached
from ..pattern.structure import Structure
from ..pattern.terms import COL, ROW
from .layouts.channels.exported import tiles_on
from .plan import accumulator
from .scatter import added_at, terms_on

# The matrix is built if it has at most this many values, and at most this many per term. A runtime builds it once,
# as it loads the program, and its product is then far quicker than a gather and a scatter. Grids and bands
# must be fuller: their θ often comes from the input, and then the matrix is built on every call.
MAX_VALUES, MAX_VALUES_PER_TERM, MAX_VALUES_PER_TERM_IN_RUNS = 1 << 28, 256, 4


def exported_product(
    structure: Structure, theta: Tensor, x: Tensor, dim: int, transpose: bool, constants: bool
) -> Tensor:
    if (tiles := cached(structure, tiles_on, x.device)) is not None:
        return tiles.product(theta, x, dim, transpose)
    if theta.dim() == 1 and (steps := cached(structure, _steps_in_matrix, x.device)) is not None:
        matrix = _matrix(structure, theta, steps, constants)
        return (x.transpose(dim, -1) @ (matrix if transpose else matrix.T)).transpose(dim, -1).contiguous()
    terms = terms_on(structure, x.device)
    terms = terms if constants else terms.trainable()
    rows, cols = (terms.cols, terms.rows) if transpose else (terms.rows, terms.cols)
    wide = accumulator(x.dtype)
    values, nodes_last = terms.values(theta.to(wide)), x.to(wide).transpose(dim, -1)
    for _ in range(x.dim() - theta.dim()):
        values = values.unsqueeze(-2)
    y = added_at(values * nodes_last.index_select(-1, cols), rows, structure.shape[int(transpose)])
    return y.transpose(dim, -1).to(x.dtype).contiguous()


def _steps_in_matrix(structure: Structure, device: torch.device) -> Tensor | None:
    """From each term's row-major place to the next's, in the narrowest type, since the program's file holds them."""
    (n_rows, n_cols), stored = structure.shape, structure.terms
    per_term = MAX_VALUES_PER_TERM_IN_RUNS if stored.as_runs() else MAX_VALUES_PER_TERM
    if not 0 < n_rows * n_cols <= min(MAX_VALUES, per_term * structure.n_terms):
        return None
    host = torch.device("cpu")
    if stored.is_compressed:
        rows, cols = stored.index(ROW, host), stored.index(COL, host)
    else:
        rows, cols = terms_on(structure, host)[:2]
    steps = (rows * n_cols + cols).diff(prepend=rows.new_zeros(1))
    kinds = (kind for kind in (torch.uint8, torch.int16) if torch.equal(steps.to(kind).long(), steps))
    return steps.to(device, next(kinds, torch.int32))


def _matrix(structure: Structure, theta: Tensor, steps: Tensor, constants: bool) -> Tensor:
    values = theta.to(accumulator(theta.dtype))
    if structure.terms.is_compressed:  # the values are θ as it stands, which may have parameters to spare
        values = values[: steps.shape[0]]
    else:
        terms = terms_on(structure, theta.device)
        values = (terms if constants else terms.trainable()).values(values)
    places, (n_rows, n_cols) = steps[: values.shape[0]].long().cumsum(0), structure.shape
    return added_at(values, places, n_rows * n_cols).view(n_rows, n_cols).to(theta.dtype)


def exported_outer(structure: Structure, g: Tensor, x: Tensor, dim: int, batch_ndim: int) -> Tensor:
    if (tiles := cached(structure, tiles_on, x.device)) is not None:
        return tiles.outer(g, x, dim, batch_ndim)
    terms, wide = terms_on(structure, x.device).trainable(), accumulator(x.dtype)
    dots = g.to(wide).index_select(dim, terms.rows) * x.to(wide).index_select(dim, terms.cols)
    dots = dots.movedim(dim, batch_ndim).unsqueeze(-1).flatten(batch_ndim + 1).sum(-1)
    dots = dots if terms.coefs is None else dots * terms.coefs.to(wide)
    return added_at(dots, terms.params, structure.n_params).to(x.dtype)
