"""Edge lists in text: their weights, and what else such a file could be."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..operator import Operator
from . import numbers
from .columns import find_columns, names_columns
from .edges import from_edges
from .layout import Layout
from .request import Request, quoted
from .sheet import Sheet


def read(sheet: Sheet, layout: Layout, request: Request) -> Operator:
    if not request.given("format", "source", "target", "weight", "bipartite", "nodes"):
        _doubt_a_bare_matrix(layout, request)
    columns = find_columns(layout.names, layout.body, layout.width, request)
    ends = [columns["source"], columns["target"]]
    frame = _cells(sheet, layout, ends, columns.get("weight"), request)
    if layout.names and frame[ends[0]].dtype.kind == "O" and (frame[ends[0]] == layout.names[ends[0]]).any():
        kept = (frame.iloc[:, : layout.width] != layout.names).to_numpy().any(axis=1)
        frame = frame[kept]  # files that were joined repeat their header
    W = from_edges(frame, columns, lambda row: f"line {frame.index[row]}", request, sheet.sep)
    if request.header is None and not request.skip_rows and layout.start == sheet.rows[0].line:
        _doubt_the_first_row(frame[ends], layout, "weight" in columns, request)
    return W


def _cells(sheet: Sheet, layout: Layout, ends: list[int], weight: int | None, request: Request) -> Any:
    """pandas converts the weights if the first rows show how and all are finite. Otherwise they stay text."""
    cells = functools.partial(sheet.cells, layout.start, layout.width, ends)
    if weight is None:
        return cells()
    mark = request.decimal or numbers.evident_mark([row[weight] for row in layout.body if weight < len(row)])
    if not (request.missing or mark == sheet.sep or (not mark and sheet.sep == ";" and "." in sheet.text)):
        frame = cells(decimal=mark or ".", na_values={weight: [""]})
        if frame[weight].dtype.kind in "biuf" and not np.isinf(frame[weight].to_numpy()).any():
            return frame
    return cells(dtype={weight: object})


def _doubt_a_bare_matrix(layout: Layout, request: Request) -> None:
    cells, n = [cell for row in layout.body for cell in row[: layout.width]], layout.width
    if len(layout.body) == n > 2 and all(map(numbers.is_number, cells)) and not names_columns(layout.names):
        whole = all(cell.isdigit() for row in layout.body for cell in row[:2])
        request.doubt(
            f"The {n} rows of {n} numbers could be edges or a matrix. Pass format='edges' or format='table'.",
            not layout.names and (n > 3 or not whole or set(cells) <= {"0", "1"}),
        )


def _doubt_the_first_row(ends: Any, layout: Layout, weighted: bool, request: Request) -> None:
    """It could give the sizes, or be a header: among names, that is an edge whose nodes appear nowhere else."""
    cells, below = layout.body[0][: layout.width], ends.iloc[1:]
    doubt = f"Line {layout.start}, {quoted(cells)}, could be an edge or"
    if len(below) > 1 and cells[-1] == str(len(below)) and all(map(str.isdecimal, cells)):
        nodes, most = set(map(str, below.stack().unique())), max(map(int, cells[:-1]))
        if len(nodes) == most or all(node.isdecimal() and int(node) <= most for node in nodes):
            advice = f"Pass header=False for an edge, or else skip_rows={layout.start}."
            request.warn(f"{doubt} the numbers of nodes and edges. {advice}")
    elif cells == list(map(str, range(len(cells)))) and len(below) and not layout.names:  # pandas' own names
        if not any(map(numbers.is_number, layout.body[-1][:2])):
            request.warn(f"{doubt} a header. Pass header=True or header=False.")
    elif len(below) and not (weighted or layout.names or any(map(numbers.is_number, cells))):
        if not all(cells[:2]) or below.isin(ends.iloc[0].tolist()).any(axis=None):
            return
        linked = below.stack().duplicated(keep=False).to_numpy().reshape(-1, 2).any(axis=1)
        message = f"{doubt} a header, as no other line has its nodes. Pass header=True or header=False."
        request.doubt(message, len(below) > 2 and linked.all())
