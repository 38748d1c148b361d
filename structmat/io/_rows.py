"""The rows of an edge list as arrays: in bulk with `numpy.loadtxt` where they are regular, else one by one."""

from __future__ import annotations

import array
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._util.arrays import Array
from ._columns import Columns
from ._labels import tidy
from ._layout import Layout
from ._request import Request
from ._sheet import SPACES, Sheet

BLANK = -1
_WIDEST_IN_BULK = 64


class Rows(NamedTuple):
    """The rows, with each end as a place in `names` or as `BLANK`."""

    names: list[str]
    sources: Array
    targets: Array
    weights: list[str] | Array | None  # cells, or their values with NaN for a blank


def read_rows(sheet: Sheet, layout: Layout, columns: Columns, request: Request) -> Rows:
    return _in_bulk(sheet, layout, columns, request) or _one_by_one(sheet, layout, columns)


def line_of(row: int, rows: Rows, sheet: Sheet, layout: Layout) -> int:
    if sheet.text.rstrip().count("\n") + 2 - layout.start == len(rows.sources):  # a row on every line
        return layout.start + row
    return next(itertools.islice(_records(sheet, layout), row, None))[0]


def _records(sheet: Sheet, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, which files that were joined end to end repeat."""
    width, header = layout.width, layout.header and layout.header.cells
    for line, cells in sheet.records(layout.start):
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            raise sheet.misfit(line, cells, width)
        if cells != header:
            yield line, cells


def _one_by_one(sheet: Sheet, layout: Layout, columns: Columns) -> Rows:
    spellings: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    source, target, weight = columns
    ends, weights = array.array("q"), []
    for _, cells in _records(sheet, layout):
        ends.append(spellings[cells[source]])
        ends.append(spellings[cells[target]])
        if weight is not None:
            weights.append(cells[weight])
    return _tidied(list(spellings), np.asarray(ends), None if weight is None else weights)


def _tidied(spellings: list[str], ends: Array, weights: list[str] | Array | None) -> Rows:
    """From places in `spellings` that alternate between source and target."""
    names = list(map(tidy, spellings))
    if names != spellings or "" in names:
        places = {"": BLANK}
        ends = np.array([places.setdefault(name, len(places) - 1) for name in names], dtype=np.int64)[ends]
        names = list(places)[1:]
    return Rows(names, ends[0::2], ends[1::2], weights)


def _in_bulk(sheet: Sheet, layout: Layout, columns: Columns, request: Request) -> Rows | None:
    """`None` for anything irregular, which `_one_by_one` then reads or explains."""
    sep, (source, target, weight) = sheet.sep, columns
    if not layout.body or not sep.isascii() or (sep == SPACES and not sheet.text.isascii()):
        return None
    body = sheet.text.split("\n", layout.start - 1)[-1].encode(errors="replace")
    doubtful_points = sep == ";" and request.decimal is None and b"." in body
    if weight is not None and (request.missing or request.decimal == "," or doubtful_points):
        return None
    n_cells = max(len(layout.body[0].cells), layout.width)
    if weight == n_cells - 1 and sep != SPACES:
        body = body.replace(f"{sep}\n".encode(), f"{sep}nan\n".encode())
    sampled = (cell for row in layout.body for i, cell in enumerate(row.cells) if i in (source, target))
    longest = max(map(len, sampled), default=0)
    for size in (8, 16, 32, _WIDEST_IN_BULK):
        if size <= longest:
            continue
        kinds = {weight: "f8", source: f"S{size}", target: f"S{size}"}
        fields = [(str(column), kinds.get(column, "S1")) for column in range(n_cells)]
        try:
            table = np.loadtxt(
                io.BytesIO(body),
                fields,
                comments=None,
                delimiter=sep.strip(SPACES) or None,
                ndmin=1,
                encoding="latin-1",
            )
        except (ValueError, TypeError):
            return None
        cells = np.stack([table[str(source)], table[str(target)]], 1).ravel()
        if not cells.view(np.uint8)[size - 1 :: size].any():  # none was cut short
            break
    else:
        return None
    if any((table[str(column)] != b"").any() for column in range(layout.width, n_cells)):
        return None
    firsts, ends = _distinct(cells.view(np.uint64).reshape(len(cells), -1))
    spellings = b"\n".join(cells[firsts].tolist()).decode().split("\n")
    if n_quotes := body.count(b'"'):
        wrapped = np.array([re.fullmatch(r' *"[^"]*" *', cell) is not None for cell in spellings])
        if n_quotes != 2 * wrapped[ends].sum():
            return None
        spellings = [cell.replace('"', "") for cell in spellings]
    weights = None if weight is None else table[str(weight)].copy()
    rows = _tidied(spellings, ends, weights)
    partial = (rows.sources == BLANK) | (rows.targets == BLANK)
    if (rows.sources[partial] == rows.targets[partial]).any():
        return None
    if weights is not None and not np.isfinite(weights[~partial]).all():
        return None
    return None if layout.header and weight is None and layout.header.cells[source] in rows.names else rows


def _distinct(words: Array) -> tuple[Array, Array]:
    """One place for each distinct row of `words`, and each row's number among those.

    Rows are hashed into a table. Those that find another row in their slot go again with another hash.
    """
    pending = np.arange(len(words))
    leader = np.empty_like(pending)
    rest, factor = words, 0x9E3779B97F4A7C15
    while len(pending):
        bits = max(len(pending).bit_length() - 2, 4)
        slots = np.zeros(len(pending), np.uint64)
        for column in rest.T:
            slots += column
            slots ^= slots >> np.uint64(29)
            slots *= np.uint64(factor)
        slots = (slots >> np.uint64(64 - bits)).view(np.int64)
        table = np.empty(1 << bits, np.int64)
        table[slots] = pending
        leader[pending] = holders = table[slots]
        lost = (words.take(holders, axis=0) != rest).any(axis=1)
        pending, rest, factor = pending[lost], rest[lost], factor * 0xD1342543DE82EF95 % 2**64
    leads = leader == np.arange(len(words))
    return np.flatnonzero(leads), (np.cumsum(leads) - 1)[leader]
