"""Adjacency tables: a matrix as it is, with labels above and to the left."""

from __future__ import annotations

import difflib
from collections.abc import Hashable

import numpy as np

from .._util.arrays import Array
from .._util.checks import Labels
from ..operator import Operator
from . import _labels, _numbers
from ._edge_list import TOTAL
from ._entries import Listing, matrix_operator
from ._layout import Layout, key_of
from ._request import Request
from ._sheet import Sheet
from ._text import quoted


def read(sheet: Sheet, layout: Layout, request: Request) -> Operator:
    request.refuse("a table", "source", "target", "weight")
    listing, row_names, lines = _cells(sheet, layout, request)
    if layout.header is None:
        request.refuse("a table without labels", "unknown")
        return with_given_labels(matrix_operator(listing, request.symmetric), request)
    col_names = layout.header.cells[1 : layout.width]
    if not col_names:
        raise ValueError(
            f"Line {layout.header.line} names no columns: {quoted(layout.header.cells)}. Pass sep= if its cells "
            "were not split rightly, or skip_rows= if it is a title."
        )
    row_places, col_places = (
        [f"line {line}" for line in lines],
        [f"line {layout.header.line}"] * len(col_names),
    )
    listing = _without_totals(listing, row_names, col_names, request)
    if not request.bipartite:
        col_names = _respelt(col_names, row_names, request)
    _check_names(row_names, row_places, "row")
    _check_names(col_names, col_places, "column")
    found_rows, found_cols = _labels.from_cells(row_names), _labels.from_cells(col_names)
    wanted_rows, wanted_cols = request.targets, request.sources
    if request.nodes is not None:
        wanted_rows = wanted_cols = request.nodes
    elif not request.bipartite and set(row_names) == set(col_names):
        wanted_rows = wanted_cols = tuple(found_rows)
    elif request.bipartite is False or request.symmetric:
        wanted_rows = wanted_cols = tuple(_labels.from_cells(list(dict.fromkeys(row_names + col_names))))
    elif not request.bipartite and (shared := len(set(row_names) & set(col_names))):
        request.warnings.append(
            f"Only {shared} labels name both a row and a column, so rows and columns are read as different "
            "nodes. Pass bipartite=False to make them one set, or bipartite=True to confirm."
        )
    arguments = ("targets", "sources") if request.bipartite else ("nodes", "nodes")
    rows, row_labels = _axis(found_rows, wanted_rows, row_places, arguments[0], request)
    cols, col_labels = _axis(found_cols, wanted_cols, col_places, arguments[1], request)
    listing = listing._replace(
        shape=(len(row_labels), len(col_labels)), rows=rows[listing.rows], cols=cols[listing.cols]
    )
    W = matrix_operator(
        listing.take(np.flatnonzero((listing.rows >= 0) & (listing.cols >= 0))), request.symmetric
    )
    return Operator(W.pattern.with_labels(row_labels, col_labels), W.theta)


def with_given_labels(W: Operator, request: Request) -> Operator:
    """For a file without labels, `nodes`, `sources` and `targets` name the rows and columns in order."""
    rows, cols = (
        (request.targets, request.sources) if request.nodes is None else (request.nodes, request.nodes)
    )
    for labels, size, axis in zip((rows, cols), W.pattern.shape, ("rows", "columns"), strict=True):
        if labels is not None and len(labels) != size:
            raise ValueError(
                f"The matrix has {size} {axis}, but {len(labels)} names were given for them. Pass one name each "
                "in nodes=, or in targets= for the rows and sources= for the columns."
            )
    if rows is None and cols is None:
        return W
    # A square pattern's columns would take the rows' names, so the rows are named as the transpose's columns.
    pattern = W.pattern.T.with_labels(None, rows).T if cols is None else W.pattern.with_labels(rows, cols)
    return Operator(pattern, W.theta)


