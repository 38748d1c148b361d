"""The plan that plans nothing: one value per node, straight from the listed terms.

Degrees and scalings are products of this kind, so a graph that is used once is normalised without a table.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array
from ..._util.memory import empty
from ..._util.torch_private import plain_tensors
from ...pattern.terms import COL, PARAM, ROW, Listed, are_ones
from ...simd.launch import Bytes, Doubles, Reals, Table, address, kernel
from ..gathered import groups
from ..plan import Plan, Sizes

_STRETCH = 1 << 13  # the fewest terms in a task
_TERMS_PER_OUTPUT = 2  # the fewest in a task that adds into its own copy of the output
_MOST_COPIES = 16
_MOST_OTHERS = 0.25  # the share of outputs without exactly one term, up to which terms are simply stored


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
    stores: int,
    scales: bool,
) -> None:
    """`out[targets[k]] += coefs[k] * u[first[k]] * v[second[k]]`, where an index of -1 marks a constant term.

    A task is one part of one matrix's terms. It adds up in its own row of `sums`, which goes to `out` if there is
    only one part. Or it `stores` each term in `out`, which is right where a target has just one. Tasks may race
    on the other outputs, which the caller then overwrites.
    """
    for task in range(begin, end):
        matrix, part = divmod(task, parts)
        here, copy = matrix * n_out, task * n_out
        for i in range(0 if stores else n_out):
            sums[copy + i] = 0.0
        for k in range(part * n_terms // parts, (part + 1) * n_terms // parts):
            target, place = targets[k], first[k]
            if target >= 0 and (place >= 0 or constants):
                value = v[matrix * n_second + second[k]]
                value = value * u[matrix * n_first + place] if place >= 0 else value
                if stores:
                    out[here + target] = value * coefs[k] if scales else value
                else:
                    sums[copy + target] += value * coefs[k] if scales else value
            elif target >= 0 and stores:
                out[here + target] = 0
        for i in range(0 if stores or parts > 1 else n_out):
            out[here + i] = sums[copy + i]


@kernel
def _count_to_two(begin: int, end: int, n_terms: int, targets: Table, counts: Bytes) -> None:
    for k in range(n_terms):
        if targets[k] >= 0:
            counts[targets[k]] = min(counts[targets[k]] + 1, 2)


class _Sums:
    """One contraction. `indices` are the kernel's `targets`, `first` and `second`, and `sizes` their ranges."""

    def __init__(self, indices: Sequence[Array], coefs: Array | None, sizes: Sequence[int]) -> None:
        self.indices, self.coefs, self.sizes = indices, coefs, sizes
        self.n_terms, self.n_out = len(indices[0]), sizes[0]
        self.table = self.n_terms, *map(address, indices), 0 if coefs is None else address(coefs), *sizes
        self.parts, self.stores = 1, False
        #: If it `stores`: the outputs that have no term or several, and the sums that then replace them.
        self.rest: tuple[Tensor, _Sums] | None = None

    def share_out(self) -> None:
        """Make several tasks of many terms. The thread count has no say in how."""
        if (most := self.n_terms // _STRETCH) < 2:
            return
        if (copies := self.n_terms // (_TERMS_PER_OUTPUT * self.n_out)) > 0:
            self.parts = 1 << (min(copies, most, _MOST_COPIES).bit_length() - 1)
            return
        targets = self.indices[0]
        counts = np.zeros(self.n_out + 1, np.uint8)  # the target -1 reads the spare count, which stays 0
        _count_to_two(torch.float32)(1, 0, self.n_terms, address(targets), address(counts))
        others = np.flatnonzero(counts[:-1] != 1)
        if len(others) <= _MOST_OTHERS * self.n_out:
            self.parts, self.stores = most, True
        if self.stores and len(others):
            items = np.flatnonzero(counts.take(targets) == 2)
            indices = [others.searchsorted(targets[items]), *(index[items] for index in self.indices[1:])]
            coefs = None if self.coefs is None else self.coefs[items]
            with plain_tensors():
                self.rest = torch.from_numpy(others), _Sums(indices, coefs, (len(others), *self.sizes[1:]))

    def __call__(self, u: Tensor, v: Tensor, out: Tensor, sizes: Sizes, constants: bool) -> None:
        """A large batch of matrices goes in groups, so that the copies of the output stay small."""
        for part, (u_, v_, out_) in groups(0 if self.stores else self.parts * self.n_out, sizes, u, v, out):
            self._run(u_, v_, out_, part, constants)

    def _run(self, u: Tensor, v: Tensor, out: Tensor, sizes: Sizes, constants: bool) -> None:
        matrices, parts, stores = sizes.matrices, self.parts, self.stores
        sums = out if stores else out.new_empty((matrices, parts, self.n_out), dtype=torch.float64)
        _add_terms(out.dtype, scales=self.coefs is not None)(
            matrices * parts,
            4 * matrices * self.n_terms,
            parts,
            *self.table,
            u.data_ptr(),
            v.data_ptr(),
            sums.data_ptr(),
            out.data_ptr(),
            constants,
            stores,
        )
        if self.rest is not None:
            others, rest = self.rest
            rest(u, v, values := empty((matrices, rest.n_out), out), sizes, constants)
            out.view(matrices, -1).index_copy_(1, others, values)
        elif parts > 1 and not stores:
            out.view(matrices, -1).copy_(sums.sum(1))


class TermPlan(Plan):
    def __init__(self, terms: Listed, shape: tuple[int, int], n_params: int) -> None:
        self.indices = [np.ascontiguousarray(index, np.int64) for index in terms.first]
        self.coefs = None if are_ones(terms.coefs) else np.ascontiguousarray(terms.coefs)
        self.sizes = *shape, n_params
        self.sums: dict[int, _Sums] = {}

    def _sums(self, a: int, b: int, c: int) -> _Sums:
        """Onto the axis `a`, of factors on the other two."""
        if a not in self.sums:
            indices, sizes = self.indices, self.sizes
            sums = _Sums((indices[a], indices[b], indices[c]), self.coefs, (sizes[a], sizes[b], sizes[c]))
            sums.share_out()
            self.sums[a] = sums
        return self.sums[a]

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        sums = self._sums(COL, PARAM, ROW) if transpose else self._sums(ROW, PARAM, COL)
        sums(theta, x, out, sizes, constants)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        self._sums(PARAM, ROW, COL)(g, x, out, sizes, False)

    def outers(self, gs: Sequence[Tensor], xs: Sequence[Tensor], out: Tensor, sizes: Sizes) -> None:
        """Pair by pair, since the kernel takes no batch."""
        part = torch.empty_like(out)
        out.zero_()
        for g, x in zip(gs, xs, strict=True):
            self.outer(g, x, part, sizes)
            out += part
