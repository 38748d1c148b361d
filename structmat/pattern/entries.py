"""A structure's entries as parameters of their own, and the helper structures that compute their values."""

from __future__ import annotations

from .._util.cache import cached
from .structure import Structure
from .terms import PARAM, ROW, Storage


def splits_into_runs(s: Structure) -> bool:
    runs = None if s.terms.on_device else s.terms.explicit().as_runs()
    return runs is not None and runs.keeps_runs(s.distinct)


def has_single_terms(s: Structure) -> bool:
    return s.nnz == s.n_terms


def has_own_params(s: Structure) -> bool:
    """Whether each term has a parameter to itself, with coefficient 1."""
    return not s.has_constants and s.n_terms <= s.n_params and s.terms.has_own_params()


def is_free(s: Structure) -> bool:
    """Whether each entry is one term with its own parameter."""
    return cached(s, has_own_params) and has_single_terms(s)


def is_one_to_one(s: Structure) -> bool:
    """As `is_free`, with no parameter left over."""
    return s.n_terms == s.n_params and is_free(s)


def _numbered(s: Structure, axis: int) -> tuple[Storage, Storage]:
    return s.terms.numbered(s.shape, axis, s.distinct)


def free(s: Structure, axis: int = ROW) -> Structure:
    """One parameter per entry."""
    entries = cached(s, _numbered, axis)[0]
    result = Structure(s.shape, entries.n_terms, entries, True, has_constants=False)
    return s if s._equals(result) else result


def is_split(s: Structure) -> bool:
    """Whether `free` would change nothing."""
    return s.distinct and s.n_terms == s.n_params and free(s) is s


def to_free(s: Structure, axis: int) -> Structure:
    """Its product with `(θ, r)` is the θ with which `free(s, axis)` equals `diag(r) @ W`, or `W @ diag(r)`."""
    entries, terms = cached(s, _numbered, axis)
    return s.for_values((entries.n_terms, s.shape[axis]), terms, s.distinct)


def to_own(s: Structure, axis: int) -> Structure:
    """Where each term has its own parameter: its product with `(θ, r)` is θ times r at the term's row or column."""
    return s.for_values((s.n_params, s.shape[axis]), s.terms.with_axes(PARAM, axis, PARAM), True)
