"""The matrices that a solver is given, and what can be told about them on their own device."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._util.arrays import index_type, to_tensor
from .._util.cache import cached
from .._util.modes import can_inspect
from ..kernels import product
from ..operator.arithmetic import diagonal, scale_cols, scale_rows, split
from ..pattern import Pattern
from ..pattern.structure import Structure
from .degrees import restore_degrees
from .tracing import precise

#: From these condition numbers on, rounding the entries can make a matrix singular.
CONDITION_LIMITS = {torch.float32: 1 / torch.finfo(torch.float32).eps, torch.float64: 1e14}
OVERFLOWED = "The matrix must be finite, but an entry overflowed to infinity. Scale theta down."


class Traits(NamedTuple):
    """What holds for every matrix of a problem. The defaults are assumed on the meta device."""

    finite: bool = True
    symmetric: bool = True
    positive_diagonal: bool = True
    #: No entry off the diagonal is positive, and no row sums to less than zero, beyond rounding.
    laplacian: bool = True
    #: The diagonal dominates so clearly that the condition number is below its limit.
    regular: bool = True
    #: The least of (|diagonal| − the rest) / (|diagonal| + the rest), over the rows.
    dominance: float = 1.0


class Problem:
    """Real, finite, square matrices without autograd history, less the rows and columns of their fixed nodes.

    `theta` is `(matrices, n_params)`, and `fixed`, if any, is `(matrices, n)`. Node data is `(matrices, n, k)`,
    and all that is computed here is in float64.
    """

    def __init__(self, pattern: Pattern, backend: str, theta: Tensor, fixed: Tensor | None) -> None:
        self.pattern, self.backend, self.fixed = pattern, backend, fixed
        self.count, self.n = len(theta), pattern.shape[0]
        self.dtype, self.device, self.eps = theta.dtype, theta.device, torch.finfo(theta.dtype).eps
        #: Each matrix's number in the caller's batch, if there is one.
        self.numbers = range(self.count) if self.count != 1 else None
        self.given = theta.clone()  # a fused optimiser changes it unseen by autograd

    def part(self, which: slice) -> Problem:
        part = self.pinned(None if self.fixed is None else self.fixed[which], which)
        part.numbers = self.numbers and self.numbers[which]
        return part

    def pinned(self, fixed: Tensor | None, which: slice = slice(None)) -> Problem:
        """The same matrices with other fixed nodes."""
        problem = Problem(self.pattern, self.backend, self.given[which], fixed)
        problem.numbers = self.numbers
        return problem

    def trim(self) -> None:
        """Free what only a factorisation needed."""
        for name in ("values", "_symmetrised", "diagonal", "sizes", "sums"):
            vars(self).pop(name, None)

    def which(self, matrix: int) -> str:
        """One of the matrices, as the subject of an error message."""
        name = f"Matrix {self.numbers[matrix]} of the batch" if self.numbers else "The matrix"
        return name if self.fixed is None else f"{name}, less its fixed nodes,"

    @property
    def is_listable(self) -> bool:
        """Whether one value an entry takes little more room than θ. For a large Toeplitz matrix it does not."""
        structure = self.pattern._structure
        return structure.n_terms <= max(1 << 22, 200 * (structure.n_params + self.n))

    @cached_property
    def _parameters(self) -> tuple[Tensor, Tensor]:
        """θ, and those of its values whose rounding may have moved a row's sum."""
        theta = precise(self.given)
        if theta.dtype == self.dtype or not self.is_listable:
            return theta, theta
        return theta, restore_degrees(self.pattern._structure, self.backend, theta)

    @property
    def theta(self) -> Tensor:
        return self._parameters[0]

    @cached_property
    def ones(self) -> Tensor:
        """1 at the free nodes and 0 at the fixed ones."""
        return self.free(self.theta.new_ones(self.count, self.n, 1))

    def noise(self) -> Tensor:
        """The same normal draws for each matrix, on each device and on each call."""
        return self.ones * cached(self.pattern._structure, _noise, self.n, self.device)[:, None]

    def free(self, x: Tensor) -> Tensor:
        """Zero the fixed nodes, in place."""
        return x if self.fixed is None else x.masked_fill_(self.fixed[..., None], 0)

    def apply(self, x: Tensor, transpose: bool = False) -> Tensor:
        """W·x, for an x that is zero at the fixed nodes."""
        y = product(self.pattern._structure, self.backend, self.theta, x, -2, transpose)
        return y if self.fixed is None else y.mul_(self.ones)

    def apply_magnitudes(self, x: Tensor, transpose: bool = False) -> Tensor:
        """|W|·x; or, where the entries are not listed, a bound on it."""
        if self.is_listable or "values" in vars(self):
            return product(self._entries, self.backend, self.values.abs(), x, -2, transpose)
        structure = cached(self.pattern._structure, Structure.magnitudes)
        return self.free(product(structure, self.backend, self.theta.abs(), x, -2, transpose))

    @property
    def _entries(self) -> Structure:
        return split(self.pattern)[0]._structure

    @cached_property
    def values(self) -> Tensor:
        """One an entry, in the order of `entries`. They are zero in the fixed nodes' rows and columns."""
        free = self.ones[..., 0]
        pattern, values = scale_rows(self.pattern, self.theta, free, False, self.backend)
        return values if self.fixed is None else scale_cols(pattern, values, free, True, self.backend)[1]

    @cached_property
    def diagonal(self) -> Tensor:
        """With 1 at the fixed nodes."""
        return self._or_one(diagonal(self.pattern, self.theta, self.backend)[..., None])

    @cached_property
    def sizes(self) -> Tensor:
        """Each row's sum of magnitudes, with 1 at the fixed nodes."""
        return self._or_one(self.apply_magnitudes(self.ones))

    def _or_one(self, x: Tensor) -> Tensor:
        return x if self.fixed is None else x.masked_fill_(self.fixed[..., None], 1)

    def column_sizes(self) -> Tensor:
        return self._or_one(self.apply_magnitudes(self.ones, True))

    def dominance(self, by_columns: bool) -> Tensor:
        """As in `Traits`, for each matrix: `(matrices, 1, 1)`."""
        sizes = self.column_sizes() if by_columns else self.sizes
        return (2 * self.diagonal.abs() / sizes - 1).nan_to_num(0).amin(-2, keepdim=True)

    @cached_property
    def sums(self) -> Tensor:
        """Each row's sum, with 1 at the fixed nodes."""
        return self._or_one(self.apply(self.ones))

    @cached_property
    def _has_laplacian_signs(self) -> Tensor:
        """For each matrix, whether nothing off the diagonal is positive, beyond float64's rounding."""
        positive = (self.sizes + self.sums) / 2 - self.diagonal
        return _all(positive.abs() <= 1e-13 * self.sizes)

    @cached_property
    def limits(self) -> Tensor:
        """Each matrix's limit on the condition number, `(matrices, 1, 1)`.

        The rows of a Laplacian cancel whatever its weights were rounded to, so it has float64's limit.
        """
        limits = self.theta.new_full((self.count, 1, 1), CONDITION_LIMITS[self.dtype])
        if self.theta.dtype == self.dtype:
            return limits
        structure, rounded = self.pattern._structure, self._parameters[1]
        change = rounded * cached(structure, _noise, structure.n_params, self.device)
        everywhere = torch.ones_like(self.sizes)
        for transpose in (False, True):
            doubt = self.free(product(structure, self.backend, change, everywhere, -2, transpose, False))
            margin = self.apply(self.ones, transpose) - self.eps * doubt.abs()
            exact = self._has_laplacian_signs & _all(margin >= -1e-14 * self.sizes)
            limits = limits.masked_fill(exact, CONDITION_LIMITS[torch.float64])
        return limits

    @cached_property
    def _symmetrised(self) -> tuple[Tensor, Tensor]:
        """The values made exactly symmetric, and whether that changed each row by no more than rounding."""
        values, entries = self.values, split(self.pattern)[0]
        mirrors = cached(entries._structure, mirror_places, self.device)
        if can_inspect(values) and _equal_mirror_images(values, mirrors):
            return values, values.new_ones((), dtype=torch.bool)
        gap = take(F.pad(values, (0, 1)), mirrors) - values
        pivots, ones = self.diagonal[..., 0].abs(), torch.ones_like(values)
        ends = [scale(entries, ones, pivots, True, self.backend)[1] for scale in (scale_rows, scale_cols)]
        exact = self.limits > CONDITION_LIMITS[self.dtype]
        cancelled = torch.where(exact[..., 0], torch.finfo(torch.float64).eps, self.eps) * torch.minimum(
            *ends
        )
        symmetric = (gap.abs() <= 8 * torch.maximum(self.eps * values.abs(), cancelled)).all()
        gap *= 1 + (mirrors == len(mirrors))  # an entry without a mirror image goes
        # A Laplacian keeps its row sums.
        moved = exact * product(entries._structure, self.backend, gap, torch.ones_like(self.sizes), -2)
        on_diagonal = (mirrors == torch.arange(len(mirrors), device=self.device)) * ones
        gap -= scale_rows(entries, on_diagonal, moved[..., 0], True, self.backend)[1]
        return values + gap / 2, symmetric

    @property
    def symmetric_values(self) -> Tensor:
        """For `traits.symmetric` matrices."""
        return self._symmetrised[0]

    def _is_symmetric(self) -> Tensor:
        if self.is_listable or "values" in vars(self):
            return self._symmetrised[1]
        probe = self.noise()
        gap = self.apply(probe) - self.apply(probe, True)
        return (gap.abs() <= 16 * self.eps * self.sizes).all()

    @cached_property
    def traits(self) -> Traits:
        """Found with one wait for the device."""
        dominance = self.dominance(False)
        found = [
            self.sizes.isfinite().all(),
            self._is_symmetric(),
            (self.diagonal > 0).all(),
            (self._has_laplacian_signs & (self.sums >= -32 * self.eps * self.sizes)).all(),
            (dominance * self.limits > 16).all(),
            dominance.min(),
        ]
        if self.device.type == "meta":
            return Traits()
        *flags, least = torch.stack([value.to(dominance.dtype) for value in found]).tolist()
        traits = Traits(*map(bool, flags), least)  # type: ignore[call-arg]
        if not traits.finite:
            raise ValueError(OVERFLOWED)
        return traits


