"""Adjacency tables: a matrix as it is, with labels above and to the left."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from .._util.arrays import Array
from ..operator import Operator
from .cells import (
    from_cells,
    is_number,
    is_total,
    is_written_float,
    key_of,
    mostly_numbers,
    parse_numbers,
    positions,
    tidy,
)
from .columns import are_measures, is_index, is_tag, names_columns, names_ends
from .edges import Listing, matrix_operator, with_given_labels, without_repeats
from .request import Request, quoted
from .sheet import Row, Sheet


def is_table(header: list[str], body: list[list[str]], request: Request) -> bool:
    """A table's header names its rows, or heads numbers that have a label to their left."""
    if request.format or not body or request.given("source", "target", "weight") or request.header is False:
        return request.format == "table"
    if _label_column(header, body) is not None:
        return True
    corner, *names = header[: Row(0, header).length] or [""]
    if not names or is_number(corner) or not mostly_numbers([cell for row in body for cell in row[1:]]):
        return False
    labels, keys, numbered = [row[0] for row in body], set(map(key_of, names)), all(map(is_number, names))
    shared = sum(key_of(label) in keys for label in set(labels) if label)
    if 2 * shared > max(len(labels), min(len(names), 100)) and (not numbered or shared == len(labels)):
        return True
    cells = [["".join(row[i : i + 1]) for row in body] for i in range(3)]
    whole = [all(map(str.isdecimal, column)) for column in cells]
    if not corner and names_columns(names) and all(_is_written(row[1:]) for row in body):
        ids = [column for column in list(zip(*body, strict=False))[1:] if not are_measures(list(column))]
        table, edges = True, len(ids) > 1 or (whole[0] and names_ends(names))
    elif not all(labels) or not mostly_numbers(cells[1]) or names_ends(header, whole[1]):
        return False
    elif is_index(corner):  # pandas and R number the rows of an edge list too
        table, few = not (whole[0] and names_columns(names)), names[0] == "0" and len(names) < 4
        edges = all(whole) and (few or not numbered) and set(cells[1] + cells[2]) != {"0"}
    else:
        distinct = len(set(labels)) == len(labels) and not any(map(is_number, labels))
        table = distinct and len(names) > 1 + any(map(is_number, names))
        table, edges = table and not names_columns(header, whole[1]), len(names) == 2 and whole[1]
    if table and edges:
        raise ValueError(
            f"{quoted(header)} could head edges or a table. Pass format='edges' or format='table'."
        )
    return table


def _is_written(values: list[str]) -> bool:
    """As `write` spells a table's values, and as pandas may spell ids that it holds as floats."""
    return all(cell == "0" or (is_written_float(cell) and cell != "0.0") for cell in values)


def _label_column(names: list[str], body: list[list[str]]) -> int | None:
    """The column of text that holds most of the header's names, as the row labels of a square table do."""
    columns = [[row[i] for row in body if i < len(row)] for i in range(len(names))]
    known = {name for name in names if name and not is_number(name)}
    found = [i for i, cells in enumerate(columns) if 2 * len(known.intersection(cells)) > len(body) > 1]
    numeric = (cells for name, cells in zip(names, columns, strict=True) if name and mostly_numbers(cells))
    return found[0] if len(found) == 1 and len(list(numeric)) > 1 and not names_ends(names) else None


def read(sheet: Sheet, request: Request) -> Operator:
    import pandas as pd

    request.refuse("a table", "source", "target", "weight")
    frame = sheet.cells([], dtype=object)
    names, margin = sheet.header.cells or list(map(str, range(sheet.width))), _margin(sheet, request)
    row_names = [] if margin is None else list(map(tidy, frame.pop(margin)))
    notes = [i for i in frame.columns if _holds_words(frame[i].tolist()) and names[i] not in row_names]
    for i in notes if row_names and 2 * len(notes) < frame.shape[1] else []:
        request.warn(f"The column {quoted(names[i])} holds text, and was left out.")
        del frame[i]
    col_names, cells = [names[i] for i in frame.columns], frame.to_numpy()
    if not cells.size:
        raise ValueError(f"There are no rows or no columns under the header {quoted(names)}. Is sep= right?")
    rows, cols = np.nonzero(cells != "0")

    def place(i: int) -> str:
        return f"line {frame.index[rows[i]]}, column {quoted(col_names[cols[i]])}"

    request.missing = [*(request.missing or ()), ""]
    values = parse_numbers(pd.Series(cells[rows, cols], dtype=object), place, sheet.sep, request)
    listing = Listing(cells.shape, rows, cols, values, place).take(np.flatnonzero(abs(values) > 0))
    if not sheet.header.cells and margin is None:
        if sheet.body[0] == names and request.header is None and len(frame) > 2:
            raise ValueError("The first row could number the columns. Pass header=True or header=False.")
        return with_given_labels(matrix_operator(listing, request.symmetric), request)
    if margin is None:
        row_names = list(col_names) if len(frame) == len(col_names) else list(map(str, range(len(frame))))
    listed = {*(request.nodes or ()), *(request.sources or ()), *(request.targets or ())}
    for own, axes in (row_names, (listing.rows, listing.cols)), (col_names, (listing.cols, listing.rows)):
        if _ends_in_totals(own, *axes, listing.weights()) and own[-1] not in listed:
            request.warn(f"The totals, {own.pop()!r}, were left out.")
    col_names = col_names if request.bipartite else _respelt(col_names, row_names, request)
    if request.nodes is None and not request.bipartite:
        if set(row_names) == set(col_names) or request.bipartite is False or request.symmetric:
            request.nodes = tuple(from_cells(list(dict.fromkeys(row_names + col_names))))
        elif set(row_names) & set(col_names):
            request.warn("Rows and columns share only some labels. Pass bipartite=False if they are one set.")
        elif max(*positions(col_names, tuple(row_names)), *positions(row_names, tuple(col_names))) >= 0:
            raise ValueError("Labels such as 2.0 and 2 could be one node. Pass nodes= or bipartite=True.")
    down, row_labels = _axis(row_names, "targets", lambda i: f"line {frame.index[i]}", request)
    across, col_labels = _axis(col_names, "sources", lambda i: f"line {sheet.header.line}", request)
    shape = len(row_labels), len(col_labels)
    listing = listing._replace(shape=shape, rows=down[listing.rows], cols=across[listing.cols])
    listing = listing.take(np.flatnonzero((listing.rows >= 0) & (listing.cols >= 0)))
    W = matrix_operator(without_repeats(listing, request), request.symmetric)
    return Operator(W.pattern.with_labels(row_labels, col_labels), W.theta)


