"""The terms of a Kronecker product, described by its two factors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._util.checks import as_shape
from ..structure import Structure
from .factored import Factored
from .listed import Listed
from .storage import CHUNK, require_terms


class Kronecker(Factored):
    """`operands[fixed]` has only constants, and the other has the parameters."""

    def __init__(self, left: Structure, right: Structure, fixed: int) -> None:
        self.operands, self.fixed, self.trained = (left, right), fixed, (left, right)[1 - fixed]

    @property
    def n_terms(self) -> int:
        return self.operands[0].n_terms * self.operands[1].n_terms

    @property
    def has_constants(self) -> bool:
        return bool(self.n_terms) and self.trained.has_constants

    def structure(self) -> Structure:
        left, right = self.operands
        if not math.isfinite(left.terms.largest_coefficient() * right.terms.largest_coefficient()):
            raise ValueError(
                "Coefficients must be finite, but a product of two overflows. Use smaller factors."
            )
        shape = as_shape((left.shape[0] * right.shape[0], left.shape[1] * right.shape[1]))
        return Structure(shape, self.trained.n_params, self, left.distinct and right.distinct)

    def state(self) -> dict[str, Any]:
        return {"kronecker": ([operand.state() for operand in self.operands], self.fixed)}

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
        height, width = self.operands[1].shape
        return Listed(
            np.add.outer(p.rows * height, q.rows).ravel(),
            np.add.outer(p.cols * width, q.cols).ravel(),
            np.maximum.outer(p.params, q.params).ravel(),  # the fixed operand's are all -1
            np.multiply.outer(p.coefs, q.coefs).ravel(),
        )
