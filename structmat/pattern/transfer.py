"""Patterns that change: removing parameters, and finding each parameter's place in an earlier pattern."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, find_pairs, group_starts, number_groups, sort_order
from .structure import Structure
from .terms import COL, CONSTANT, PARAM, ROW, Listed, Runs, compacted, require_terms

NEW = -1


def prune(s: Structure, gone: Array) -> tuple[Structure, Array]:
    """The structure without these parameters, and each parameter's new number, or -1."""
    numbers = np.where(gone, NEW, np.cumsum(~gone) - 1)
    if not gone.any():
        return s, numbers
    terms = s.terms.explicit().by_param()
    terms = terms.take(np.flatnonzero(~np.append(gone, False)[terms.params]))
    terms = terms.with_params(np.append(numbers, CONSTANT)[terms.params])
    return Structure(s.shape, int((~gone).sum()), compacted(terms, s.shape), s.distinct), numbers


def moved(values: Tensor, n_old: int, source: Tensor, fill: Any) -> Tensor:
    """`values[..., source]`, with `fill` where the source is `n_old`."""
    if not isinstance(values, Tensor):
        raise TypeError(f"values must be a tensor, but is a {type(values).__name__}. Use torch.as_tensor.")
    if values.dim() == 0 or values.shape[-1] != n_old:
        raise ValueError(
            f"values has shape {tuple(values.shape)} but the old pattern has {n_old} parameters. Pass one "
            "value for each of them, on the last axis."
        )
    source, blank = source.to(values.device), values.new_zeros((*values.shape[:-1], 1))
    taken = torch.cat([values, blank], -1).index_select(-1, source)
    return taken if isinstance(fill, int) and fill == 0 else torch.where(source < n_old, taken, fill)


def sources(new: Structure, old: Structure) -> Array:
    """For each new parameter, the old one on the same entries, or `old.n_params` if there is none."""
    if new.shape != old.shape:
        raise ValueError(
            f"The new pattern must have the old one's shape {old.shape}, but has {new.shape}. Build it with "
            "that shape."
        )
    if new._equals(old):
        return np.arange(new.n_params)
    ours, theirs = _trained_terms(new, old)
    source = np.full(new.n_params, old.n_params)
    if _is_untied(ours) and _is_untied(theirs) and new.shape[0] * new.shape[1] < 2**63:
        (places, order), (old_places, old_order) = (_places(terms, new.shape[1]) for terms in (ours, theirs))
        if group_starts(places).all() and group_starts(old_places).all():
            # A stable sort merges two sorted lists in one pass, and puts the old one of a pair first.
            both = np.concatenate([old_places, places])
            merged = np.argsort(both, kind="stable")
            second = np.flatnonzero(~group_starts(both[merged]))
            source[order[merged[second] - len(old_places)]] = old_order[merged[second - 1]]
            return source
    (params, signs), (old_params, old_signs) = _signatures(ours), _signatures(theirs)
    kind = number_groups(*map(np.concatenate, zip(signs, old_signs, strict=True)))[0]
    kind, old_kind = kind[: len(params)], kind[len(params) :]
    match = find_pairs(old_kind, _repeats(old_kind), kind, _repeats(kind))
    source[params[match >= 0]] = old_params[match[match >= 0]]
    unused = np.bincount(source, minlength=old.n_params + 1)[:-1] == 0
    _require_apart(ours.take((source == old.n_params)[ours.params]), theirs.take(unused[theirs.params]))
    return source


def _trained_terms(new: Structure, old: Structure) -> list[Listed]:
    """Both structures' terms. Where all are in shared diagonals, one term stands for a stretch of entries."""
    both = [s.terms.explicit() for s in (new, old)]
    both = [terms.take(terms.params != CONSTANT) if terms.has_constants else terms for terms in both]
    a, b = (terms.as_runs() for terms in both)
    if a and b and all(runs.is_diagonal and not runs.step[PARAM].any() for runs in (a, b)):
        pieces = Runs.joined([a, b.shifted(0, 0, new.n_params)]).aligned()
        heads = Listed(pieces.start[ROW], pieces.start[COL], pieces.params, pieces.coefs * pieces.length)
        is_new = heads.params < new.n_params
        return [heads.take(is_new), heads.take(~is_new).shifted(0, 0, -new.n_params)]
    require_terms(new.n_terms + old.n_terms, "Matching these patterns", 120)
    return [terms.listed() for terms in both]


def _is_untied(terms: Listed) -> bool:
    return bool((terms.params[1:] > terms.params[:-1]).all() or np.bincount(terms.params).max() <= 1)


def _places(terms: Listed, n_cols: int) -> tuple[Array, Array]:
    """The terms' row-major places in ascending order, and their parameters."""
    places = terms.rows * n_cols + terms.cols
    if (places[1:] >= places[:-1]).all():
        return places, terms.params
    order = sort_order(places)
    return places[order], terms.params[order]


def _signatures(terms: Listed) -> tuple[Array, tuple[Array, ...]]:
    """The parameters that have entries, and for each its first entry and a 64-bit hash of the set of them."""
    terms = terms.take(number_groups(terms.params, terms.rows, terms.cols)[1])
    first = np.flatnonzero(group_starts(terms.params))
    hashes = scrambled(scrambled(terms.rows.astype(np.uint64)) + terms.cols.astype(np.uint64))
    sums = np.add.reduceat(hashes, first).view(np.int64)
    return terms.params[first], (terms.rows[first], terms.cols[first], sums >> 32, sums & 0xFFFFFFFF)


def scrambled(words: Array) -> Array:
    for _ in range(3):
        words = (words + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        words ^= words >> np.uint64(29)
    return words


def _repeats(kind: Array) -> Array:
    """How often each value has come before. Parallel edges are matched in their order."""
    order, counts = sort_order(kind), np.empty_like(kind)
    counts[order] = np.arange(len(kind)) - np.searchsorted(kind[order], kind[order])
    return counts


def _require_apart(grown: Listed, dropped: Listed) -> None:
    """A new parameter must not take over an entry from one that has gone."""
    grown, dropped = _without_degrees(grown), _without_degrees(dropped)
    clash = find_pairs(dropped.rows, dropped.cols, grown.rows, grown.cols)
    if (clash >= 0).any():
        k = int((clash >= 0).argmax())
        raise ValueError(
            f"The two patterns tie differently: the entry ({grown.rows[k]}, {grown.cols[k]}) belongs to old "
            f"parameter {dropped.params[clash[k]]} and to new parameter {grown.params[k]}, whose other entries "
            "differ. Tie both alike, or fit the new θ to the old matrix with pattern.params_from."
        )


def _without_degrees(terms: Listed) -> Listed:
    """In a Laplacian, edges that have nothing to do with each other meet on the diagonal."""
    total, size = np.bincount(terms.params, terms.coefs), np.bincount(terms.params, np.abs(terms.coefs))
    return terms.take((terms.rows != terms.cols) | (np.abs(total) > 1e-9 * size)[terms.params])
