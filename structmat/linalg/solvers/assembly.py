"""A system as one SciPy matrix: block diagonal over the batch, without the fixed nodes, in double precision."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from ..._util.arrays import Array, offsets_of
from ..entries import indices_of
from ..system import OVERFLOWED, System
from .forms import Form


class Assembly:
    """Row i of `matrix` is node `nodes[i] % n` of matrix `nodes[i] // n`. Stored zeros are kept.

    Stored value e is at `(rows[e], cols[e])`, and at `places[e]` among the flattened values. The matrices are those
    of `form`, by default the system's own.
    """

    def __init__(self, system: System, form: Form | None = None) -> None:
        self.system, self.form = system, form or Form(system)
        rows, cols, places = indices_of(self.form.pattern, system.count)
        self.nodes = np.arange(system.count * self.form.n)
        if system.fixed is not None:
            free = ~system.fixed[:, : self.form.n].numpy(force=True).ravel()
            kept, number = free[rows] & free[cols], np.cumsum(free) - 1
            rows, cols, places = number[rows[kept]], number[cols[kept]], places[kept]
            self.nodes = self.nodes[free]
        self.rows, self.cols, self.places, self.size = rows, cols, places, len(self.nodes)
        self.starts = offsets_of(np.bincount(rows, minlength=self.size))
        self.matrix = self.with_values(system.values)
        if not np.isfinite(self.matrix.data).all():
            raise ValueError(OVERFLOWED)

    def with_values(self, values: Tensor) -> Any:
        from scipy.sparse import csr_array

        data = self.form.values(values).numpy(force=True).ravel()[self.places]
        data = data.astype(np.promote_types(data.dtype, np.float64), copy=False)
        return csr_array((data, self.cols, self.starts), shape=(self.size, self.size))

    def nonzeros(self) -> Any:
        matrix = self.matrix.copy()
        matrix.eliminate_zeros()
        return matrix

    def per_matrix(self, values: Array) -> Array:
        """The sums of one value per row."""
        return np.bincount(self.nodes // max(self.form.n, 1), values, self.system.count)
