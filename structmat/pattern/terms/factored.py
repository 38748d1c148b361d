"""What convolutions and Kronecker products share: sums over their terms factor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ..._util.arrays import Array, pairs_in_ranges
from ..structure import Structure
from .listed import Listed
from .storage import RowReader, Storage, ones


class Factored(Storage):
    """Terms with `factors()`."""

    is_described = True

    def row_counts(self, n_rows: int) -> Array:
        return reduce(np.multiply.outer, [f.terms.row_counts(f.shape[0]) for f in self.factors()]).ravel()

    def row_reader(self) -> RowReader:
        factors = self.factors()
        readers = [factor.terms.row_reader() for factor in factors]

        def read(wanted: Array) -> Listed:
            places = np.arange(len(wanted))
            terms = Listed(places, 0 * places, 0 * places, ones(len(places)))
            digits = np.unravel_index(wanted, [factor.shape[0] for factor in factors])
            for factor, reader, digit in zip(factors, readers, digits, strict=True):
                own = reader(np.unique(digit))
                a, b = pairs_in_ranges(digit[terms.rows], 1, own.rows)
                terms, own = terms.take(a), own.take(b)
                cols, params = terms.cols * factor.shape[1], terms.params * factor.n_params
                terms = Listed(terms.rows, cols + own.cols, params + own.params, terms.coefs * own.coefs)
            return Listed(wanted[terms.rows], terms.cols, terms.params, terms.coefs)

        return read

    def counts_before(self, rows: Array, cols: Array) -> Array:
        return _counts_before(self.factors(), rows, cols)


def _counts_before(factors: Sequence[Structure], rows: Array, cols: Array) -> Array:
    """Each term of the first factor stands for a block, which a corner takes whole, in part or not at all."""
    if len(factors) == 1:
        return factors[0].terms.counts_before(rows, cols)
    height, width = (math.prod(factor.shape[axis] for factor in factors[1:]) for axis in (0, 1))
    (block_rows, inner_rows), (block_cols, inner_cols) = np.divmod(rows, height), np.divmod(cols, width)
    blocks = factors[0].terms.counts_before(*(np.append(i, i + 1) for i in (block_rows, block_cols)))
    (before, with_col), (with_row, with_both) = (np.split(half, 2, 1) for half in np.split(blocks, 2))
    inner = _counts_before(factors[1:], np.append(inner_rows, height), np.append(inner_cols, width))
    return (
        before * inner[-1, -1]
        + (with_row - before) * inner[:-1, -1:]
        + (with_col - before) * inner[-1:, :-1]
        + (with_both - with_row - with_col + before) * inner[:-1, :-1]
    )
