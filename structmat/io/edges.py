"""From the entries or edges that a file lists to an operator. The edge u → v is `W[v, u]`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from .._util.arrays import Array, index_type, number_groups
from .._util.checks import as_labels, require_square
from ..builders.masks import from_entries
from ..operator import Operator
from ..pattern import Pattern
from ..pattern.state import Metadata
from ..pattern.structure import Structure
from ..pattern.terms import Listed, concatenate
from .cells import from_cells, missing_ids, node_order, parse_numbers, positions, tidy
from .request import Request

BLANK = -1
Place = Callable[[int], str]  # says where a row stands, for messages


class Listing(NamedTuple):
    """Entries as a file lists them. `place(i)` says where the file has entry `i`, for messages."""

    shape: tuple[int, int]
    rows: Array
    cols: Array
    values: Array | None  # None where the file has no weights
    place: Place

    def take(self, which: Array) -> Listing:
        values = None if self.values is None else self.values[which]
        return Listing(self.shape, self.rows[which], self.cols[which], values, lambda i: self.place(which[i]))

    def weights(self) -> Array:
        return np.ones(len(self.rows)) if self.values is None else self.values

    def groups(self, *, unordered: bool = False) -> tuple[Array, Array]:
        """Number the distinct entries row-major: each listed one's number, and each number's first listing."""
        rows, cols = self.rows, self.cols
        if unordered:
            rows, cols = np.minimum(rows, cols), np.maximum(rows, cols)
        return number_groups(rows, cols)


def without_repeats(listing: Listing, request: Request) -> Listing:
    """Each entry at its first place, with the sum of its values, which are added in place."""
    if max(listing.shape) < min(8 * len(listing.rows), 2**31):  # sorting bare keys finds the few suspects
        keys = listing.rows * listing.shape[1]
        keys += listing.cols
        keys.sort()
        repeating = np.zeros(listing.shape[1], bool)
        repeating[keys[1:][keys[1:] == keys[:-1]] % listing.shape[1]] = True
        del keys
        suspects = np.flatnonzero(repeating[listing.cols])
    else:
        suspects = np.arange(len(listing.rows))
    group, first = listing.take(suspects).groups()
    leaders = suspects[first[group]]
    again, leaders = suspects[leaders != suspects], leaders[leaders != suspects]
    if not len(again):
        return listing
    outcome = "merged" if listing.values is None else "summed"
    request.warn(f"{len(again)} repeated entries were {outcome}; the first is at {listing.place(again[0])}.")
    if listing.values is not None:
        np.add.at(listing.values, leaders, listing.values[again])
    kept = np.ones(len(listing.rows), bool)
    kept[again] = False
    return listing.take(kept)._replace(place=lambda i: listing.place(int(np.flatnonzero(kept)[i])))


def one_direction(listing: Listing) -> Listing:
    """Of distinct entries, each mirrored pair at its first place. The two values must agree."""
    require_square(listing.shape, "symmetric=True")
    group, first = listing.groups(unordered=True)
    leader, values = first[group], listing.weights()
    differ = ~np.isclose(values, values[leader], rtol=1e-12, atol=0, equal_nan=True)
    if differ.any():
        late = int(differ.argmax())
        raise ValueError(
            f"symmetric=True needs one weight for both directions, but {listing.place(leader[late])} gives "
            f"{values[leader[late]]} and {listing.place(late)} gives {values[late]}. Correct one, or pass "
            "symmetric=False."
        )
    return listing.take(np.sort(first))


def matrix_operator(listing: Listing, symmetric: bool | None, *, skew: bool = False) -> Operator:
    """Of distinct entries, with θ row-major: over the upper triangle, where mirrored entries are tied."""
    if symmetric:
        listing = one_direction(listing)
    listing = listing.take(listing.groups(unordered=bool(symmetric) or skew)[1])
    rows, cols, values = listing.rows, listing.cols, listing.weights()
    if symmetric or skew:
        values = np.where(rows > cols, -values, values) if skew else values
        rows, cols = np.minimum(rows, cols), np.maximum(rows, cols)
    pattern = from_entries(listing.shape, rows, cols, bool(symmetric))
    if skew:
        upper: Listed = pattern._structure.terms.listed()
        terms = concatenate([upper, upper.transposed().times(-1.0)])
        pattern = Pattern._of(Structure(listing.shape, len(rows), terms, True))
    return Operator(pattern, torch.tensor(values))


def with_given_labels(W: Operator, request: Request) -> Operator:
    """For a file without labels, `nodes`, `sources` and `targets` name the rows and columns in order."""
    request.refuse("a matrix without labels", "unknown")
    rows, cols = (request.targets, request.sources) if request.nodes is None else (request.nodes,) * 2
    for names, size, side in zip((rows, cols), W.pattern.shape, ("targets", "sources"), strict=True):
        if names is not None:
            as_labels(names, side if request.nodes is None else "nodes", size)
    return Operator(Pattern._of(W.pattern._structure, Metadata(rows, cols)), W.theta)


def from_edges(frame: Any, columns: dict[str, int], at: Place, request: Request, sep: str | None) -> Operator:
    """Its text is a file's cells, or if `sep` is `None` the labels. `at` takes the index of a row."""
    if not len(frame) and request.nodes is None and not (request.sources and request.targets):
        raise ValueError("There is a header and no edges. Export them again, or pass nodes= for no edges.")
    ends, names = _numbered(frame[columns["source"]], frame[columns["target"]], sep is None)
    start = _count_declarations(ends, frame.get(columns.get("weight")), lambda row: at(frame.index[row]))
    edges = frame.iloc[start:]

    def place(row: int) -> str:
        return at(edges.index[row])

    if "id" in columns:
        _doubt_the_first_column(*ends[:: 1 if columns["id"] == columns["source"] else -1, start:])
    if "type" in columns:  # Gephi's
        request.symmetric = _are_undirected(edges[columns["type"]])
    weights = parse_numbers(edges[columns["weight"]], place, sep, request) if "weight" in columns else None
    bipartite = bool((ends[0, :start] == BLANK).any()) if request.bipartite is None else request.bipartite
    sides = {"sources": ends[:1], "targets": ends[1:]} if bipartite else {"nodes": ends}
    nodes = []
    for argument, side in sides.items():
        used = _in_order(side, names, start)
        found, wanted = names[used].tolist(), getattr(request, argument)
        unlisted = wanted is None and names.dtype == object and not start
        if unlisted and (absent := missing_ids(found, request, request.written and _are_sorted(side, used))):
            side[np.isin(side, used[absent])] = BLANK
            found = names[used := _in_order(side, names, start)].tolist()
        found = found if sep is None or names.dtype != object else from_cells(found)
        numbering = np.full(len(names) + 1, -1)  # the last is for BLANK
        numbering[used] = np.arange(len(used)) if wanted is None else positions(found, wanted)
        if wanted is not None:
            for row, end in np.argwhere(numbering[side[:, start:].T] < 0)[:1]:
                request.allow_unknown(
                    found[used.tolist().index(side[end, start + row])], place(row), argument
                )
        if not np.array_equal(numbering[:-1], np.arange(len(names))):
            for i in range(0, side.shape[1], 2**16):  # in place, a piece at a time
                side[:, i : i + 2**16] = numbering.take(side[:, i : i + 2**16])
        nodes.append(found if wanted is None else wanted)
    cols, rows = np.sort(ends[:, start:], axis=0) if request.undirected else ends[:, start:]
    listing = Listing((len(nodes[-1]), len(nodes[0])), rows, cols, weights, place)
    if request.unknown == "drop" or request.missing:
        listing = listing.take(np.flatnonzero((rows >= 0) & (cols >= 0) & ~np.isnan(listing.weights())))
    listing = without_repeats(listing, request)
    listing = one_direction(listing) if request.symmetric else listing
    pattern = from_entries(listing.shape, listing.rows, listing.cols, bool(request.symmetric))
    theta = torch.from_numpy(listing.weights())
    return Operator(pattern.with_labels(nodes[-1], nodes[0] if bipartite else None), theta)


