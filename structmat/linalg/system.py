"""What a solver sees: a product, an inner product, maxima, a diagonal, magnitudes, and perhaps the entries."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._util.arrays import to_tensor
from .._util.cache import cached
from .._util.memory import empty
from .._util.modes import can_inspect
from ..kernels import outer, product
from ..kernels.sums import row_sums
from ..operator.arithmetic import diagonal, scale_cols, scale_rows, split
from ..pattern import Pattern
from ..pattern.structure import Structure
from .components import Components, components_in
from .entries import equal_their_mirror_images, mirror_places, take
from .filters import Filter, Taps, taps_of

#: From this condition number on, a matrix counts as singular.
CONDITION_LIMIT = 1e14
#: A matrix is symmetric if each entry is within this many rounding errors of its mirror image, at the scale of
#: their two rows: the geometric mean of the rows' norms.
ASYMMETRY = 64
OVERFLOWED = "The matrix must be finite, but an entry overflowed to infinity. Scale theta down."

Spans = Sequence[slice]


class Traits(NamedTuple):
    """What holds for every matrix of a system. The defaults are assumed on the meta device."""

    finite: bool = True
    #: As `ASYMMETRY` defines it, in the caller's dtype. Whatever needs a symmetric matrix asks this.
    symmetric: bool = True
    #: Each entry is so to its own rounding in θ's dtype, so a solver may take one triangle for both.
    closely_symmetric: bool = True
    positive_diagonal: bool = True
    #: No entry off the diagonal is positive, and no row sums to less than zero, beyond rounding.
    laplacian: bool = True
    #: The diagonal dominates so clearly that the matrix cannot count as singular.
    regular: bool = True
    #: The least of (|diagonal| − the rest) / (|diagonal| + the rest), over the rows.
    dominance: float = 1.0

    @property
    def may_be_definite(self) -> bool:
        """Every positive definite matrix passes this, and some others do too."""
        return self.symmetric and self.positive_diagonal


class System:
    """Real, finite, square matrices without autograd history, less the rows and columns of their fixed nodes.

    `theta` is `(matrices, n_params)`, in double precision, and `fixed`, if any, is `(matrices, n)`. `dtype` is the
    one that the caller gave, and its rounding has not touched the spans `exact` of θ. Node
    data is `(matrices, n, k)`, and each of its columns is a problem of its own.

    Here one process holds all nodes. A subclass that holds only some overrides the methods from `total` to
    `advise`. Code that decides from their results alone then decides alike in every process.
    """

    def __init__(
        self,
        pattern: Pattern,
        backend: str,
        theta: Tensor,
        fixed: Tensor | None,
        dtype: torch.dtype,
        exact: Spans = (),
    ) -> None:
        self.pattern, self.backend, self.theta, self.fixed, self.dtype = pattern, backend, theta, fixed, dtype
        self.count, self.n, self.device = len(theta), pattern.shape[0], theta.device
        self.eps, self.limit = torch.finfo(dtype).eps, CONDITION_LIMIT
        self.exact = exact
        #: The nodes in all processes together.
        self.size = self.n
        #: Each matrix's number in the caller's batch, if there is one.
        self.numbers = range(self.count) if self.count != 1 else None

    @cached_property
    def taps(self) -> Taps | None:
        """If the pattern is one filter at every node, plus a diagonal."""
        return taps_of(self.pattern, self.dtype.is_complex)

    @cached_property
    def filter(self) -> Filter | None:
        """That of all nodes, fixed or not."""
        return None if self.taps is None else Filter(self.taps, self.theta, self.backend)

    @cached_property
    def is_listable(self) -> bool:
        """Whether one value per entry takes little more room than θ and the pattern do."""
        terms = self.pattern._structure.terms
        if self.taps is not None and self.taps.is_large_toeplitz:
            return False
        is_few = terms.n_terms <= max(1 << 22, 200 * (self.pattern.n_params + self.n))
        return is_few or not (terms.is_described or terms.as_runs())

    @property
    def work(self) -> int:
        """About how many terms a product takes the time of. A wide stencil goes by FFT, in far less than its own."""
        terms = self.pattern._structure.n_terms
        return terms if self.is_listable else min(terms, 200 * self.n)

    def total(self, partial: Tensor) -> Tensor:
        """From this process's share of some sums, which it may overwrite, to the sums."""
        return partial

    def highest(self, x: Tensor) -> Tensor:
        """Each column's maximum over the nodes, `(matrices, 1, k)`."""
        return x.amax(-2, keepdim=True)

    def at_columns(self, x: Tensor) -> Tensor:
        """Node data at the pattern's columns, of which the first are its rows."""
        return x

    def from_columns(self, y: Tensor) -> Tensor:
        """The adjoint of `at_columns`. It may overwrite y."""
        return y

    def node_numbers(self) -> Tensor:
        """As the caller counts, `(n, 1)`."""
        return torch.arange(self.n, device=self.device)[:, None]

    def components_of(self, edges: Tensor) -> Components:
        """The strongly connected ones of a graph, given by one bool per entry."""
        return components_in(self.pattern, edges, "weak" if self.traits.symmetric else "strong", self.ones)

    def noise(self) -> Tensor:
        """The same normal draws for each matrix, on each device and on each call."""
        return self.ones * cached(self.pattern._structure, normal_draws, 0, self.device)

    def advise(self, other_methods: str) -> str:
        """The end of an error message, which names other methods if they can solve this kind of system."""
        return other_methods

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        """Of each pair of columns, `(matrices, 1, k)`."""
        if a.shape == b.shape and a.shape[0] == a.shape[-1] == 1:
            return self.total(torch.dot(a.flatten(), b.flatten()).view(1, 1, 1))
        return self.total((a * b).sum(-2, keepdim=True))

    def norm(self, x: Tensor) -> Tensor:
        return self.dot(x, x).sqrt()

    def largest(self, x: Tensor) -> Tensor:
        return self.highest(x.abs())

    def anywhere(self, flags: Tensor) -> Tensor:
        """For each column, whether the flag of some node is set."""
        return self.highest(flags.view(torch.uint8)) > 0

    def find(self, flags: Tensor, *data: Tensor) -> tuple[Any, ...] | None:
        """For an error message: the matrix and node of a flag that is set, and the value of each `data` there."""
        hits = self.anywhere(flags).nonzero()
        if not len(hits):
            return None
        (matrix, _, column), numbers = hits[0].tolist(), self.node_numbers()
        place = (slice(matrix, matrix + 1), slice(None), slice(column, column + 1))
        node = -int(self.highest(torch.where(flags[place], -numbers, -self.size)))
        values = (torch.where(numbers == node, x.expand(flags.shape)[place], 0).sum()[None] for x in data)
        return matrix, node, *(float(self.total(value)) for value in values)

    def which(self, matrix: int) -> str:
        """One of the matrices, as the subject of an error message."""
        name = f"Matrix {self.numbers[matrix]} of the batch" if self.numbers else "The matrix"
        return name if self.fixed is None else f"{name}, less its fixed nodes,"

    def part(self, which: slice) -> System:
        """Some of the matrices."""
        part = self.with_fixed(None if self.fixed is None else self.fixed[which])
        part.theta, part.numbers = self.theta[which], self.numbers and self.numbers[which]
        part.count = len(part.theta)
        return part

    def with_fixed(self, fixed: Tensor | None) -> System:
        other = copy.copy(self)
        other.fixed = fixed
        other.forget("ones", "traits")
        return other

    def with_zero_sums(self) -> System:
        """A Laplacian whose degrees were rounded, with the exact ones."""
        other, numbers = self.with_fixed(self.fixed), self.ones * self.node_numbers()
        on_diagonal = torch.eq(*self.at_ends(numbers))
        other.pattern, other.theta = self.entries, self.values - on_diagonal * self.at_ends(self.sums)[0]
        other.exact = [slice(None)]
        other.forget("taps")
        return other

    def forget(self, *also: str) -> None:
        """Free the large tensors that were derived from θ."""
        for name in ("values", "_symmetrised", "diagonal", "sizes", "sums", "components", "filter", *also):
            vars(self).pop(name, None)

    def free(self, x: Tensor) -> Tensor:
        """Zero the fixed nodes, in place."""
        return x if self.fixed is None else x.masked_fill_(self.fixed[..., None], 0)

    def _or_one(self, x: Tensor) -> Tensor:
        return x if self.fixed is None else x.masked_fill_(self.fixed[..., None], 1)

    @cached_property
    def ones(self) -> Tensor:
        """1 at the free nodes and 0 at the fixed ones."""
        return self.free(self.theta.new_ones(self.count, self.n, 1))

    def _product(self, structure: Structure, theta: Tensor, x: Tensor, transpose: bool) -> Tensor:
        if transpose:
            return self.from_columns(product(structure, self.backend, theta, x, -2, True))
        return product(structure, self.backend, theta, self.at_columns(x), -2)

    def apply(self, x: Tensor, transpose: bool = False) -> Tensor:
        """W·x, for an x that is zero at the fixed nodes."""
        y = self._product(self.pattern._structure, self.theta, x, transpose)
        return y if self.fixed is None else y.mul_(self.ones)

    def apply_magnitudes(self, x: Tensor, transpose: bool = False) -> Tensor:
        """|W|·x; or, without the entries, a bound on it."""
        if self.has_entries:
            magnitudes = torch.abs(self.values, out=empty(self.values.shape, self.values))
            return self._product(self.entries._structure, magnitudes, x, transpose)
        structure = cached(self.pattern._structure, Structure.magnitudes)
        return self.free(self._product(structure, self.theta.abs(), x, transpose))

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """The gradient of leftᵀ·W·right in θ."""
        return outer(self.pattern._structure, self.backend, left, self.at_columns(right), -2, 1)

    @cached_property
    def diagonal(self) -> Tensor:
        """With 1 at the fixed nodes, as have `sums` and `sizes`."""
        return self._or_one(diagonal(self.pattern, self.theta, self.backend)[..., None])

    @cached_property
    def sums(self) -> Tensor:
        """Each row's sum."""
        return self._or_one(self.line_sums(self.values) if self.has_entries else self.apply(self.ones))

    @cached_property
    def sizes(self) -> Tensor:
        """Each row's sum of magnitudes."""
        return self._or_one(self.apply_magnitudes(self.ones))

    def line_sizes(self, of_columns: bool) -> Tensor:
        return self._or_one(self.apply_magnitudes(self.ones, True)) if of_columns else self.sizes

    def dominance(self, by_columns: bool) -> Tensor:
        """As in `Traits`, for each matrix: `(matrices, 1, 1)`."""
        return -self.highest((1 - 2 * self.diagonal.abs() / self.line_sizes(by_columns)).nan_to_num(0))

    @property
    def has_entries(self) -> bool:
        return self.is_listable or "values" in vars(self)

    @property
    def entries(self) -> Pattern:
        """The pattern with one parameter per entry."""
        return split(self.pattern)[0]

    @cached_property
    def values(self) -> Tensor:
        """The θ of `entries`. It is zero in the fixed nodes' rows and columns."""
        values = scale_rows(self.pattern, self.theta, self.ones[..., 0], False, self.backend)[1]
        if self.fixed is None:
            return values
        return scale_cols(self.entries, values, self.at_columns(self.ones)[..., 0], True, self.backend)[1]

    def line_sums(self, values: Tensor, of_columns: bool = False) -> Tensor:
        """The row sums, or the column sums, of one value per entry."""
        if of_columns:
            return self._product(self.entries._structure, values, torch.ones_like(self.ones), True)
        return row_sums(self.entries._structure, values, self.backend)[..., None]

    def at_ends(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From one value per node, each entry's value at its row and at its column."""
        ones = torch.ones_like(self.values)
        at_rows = scale_rows(self.entries, ones, x[..., 0], True, self.backend)[1]
        return at_rows, scale_cols(self.entries, ones, self.at_columns(x)[..., 0], True, self.backend)[1]

    @cached_property
    def components(self) -> Components:
        """Those of the non-zero entries. A fixed node is one by itself."""
        return self.components_of(self.values != 0)

    def _positive_links(self) -> Tensor:
        """Whether a row has a positive entry off the diagonal, beyond float64's rounding."""
        return ((self.sizes + self.sums) / 2 - self.diagonal).abs() > 1e-13 * self.sizes

    @cached_property
    def _symmetrised(self) -> tuple[Tensor, Tensor, Tensor]:
        """The values made exactly symmetric, and the two traits of symmetry."""
        values, mirrors = self.values, mirror_places(self.pattern, self.device)
        if can_inspect(values) and equal_their_mirror_images(values, mirrors):
            return values, *values.new_ones(2, dtype=torch.bool).unbind()  # type: ignore[return-value]
        gap = take(F.pad(values, (0, 1)), mirrors).sub_(values)
        if can_inspect(gap) and gap.numel() and gap.abs().max() > ASYMMETRY * self.eps * self.sizes.max():
            return values, *values.new_zeros(2, dtype=torch.bool).unbind()  # type: ignore[return-value]
        norms = (
            self.sizes * self.line_sums((values / self.at_ends(self.sizes)[0]).nan_to_num(0).square()).sqrt()
        )
        symmetric = (gap.abs() <= ASYMMETRY * self.eps * torch.mul(*self.at_ends(norms.sqrt()))).all()
        closely = (gap.abs() <= 8 * torch.finfo(values.dtype).eps * values.abs()).all()
        change = gap * (1 + (mirrors == len(mirrors))) / 2  # an entry without a mirror image goes
        # A Laplacian keeps its row sums, on which its lowest eigenvalues hang.
        is_laplacian = ~self.anywhere(self._positive_links() | (self.sums < -1e-14 * self.sizes))
        excess = is_laplacian * self.line_sums(change)
        excess *= excess.abs() <= ASYMMETRY * self.eps * self.sizes
        on_diagonal = mirrors == torch.arange(len(mirrors), device=self.device)
        return values + change - on_diagonal * self.at_ends(excess)[0], symmetric, closely

    @property
    def symmetric_values(self) -> Tensor:
        """`values`, made exactly symmetric, for `traits.symmetric` matrices."""
        return self._symmetrised[0]

    def _symmetry(self) -> tuple[Tensor, Tensor]:
        return self._symmetrised[1:] if self.has_entries else self._probed_symmetry()

    def _probed_symmetry(self) -> tuple[Tensor, Tensor]:
        """Without the entries, a product with noise adds up each row's differences."""
        scales = torch.where(self.sizes > 0, self.sizes, 1).rsqrt()
        probe = self.noise() * scales
        gap = self.largest((self.apply(probe) - self.apply(probe, True)) * scales).max()
        return gap <= ASYMMETRY * self.eps, gap <= 16 * torch.finfo(gap.dtype).eps

    @cached_property
    def traits(self) -> Traits:
        """Found with one wait for the device."""
        dominance = self.dominance(False).min()
        found = [
            ~self.anywhere(~self.sizes.isfinite()).any(),
            *self._symmetry(),
            ~self.anywhere(self.diagonal <= 0).any(),
            ~self.anywhere(self._positive_links() | (self.sums < -32 * self.eps * self.sizes)).any(),
            dominance > max(16 / self.limit, 2 * self.eps),
            dominance,
        ]
        if self.device.type == "meta":
            return Traits()
        *flags, least = torch.stack([value.to(dominance.dtype) for value in found]).tolist()
        traits = Traits(*map(bool, flags), least)  # type: ignore[call-arg]
        if not traits.finite:
            raise ValueError(OVERFLOWED)
        return traits


def normal_draws(structure: Structure, seed: int, device: torch.device) -> Tensor:
    """One per row, `(rows, 1)`."""
    return to_tensor(np.random.default_rng(seed).standard_normal((structure.shape[0], 1), np.float32), device)
