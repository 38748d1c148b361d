"""From a DataFrame with a row for each edge u → v, which is `W[v, u]`, to an operator."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._util.arrays import Array, index_type
from ..builders.masks import from_entries
from ..operator import Operator
from . import labels, numbers
from .entries import Listing, one_direction, without_repeats
from .request import Request

TOTAL = re.compile(r"(?i)(?:grand |row |column )?(?:totals?|sum|all|summe|gesamt)\W*")
BLANK = -1
Place = Callable[[int], str]  # says where a row stands, for messages


def from_edges(
    frame: Any, columns: dict[str, int], place: Place, request: Request, sep: str | None
) -> Operator:
    """Its text is a file's cells, or if `sep` is `None` the labels themselves. θ is in the rows' order."""
    if not len(frame) and request.nodes is None and not (request.sources and request.targets):
        raise ValueError("There is a header and no edges. Export them again, or pass nodes= for no edges.")
    ends, names = _numbered(frame[columns["source"]], frame[columns["target"]], sep is None)
    cells = frame[columns["weight"]] if "weight" in columns else None
    start, stop = _edge_rows(ends, names, cells, place, request)
    weights = (
        None if cells is None else _weights(cells.iloc[start:stop], lambda i: place(start + i), request, sep)
    )
    bipartite = bool((ends[0, :start] == BLANK).any()) if request.bipartite is None else request.bipartite
    sides = {"sources": ends[:1], "targets": ends[1:]} if bipartite else {"nodes": ends}
    nodes: list[Any] = []
    for argument, side in sides.items():
        used, found = _nodes(side[:, :stop], names, start, sep is None)
        numbering = np.full(len(names), -1, index_type(len(names), len(getattr(request, argument) or ())))
        if (wanted := getattr(request, argument)) is None:
            numbering[used] = np.arange(len(used))
            labels.note_odd_labels([] if start or names.dtype != object else found, request)
        else:
            linked = np.flatnonzero(np.isin(used, side[:, start:stop]) if start else used >= 0)

            def first_place(i: int, side: Array = side, codes: Array = used[linked]) -> str:
                return place(int((side == codes[i]).any(axis=0).argmax()))

            spelt = [found[i] for i in linked]
            numbering[used[linked]] = labels.positions(spelt, argument, wanted, first_place, request)
        if not np.array_equal(numbering, np.arange(len(names))):
            for i in range(0, side.shape[1], 2**16):  # in place, a piece at a time
                side[:, i : i + 2**16] = numbering.take(side[:, i : i + 2**16])
        nodes.append(found if wanted is None else wanted)
    cols, rows = np.sort(ends[:, start:stop], axis=0) if request.undirected else ends[:, start:stop]
    listing = Listing((len(nodes[-1]), len(nodes[0])), rows, cols, weights, lambda i: place(start + i))
    if request.unknown == "drop" or request.missing:
        listing = listing.take(np.flatnonzero((rows >= 0) & (cols >= 0) & ~np.isnan(listing.weights())))
    listing = without_repeats(listing, request)
    listing = one_direction(listing) if request.symmetric else listing
    pattern = from_entries(listing.shape, listing.rows, listing.cols, bool(request.symmetric))
    theta = torch.from_numpy(listing.weights())
    return Operator(pattern.with_labels(nodes[-1], nodes[0] if bipartite else None), theta)


def _weights(cells: Any, place: Place, request: Request, sep: str | None) -> Array:
    if cells.dtype.kind in "biuf" and not request.missing:
        values = cells.to_numpy(np.float64, copy=True, na_value=np.nan)
        if np.isfinite(values).all():
            return values
    return numbers.parse(cells, place, sep or ",", request, ", or weight=False if they are no weights")


def _numbered(sources: Any, targets: Any, typed: bool) -> tuple[Array, Array]:
    """Both ends of each row as places in an array of tidy names, or as `BLANK`."""
    import pandas as pd

    if sources.dtype == targets.dtype == np.int64 and len(sources):
        ends = np.stack([sources.to_numpy(), targets.to_numpy()])
        if (highest := ends.view(np.uint64).max()) < ends.size:  # these can be places already
            return ends, np.arange(int(highest) + 1)
    mixed = sources.dtype != targets.dtype  # floats would round long integers
    both = pd.concat([end.astype(object) if mixed else end for end in (sources, targets)], ignore_index=True)
    codes, distinct = both.factorize()
    if distinct.dtype == np.int64:
        return codes.reshape(2, -1), distinct.to_numpy()
    spellings = distinct.to_numpy(object).tolist()
    if isinstance(distinct.dtype, pd.StringDtype) and "".join(spellings).isascii():
        tidied = list(map(str.strip, spellings))  # the same, and quicker
    else:
        tidied = [labels.tidy(name) if isinstance(name, str) else _label(name, typed) for name in spellings]
    names = np.fromiter(tidied, object, len(tidied))
    if tidied != spellings or "" in tidied:
        names[names == ""] = None
        merged, names = pd.factorize(names)
        codes = np.append(merged, BLANK)[codes]
    return codes.reshape(2, -1), names


def _label(name: Any, typed: bool) -> Any:
    name = int(name) if isinstance(name, float) and name.is_integer() else name
    return name if typed else str(name)


def _edge_rows(ends: Array, names: Array, weights: Any, place: Place, request: Request) -> tuple[int, int]:
    """The range of rows that are edges. Rows above it only declare a node, and one below it may hold totals.

    Declarations fix the order and keep isolated nodes. They count only if they name every node, so that a
    row that has lost a cell is not taken for one.
    """
    if ends.min(initial=0) != BLANK:
        return 0, ends.shape[1]
    partial, named, stop = (ends == BLANK).any(axis=0), ends.max(axis=0), ends.shape[1]
    totals = partial[-1] and named[-1] != BLANK and TOTAL.fullmatch(str(names[named[-1]]))
    if totals and not partial[:-1].all():
        stop -= 1
        request.warn(f"The totals at {place(stop)} were left out.")
    start = int(np.append(partial[:stop], False).argmin())
    weighted = weights is not None and any(str(cell).strip() for cell in weights.iloc[:start].dropna())
    used = ends[:, start:stop]
    if weighted or (named[:start] == BLANK).any() or not np.isin(used[used != BLANK], named[:start]).all():
        start = 0
    if partial[start:stop].any():
        row = start + int(partial[start:].argmax())
        where, end = place(row), "source" if ends[0, row] == BLANK else "target"
        skip = f"pass skip_rows=[{where[5:]}] to " if where.startswith("line") else ""
        raise ValueError(f"The edge at {where} has no {end}. Fill it in, or {skip}leave it out.")
    return start, stop


def _nodes(ends: Array, names: Array, declared: int, typed: bool) -> tuple[Array, list[Any]]:
    """The places in `names` that these ends use, in the order of the nodes, and the nodes' labels."""
    if names.dtype != object and not declared:
        present = np.zeros(len(names), bool)
        present[ends] = True
        used = np.flatnonzero(present)
        used = used[np.argsort(names[used], kind="stable")]
        return used, names[used].tolist()
    first = np.full(len(names) + 1, ends.size, index_type(ends.size + 2))  # the last takes the blanks
    for side, end in enumerate(ends):
        np.minimum.at(first, end, np.arange(side, ends.size, len(ends), dtype=first.dtype))
    used = np.argsort(first[:-1])[: np.count_nonzero(first[:-1] < ends.size)]
    found = names[used].tolist()
    if not declared and found and str(found[0]).lstrip("+-")[:1].isdigit():
        used = used[labels.node_order(list(map(str, found)))]
        found = names[used].tolist()
    return used, found if typed else labels.from_cells(found)