def are_sizes(cells: list[str], sources: Any, targets: Any) -> bool:
    """Whether these digits count the nodes and then the edges. An undirected edge may be counted, or listed, twice."""
    numbers, listed, loops = list(map(float, cells)), len(sources), int((sources == targets).sum())
    claims = {(max(numbers[:-1]), numbers[-1]), (numbers[0], numbers[1])}  # as in `n n m`, and `n m flag`
    for most, count in claims:
        if count not in (listed, (listed + loops) / 2, 2 * listed - loops):
            continue
        pairs = set(zip(map(str, sources), map(str, targets), strict=True))
        nodes = {node for pair in pairs for node in pair}
        fits = len(nodes) == most or all(node.isdecimal() and float(node) <= most for node in nodes)
        if fits and (count >= listed or pairs == {(v, u) for u, v in pairs}):
            return True
    return False


def _doubt_the_first_column(first: Array, second: Array) -> None:
    """Values that never repeat, and that the next column seldom names, could be ids before the two ends."""
    if len(first) > 2 and np.bincount(first).max() == 1 and np.isin(second, first).mean() < 0.5:
        raise ValueError(
            "The first two columns may not be the edges' ends: the first never repeats, as if it held the rows' "
            "ids, and a later one could be an end too. Pass source= and target=."
        )


