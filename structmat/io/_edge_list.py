"""Edge lists: a row for each edge u → v, which is `W[v, u]`."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from .._util.arrays import Array
from .._util.checks import Labels
from ..operator import Operator
from . import _labels, _numbers
from ._columns import find_columns
from ._entries import Listing, graph_operator
from ._layout import Layout
from ._request import Request
from ._rows import BLANK, Rows, line_of, read_rows
from ._sheet import Sheet
from ._text import quoted

TOTAL = re.compile(r"(?:grand |row |column )?(?:totals?|sum|all|summe|gesamt)\W*", re.IGNORECASE)


def read(sheet: Sheet, layout: Layout, request: Request) -> Operator:
    columns = find_columns(layout, request)
    rows = read_rows(sheet, layout, columns, request)

    def place(row: int) -> str:
        return f"line {line_of(int(row), rows, sheet, layout)}"

    if not len(rows.sources) and (request.nodes is None and not (request.sources and request.targets)):
        raise ValueError(
            "The file has a header and no edges. Export it again, or pass nodes= for an empty graph."
        )
    edges, n_declared = _edge_rows(rows, place, request)
    if layout.header is None and request.header is None and columns.weight is None and not n_declared:
        _check_first_row(rows, layout, request)
    weights = None if rows.weights is None else rows.weights[n_declared : n_declared + len(edges)]
    if isinstance(weights, list):
        advice = ", or weight=False if the column holds no weights"
        weights = _numbers.parse(weights, lambda i: place(edges[i]), sheet.sep, request, advice)

    bipartite = request.bipartite
    if bipartite is None and (rows.sources[:n_declared] == BLANK).any():
        bipartite = True
    ends = [rows.sources[: n_declared + len(edges)], rows.targets[: n_declared + len(edges)]]
    if bipartite:
        (cols,), col_labels = _nodes(rows, ends[:1], n_declared, request.sources, "sources", place, request)
        (heads,), row_labels = _nodes(rows, ends[1:], n_declared, request.targets, "targets", place, request)
    else:
        (cols, heads), row_labels = _nodes(rows, ends, n_declared, request.nodes, "nodes", place, request)
        col_labels = row_labels
    listing = Listing((len(row_labels), len(col_labels)), heads, cols, weights, lambda i: place(edges[i]))
    kept = (heads >= 0) & (cols >= 0) & ~np.isnan(listing.weights())
    W = graph_operator(listing if kept.all() else listing.take(np.flatnonzero(kept)), request)
    return Operator(W.pattern.with_labels(row_labels, col_labels if bipartite else None), W.theta)


def _edge_rows(rows: Rows, place: Callable[[int], str], request: Request) -> tuple[Array, int]:
    """The rows that are edges, and the number of rows above them that only declare a node.

    Declarations fix the order and keep isolated nodes. They count only if they name every node, so that a
    row that has lost a cell is not taken for one.
    """
    partial = (rows.sources == BLANK) | (rows.targets == BLANK)
    count = len(partial)
    if not partial.any():
        return np.arange(count), 0
    named = np.maximum(rows.sources, rows.targets)
    if (
        partial[-1]
        and named[-1] != BLANK
        and TOTAL.fullmatch(rows.names[named[-1]])
        and not partial[:-1].all()
    ):
        request.warnings.append(f"The totals at {place(count - 1)} were left out.")
        count -= 1
    n_declared = count if partial[:count].all() else int(partial.argmin())
    above = [] if rows.weights is None else rows.weights[:n_declared]
    weighted = any(map(str.strip, above)) if isinstance(above, list) else not np.isnan(above).all()
    used = np.concatenate([rows.sources[n_declared:count], rows.targets[n_declared:count]])
    declared = named[:n_declared]
    if weighted or (declared == BLANK).any() or not np.isin(used[used != BLANK], declared).all():
        n_declared = 0
    if partial[n_declared:count].any():
        row = n_declared + int(partial[n_declared:].argmax())
        raise ValueError(
            f"The edge at {place(row)} has no {'source' if rows.sources[row] == BLANK else 'target'}. Fill it "
            f"in, or pass skip_rows=[{place(row).split()[-1]}] to leave the line out."
        )
    return np.arange(n_declared, count), n_declared


def _check_first_row(rows: Rows, layout: Layout, request: Request) -> None:
    """Among names, a header looks like an edge whose nodes appear nowhere else."""
    first = layout.body[0]
    if len(rows.sources) < 2 or any(map(_numbers.is_number, first.cells)):
        return
    mentions = np.bincount(np.concatenate([rows.sources, rows.targets]) + 1)[1:]
    alone = (mentions[rows.sources] == 1) & (mentions[rows.targets] == 1)
    if alone[0]:
        doubt = f"Line {first.line}, {quoted(first.cells)}, names nodes that no other line has"
        if len(alone) > 3 and not alone[1:].any():
            raise ValueError(
                f"{doubt}, so it could be a header or an edge. Pass header=True or header=False."
            )
        request.warnings.append(f"{doubt}, and was read as an edge. If it is a header, pass header=True.")


def _nodes(
    rows: Rows,
    ends: list[Array],
    n_declared: int,
    wanted: Labels | None,
    argument: str,
    place: Callable[[int], str],
    request: Request,
) -> tuple[list[Array], Labels]:
    """The edges' ends as node numbers, with -1 for a dropped one, and the labels of those nodes."""
    mentions = np.stack(ends, 1).ravel()
    first = np.full(len(rows.names) + 1, len(mentions))  # the last place takes the blanks
    np.minimum.at(first, mentions, np.arange(len(mentions)))
    used = np.argsort(first[:-1])[: int((first[:-1] < len(mentions)).sum())]
    names = np.array(rows.names, dtype=object)
    if not n_declared:
        used = used[_labels.node_order(names[used].tolist())]
    labels = _labels.from_cells(names[used].tolist())
    if not n_declared and wanted is None:
        _labels.note_odd_labels(labels, request)
    numbers = np.full(len(rows.names), -1)
    numbers[used] = np.arange(len(used)) if wanted is None else _labels.positions(labels, wanted)
    found = [numbers[end[n_declared:]] for end in ends]
    if request.unknown != "drop" and (lost := np.minimum.reduce(found) < 0).any():
        row = n_declared + int(lost.argmax())
        name = next(end[row] for end in ends if numbers[end[row]] < 0)
        raise _labels.unknown_node(labels[int((used == name).argmax())], place(row), argument)
    return found, tuple(labels) if wanted is None else wanted
