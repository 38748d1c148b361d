"""A structure's entries as parameters of their own, and the helper structures that compute their values."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._util.arrays import number_groups, offsets_of, sort_order
from .._util.cache import cached
from .resident import Resident
from .storage import PARAM, ROW, Listed, Runs, Store, are_ones, diagonal_union, ones, require_terms
from .structure import Structure


def splits_into_runs(s: Structure) -> bool:
    return (
        not isinstance(s.terms, Resident)
        and isinstance(s.store, Runs)
        and (s.distinct or s.store.is_diagonal)
    )


def has_single_terms(s: Structure) -> bool:
    return s.nnz == s.n_terms


def has_own_params(s: Structure) -> bool:
    """Whether each term has a parameter to itself, with coefficient 1."""
    if isinstance(s.terms, Resident):
        return s.n_terms <= s.n_params and len(s.terms.params.unique()) == s.n_terms
    store = s.store
    if s.has_constants or s.n_terms > s.n_params or not are_ones(store.coefs):
        return False
    if isinstance(store, Runs) and ((store.step[PARAM] == 1) | (store.length == 1)).all():
        order = sort_order(store.params)
        return bool((np.diff(store.params[order]) >= store.length[order][:-1]).all())
    return bool(np.bincount(store.listed().params).max(initial=0) <= 1)


def is_free(s: Structure) -> bool:
    """Whether each entry is one term with its own parameter."""
    return cached(s, has_own_params) and has_single_terms(s)


def _number(s: Structure, axis: int) -> tuple[Store | Resident, Any]:
    """The entries, numbered in an order that keeps runs, and each term's or run's first entry.

    Listed entries are sorted along `axis` first.
    """
    if isinstance(s.terms, Resident):
        entries, entry = (s.terms.transposed() if axis else s.terms).numbered(s.shape[1 - axis])
        return entries.transposed() if axis else entries, entry
    store = s.store
    if isinstance(store, Runs) and splits_into_runs(s):
        require_terms(s.nnz, "One value an entry", 4)
        if not s.distinct:
            return diagonal_union(store)
        first = offsets_of(store.length)[:-1]
        return Runs.of((*store.start[:PARAM], first), (*store.step[:PARAM], 1), store.length), first
    require_terms(s.n_terms, "One parameter an entry", 100)
    terms = store.listed()
    numbers, first = number_groups(*((terms.cols, terms.rows) if axis else (terms.rows, terms.cols)))
    return Listed(terms.rows[first], terms.cols[first], np.arange(len(first)), ones(len(first))), numbers


def free(s: Structure, axis: int = ROW) -> Structure:
    """One parameter an entry."""
    store = cached(s, _number, axis)[0]
    result = Structure(s.shape, store.n_terms, store, True)
    return s if s._equals(result) else result


def is_split(s: Structure) -> bool:
    """Whether `free` would change nothing."""
    return s.n_terms == s.n_params and s.distinct and free(s) is s


def to_free(s: Structure, axis: int) -> Structure:
    """Its product with `(θ, r)` is the θ with which `free(s, axis)` equals `diag(r) @ W`, or `W @ diag(r)`."""
    entries, first = cached(s, _number, axis)
    store = s.terms if isinstance(s.terms, Resident) else s.store
    scaler: Store | Resident
    if isinstance(store, Resident):
        scaler = Resident(first, (store.rows, store.cols)[axis], store.params)
    elif isinstance(store, Runs) and isinstance(entries, Runs):
        start, step = (first, store.start[axis], store.params), (1, store.step[axis], store.step[PARAM])
        scaler = Runs.of(start, step, store.length, store.coefs)
    else:
        terms = store.listed()
        scaler = Listed(first, (terms.rows, terms.cols)[axis], terms.params, terms.coefs)
    return Structure((entries.n_terms, s.shape[axis]), s.n_params, scaler, s.distinct)


def to_own(s: Structure, axis: int) -> Structure:
    """Where each term has its own parameter: its product with `(θ, r)` is θ times r at the term's row or column."""
    store = s.terms if isinstance(s.terms, Resident) else s.store
    if isinstance(store, Resident):
        store = Resident(store.params, (store.rows, store.cols)[axis], store.params)
    elif isinstance(store, Runs):
        store = store.with_axes(PARAM, axis, PARAM)
    else:
        store = Listed(store.params, (store.rows, store.cols)[axis], store.params, store.coefs)
    return Structure((s.n_params, s.shape[axis]), s.n_params, store, True)
