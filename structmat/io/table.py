"""Adjacency tables: a matrix as it is, with labels above and to the left."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from typing import Any

import numpy as np

from .._util.arrays import Array
from ..operator import Operator
from . import labels, numbers
from .columns import is_index, is_tag
from .edges import TOTAL
from .entries import Listing, matrix_operator, with_given_labels, without_repeats
from .layout import Layout, key_of, label_column, mostly_numbers
from .request import Request, quoted
from .sheet import Sheet


def read(sheet: Sheet, layout: Layout, request: Request) -> Operator:
    import pandas as pd

    request.refuse("a table", "source", "target", "weight")
    lines = (frame := sheet.cells(layout.start, layout.width, [], dtype=object)).index
    names, margin = layout.names or list(map(str, range(layout.width))), _margin(layout, len(frame), request)
    row_names = [] if margin is None else list(map(labels.tidy, frame[margin]))
    kept = [i for i in range(layout.width) if i != margin]
    if label_column(layout.names, layout.body) is not None:
        for i in [i for i in kept if names[i] not in row_names and not mostly_numbers(frame[i].tolist())]:
            request.warn(f"The column {quoted(names[i])} holds text, and was left out.")
            kept.remove(i)
    col_names, cells = [names[i] for i in kept], frame[kept].to_numpy()
    if not cells.size:
        raise ValueError(f"There are no rows or no columns under the header {quoted(names)}. Is sep= right?")
    rows, cols = np.nonzero(cells != "0")

    def place(i: int) -> str:
        return f"line {lines[rows[i]]}, column {quoted(col_names[cols[i]])}"

    request.missing, advice = [*(request.missing or ()), ""], ", or format='edges' if this is no table"
    values = numbers.parse(pd.Series(cells[rows, cols], dtype=object), place, sheet.sep, request, advice)
    listing = Listing(cells.shape, rows, cols, values, place).take(np.flatnonzero(abs(values) > 0))
    if not layout.names and margin is None:
        if layout.body[0] == names and len(frame) == len(names) + 1 and request.header is None:
            request.warn("The first row could number the columns. Pass header=True or header=False.")
        return with_given_labels(matrix_operator(listing, request.symmetric), request)
    if margin is None:
        row_names = list(col_names) if len(frame) == len(kept) else list(map(str, range(len(frame))))
    listing = _without_totals(listing, row_names, col_names, request)
    col_names = col_names if request.bipartite else _respelt(col_names, row_names, request)
    shared = len(set(row_names) & set(col_names))
    if request.nodes is None and not request.bipartite:
        if set(row_names) == set(col_names) or request.bipartite is False or request.symmetric:
            request.nodes = tuple(labels.from_cells(list(dict.fromkeys(row_names + col_names))))
        elif shared:
            request.warn(
                f"Only {shared} labels name both a row and a column, so rows and columns are read as different "
                "nodes. Pass bipartite=False to make them one set, or bipartite=True to confirm."
            )
    down, row_labels = _axis(row_names, "targets", lambda i: f"line {lines[i]}", request)
    across, col_labels = _axis(col_names, "sources", lambda i: f"line {layout.line}", request)
    shape = len(row_labels), len(col_labels)
    listing = listing._replace(shape=shape, rows=down[listing.rows], cols=across[listing.cols])
    listing = listing.take(np.flatnonzero((listing.rows >= 0) & (listing.cols >= 0)))
    W = matrix_operator(without_repeats(listing, request), request.symmetric)
    return Operator(W.pattern.with_labels(row_labels, col_labels), W.theta)


def _axis(names: list[str], side: str, place: Callable[[int], str], request: Request) -> tuple[Array, Any]:
    """Each row's or column's number in the matrix, or -1, and the labels of that axis."""
    first: dict[str, int] = {}
    for i in (i for i, name in enumerate(names) if not name or first.setdefault(name, i) != i):
        fault = f"repeats the label {quoted(names[i])}" if names[i] else "has no label"
        raise ValueError(
            f"A {'row' if side == 'targets' else 'column'} at {place(i)} {fault}, but each needs its own. "
            "Correct it, or pass index=False if the rows have none, or format='edges' if this is no table."
        )
    found, argument = labels.from_cells(names), side if request.bipartite else "nodes"
    if (wanted := getattr(request, argument)) is None:
        return np.arange(len(found)), found
    return labels.positions(found, argument, wanted, place, request), wanted


def _margin(layout: Layout, n_rows: int, request: Request) -> int | None:
    """The column of row labels. A first column of numbers under a name could be values too."""
    if request.index is not None or not layout.names:
        return 0 if request.index else None
    corner, cells = layout.names[0], [row[0] for row in layout.body]
    if (found := label_column(layout.names, layout.body)) is not None:
        return found
    if is_index(corner) or is_tag(corner) or not mostly_numbers(cells) or set(cells) <= set(layout.names[1:]):
        return 0
    if len(set(cells)) < len(cells) or numbers.is_number(corner):
        return None
    index = n_rows != layout.width and all(map(str.isdigit, cells))
    doubt = f"The column {quoted(corner)} was read as {'row labels' if index else 'values'}"
    request.warn(f"{doubt}. Pass index=True if it holds labels, or index=False if it holds values.")
    return 0 if index else None


def _without_totals(
    listing: Listing, row_names: list[str], col_names: list[str], request: Request
) -> Listing:
    """Drop a last row or column that is called a total and is one, from the entries and from the names."""
    for names, others, axis in ((row_names, col_names, "row"), (col_names, row_names, "column")):
        if len(names) > 1 and TOTAL.fullmatch(names[-1]):
            along, across = (listing.rows, listing.cols) if axis == "row" else (listing.cols, listing.rows)
            last, values = along == len(names) - 1, listing.weights()
            excess = abs(np.bincount(across, np.where(last, -values, values), len(others)))
            agree = excess <= 1e-3 * np.bincount(across, abs(values), len(others))
            if last.any() and agree[across[last]].all():
                request.warn(f"The {axis} of totals, {names.pop()!r}, was left out.")
                listing = listing.take(np.flatnonzero(~last))
    return listing


def _respelt(col_names: list[str], row_names: list[str], request: Request) -> list[str]:
    """The columns under the rows' names, if they are the same nodes and some are spelt another way."""
    rows, cols = set(row_names), set(col_names)
    if len(col_names) != len(row_names) or cols == rows:
        return col_names
    # R puts an X before a column name that starts with a digit.
    odd = {x + key_of(name): name for x in ("x", "") for name in rows - cols if key_of(name)}
    names = [name if name in rows else odd.get(key_of(name), name) for name in col_names]
    left = sorted(rows.difference(names))
    for i, name in enumerate(names if 2 * len(left) < len(rows) else []):
        twin = left[0] if len(left) == 1 else row_names[i]
        names[i] = twin if name not in rows and _alike(key_of(name), key_of(twin)) else name
    if set(names) != rows:
        return col_names
    changed = [(old, new) for old, new in zip(col_names, names, strict=True) if old != new]
    request.warn(
        f"The column {changed[0][0]!r} was taken to be the node of the row {changed[0][1]!r} ({len(changed)} such "
        "in all). Pass bipartite=True to keep the columns' own labels."
    )
    return names


def _alike(a: str, b: str) -> bool:
    close = a.startswith(b) or b.startswith(a) or difflib.SequenceMatcher(None, a, b).ratio() > 0.75
    return close and list(filter(str.isdigit, a)) == list(filter(str.isdigit, b))