def _all(flags: Tensor) -> Tensor:
    return flags.all(-2, keepdim=True)


def take(values: Tensor, places: Tensor) -> Tensor:
    """`values[:, places]`. On a CPU `index_select` is fast only for a vector."""
    if len(values) == 1:
        return values[0].index_select(0, places)[None]
    return values.gather(1, places.long().expand(len(values), -1))


def _equal_mirror_images(values: Tensor, mirrors: Tensor) -> bool:
    """In pieces that stay in the cache."""
    if len(mirrors) and mirrors.max() == len(mirrors):
        return False
    pieces = zip(values.split(1 << 17, 1), mirrors.split(1 << 17), strict=True)
    return all(torch.equal(own, take(values, places)) for own, places in pieces)


def _noise(_: Structure, size: int, device: torch.device) -> Tensor:
    return to_tensor(np.random.default_rng(0).standard_normal(size, np.float32), device)


def mirror_places(entries: Structure, device: torch.device) -> Tensor:
    """For a structure with one parameter an entry: that of each one's mirror image, or else `n_params`."""
    from scipy.sparse import csr_array

    terms, kind = entries.terms.listed(), index_type(entries.n_params + 1, *entries.shape)
    rows, cols = terms.rows.astype(kind), terms.cols.astype(kind)
    places = np.empty(entries.n_params, kind)
    if len(places):
        found = csr_array((terms.params.astype(kind) + 1, (rows, cols)), entries.shape)[cols, rows]
        places[terms.params] = np.where(found, found - 1, len(places))
    return torch.from_numpy(places).to(device)