def _cells(sheet: Sheet, layout: Layout, request: Request) -> tuple[Listing, list[str], list[int]]:
    """The non-zero cells, with each row's name and line."""
    width, margin = layout.width, int(layout.header is not None)
    names, lines, texts, counts, columns = [], [], [], [], []
    for line, cells in sheet.records(layout.start):
        if len(cells) < width or "".join(cells[width:]).strip():
            raise sheet.misfit(line, cells, width)
        filled = [i for i in range(margin, width) if cells[i] != "0" and cells[i].strip()]
        texts += [cells[i] for i in filled]
        columns += filled
        counts.append(len(filled))
        names.append(_labels.tidy(cells[0]))
        lines.append(line)
    if not lines:
        raise ValueError("The table has a header and no rows. Export it again.")
    rows, cols = np.repeat(np.arange(len(lines)), counts), np.array(columns, dtype=np.int64)

    def place(i: int) -> str:
        column = quoted(layout.header.cells[cols[i]]) if layout.header else cols[i]
        return f"line {lines[rows[i]]}, column {column}"

    values = _numbers.parse(texts, place, sheet.sep, request, ", or format='edges' if this is no table")
    listing = Listing((len(lines), width - margin), rows, cols - margin, values, place)
    return listing.take(np.flatnonzero((values != 0) & ~np.isnan(values))), names, lines


def _without_totals(
    listing: Listing, row_names: list[str], col_names: list[str], request: Request
) -> Listing:
    """Drop a last row or column that is called a total and is one, from the entries and from the names."""
    for names, others, axis in ((row_names, col_names, "row"), (col_names, row_names, "column")):
        if len(names) < 2 or not TOTAL.fullmatch(names[-1]):
            continue
        along, across = (listing.rows, listing.cols) if axis == "row" else (listing.cols, listing.rows)
        last, values = along == len(names) - 1, listing.weights()
        excess = np.bincount(across, np.where(last, -values, values), len(others))
        stated = np.bincount(across[last], minlength=len(others)) > 0
        if (
            stated.any()
            and (abs(excess) <= 1e-3 * np.bincount(across, abs(values), len(others)))[stated].all()
        ):
            request.warnings.append(f"The {axis} of totals, {names.pop()!r}, was left out.")
            listing = listing.take(np.flatnonzero(~last))
    return listing


def _respelt(col_names: list[str], row_names: list[str], request: Request) -> list[str]:
    """The columns under the rows' names, if they are the same nodes and some are spelt another way."""
    if len(col_names) != len(row_names) or set(col_names) == set(row_names):
        return col_names
    rows, cols = set(row_names), set(col_names)
    by_key = {key_of(name): name for name in row_names if name not in cols and key_of(name)}
    # R puts an X before a column name that starts with a digit.
    by_key |= {"x" + key: name for key, name in by_key.items() if key[0].isdigit()}
    names = [name if name in rows else by_key.get(key_of(name), name) for name in col_names]
    if 2 * len(rows.intersection(names)) > len(rows):
        names = [
            row if name not in rows and row not in cols and _alike(key_of(name), key_of(row)) else name
            for name, row in zip(names, row_names, strict=True)
        ]
    odd_rows, odd_cols = rows.difference(names), set(names) - rows
    if (
        len(rows) > 3
        and len(odd_rows) == len(odd_cols) == 1
        and _alike(key_of(min(odd_rows)), key_of(min(odd_cols)))
    ):
        names = [name if name in rows else min(odd_rows) for name in names]
    if set(names) != rows:
        return col_names
    changed = [(old, new) for old, new in zip(col_names, names, strict=True) if old != new]
    request.warnings.append(
        f"The column {changed[0][0]!r} was taken to be the node of the row {changed[0][1]!r} ({len(changed)} such "
        "in all). Pass bipartite=True to keep the columns' own labels."
    )
    return names


def _alike(a: str, b: str) -> bool:
    if [c for c in a if c.isdigit()] != [c for c in b if c.isdigit()]:
        return False
    return a.startswith(b) or b.startswith(a) or difflib.SequenceMatcher(None, a, b).ratio() > 0.75


def _check_names(names: list[str], places: list[str], axis: str) -> None:
    seen = set()
    for name, place in zip(names, places, strict=False):
        if not name or name in seen:
            fault = f"repeats the label {quoted(name)}" if name else "has no label"
            raise ValueError(
                f"A {axis} at {place} {fault}, but each needs its own. Correct it, leave a line out with "
                "skip_rows=, or pass format='edges' if this is no table."
            )
        seen.add(name)


def _axis(
    found: list[Hashable], wanted: Labels | None, places: list[str], argument: str, request: Request
) -> tuple[Array, Labels]:
    """Each row's or column's number in the matrix, or -1, and the labels of that axis."""
    if wanted is None:
        return np.arange(len(found)), tuple(found)
    numbers = _labels.positions(found, wanted)
    if request.unknown != "drop" and (numbers < 0).any():
        raise _labels.unknown_node(found[numbers.argmin()], places[numbers.argmin()], argument)
    return numbers, wanted
