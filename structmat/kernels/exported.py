"""The contractions in standard operators, for programs that leave this process."""

from __future__ import annotations

from torch import Tensor

from .._util.cache import cached
from ..pattern.structure import Structure
from .layouts.channels.exported import tiles_on
from .plan import accumulator
from .scatter import added_at, terms_on


def exported_product(
    structure: Structure, theta: Tensor, x: Tensor, dim: int, transpose: bool, constants: bool
) -> Tensor:
    if (tiles := cached(structure, tiles_on, x.device)) is not None:
        return tiles.product(theta, x, dim, transpose)
    terms = terms_on(structure, x.device)
    terms = terms if constants else terms.trainable()
    rows, cols = (terms.cols, terms.rows) if transpose else (terms.rows, terms.cols)
    wide = accumulator(x.dtype)
    values, nodes_last = terms.values(theta.to(wide)), x.to(wide).transpose(dim, -1)
    for _ in range(x.dim() - theta.dim()):
        values = values.unsqueeze(-2)
    y = added_at(values * nodes_last.index_select(-1, cols), rows, structure.shape[transpose])
    return y.transpose(dim, -1).to(x.dtype).contiguous()


def exported_outer(structure: Structure, g: Tensor, x: Tensor, dim: int, batch_ndim: int) -> Tensor:
    if (tiles := cached(structure, tiles_on, x.device)) is not None:
        return tiles.outer(g, x, dim, batch_ndim)
    terms, wide = terms_on(structure, x.device).trainable(), accumulator(x.dtype)
    dots = g.to(wide).index_select(dim, terms.rows) * x.to(wide).index_select(dim, terms.cols)
    dots = dots.movedim(dim, batch_ndim).unsqueeze(-1).flatten(batch_ndim + 1).sum(-1)
    dots = dots if terms.coefs is None else dots * terms.coefs.to(wide)
    return added_at(dots, terms.params, structure.n_params).to(x.dtype)
