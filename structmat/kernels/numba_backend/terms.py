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
from ..layouts.rows import mostly_step
from ..plan import Plan, Sizes

_STRETCH = 1 << 13  # the fewest terms in a task
_TERMS_PER_OUTPUT = 2  # the fewest in a task that adds into its own copy of the output
_MOST_PARTS = 16  # of those that take a copy of the output, or a pass over all terms
_FEW_COPIES = (
    4  # fewer than this are slower than owning ranges of the output, if the targets move in small steps
)
_NEAR = 64  # a small step is at most the output's length over this
_MOST_OTHERS = 0.25  # the share of outputs without exactly one term, up to which terms are simply stored

# The ways in which the tasks of one matrix share its work.
# Each reads all terms, and adds up those of its own range of outputs.
_OWNS = 0
# Each adds its own range of terms into a copy of the output, and the copies are then added.
_COPIES = 1
# Each stores its own range of terms. The outputs that have several terms, or none, are then overwritten.
_STORES = 2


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
    owns: int,
    stores: bool,
    scales: bool,
) -> None:
    """`out[targets[k]] += coefs[k] * u[first[k]] * v[second[k]]`, where an index of -1 marks a constant term."""
    for task in range(begin, end):
        matrix, part = divmod(task, parts)
        here, there = matrix * n_out, (matrix if owns else task) * n_out
        low, high = (part * n_out // parts, (part + 1) * n_out // parts) if owns else (0, n_out)
        start, stop = (0, n_terms) if owns else (part * n_terms // parts, (part + 1) * n_terms // parts)
        for i in range(low, low if stores else high):
            sums[there + i] = 0.0
        for k in range(start, stop):
            target = targets[k]
            if target < low or target >= high:
                continue
            place = first[k]
            if place >= 0 or constants:
                value = v[matrix * n_second + second[k]]
                value = value * u[matrix * n_first + place] if place >= 0 else value
                if stores:
                    out[here + target] = value * coefs[k] if scales else value
                else:
                    sums[there + target] += value * coefs[k] if scales else value
            elif stores:
                out[here + target] = 0
        for i in range(low, high if owns else low):
            out[here + i] = sums[there + i]


@kernel
def _add_copies(begin: int, end: int, parts: int, n_out: int, sums: Doubles, out: Reals) -> None:
    for task in range(begin, end):
        matrix, part = divmod(task, parts)
        low, high, first = part * n_out // parts, (part + 1) * n_out // parts, matrix * parts * n_out
        for copy in range(1, parts):
            for i in range(first + low, first + high):
                sums[i] += sums[copy * n_out + i]
        for i in range(low, high):
            out[matrix * n_out + i] = sums[first + i]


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
        self.way, self.parts = _OWNS, 1
        #: With `_STORES`: the outputs that have no term or several, and the sums that then replace them.
        self.rest: tuple[Tensor, _Sums] | None = None

    def share_out(self) -> None:
        """Make several tasks of many terms, in a way whose sums do not depend on the thread count."""
        if (most := self.n_terms // _STRETCH) < 2:
            return
        copies = self.n_terms // (_TERMS_PER_OUTPUT * self.n_out)
        if self.n_terms < 2 * self.n_out and self._can_store():
            self.way, self.parts = _STORES, most
        elif copies < _FEW_COPIES and mostly_step(self.indices[0], -(near := self.n_out // _NEAR), near):
            self.parts = min(most, _MOST_PARTS)  # the CPU can then foresee which terms are a task's own
        elif copies > 1:
            self.way, self.parts = _COPIES, 1 << (min(copies, most, _MOST_PARTS).bit_length() - 1)

    def _can_store(self) -> bool:
        """If so, it also makes the `rest`."""
        targets = self.indices[0]
        counts = np.zeros(self.n_out + 1, np.uint8)  # the target -1 reads the spare count, which stays 0
        _count_to_two(torch.float32)(1, 0, self.n_terms, address(targets), address(counts))
        others = np.flatnonzero(counts[:-1] != 1)
        if len(others) > _MOST_OTHERS * self.n_out:
            return False
        if len(others):
            items = np.flatnonzero(counts.take(targets) == 2)
            indices = [others.searchsorted(targets[items]), *(index[items] for index in self.indices[1:])]
            coefs = None if self.coefs is None else self.coefs[items]
            with plain_tensors():
                self.rest = torch.from_numpy(others), _Sums(indices, coefs, (len(others), *self.sizes[1:]))
        return True

    def __call__(self, u: Tensor, v: Tensor, out: Tensor, sizes: Sizes, constants: bool) -> None:
        """A large batch of matrices goes in groups, so that the sums in double precision take little memory."""
        copies = self.parts if self.way == _COPIES else int(self.way == _OWNS)
        for part, (u_, v_, out_) in groups(copies * self.n_out, sizes, u, v, out):
            shape = part.matrices, copies, self.n_out
            sums = out.new_empty(shape, dtype=torch.float64) if copies else out
            self._run(u_, v_, sums, out_, part, constants)

    def _run(self, u: Tensor, v: Tensor, sums: Tensor, out: Tensor, sizes: Sizes, constants: bool) -> None:
        matrices, parts = sizes.matrices, self.parts
        if self.way == _OWNS and parts > 1:
            parts = min(parts, -(-torch.get_num_threads() // matrices))
        _add_terms(out.dtype, stores=self.way == _STORES, scales=self.coefs is not None)(
            matrices * parts,
            4 * matrices * self.n_terms,
            parts,
            *self.table,
            u.data_ptr(),
            v.data_ptr(),
            sums.data_ptr(),
            out.data_ptr(),
            constants,
            self.way == _OWNS,
        )
        if self.rest is not None:
            others, rest = self.rest
            rest(u, v, values := empty((matrices, rest.n_out), out), sizes, constants)
            out.view(matrices, -1).index_copy_(1, others, values)
        elif self.way == _COPIES:
            _add_copies(out.dtype)(
                matrices * parts, sums.numel(), parts, self.n_out, sums.data_ptr(), out.data_ptr()
            )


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
