"""Row sums: a product with ones. Those need no gathering, so listed terms need no tables for it."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from .._util.cache import cached
from .._util.modes import outside_graphs
from ..pattern.structure import Structure
from ..pattern.terms import PARAM, ROW
from . import dispatch
from .backends import kernels_class
from .choice import SMALL
from .layouts.rows import is_plain_list, is_scattered, needs_no_tables


def row_sums(structure: Structure, theta: Tensor, backend: str) -> Tensor:
    # A compiled graph would be guarded on whether the two are one, and so serve fewer patterns.
    summed = structure if is_dynamo_compiling() else cached(structure, _with_same_sums, backend)
    return dispatch.product(summed, backend, theta, theta.new_ones((*theta.shape[:-1], summed.shape[1])))


def _with_same_sums(s: Structure, backend: str) -> Structure:
    """`s` or, where its own product would sort them into tables, its terms moved along their rows to the diagonal."""
    most, rows = kernels_class(backend).most_listed, s.shape[0]
    if most < 0 or s.n_terms < SMALL or needs_no_tables(s.n_terms, rows, most) or not is_plain_list(s.terms):
        return s
    terms = s.terms.with_axes(ROW, ROW, PARAM)
    return s.for_values((rows, rows), terms) if is_scattered(terms) else s


class RowSums(Function):
    """It saves no tensor, so any number of backward passes can go through it, and a checkpoint does not see it."""

    @staticmethod
    def forward(ctx: Any, structure: Structure, theta: Tensor, backend: str) -> Tensor:
        ctx.structure, ctx.backend = structure, backend
        return row_sums(structure, theta, backend)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g: Tensor) -> tuple[None, Tensor, None]:
        summed = cached(ctx.structure, _with_same_sums, ctx.backend)
        ones = g.new_ones((*g.shape[:-1], summed.shape[1]))
        return None, dispatch.outer(summed, ctx.backend, g, ones, -1, g.dim() - 1), None