def _are_sorted(ends: Array, order: Array) -> bool:
    """Whether the edges go by source and then by target, as `write` lists them."""
    rank = np.zeros(order.max(initial=0) + 1, np.int64)
    rank[order] = np.arange(len(order))
    return bool((np.diff(rank[ends[0]] * len(order) + rank[ends[-1]]) > 0).all())


def _are_undirected(types: Any) -> bool:
    kinds = {str(kind).strip().lower() == "undirected" for kind in types.unique()}
    if len(kinds) > 1:
        raise ValueError(
            "Only some edges are Undirected, which is not supported. Pass symmetric=True to tie all, or list "
            "those both ways and pass symmetric=False."
        )
    return True in kinds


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
    if isinstance(distinct.dtype, pd.StringDtype) and re.fullmatch("[ -~]*+", "".join(spellings)):
        tidied = list(map(str.strip, spellings))  # the same, and quicker
    else:
        tidied = [tidy(name) if isinstance(name, str) else _label(name, typed) for name in spellings]
    names = np.fromiter(tidied, object, len(tidied))
    if tidied != spellings or "" in tidied:
        names[names == ""] = None
        merged, names = pd.factorize(names)
        codes = np.append(merged, BLANK)[codes]
    return codes.reshape(2, -1), names


def _label(name: Any, typed: bool) -> Any:
    name = int(name) if isinstance(name, float) and name.is_integer() else name
    return name if typed else str(name)


def _count_declarations(ends: Array, weights: Any, place: Place) -> int:
    """Rows at the top with one end fix the order of the nodes, and keep isolated ones.

    They count only if they name every node, so that a row that has lost a cell is not taken for one.
    """
    if ends.min(initial=0) != BLANK:
        return 0
    partial, named = (ends == BLANK).any(axis=0), ends.max(axis=0)
    start = int(np.append(partial, False).argmin())
    weighted = weights is not None and any(str(cell).strip() for cell in weights.iloc[:start].dropna())
    nameless = (named[:start] == BLANK).any() or (ends[0, :start] == BLANK).all()
    if weighted or nameless or not np.isin(ends[ends != BLANK], named[:start]).all():
        start = 0
    for row in (start + np.flatnonzero(partial[start:])).tolist():
        where, end = place(row), "source" if ends[0, row] == BLANK else "target"
        skip = f"pass skip_rows=[{where[5:]}] to " if where.startswith("line") else ""
        raise ValueError(f"The edge at {where} has no {end}. Fill it in, or {skip}leave it out.")
    return start


def _in_order(ends: Array, names: Array, declared: int) -> Array:
    """The places in `names` that these ends use, in the order of the nodes."""
    if names.dtype != object and not declared:
        present = np.zeros(len(names), bool)
        present[ends] = True
        used = np.flatnonzero(present)
        return used[np.argsort(names[used], kind="stable")]
    first = np.full(len(names) + 1, ends.size, index_type(ends.size + 2))  # the last takes the blanks
    for side, end in enumerate(ends):
        np.minimum.at(first, end, np.arange(side, ends.size, len(ends), dtype=first.dtype))
    used = np.argsort(first[:-1])[: np.count_nonzero(first[:-1] < ends.size)]
    return used if declared else used[node_order(names[used])]
