"""Structures made from structures. Runs stay runs wherever the result is regular."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._util.arrays import Array, find_pairs, number_groups, ragged_range, sort_order
from .._util.checks import as_int
from .forms import Assembled, Part, Transposed, has_own_layout, is_described
from .resident import Resident
from .storage import (
    COL,
    CONSTANT,
    PARAM,
    ROW,
    Deferred,
    Listed,
    Placed,
    Runs,
    Store,
    concatenate,
    diagonal_runs,
    ones,
    require_terms,
)
from .structure import Structure


def transpose(s: Structure) -> Structure:
    if s.mirror is not None:
        return s.mirror
    terms = Transposed(s.terms) if isinstance(s.terms, Deferred) else s.terms.transposed()
    result = Structure(s.shape[::-1], s.n_params, terms, s.distinct)
    result.mirror = s
    return result


def laplacian(s: Structure) -> Structure:
    """diag(row sums) - W. A self-loop cancels, and stays as an entry with coefficient 0."""
    store = s.store
    sums = store.with_axes(ROW, ROW, PARAM) if isinstance(store, Runs) else replace(store, cols=store.rows)
    return Structure(s.shape, s.n_params, concatenate([sums, store.times(-1.0)]))


def assemble(
    shape: tuple[int, int], parts: Sequence[tuple[Structure, int, int]], disjoint: bool
) -> Structure:
    """Structures placed at `(row, col)`, with their parameters one after another."""
    firsts = [0, *itertools.accumulate(part.n_params for part, _, _ in parts)]
    located = [(*part, first) for part, first in zip(parts, firsts, strict=False)]
    return Structure(
        shape,
        as_int(firsts[-1], "The number of parameters"),
        _kept_apart(located) if any(has_own_layout(part) for part, _, _ in parts) else joined_later(located),
        disjoint and all(part.distinct for part, _, _ in parts),
    )


def joined_later(parts: Sequence[Part]) -> Placed:
    placed: list[tuple[Store, int, int, int]] = []
    for part, row, col, param in parts:
        if isinstance(part.terms, Placed) and not (row or col or param):
            placed += part.terms.parts
        else:
            placed.append((part.store, row, col, param))
    Placed.require_room([store for store, *_ in placed])
    return Placed(
        tuple(placed), sum(part.n_terms for part, *_ in parts), any(part.has_constants for part, *_ in parts)
    )


def _kept_apart(parts: Sequence[Part]) -> Assembled:
    flat: list[Part] = []
    for part, row, col, param in parts:
        if isinstance(part.terms, Assembled):
            flat += [(inner, row + i, col + j, param + k) for inner, i, j, k in part.terms.parts]
        else:
            flat.append((part, row, col, param))
    Placed.require_room([part.store for part, *_ in flat if not is_described(part)])
    return Assembled(flat)


def with_diagonal(s: Structure, shared: bool) -> Structure:
    """The terms, and then the main diagonal on one more parameter or on one more an entry."""
    length, terms = min(s.shape), s.terms
    n_params = s.n_params + (1 if shared else length)
    if isinstance(terms, Resident):
        return Structure(s.shape, n_params, terms.with_diagonal(length, s.n_params, shared))
    if isinstance(terms, Listed) and s.n_terms + length <= 1 << 16:  # a small graph is joined faster at once
        nodes = np.arange(length)
        params = np.full(length, s.n_params) if shared else nodes + s.n_params
        return Structure(s.shape, n_params, concatenate([terms, Listed(nodes, nodes, params, ones(length))]))
    diagonal = Structure(s.shape, n_params - s.n_params, Runs.of((0, 0, 0), (1, 1, not shared), length), True)
    return assemble(s.shape, [(s, 0, 0), (diagonal, 0, 0)], disjoint=False)


def incidence(rows: Array, cols: Array, n_nodes: int, in_runs: bool) -> Structure:
    """Row `k` has the constants -1 at `rows[k]` and +1 at `cols[k]`."""
    edges = np.arange(len(rows))
    sides: list[Any] = [
        Listed(edges, ends, np.full(len(edges), CONSTANT), np.full(len(edges), sign))
        for ends, sign in ((rows, -1.0), (cols, 1.0))
    ]
    store = concatenate([diagonal_runs(side, 0) for side in sides] if in_runs else sides)
    return Structure((len(edges), n_nodes), 0, store, bool((rows != cols).all()))


def remap(s: Structure, params: Array, factors: Array | None, n_params: int) -> Structure:
    """Parameter `k` becomes `params[k]` (or a constant), and its terms are multiplied by `factors[k]`."""
    store = s.store
    if isinstance(store, Runs) and store.step[PARAM].any():
        require_terms(s.n_terms, "Renumbering the parameters", 80)
        store = store.listed()
    if factors is not None:
        with np.errstate(over="ignore"):
            store = store.times(np.append(factors, 1.0)[store.params])
    store = store.with_params(np.append(params, CONSTANT)[store.params])
    return Structure(s.shape, n_params, store, s.distinct).validate()


def constants_as_parameter(s: Structure) -> Structure:
    """The constant terms on one more parameter, so that they can be scaled with the rest."""
    params = np.where(s.store.params == CONSTANT, s.n_params, s.store.params)
    return Structure(s.shape, s.n_params + 1, s.store.with_params(params), s.distinct)


def select(s: Structure, rows: Array, cols: Array) -> Structure:
    """`W[rows][:, cols]`. Indices may repeat."""
    require_terms(_selected_count(s.store, rows, cols), "This selection", 100)
    store = _select_rows(_select_rows(s.store, rows).transposed(), cols).transposed()
    return Structure((len(rows), len(cols)), s.n_params, store, s.distinct)


def _selected_count(store: Store, rows: Array, cols: Array) -> float:
    """The terms that repeated indices make. Without repeats, a selection is no larger than its source."""
    tallies = [np.unique(indices, return_counts=True) for indices in (rows, cols)]
    if not (len(rows) and len(cols)) or max(counts.max() for _, counts in tallies) == 1:
        return 0
    if isinstance(store, Runs):
        store = store.clipped(ROW, rows.min(), rows.max() + 1).clipped(COL, cols.min(), cols.max() + 1)
    terms, copies = store.listed(), []
    for (values, counts), index in zip(tallies, (terms.rows, terms.cols), strict=True):
        place = np.searchsorted(values, index).clip(max=len(values) - 1)
        copies.append(counts[place] * (values[place] == index).astype(np.float64))
    return float(max(copies[0].sum(), copies[0] @ copies[1]))


def _select_rows(store: Store, wanted: Array) -> Store:
    if isinstance(store, Runs):
        low, high = (int(wanted.min()), int(wanted.max()) + 1) if len(wanted) else (0, 0)
        store = store.clipped(ROW, low, high)
        if (np.diff(wanted) == 1).all():
            return store.shifted(-low, 0, 0)
    require_terms(store.n_terms, "This selection", 120)
    terms, order = store.listed(), sort_order(wanted)
    first = np.searchsorted(wanted[order], terms.rows)
    term, k = ragged_range(np.searchsorted(wanted[order], terms.rows, side="right") - first)
    return replace(terms.take(term), rows=order[first[term] + k])


def diagonal(s: Structure) -> Structure:
    """The terms on the main diagonal, as a square matrix."""
    store = s.store
    if isinstance(store, Runs):
        gap, closing = store.start[COL] - store.start[ROW], store.step[ROW] - store.step[COL]
        k = gap // np.where(closing == 0, 1, closing)
        crosses = (closing != 0) & (k * closing == gap) & (k >= 0) & (k < store.length)
        points = Runs.of(store.start + k * store.step, (1, 1, 0), crosses, store.coefs)
        store = concatenate([store.take((gap == 0) & (closing == 0)), points])
    else:
        store = store.take(store.rows == store.cols)
    return Structure((min(s.shape), min(s.shape)), s.n_params, store, s.distinct)


def untie(s: Structure) -> Structure:
    require_terms(s.n_terms, "One parameter an entry", 100)
    terms = s.store.listed()
    first = number_groups(terms.rows, terms.cols)[1]
    store = Listed(terms.rows[first], terms.cols[first], np.arange(len(first)), ones(len(first)))
    return Structure(s.shape, len(first), store, True)


def magnitudes(s: Structure) -> Structure:
    """Every coefficient replaced by its magnitude."""
    if isinstance(s.terms, Resident) or (s.store.coefs >= 0).all():
        return s
    return Structure(s.shape, s.n_params, s.store.times(np.sign(s.store.coefs)), s.distinct)


def tie_orbits(s: Structure, permutations: Sequence[Array]) -> tuple[Structure, Array]:
    """The tied structure, and the orbit of each parameter."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    require_terms(s.n_terms, "tie_orbits", 250 + 80 * len(permutations))
    terms = concatenate([*s.merged_blocks()]).listed()
    entry = number_groups(terms.rows, terms.cols)[0]
    alone = np.bincount(entry)[entry] == 1
    images = [find_pairs(terms.rows, terms.cols, p[terms.rows], p[terms.cols]) for p in permutations]
    for number, image in enumerate(images):
        if (image < 0).any():
            row, col, p = terms.rows[image.argmin()], terms.cols[image.argmin()], permutations[number]
            raise ValueError(
                f"Permutation {number} maps the entry ({row}, {col}) to ({p[row]}, {p[col]}), which is not "
                "in the pattern. Pass only symmetries of the pattern."
            )
    source = np.tile(np.arange(terms.n_terms), len(images))
    target = np.concatenate([*images, source[:0]])
    trainable = (terms.params[source] != CONSTANT) & (terms.params[target] != CONSTANT)
    # An entry with several terms (a Laplacian's diagonal) does not say which goes to which. Usually the
    # other entries settle it. Only if they do not are all of its parameters tied.
    for links in (trainable & alone[source] & alone[target], trainable):
        ends = terms.params[source[links]], terms.params[target[links]]
        graph = coo_array((np.ones(len(ends[0]), dtype=bool), ends), shape=(s.n_params, s.n_params))
        count, component = connected_components(graph, directed=False)
        lowest = np.unique(component, return_index=True)[1]
        orbit = np.argsort(np.argsort(lowest))[component]
        tied = remap(s, orbit, None, count)
        if all(_permuted(tied, p).fingerprint == tied.fingerprint for p in permutations):
            return tied, orbit
    raise ValueError(
        "No tying makes W commute with these permutations: they map entries onto others with different "
        "coefficients or constants. Tie the orbits before scale() or freeze()."
    )


def _permuted(s: Structure, permutation: Array) -> Structure:
    terms = s.store.listed()
    moved = replace(terms, rows=permutation[terms.rows], cols=permutation[terms.cols])
    return Structure(s.shape, s.n_params, moved, s.distinct)
