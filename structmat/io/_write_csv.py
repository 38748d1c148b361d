"""An operator as an edge list or a table that `read` and spreadsheets take as it was meant."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from .._util.arrays import Array
from .._util.memory import require_memory
from ..operator import Operator
from ._labels import node_order, to_cells

_PIECE = 1 << 16


def write(stream: IO[bytes], W: Operator, sep: str, as_table: bool) -> None:
    pattern = W.pattern
    if W.dtype.is_complex:
        raise TypeError(
            f"A text table holds real weights, but theta is {W.dtype}. Write .mtx or .safetensors."
        )
    if 0 in pattern.shape:
        raise ValueError(f"A text table needs nodes, but the shape is {pattern.shape}. Write .safetensors.")
    matrix = W.to_scipy().astype(np.float64)
    if not np.isfinite(matrix.data).all():
        raise ValueError(
            f"A text table holds finite weights, but one is {matrix.data[~np.isfinite(matrix.data)][0]}. Write "
            ".mtx or .safetensors."
        )
    row_cells = to_cells(pattern.row_labels or range(pattern.shape[0]))
    col_cells = to_cells(pattern.col_labels or range(pattern.shape[1]))
    rows = (_table if as_table else _edges)(matrix, row_cells, col_cells)
    if not all(map(str.isascii, row_cells + col_cells)):
        stream.write("\ufeff".encode())  # without it, Excel does not take the file for UTF-8
    while piece := list(itertools.islice(rows, 1 if as_table else _PIECE)):
        stream.write("".join([sep.join(row) + "\n" for row in piece]).encode())


def _in_quotes(cells: list[str]) -> list[str]:
    """Quoted where any of the separators that `read` knows would split them."""
    return ['"' + cell.replace('"', '""') + '"' if set(cell) & set(' ,;|"') else cell for cell in cells]


def _table(matrix: Any, row_cells: list[str], col_cells: list[str]) -> Iterator[Iterable[str]]:
    size = 2 * len(row_cells) * len(col_cells)
    require_memory(size, f"A table of shape {matrix.shape}", "Write an edge list instead.")
    yield ['""', *_in_quotes(col_cells)]
    for row, label in enumerate(_in_quotes(row_cells)):
        cells, span = ["0"] * len(col_cells), slice(*matrix.indptr[row : row + 2])
        for col, value in zip(matrix.indices[span].tolist(), matrix.data[span].tolist(), strict=True):
            cells[col] = repr(value)
        yield [label, *cells]


def _edges(matrix: Any, row_cells: list[str], col_cells: list[str]) -> Iterator[Iterable[str]]:
    edges = matrix.tocsc().tocoo()
    sources, targets = _in_quotes(col_cells), _in_quotes(row_cells)
    yield "source", "target", "weight"
    if row_cells != col_cells:
        yield from ((label, "", "") for label in sources)
        yield from (("", label, "") for label in targets)
    elif not _shows_nodes(edges.col, edges.row, row_cells):
        yield from ((label, "", "") for label in sources)
    for start in range(0, edges.nnz, _PIECE):
        cols, rows, values = (
            part[start : start + _PIECE].tolist() for part in (edges.col, edges.row, edges.data)
        )
        yield from zip(
            map(sources.__getitem__, cols), map(targets.__getitem__, rows), map(repr, values), strict=True
        )


def _shows_nodes(sources: Array, targets: Array, cells: list[str]) -> bool:
    """Whether the edges alone give all the nodes, in their order."""
    nodes, first = np.unique(np.stack([sources, targets], 1), return_index=True)
    met = nodes[np.argsort(first)]
    return np.array_equal(met[node_order([cells[node] for node in met.tolist()])], np.arange(len(cells)))
