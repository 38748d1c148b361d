"""Entries of other libraries' matrices: dense, torch sparse and SciPy."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from .._util.arrays import Array, number_groups
from .._util.checks import Labels, as_array, check_range, is_masked
from .._util.torch_private import stored_entries


class Entries(NamedTuple):
    """Distinct entries in row-major order."""

    shape: tuple[int, int]
    rows: Array
    cols: Array
    values: Array


def is_scipy(matrix: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(matrix)


def is_networkx(graph: Any) -> bool:
    networkx = sys.modules.get("networkx")
    return networkx is not None and isinstance(graph, networkx.Graph)


def is_sparse(matrix: Any) -> bool:
    return is_scipy(matrix) or (isinstance(matrix, torch.Tensor) and matrix.layout != torch.strided)


def is_table(matrix: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(matrix, pandas.DataFrame)


def aligned(table: Any, rows: Labels | None = None, cols: Labels | None = None) -> Any:
    """A DataFrame whose axes are matched by name: to these labels, or else its columns to its rows."""

    def order(axis: Any, wanted: Any) -> Any:
        fits = wanted is not None and axis.is_unique and len(axis) == len(wanted) and set(axis) == set(wanted)
        position = {name: k for k, name in enumerate(axis)}
        return [position[name] for name in wanted] if fits else slice(None)

    table = table.iloc[order(table.index, rows)]
    return table.iloc[:, order(table.columns, table.index if cols is None else cols)]


def entries_of(matrix: Any, name: str) -> Entries:
    """The stored entries of a sparse matrix, with repeats added; a masked array's unmasked cells; or the non-zeros."""
    present = None
    if is_masked(matrix):
        matrix, present = matrix.data, ~np.ma.getmaskarray(matrix)
    if not is_sparse(matrix):
        matrix = as_array(aligned(matrix) if is_table(matrix) else matrix, name)
        if matrix.dtype.kind not in "biufc":
            raise TypeError(f"{name} must hold numbers, but holds {matrix.dtype}. Pass a numeric matrix.")
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be 2-D, but has shape {tuple(matrix.shape)}. Pass one matrix.")
    shape = (int(matrix.shape[0]), int(matrix.shape[1]))
    if isinstance(matrix, np.ndarray):
        rows, cols = np.nonzero(matrix if present is None else present)
        return Entries(shape, rows, cols, matrix[rows, cols])
    if is_scipy(matrix) and matrix.format == "dia":  # its own conversions drop the stored zeros
        rows = np.arange(min(matrix.data.shape[1], shape[1])) - matrix.offsets[:, None].astype(np.int64)
        diagonal, cols = np.nonzero((rows >= 0) & (rows < shape[0]))
        rows, values = rows[diagonal, cols], matrix.data[diagonal, cols]
    elif is_scipy(matrix):
        coo = matrix.tocoo()
        rows, cols, values = coo.row.astype(np.int64), coo.col.astype(np.int64), coo.data
    else:
        coo = matrix.detach().to_sparse_coo()
        if coo.dense_dim():
            raise ValueError(f"{name} has a dense axis. Pass a matrix that is sparse in both axes.")
        (rows, cols), values = (as_array(part, name) for part in stored_entries(coo))
    check_range(rows, f"The rows of {name}", shape[0])
    check_range(cols, f"The columns of {name}", shape[1])
    if values.dtype.kind in "iu" and values.itemsize < 8:  # their sums would wrap around
        values = values.astype(np.int64)
    group, first = number_groups(rows, cols)
    sums = values[first]
    if len(first) < len(values):
        sums = np.zeros_like(sums)
        np.add.at(sums, group, values)
    return Entries(shape, rows[first], cols[first], sums)
