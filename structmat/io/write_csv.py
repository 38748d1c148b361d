"""An operator as an edge list or a table that `read` and spreadsheets take as it was meant."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from .._util.memory import require_memory
from ..operator import Operator
from .cells import missing_ids, node_order, to_cells
from .request import Request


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
    row_cells = to_cells(pattern.row_labels or range(pattern.shape[0]), as_table)
    col_cells = to_cells(pattern.col_labels or range(pattern.shape[1]), as_table)
    rows = (_table if as_table else _edges)(matrix, _quoted(row_cells), _quoted(col_cells))
    if not all(map(str.isascii, row_cells + col_cells)):
        stream.write("\ufeff".encode())  # without it, Excel does not take the file for UTF-8
    while piece := list(itertools.islice(rows, 1 if as_table else 2**16)):
        stream.write("".join(sep.join(map(str, row)) + "\n" for row in piece).encode())


def _quoted(cells: list[str]) -> list[str]:
    """In quotes where a cell holds a quote, or any separator that `read` knows."""
    return ['"' + cell.replace('"', '""') + '"' if re.search('[" ,;|]', cell) else cell for cell in cells]


def _table(matrix: Any, row_cells: list[str], col_cells: list[str]) -> Iterator[Iterable[Any]]:
    require_memory(
        2 * len(row_cells) * len(col_cells), f"A table of shape {matrix.shape}", "Write an edge list."
    )
    yield ["", *col_cells]
    for label, row in zip(row_cells, matrix, strict=True):
        yield [label, *(value or 0 for value in row.toarray().ravel().tolist())]


def _edges(matrix: Any, targets: list[str], sources: list[str]) -> Iterator[Iterable[Any]]:
    edges = matrix.tocsc().tocoo()
    yield "source", "target", "weight"
    nodes, first = np.unique(np.stack([edges.col, edges.row], 1), return_index=True)
    met = nodes[np.argsort(first)]
    plain = sources == targets and np.array_equal(
        met[node_order([sources[i] for i in met])], range(len(sources))
    )
    try:
        missing_ids(sources, Request())
    except ValueError:  # as for NA among integers
        plain = False
    if not plain:
        yield from ((label, "", "") for label in sources)  # the edges alone would not give the nodes in order
        yield from (("", label, "") for label in (targets if sources != targets else ()))
    yield from zip(
        map(sources.__getitem__, edges.col),
        map(targets.__getitem__, edges.row),
        map(float, edges.data),
        strict=True,
    )
