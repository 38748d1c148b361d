"""A pattern's numbers without its names: what kernels, plans and fingerprints are made from."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.compiler import is_dynamo_compiling

from .._util.arrays import count_pairs, group_starts
from .._util.cache import Owner, cached, handle_of
from .terms import Listed, Storage

# Entries are counted one by one for a message only up to this many terms.
_QUICK_TERMS = 1 << 16


class Structure(Owner):
    """A shape, a parameter count and terms that are known to lie within them.

    Kernels check no bounds. Whoever makes a structure from outside data calls `validate`.
    `distinct` promises that no two terms share an entry. `has_constants`, where it is known, saves a search.
    """

    #: For a transpose: the structure whose plans it uses.
    mirror: Structure | None = None
    #: For the nodes of an unmasked grid: its shape and its periodic axes. A hint for finding stencils.
    image: tuple[tuple[int, ...], tuple[bool, ...]] | None = None
    #: Whether its product only derives another pattern's θ, or its degrees. A hint that tables will not repay.
    derives_values = False

    def __init__(
        self,
        shape: tuple[int, int],
        n_params: int,
        terms: Storage,
        distinct: bool = False,
        *,
        has_constants: bool | None = None,
    ) -> None:
        self._shape, self._n_params = (int(shape[0]), int(shape[1])), int(n_params)
        self.terms, self.distinct = terms, distinct
        self.has_constants = terms.has_constants if has_constants is None else has_constants
        self.has_degrees = terms.has_degrees
        self._open_cache(*self._shape, self._n_params)

    @property
    def shape(self) -> tuple[int, int]:
        """Compiled code reads sizes from the handle, so that one graph can serve many."""
        if is_dynamo_compiling():
            return handle_of(self).shape[2], handle_of(self).shape[3]
        return self._shape

    @property
    def n_params(self) -> int:
        return handle_of(self).shape[4] if is_dynamo_compiling() else self._n_params

    @property
    def n_terms(self) -> int:
        return self.terms.n_terms

    def _equals(self, other: Any) -> bool:
        return self is other or (
            isinstance(other, Structure)
            and (self._shape, self._n_params, self.distinct)
            == (other._shape, other._n_params, other.distinct)
            and self.terms.equals(other.terms)
        )

    def for_values(self, shape: tuple[int, int], terms: Storage, distinct: bool = False) -> Structure:
        """One that `derives_values` from this θ: `terms` are this one's, on other rows and columns."""
        result = Structure(shape, self._n_params, terms, distinct, has_constants=self.has_constants)
        result.derives_values = True
        return result

    def validate(self) -> Structure:
        self.terms.explicit().validate(self.shape, self.n_params)
        return self

    def state(self) -> dict[str, Any]:
        """Numbers, tuples and arrays only. A described transpose is saved as what it is the transpose of."""
        if self.mirror is not None and self.terms.is_described:
            terms = self.mirror.terms.state() | {"transposed": True}
        else:
            terms = self.terms.state()
        return {"shape": self.shape, "n_params": self.n_params, **terms, "distinct": self.distinct}

    def transposed(self) -> Structure:
        if self.mirror is not None:
            return self.mirror
        result = Structure(self.shape[::-1], self.n_params, self.terms.transposed(), self.distinct)
        result.mirror, result.image = self, self.image
        return result

    def without_constants(self, param: int | None = None) -> Structure:
        """The constant terms on one more parameter, the next or a later one, so that they scale with the rest."""
        if self.mirror is not None:
            return self.mirror.without_constants(param).transposed()
        param = self.n_params if param is None else param
        return Structure(self.shape, param + 1, self.terms.with_constants_on(param), self.distinct)

    def magnitudes(self) -> Structure:
        """Every coefficient replaced by its magnitude."""
        terms = self.terms.magnitudes()
        if terms is self.terms:
            return self
        if self.mirror is not None:
            return self.mirror.magnitudes().transposed()
        return Structure(self.shape, self.n_params, terms, self.distinct)

    def factors(self) -> list[Structure]:
        """As `Storage.factors`, down to those that have none. That may be this structure alone."""
        return [leaf for factor in self.terms.factors() for leaf in factor.factors()] or [self]

    @property
    def nnz(self) -> int:
        return self.n_terms if self.distinct else cached(self, _count_entries)

    @property
    def quick_nnz(self) -> int | None:
        """`nnz`, unless counting the entries would mean walking very many terms."""
        count = self.n_terms if self.distinct else cached(self, _entries_without_walk)
        is_small = count is None and self.terms.source is None and self.n_terms <= _QUICK_TERMS
        return self.nnz if is_small else count

    def describe_size(self) -> str:
        count = self.quick_nnz
        return f"terms={(self.terms.source or self).n_terms}" if count is None else f"nnz={count}"

    def merged_blocks(self) -> Iterator[Listed]:
        """The terms sorted by row, column and parameter, with equal ones added, in bounded pieces."""
        return (block.merged() for block in self.terms.row_blocks(self.shape[0]))

    @property
    def fingerprint(self) -> bytes:
        """SHA-256 of the sizes and the merged terms. Checkpoints hold it, so it must never change."""
        return cached(self, _fingerprint)


def _fingerprint(s: Structure) -> bytes:
    digest = hashlib.sha256(np.array([*s.shape, s.n_params], dtype="<i8").tobytes())
    for block in s.merged_blocks():
        coefs = (block.coefs + 0.0).view(np.int64)  # adding 0.0 turns -0.0 into 0.0
        digest.update(np.stack([block.rows, block.cols, block.params, coefs], 1, dtype="<i8").data)
    return digest.digest()


def _entries_without_walk(s: Structure) -> int | None:
    return s.terms.count_entries(s.shape)


def _count_entries(s: Structure) -> int:
    if s.terms.source is not None:
        return s.terms.source.nnz
    if (count := cached(s, _entries_without_walk)) is not None:
        return count
    if (
        not s.terms.is_described
        and type(terms := s.terms.explicit()) is Listed
        and math.prod(s.shape) < 2**63
    ):
        return count_pairs(terms.rows, terms.cols, s.shape)
    return sum(int(group_starts(block.rows, block.cols).sum()) for block in s.merged_blocks())
