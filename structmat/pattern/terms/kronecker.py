"""The terms of a Kronecker product, described by its two factors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._util.checks import as_int, as_shape
from ..structure import Structure
from .factored import Factored
from .listed import Listed
from .storage import CHUNK, require_terms

_QUICK_TERMS = 1 << 24  # a factor's entries are counted in about a second


class Kronecker(Factored):
    """`operands[fixed]` has only constants, and the other has the parameters.

    If `fixed` is `None`, neither has constants, and each pair of their parameters is one of the product's.
    """

    def __init__(self, left: Structure, right: Structure, fixed: int | None) -> None:
        self.operands, self.fixed = (left, right), fixed
        self.trained = [s for k, s in enumerate(self.operands) if k != fixed]

    @property
    def n_terms(self) -> int:
        return self.operands[0].n_terms * self.operands[1].n_terms

    @property
    def has_constants(self) -> bool:
        return bool(self.n_terms) and any(s.has_constants for s in self.trained)

    def structure(self) -> Structure:
        left, right = self.operands
        if self.fixed is None and (left.has_constants or right.has_constants):
            raise ValueError(
                f"kron pairs the parameters of two patterns, but the {'first' if left.has_constants else 'second'} "
                "mixes parameters with constants, which pair with none. Build it without the constants, and add "
                "their product as another pattern."
            )
        if not math.isfinite(left.terms.largest_coefficient() * right.terms.largest_coefficient()):
            raise ValueError(
                "Coefficients must be finite, but a product of two overflows. Use smaller factors."
            )
        shape = as_shape((left.shape[0] * right.shape[0], left.shape[1] * right.shape[1]))
        n_params = as_int(math.prod(s.n_params for s in self.trained), "The number of parameters")
        return Structure(shape, n_params, self, left.distinct and right.distinct)

    def state(self) -> dict[str, Any]:
        operands = [operand.state() for operand in self.operands]
        return {"factors": operands} if self.fixed is None else {"kronecker": (operands, self.fixed)}

    def count_entries(self, shape: tuple[int, int]) -> int | None:
        is_quick = all(s.n_terms <= _QUICK_TERMS or s.quick_nnz is not None for s in self.operands)
        return math.prod(s.nnz for s in self.operands) if is_quick else None

    def factors(self) -> list[Structure]:
        return [s.without_constants() if k == self.fixed else s for k, s in enumerate(self.operands)]

    def transposed(self) -> Kronecker:
        return Kronecker(self.operands[0].transposed(), self.operands[1].transposed(), self.fixed)

    def largest_coefficient(self) -> float:
        return math.prod(operand.terms.largest_coefficient() for operand in self.operands)

    def has_only_signs(self) -> bool:
        return all(operand.terms.has_only_signs() for operand in self.operands)

    def magnitudes(self) -> Kronecker:
        left, right = (operand.magnitudes() for operand in self.operands)
        return self if (left, right) == self.operands else Kronecker(left, right, self.fixed)

    def with_constants_on(self, param: int) -> Kronecker:
        if self.fixed is None:
            return self
        left, right = (
            s if k == self.fixed else s.without_constants(param) for k, s in enumerate(self.operands)
        )
        return Kronecker(left, right, self.fixed)

    def explicit(self) -> Listed:
        require_terms(self.n_terms, "Listing this Kronecker product", 48)
        return self._paired(*(operand.terms.listed() for operand in self.operands))

    def pieces(self) -> Iterator[Listed]:
        for right in self.operands[1].terms.chunks():
            step = max(1, CHUNK // max(right.n_terms, 1))
            for left in self.operands[0].terms.chunks():
                for start in range(0, left.n_terms, step):
                    yield self._paired(left.take(slice(start, start + step)), right)

    def _paired(self, p: Listed, q: Listed) -> Listed:
        (height, width), count = self.operands[1].shape, self.operands[1].n_params
        if self.fixed is None:
            params = np.add.outer(p.params * count, q.params)
        else:
            params = np.maximum.outer(p.params, q.params)  # the fixed operand's are all -1
        return Listed(
            np.add.outer(p.rows * height, q.rows).ravel(),
            np.add.outer(p.cols * width, q.cols).ravel(),
            params.ravel(),
            np.multiply.outer(p.coefs, q.coefs).ravel(),
        )
