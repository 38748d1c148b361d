"""Edge lists in text: which cells pandas may take for numbers, and what else such a file could be."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from .._util.arrays import Array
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
    frame, lines = _cells(sheet, layout, ends, columns.get("weight"), request)
    if layout.names and frame[ends[0]].dtype.kind == "O" and (frame[ends[0]] == layout.names[ends[0]]).any():
        kept = (frame.iloc[:, : layout.width] != layout.names).to_numpy().any(axis=1)
        frame, lines = frame[kept], lines[kept]  # files that were joined repeat their header
    if frame[ends[0]].dtype != frame[ends[1]].dtype:
        frame = frame.astype(dict.fromkeys(ends, str))
    W = from_edges(frame, columns, lambda row: f"line {lines[row]}", request, sheet.sep)
    if request.header is None and not request.skip_rows and layout.start == sheet.rows[0].line:
        _doubt_the_first_row(frame[ends], layout, "weight" in columns, request)
    return W


def _cells(sheet: Sheet, layout: Layout, ends: list[int], weight: int | None, request: Request) -> Any:
    """pandas converts the columns for which that loses nothing, and the others stay text."""
    from pandas.api.types import infer_dtype

    sample = [] if weight is None else [cell for row in layout.body for cell in row[weight : weight + 1]]
    mark = request.decimal or numbers.evident_mark(sample)
    unsure = mark == sheet.sep or (not mark and sheet.sep == ";" and "." in sheet.text)
    texts = {weight: object} if weight is not None and (request.missing or unsure) else {}
    options = {"decimal": "." if unsure else mark or ".", "na_values": {weight: [""]}}
    frame, lines = sheet.cells(layout.start, layout.width, dtype=texts, **options)
    again = [i for i in ends if frame[i].dtype.kind != "i" and infer_dtype(frame[i]) != "string"]
    integers = [i for i in ends if frame[i].dtype.kind == "i"]
    if integers and not _are_plain([frame[i].to_numpy() for i in integers], sheet.data, sheet.sep):
        again += integers
    if weight is not None and frame[weight].dtype.kind == "f" and np.isinf(frame[weight].to_numpy()).any():
        again.append(weight)
    if again:
        return sheet.cells(layout.start, layout.width, dtype=texts | dict.fromkeys(again, object), **options)
    return frame, lines


def _are_plain(integers: list[Array], data: bytes, sep: str) -> bool:
    """Whether no integer can have been written with a sign or a leading zero, or has over 18 digits."""
    if any(column.view(np.uint64).max(initial=0) >= 10**18 for column in integers):
        return False
    if re.match(rb"0\d", data) or (b"+" in data and re.search(rb"\+(?<![eE]\+)\d", data)):
        return False
    for start in range(0, len(data), 2**17):
        piece = np.frombuffer(data, np.uint8)[start : start + 2**17 + 2]
        opens = (piece[:-2] <= ord('"')) | (piece[:-2] == sep.encode()[-1])
        if (opens & (piece[1:-1] == ord("0")) & (piece[2:] - ord("0") < 10)).any():
            return False
    return True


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
        nodes = np.unique(below.to_numpy())
        if nodes.dtype.kind == "i" and (
            nodes[-1] <= max(map(int, cells[:-1])) or str(len(nodes)) == cells[0]
        ):
            advice = f"Pass header=False for an edge, or else skip_rows={layout.start}."
            request.warn(f"{doubt} the numbers of nodes and edges. {advice}")
    elif len(below) and not (weighted or layout.names or any(map(numbers.is_number, cells))):
        if not all(cells[:2]) or below.isin(ends.iloc[0].tolist()).any(axis=None):
            return
        linked = below.stack().duplicated(keep=False).to_numpy().reshape(-1, 2).any(axis=1)
        message = f"{doubt} a header, as no other line has its nodes. Pass header=True or header=False."
        request.doubt(message, len(below) > 2 and linked.all())
