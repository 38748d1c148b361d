"""Edge lists: a row for each edge u → v, which is `W[v, u]`."""

from __future__ import annotations

import array
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from .._arrays import Array
from .._checks import Labels
from ..operator import Operator
from . import _labels, _numbers
from ._columns import Columns, find_columns
from ._entries import Listing, graph_operator
from ._layout import Layout
from ._request import Request
from ._sheet import SPACES, Sheet, lines_of
from ._text import quoted

BLANK = -1
TOTAL = re.compile(r"(?:grand |row |column )?(?:totals?|sum|all|summe|gesamt)\W*", re.IGNORECASE)


class _Rows(NamedTuple):
    """The rows, with each end as a place in `names` or as `BLANK`."""

    names: list[str] | Array  # distinct cells in order of first appearance, or sorted integers
    sources: Array
    targets: Array
    weights: list[str] | Array | None


def read(sheet: Sheet, layout: Layout, request: Request) -> Operator:
    columns = find_columns(layout, request)

    def place(row: int) -> str:
        return f"line {next(itertools.islice(_records(sheet, layout), int(row), None))[0]}"

    rows = _numbered_rows(sheet, layout, columns, request) or _named_rows(sheet, layout, columns)
    if not len(rows.sources) and (request.nodes is None and not (request.sources and request.targets)):
        raise ValueError(
            "The file has a header and no edges. Export it again, or pass nodes= for an empty graph."
        )
    edges, n_declared = _edge_rows(rows, place, request)
    if layout.header is None and request.header is None and columns.weight is None and not n_declared:
        _check_first_row(rows, layout, request)
    weights = rows.weights
    if isinstance(weights, list):
        advice = ", or weight=False if the column holds no weights"
        cells = weights[n_declared : n_declared + len(edges)]
        weights = _numbers.parse(cells, lambda i: place(edges[i]), sheet.sep, request, advice)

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


def _records(sheet: Sheet, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, which files that were joined end to end repeat."""
    width, header = layout.width, layout.header and layout.header.cells
    for line, cells in sheet.records(layout.start):
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            raise sheet.misfit(line, cells, width)
        if cells != header:
            yield line, cells


def _numbered_rows(sheet: Sheet, layout: Layout, columns: Columns, request: Request) -> _Rows | None:
    """The fast way, for rows that all have plain integer ends and plain weights."""
    sep = sheet.sep
    odd_weights = request.missing or (request.decimal or ("," if sep == ";" else ".")) == ","
    if not layout.body or sep.isalnum() or sep in ".+-" or (columns.weight is not None and odd_weights):
        return None
    between, other = (
        (r"[ \t]++", r'[^\s"]++')
        if sep == SPACES
        else (f" *+{re.escape(sep)} *+", f'[^{re.escape(sep)}"\n]*+')
    )
    kinds = {columns.weight: _numbers.PLAIN, columns.source: _labels.INTEGER, columns.target: _labels.INTEGER}
    row = between.join(kinds.get(column, other) for column in range(layout.width))
    margin = r"[ \t]*+" if sep == SPACES else " *+"
    body = "\n" + sheet.text.split("\n", layout.start - 1)[-1]
    if layout.width > 100 or re.search(rf"\n(?!{margin}{row}{margin}\n|\n|\Z)", body):
        return None
    fields = [("source", "i8"), ("target", "i8"), ("weight", "f8")][: 2 if columns.weight is None else 3]
    table = np.loadtxt(
        lines_of(body),
        dtype=fields,
        delimiter=None if sep == SPACES else sep,
        usecols=[column for column in columns if column is not None],
        comments=None,
        ndmin=1,
    )
    weights = None if columns.weight is None else table["weight"]
    if weights is not None and not np.isfinite(weights).all():
        return None
    names, places = _distinct(np.concatenate([table["source"], table["target"]]))
    return _Rows(names, places[: len(table)], places[len(table) :], weights)


def _distinct(ids: Array) -> tuple[Array, Array]:
    """`np.unique` with the inverse, without a sort where the numbers lie close together."""
    if ids.min() < 0 or ids.max() > 8 * len(ids):
        return np.unique(ids, return_inverse=True)
    present = np.zeros(ids.max() + 1, dtype=bool)
    present[ids] = True
    return np.flatnonzero(present), (np.cumsum(present) - 1)[ids]


def _named_rows(sheet: Sheet, layout: Layout, columns: Columns) -> _Rows:
    spellings: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    source, target, weight = columns
    ends, weights = array.array("q"), []
    pending: list[str] = []
    for _, cells in _records(sheet, layout):
        pending += cells[source], cells[target]
        if weight is not None:
            weights.append(cells[weight])
        if len(pending) > 4096:  # looking names up in bulk overlaps the cache misses
            ends.extend(map(spellings.__getitem__, pending))
            pending.clear()
    ends.extend(map(spellings.__getitem__, pending))
    names = {"": BLANK}
    places = [names.setdefault(_labels.tidy(cell), len(names) - 1) for cell in spellings]
    pairs = np.array(places, dtype=np.int64)[np.asarray(ends)]
    return _Rows(list(names)[1:], pairs[0::2], pairs[1::2], None if weight is None else weights)


def _edge_rows(rows: _Rows, place: Callable[[int], str], request: Request) -> tuple[Array, int]:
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
    weighted = rows.weights is not None and any(cell.strip() for cell in rows.weights[:n_declared])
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


def _check_first_row(rows: _Rows, layout: Layout, request: Request) -> None:
    """Among names, a header looks like an edge whose nodes appear nowhere else."""
    first = layout.body[0]
    if len(rows.sources) < 2 or not isinstance(rows.names, list) or any(map(_numbers.is_number, first.cells)):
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
    rows: _Rows,
    ends: list[Array],
    n_declared: int,
    wanted: Labels | None,
    argument: str,
    place: Callable[[int], str],
    request: Request,
) -> tuple[list[Array], Labels]:
    """The edges' ends as node numbers, with -1 for a dropped one, and the labels of those nodes."""
    labels: list[Hashable]
    if isinstance(rows.names, list):
        mentions = np.stack(ends, 1).ravel()
        mentions = mentions[mentions != BLANK]
        first = np.full(len(rows.names), len(mentions))
        np.minimum.at(first, mentions, np.arange(len(mentions)))
        used = np.argsort(first, kind="stable")[: int((first < len(mentions)).sum())]
        if not n_declared:
            used = used[_labels.node_order([rows.names[i] for i in used.tolist()])]
        labels = _labels.from_cells([rows.names[i] for i in used.tolist()])
        if not n_declared and wanted is None:
            _labels.note_odd_labels(labels, request)
    else:
        used = np.arange(len(rows.names)) if len(ends) == 2 else _distinct(ends[0])[0]
        labels = rows.names[used].tolist()
    numbers = np.full(len(rows.names), -1)
    numbers[used] = np.arange(len(used)) if wanted is None else _labels.positions(labels, wanted)
    found = [numbers[end[n_declared:]] for end in ends]
    if request.unknown != "drop" and (lost := np.minimum.reduce(found) < 0).any():
        row = n_declared + int(lost.argmax())
        name = next(end[row] for end in ends if numbers[end[row]] < 0)
        raise _labels.unknown_node(labels[int((used == name).argmax())], place(row), argument)
    return found, tuple(labels) if wanted is None else wanted