def _holds_words(cells: list[str]) -> bool:
    return all(cell[:1].isalpha() for cell in cells if cell) and not mostly_numbers(cells)


def _ends_in_totals(names: list[str], along: Array, across: Array, values: Array) -> bool:
    """Whether the last row or column is called a total, and each of its values is the sum of the others."""
    last = along == len(names) - 1
    excess = abs(np.bincount(across, np.where(last, -values, values)))
    agree = (excess <= 1e-3 * np.bincount(across, abs(values)))[across[last]]
    return bool(is_total(names[-1]) and last.any() and agree.all())


def _axis(names: list[str], side: str, place: Callable[[int], str], request: Request) -> tuple[Array, Any]:
    """Each row's or column's number in the matrix or -1, then -1 for totals; and the labels of that axis."""
    first: dict[str, int] = {}
    for i, name in enumerate(names):
        if first.setdefault(name, i) != i or not (name or "" in (request.nodes or ())):
            fault = f"repeats the label {quoted(name)}" if name else "has no label"
            raise ValueError(
                f"A {'row' if side == 'targets' else 'column'} at {place(i)} {fault}, but each needs its own. "
                "Correct it, or pass index=False if the rows have none, or format='edges' if this is no table."
            )
    found, argument = from_cells(names), side if request.bipartite else "nodes"
    wanted = getattr(request, argument)
    places = np.arange(len(found)) if wanted is None else positions(found, wanted)
    for i in np.flatnonzero(places < 0).tolist():
        request.allow_unknown(found[i], place(i), argument)
    return np.append(places, -1), found if wanted is None else wanted


def _margin(sheet: Sheet, request: Request) -> int | None:
    """The column of row labels. A first column of numbers under a name could be values too."""
    if request.index is not None or not sheet.header.cells:
        return 0 if request.index else None
    (corner, *names), cells = sheet.header.cells, [row[0] for row in sheet.body]
    if (found := _label_column(sheet.header.cells, sheet.body)) is not None:
        return found
    if is_index(corner) or is_tag(corner) or not mostly_numbers(cells) or set(cells) <= set(names):
        return 0
    if len(set(cells)) < len(cells) or is_number(corner):
        return None
    raise ValueError(f"The column {quoted(corner)} could hold labels or values. Pass index=True or False.")


def _respelt(col_names: list[str], row_names: list[str], request: Request) -> list[str]:
    """The columns under the rows' names, if they are the same nodes and some are spelt another way."""
    rows, cols = set(row_names), set(col_names)
    odd = {_plain(name): name for name in rows - cols if key_of(name)}
    odd |= {_plain("X" + name): name for name in odd.values() if name[0].isdigit()}  # as R writes them
    names = [name if name in rows else odd.get(_plain(name), name) for name in col_names]
    left = sorted(rows.difference(names))
    for i, name in enumerate(names if 0 < 2 * len(left) < len(rows) == len(names) else []):
        twin = left[0] if len(left) == 1 else row_names[i]
        short, long = sorted((re.findall(r"[^\W_]+", text) for text in (name, twin)), key=len)
        leading = short and long[: len(short)] == short  # whole words
        if name not in rows and leading and _plain(name)[1:] == _plain(twin)[1:]:
            names[i] = twin
    signs = any(
        a[-1:] != b[-1:] and {a[-1:], b[-1:]} <= {*"+-#"} for a, b in zip(col_names, names, strict=True)
    )
    if sorted(names) != sorted(rows) or names == col_names or signs:  # CD4+ is not CD4-
        return col_names
    old, new = next(pair for pair in zip(col_names, names, strict=True) if pair[0] != pair[1])
    request.warn(f"The column {old!r} was taken to be the row {new!r}. Pass bipartite=True if it is not.")
    return names


def _plain(name: str) -> tuple[str, ...]:
    """Without case and punctuation, and then its numbers: 1.5 is not 15."""
    return key_of(name), *re.findall(r"(?:^-)?\d+", name)
