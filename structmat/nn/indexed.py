"""A small, nearly full matrix as θ indexed by a table, in plain torch and on the CPU.

This is no layout, because at these sizes a whole step on torch's operators takes little longer than the Python on the
way to a plan and back: a plan that computed nothing would already be slower.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._util.arrays import to_tensor
from ..pattern.structure import Structure
from ..pattern.terms import are_ones

# The most entries for which this pays: with ties, and without, where a plan only copies θ.
_MOST_TIED, _MOST_UNTIED = 512 * 512, 128 * 128
_MOST_BY_COLUMNS = 128 * 128
# A smaller pattern with gaps stays with a plan, under which a NaN reaches only the rows that touch it.
_FEWEST_WITH_GAPS = 256
# The multiplications by absent entries that take as long as a plan's Python.
_MOST_WASTED = 1 << 22
# torch adds a parameter's gradient term by term. So that rounding stays small, one with more terms has copies.
_LONGEST_SUM = 4096


class Indexed(NamedTuple):
    """W is `θ[params] * coefs`, with θ repeated `copies` times. An absent entry has the coefficient 0."""

    params: Tensor
    coefs: Tensor | None
    copies: int
    #: Whether the entries go column by column. That saves autograd a transpose, but reads a large θ out of order.
    by_columns: bool
    n_rows: int
    n_cols: int
    theta_shape: tuple[int]
    #: The most elements of an x for which it pays.
    most_inputs: float

    def values(self, theta: Tensor) -> Tensor:
        if self.copies > 1:
            theta = theta.expand(self.copies, -1).flatten()
        values = theta.index_select(0, self.params)
        return values if self.coefs is None else values * self.coefs

    def takes(self, theta: Tensor, x: Tensor, bias: Tensor | None) -> bool:
        """Whatever does not fit is left to the operator, which converts it or says what is wrong."""
        return (
            theta.is_cpu
            and x.is_cpu
            and x.dtype is theta.dtype
            and (bias is None or bias.dtype is theta.dtype)
            and theta.shape == self.theta_shape
            and not x.is_nested
            and x.dim() > 0
            and x.size(-1) == self.n_cols
            and x.numel() <= self.most_inputs
        )

    def linear(self, theta: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        if not self.by_columns:
            return F.linear(x, self.values(theta).view(self.n_rows, self.n_cols), bias)
        transposed = self.values(theta).view(self.n_cols, self.n_rows)
        if x.dim() == 2:
            return torch.mm(x, transposed) if bias is None else torch.addmm(bias, x, transposed)
        return F.linear(x, transposed.T, bias)


def of_weight(s: Structure, dtype: torch.dtype) -> Indexed | None:
    """`None` where a plan is quicker, or keeps a NaN to its rows."""
    area = s.shape[0] * s.shape[1]
    if area > (_MOST_TIED if s.n_params < s.n_terms else _MOST_UNTIED) or not s.distinct:
        return None
    return of_any(s, dtype) if s.n_terms >= min(area, max(area / 2, _FEWEST_WITH_GAPS)) else None


def of_any(s: Structure, dtype: torch.dtype) -> Indexed | None:
    """`None` unless each entry has one parameter, and their gradients' sums are short enough."""
    if dtype not in (torch.float32, torch.float64) or s.has_constants or not s.n_terms or s.nnz < s.n_terms:
        return None
    (n_rows, n_cols), terms = s.shape, s.terms.listed()
    area = n_rows * n_cols
    by_columns = area <= _MOST_BY_COLUMNS
    places = terms.cols * n_rows + terms.rows if by_columns else terms.rows * n_cols + terms.cols
    copies = 1 if np.bincount(terms.params).max() <= _LONGEST_SUM else -(-area // _LONGEST_SUM)
    if copies > 1 and copies * s.n_params > area:
        return None
    params, coefs = np.arange(area) % s.n_params, np.zeros(area)
    params[places], coefs[places] = terms.params + places % copies * s.n_params, terms.coefs
    return Indexed(
        to_tensor(params),
        None if are_ones(coefs) else to_tensor(coefs, dtype=dtype),
        copies,
        by_columns,
        n_rows,
        n_cols,
        (s.n_params,),
        n_cols * _MOST_WASTED / (area - s.n_terms) if area > s.n_terms else np.inf,
    )
