"""What a rank knows of a linear system: products and dot products over all ranks, and its own rows in SciPy."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.sparse import block_diag, csr_array, diags_array
from torch import Tensor

from .._util.arrays import Array
from .._util.cache import cached
from ..operator import Operator
from ..operator.arithmetic import row_sums
from ..pattern import Pattern, algebra
from ..pattern.structure import Structure
from ..pattern.terms import require_terms
from .derivatives import Call
from .matrix import Matrix, times

EPS = torch.finfo(torch.float64).eps


class Problem:
    """Matrices in float64 without autograd history, on their free nodes. Data is zero at the fixed ones.

    Data is `(matrices, batch, nodes, features)`, and each column of nodes is a system of its own. `eps` is the
    precision in which the caller gave the values.
    """

    def __init__(self, call: Call, matrix: Matrix, fixed: Tensor | None, eps: float) -> None:
        self.rows, self.ranks, self.backend = call.rows, call.rows.ranks, call.backend
        theta, left, right, diagonal = self.matrix = matrix
        self.fixed, self.eps = fixed, eps
        #: 1 at the free nodes, `(matrices, 1, nodes, 1)`.
        self.ones = self.free(theta.new_ones((len(theta), 1, self.rows.nodes.count, 1)))
        own = row_sums(cached(self.rows.interior, algebra.diagonal), theta, self.backend)[:, None, :, None]
        self.diagonal = self.free(times(left, times(right, own)) + (0 if diagonal is None else diagonal))
        #: The diagonal, with 1 at fixed and at isolated nodes.
        self.pivots = self.diagonal.masked_fill(self.diagonal == 0, 1)

    def free(self, x: Tensor) -> Tensor:
        """Zero the fixed nodes, in place."""
        return x if self.fixed is None else x.masked_fill_(self.fixed, 0)

    def apply(self, x: Tensor, transpose: bool = False) -> Tensor:
        theta, left, right, diagonal = self.matrix
        if transpose:
            y, after = self.rows.transposed(self.backend, theta, times(left, x)), right
        else:
            y, after = self.rows.product(self.backend, theta, times(right, x))[0], left
        y = y if after is None else y.mul_(after)
        return self.free(y if diagonal is None else y.addcmul_(diagonal, x))

    def dots(self, *pairs: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        """Dot products over all nodes, in one reduction. Every rank gets the same bits, so all decide alike."""
        return self.ranks.reduce(torch.stack([(a * b).sum(2, keepdim=True) for a, b in pairs])).unbind()

    def norm(self, x: Tensor) -> Tensor:
        return self.dots((x, x))[0].sqrt()

    def largest(self, x: Tensor) -> Tensor:
        """Each column's largest magnitude over all nodes, with NaN as infinity."""
        padded = torch.nn.functional.pad(x.abs().nan_to_num_(torch.inf, torch.inf), (0, 0, 0, 1))
        return self.ranks.reduce(padded.amax(2, keepdim=True), "MAX")

    def anywhere(self, mask: Tensor) -> bool:
        return bool(self.ranks.reduce(mask.any().to(torch.int32).reshape(1), "MAX"))

    @cached_property
    def sums(self) -> Tensor:
        """The row sums over the free nodes."""
        return self.apply(self.ones)

    def on_nodes(self, values: Array) -> Tensor:
        """The inverse of `flat`, for one value a node of each matrix."""
        return torch.from_numpy(values).to(self.ones.device).view(self.ones.shape)

    def at_halo(self, values: Array) -> Array:
        """One value a node of each matrix, from this rank's nodes to its halo."""
        return flat(self.rows.halo.fetch(self.on_nodes(values))())

    @cached_property
    def is_laplacian(self) -> bool:
        """Whether no entry off the diagonal is positive, and no row sums to less than zero."""
        signs = all((part.data < 0).all() for part in self.links)
        return not self.anywhere((self.sums < -1000 * self.eps * self.pivots).any() | (not signs))

    @cached_property
    def links(self) -> tuple[Any, Any]:
        """The non-zeros off the diagonal, on own columns and on the halo, with one matrix after another."""
        rows, (theta, left, right, _) = self.rows, self.matrix
        before, after = flat(times(left, self.ones)), flat(times(right, self.ones))
        beyond = self.at_halo(after)
        with self.ranks.checking():
            require_terms(len(theta) * rows.interior.n_terms, "This rank's block", 150)
            own = _entries(rows.interior, theta)
            inner = _scaled(csr_array(own - diags_array(own.diagonal(), shape=own.shape)), before, after)
            edge = _entries(rows.boundary, rows.boundary_params.take(theta, 1)).tocoo()
            places = np.add.outer(np.arange(len(theta)) * rows.nodes.count, rows.boundary_rows.places).ravel()
            outer = csr_array((edge.data, (places[edge.row], edge.col)), (len(before), len(beyond)))
            outer = _scaled(outer, before, beyond)
        self.ranks.agree("has assembled its block")
        return inner, outer


def flat(data: Tensor) -> Array:
    return data.numpy(force=True).ravel()


def _entries(structure: Structure, theta: Tensor) -> Any:
    matrices = [Operator(Pattern._of(structure), values).to_scipy() for values in theta.cpu()]
    return matrices[0] if len(matrices) == 1 else csr_array(block_diag(matrices, format="csr"))


def _scaled(matrix: Any, left: Array, right: Array) -> Any:
    """diag(left) · matrix · diag(right), without its zeros."""
    data = matrix.data * np.repeat(left, np.diff(matrix.indptr)) * right[matrix.indices]
    result = csr_array((data, matrix.indices.copy(), matrix.indptr.copy()), matrix.shape)
    result.eliminate_zeros()
    return result
