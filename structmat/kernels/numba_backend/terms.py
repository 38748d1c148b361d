"""The plan that plans nothing: one value per node, straight from the listed terms.

Degrees and scalings are products of this kind, so a graph that is used once is normalised without a table.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...pattern.terms import COL, PARAM, ROW, Listed, are_ones
from ...simd.launch import Doubles, Reals, Table, address, kernel
from ..plan import Plan, Sizes

_STRETCH = 1 << 13


@kernel
def _add_terms(
    begin: int,
    end: int,
    parts: int,
    n_terms: int,
    targets: Table,
    first: Table,
    second: Table,
    coefs: Doubles,
    n_out: int,
    n_first: int,
    n_second: int,
    u: Reals,
    v: Reals,
    sums: Doubles,
    out: Reals,
    constants: int,
    own: int,
    scales: bool,
) -> None:
    """`out[targets[k]] += coefs[k] * u[first[k]] * v[second[k]]`, where an index of -1 marks a constant term.

    A matrix is one task, which adds up in `sums`, unless each output has its `own` one term.
    """
    for task in range(begin, end):
        matrix, part = divmod(task, parts)
        here = matrix * n_out
        for i in range(0 if own else n_out):
            sums[here + i] = 0.0
        for k in range(part * n_terms // parts, (part + 1) * n_terms // parts):
            if targets[k] >= 0 and (first[k] >= 0 or constants):
                value = v[matrix * n_second + second[k]]
                value = value * u[matrix * n_first + first[k]] if first[k] >= 0 else value
                if own:
                    out[here + targets[k]] = value * coefs[k] if scales else value
                else:
                    sums[here + targets[k]] += value * coefs[k] if scales else value
        for i in range(0 if own else n_out):
            out[here + i] = sums[here + i]


class TermPlan(Plan):
    def __init__(self, terms: Listed, shape: tuple[int, int], n_params: int) -> None:
        self.terms, self.sizes, self.n_terms = terms, (*shape, n_params), terms.n_terms
        self.indices = [np.ascontiguousarray(a, np.int64) for a in (terms.rows, terms.cols, terms.params)]
        self.coefs = None if are_ones(terms.coefs) else np.ascontiguousarray(terms.coefs)
        self.addresses = [address(index) for index in self.indices]
        self.permutes: dict[int, bool] = {}

    def _permutes(self, axis: int) -> bool:
        """Whether each output on this axis has exactly one term."""
        if axis not in self.permutes:
            fits = self.n_terms == self.sizes[axis] > _STRETCH * 2 and not self.terms.has_constants
            self.permutes[axis] = fits and bool(np.bincount(self.indices[axis]).max() == 1)
        return self.permutes[axis]

    def _run(
        self, axes: tuple[int, int, int], u: Tensor, v: Tensor, out: Tensor, matrices: int, constants: bool
    ) -> None:
        own, addresses, sizes = self._permutes(axes[0]), self.addresses, self.sizes
        parts, sums = (
            (self.n_terms // _STRETCH, out) if own else (1, out.new_empty(out.numel(), dtype=torch.float64))
        )
        _add_terms(out.dtype, scales=self.coefs is not None)(
            matrices * parts,
            4 * matrices * self.n_terms,
            parts,
            self.n_terms,
            addresses[axes[0]],
            addresses[axes[1]],
            addresses[axes[2]],
            0 if self.coefs is None else address(self.coefs),
            sizes[axes[0]],
            sizes[axes[1]],
            sizes[axes[2]],
            u.data_ptr(),
            v.data_ptr(),
            sums.data_ptr(),
            out.data_ptr(),
            constants,
            own,
        )

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        self._run(
            (COL, PARAM, ROW) if transpose else (ROW, PARAM, COL), theta, x, out, sizes.matrices, constants
        )

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        self._run((PARAM, ROW, COL), g, x, out, sizes.matrices, False)

    def outers(self, gs: Sequence[Tensor], xs: Sequence[Tensor], out: Tensor, sizes: Sizes) -> None:
        """Pair by pair, since the kernel takes no batch."""
        part = torch.empty_like(out)
        out.zero_()
        for g, x in zip(gs, xs, strict=True):
            self.outer(g, x, part, sizes)
            out += part
