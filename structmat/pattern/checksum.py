"""A fingerprint that takes time by the run, not by the term. docs/format.md defines it.

It sums coef · αʳᵒʷ βᶜᵒˡ γᵖᵃʳᵃᵐ modulo a few primes. A sum needs no order, and along a run it is a geometric series.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._util.arrays import Array, number_groups, sort_order
from .._util.cache import cached
from .._util.modes import outside_graphs
from .structure import Structure
from .terms import COL, PARAM, ROW, Explicit, Runs

#: A prime, α, β and γ. Each prime is twice a prime plus one, so no base has a short period.
LANES = (
    (4294967087, 2654435761, 2246822519, 3266489917),
    (4294965887, 668265263, 374761393, 3144134277),
    (4294963787, 1013904242, 2773480762, 1359893119),
)
_DIGIT = 12  # bits of an exponent that one table covers
_CHUNK = 1 << 16


@outside_graphs
def have_equal_terms(a: Structure, b: Structure) -> bool:
    """For structures of equal sizes. Only a term with coefficient 0, which no sum shows, calls for a walk."""
    if a._equals(b):
        return True
    if all(s.terms.is_described or s.terms.as_runs() for s in (a, b)) and max(a.n_terms, b.n_terms) > _CHUNK:
        if cached(a, checksum) != cached(b, checksum):
            return False
        if all(_has_no_zeros(s) for s in (a, b)):
            return True
    return a.fingerprint == b.fingerprint


def _has_no_zeros(s: Structure) -> bool:
    """Nor any terms that could add up to 0."""
    coefs = (piece.coefs for factor in s.factors() for piece in factor.terms.pieces())
    return all((values if s.distinct else values > 0).all() for values in coefs)


def checksum(s: Structure) -> bytes:
    """32 bytes that are the same for equal patterns, however they are stored. Checkpoints hold them."""
    parts = s.factors()
    if len(parts) > 1 and not _multiply_exactly(parts):
        parts = [s]
    totals, lanes = [gamma for *_, gamma in LANES], list(LANES)
    for part in reversed(parts):
        sums = [0] * len(lanes)
        for terms in _merged(part):
            for start in range(0, len(terms.coefs), _CHUNK):
                chunk = terms.take(slice(start, start + _CHUNK))
                sums = [a + b for a, b in zip(sums, _sums(chunk, lanes), strict=True)]
        for k, (prime, alpha, beta, gamma) in enumerate(lanes):
            totals[k] = totals[k] * sums[k] * pow(gamma, -1, prime) % prime
            height, width = part.shape
            lanes[k] = (
                prime,
                pow(alpha, height, prime),
                pow(beta, width, prime),
                pow(gamma, part.n_params, prime),
            )
    return hashlib.sha256(np.array([*s.shape, s.n_params, *totals], dtype="<i8").tobytes()).digest()


def _multiply_exactly(factors: list[Structure]) -> bool:
    """Whether the merged terms of a product are the products of its factors' merged terms, with no rounding."""
    rough = [s for s in factors if not (s.distinct and s.terms.has_only_signs())]
    if len(rough) != 1 or rough[0].distinct:
        return len(rough) <= 1
    # A negative factor reverses the order in which repeated terms are added, and so may change the rounding.
    return all(s.magnitudes() is s for s in factors if s is not rough[0])


def _merged(s: Structure) -> Iterator[Explicit]:
    """Equal patterns are equal after their repeated terms are added in floating point, which may round."""
    if s.distinct or all(_add_exactly(piece.coefs) for piece in s.terms.pieces()):
        yield from s.terms.pieces()
        return
    if runs := s.terms.explicit().as_runs():
        diagonal = (runs.step == np.array([[1], [1], [0]])).all(0)
        others = runs.take(~diagonal)
        # A parameter lies in the range of another run if more of them begin than end before it.
        begun = np.searchsorted(np.sort(others.params), runs.params, side="right")
        apart = diagonal & (begun == np.searchsorted(np.sort(others.last[PARAM]), runs.params))
        yield _merged_diagonals(runs.take(apart))
        s = Structure(s.shape, s.n_params, runs.take(~apart))
    yield from s.merged_blocks()


def _add_exactly(coefs: Array) -> bool:
    scaled = np.minimum(np.abs(coefs), 2.0**10) * 2**10
    return bool(((scaled < 2**20) & (scaled == scaled.round())).all())


def _merged_diagonals(runs: Runs) -> Runs:
    """Runs down diagonals, each on one parameter, cut at one another's ends and added where they overlap."""
    runs = runs.take(sort_order(runs.coefs))
    pieces = runs.aligned(runs.params)
    group, first = number_groups(pieces.params, pieces.start[COL], pieces.start[ROW])
    return replace(pieces.take(first), coefs=np.bincount(group, pieces.coefs))


def _sums(part: Explicit, lanes: list[tuple[int, int, int, int]]) -> Iterator[int]:
    """For each lane, Σ coef · αʳᵒʷ βᶜᵒˡ γᵖᵃʳᵃᵐ⁺¹."""
    rows, cols, params = part.first
    if runs := part.as_runs():
        kind, first = number_groups(*runs.step, runs.length)
    for prime, *bases in lanes:
        values = _monomials(bases, (rows, cols, params + 1), prime)
        if runs:
            ratios = _monomials(bases, tuple(runs.step[:, first]), prime)
            values = values * _series(ratios, runs.length[first], prime)[kind] % prime
        if (part.coefs != 1).any():
            values = values * _residues(part.coefs, prime) % prime
        yield int(values.sum())


def _monomials(bases: list[int], exponents: tuple[Array, ...], prime: int) -> Array:
    a, b, c = (_powers(base, exponent, prime) for base, exponent in zip(bases, exponents, strict=True))
    return _times(_times(a, b, prime), c, prime)


def _times(a: Array, b: Array, prime: int) -> Array:
    """NumPy divides by one number several times faster than it takes the remainder."""
    product = a * b
    product -= product // prime * prime
    return product


def _powers(base: int, exponents: Array, prime: int) -> Array:
    result = None
    for shift in range(0, max(int(exponents.max()).bit_length(), 1), _DIGIT):
        factor = _digit_powers(base, shift, prime).take((exponents >> shift) & ((1 << _DIGIT) - 1))
        result = factor if result is None else _times(result, factor, prime)
    assert result is not None
    return result


@functools.lru_cache(64)
def _digit_powers(base: int, shift: int, prime: int) -> Array:
    table = np.ones(1, np.uint64)
    for bit in range(shift, shift + _DIGIT):
        table = np.append(table, table * pow(base, 1 << bit, prime) % prime)
    return table


def _series(ratios: Array, lengths: Array, prime: int) -> Array:
    """1 + r + … + rⁿ⁻¹, by doubling, so that a ratio of 1 is no special case."""
    total, power = np.zeros_like(ratios), np.ones_like(ratios)
    for bit in reversed(range(int(lengths.max()).bit_length())):
        total, power = total * (power + 1) % prime, power * power % prime
        odd = (lengths >> bit) & 1 == 1
        total, power = (
            np.where(odd, (total + power) % prime, total),
            np.where(odd, power * ratios % prime, power),
        )
    return total


def _residues(coefs: Array, prime: int) -> Array:
    """A float is an integer times a power of two, and so has an exact value modulo an odd prime."""
    fractions, exponents = np.frexp(np.nan_to_num(coefs))
    whole = ((fractions * 2**53).astype(np.int64) % prime).astype(np.uint64)
    return whole * _powers(2, exponents + 1074, prime) % prime * pow(2, -1074 - 53, prime) % prime
