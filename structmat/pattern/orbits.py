"""Tying parameters so that R W = W C for each generator. The terms are walked in blocks.

A generator gives one equation per entry, between that entry and its image. Where both have a single term, that ties
two parameters, and for most patterns nothing else is needed. Entries with several terms, such as a Laplacian's
diagonal, do not say which term goes to which, and are left to `_with_sums_tied`. No step loses an equivariant matrix,
and an equation that is left over is an error, so the result is exact.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from .._util.arrays import Array, find_pairs, group_starts, number_groups, sort_order
from .generators import Generator
from .structure import Structure
from .terms import CONSTANT, Listed, are_ones, require_terms
from .terms.renumbered import renumbered
from .transfer import prune, scrambled
from .union_find import ZERO, SignedUnionFind


def tie_orbits(s: Structure, generators: Sequence[Generator]) -> tuple[Structure, Array]:
    """The tied structure, and each parameter's orbit. One that must be 0 is removed, with -1."""
    sets = SignedUnionFind(s.n_params)
    if not _tie_single_terms(s, generators, sets):
        sets = _with_sums_tied(s, generators, sets)
    roots, signs = sets.roots()
    orbits, gone = np.append(np.cumsum(sets.are_roots()) - 1, -1)[roots], roots == ZERO
    if not gone.any():
        return renumbered(s, orbits, signs, sets.count()), orbits
    return renumbered(prune(s, gone)[0], orbits[~gone], signs[~gone], sets.count()), orbits


def _tie_single_terms(s: Structure, generators: Sequence[Generator], sets: SignedUnionFind) -> bool:
    """Tie each entry that has one term to its image, if that has one too. It returns whether all equations are met."""
    is_settled, zeros = True, []
    for number, ours, theirs in _beside_images(s, generators):
        if not s.distinct or not all(map(np.array_equal, ours.first[:2], theirs.first[:2])):
            starts = [group_starts(terms.rows, terms.cols) for terms in (ours, theirs)]
            _require_same_entries(number, generators[number], ours.take(starts[0]), theirs.take(starts[1]))
            first = [np.flatnonzero(start) for start in starts]
            alone = (np.diff(first[0], append=ours.n_terms) == 1) & (
                np.diff(first[1], append=theirs.n_terms) == 1
            )
            ours, theirs = ours.take(first[0][alone]), theirs.take(first[1][alone])
            is_settled &= bool(alone.all())
        if not s.has_constants and are_ones(ours.coefs) and are_ones(theirs.coefs):
            sets.join(ours.params, theirs.params, False)
            continue
        links = (
            (ours.params != CONSTANT)
            & (theirs.params != CONSTANT)
            & (np.abs(ours.coefs) == np.abs(theirs.coefs))
        )
        if not (links & (ours.coefs != 0)).all():
            is_settled &= bool(
                (links | ((ours.params == theirs.params) & (ours.coefs == theirs.coefs))).all()
            )
            zeros += [np.stack([ours.params, theirs.params])[:, links & (ours.coefs == 0)]]
            ours, theirs = (terms.take(links & (terms.coefs != 0)) for terms in (ours, theirs))
        sets.join(ours.params, theirs.params, ours.coefs != theirs.coefs)
    # The equation 0 = 0 says nothing, so it ties only parameters that have no effect on the matrix.
    if any(pairs.size for pairs in zeros):
        pairs, has_effect = np.concatenate(zeros, 1), np.zeros(s.n_params + 1, bool)
        for terms in s.merged_blocks():
            has_effect[terms.params[terms.coefs != 0]] = True
        a, b = pairs[:, ~has_effect[pairs].any(0)]
        sets.join(a, b, False)
    return is_settled


def _with_sums_tied(s: Structure, generators: Sequence[Generator], sets: SignedUnionFind) -> SignedUnionFind:
    count, unmet = sets.count(), _tie_forced(s, generators, sets, counts_zeros=True)
    if unmet is None and sets.count() == count:
        return sets
    for candidate in _tyings_by_mean(s, generators):
        count = candidate.count()
        if _tie_forced(s, generators, candidate) is None and candidate.count() == count:
            return candidate
    if unmet is None:
        return sets
    number, row, col = unmet
    raise ValueError(
        f"No tying gives exactly the equivariant matrices. {_describe(number, generators[number], row, col)}, and "
        "the two have different coefficients, constants or sums of parameters. Tie the orbits before scale() or "
        "freeze(), tie each part of a sum by itself, or call untie() first."
    )


def _tie_forced(
    s: Structure, generators: Sequence[Generator], sets: SignedUnionFind, counts_zeros: bool = False
) -> tuple[int, int, int] | None:
    """Meet the equations that are θ[a] = ±θ[b] or θ[a] = 0 by now. It returns another's generator and entry, if any.

    With `counts_zeros`, terms with the coefficient 0, such as a Laplacian's self-loops, must be tied alike too.
    """
    unmet, (roots, signs) = None, sets.roots()
    for number, ours, theirs in _beside_images(s, generators):
        terms = Listed.joined([_tied(ours, roots, signs), _tied(theirs, roots, signs).times(-1.0)])
        terms = terms if counts_zeros else terms.take(terms.coefs != 0)
        terms = terms.take(sort_order(*terms.first))
        cancels = ~group_starts(*terms.first) & (terms.coefs == -np.roll(terms.coefs, 1))
        terms = terms.take(~(cancels | np.roll(cancels, -1)))
        first = np.flatnonzero(group_starts(terms.rows, terms.cols))
        sizes = np.diff(first, append=terms.n_terms)
        a, b = terms.take(first), terms.take(first + sizes - 1)
        met = (sizes <= 2) & (a.params != CONSTANT) & (a.coefs != 0) & (np.abs(a.coefs) == np.abs(b.coefs))
        sets.join(a.params[met], np.where(sizes == 1, ZERO, b.params)[met], (a.coefs == b.coefs)[met])
        if unmet is None and not met.all():
            unmet = number, a.rows[met.argmin()], a.cols[met.argmin()]
    return unmet


def _tyings_by_mean(s: Structure, generators: Sequence[Generator]) -> Iterator[SignedUnionFind]:
    """Tie the parameters whose matrices' means over the group are multiples of one another, or 0.

    An equivariant matrix is its own mean, so it lies in the span of these means. A tying that is itself equivariant
    then has exactly that span. It is so wherever each generator permutes the parameters, up to sign.
    """
    means, largest = _orbit_sums(s, generators), np.zeros(s.n_params)
    np.maximum.at(largest, means.params, np.abs(means.coefs))
    shares = np.abs(means.coefs) / largest[means.params]
    hashes = scrambled(scrambled(shares.view(np.uint64)) + means.rows.view(np.uint64))
    signatures = np.zeros(s.n_params, np.int64)  # a mean's negative has the negative signature
    np.add.at(signatures, means.params, hashes.view(np.int64) * np.sign(means.coefs).astype(np.int64))
    kind, first = number_groups(np.abs(signatures))
    flips = signatures != signatures[first[kind]]
    # Signs are left as they are, if no orbit then cancels and the result is equivariant.
    cancels = np.bincount(kind, np.sign(signatures) * largest)[kind[flips]] == 0
    for flipped in [False, flips] if flips.any() and not cancels.any() else [flips]:
        sets = SignedUnionFind(s.n_params)
        sets.join(np.arange(s.n_params), np.where(largest > 0, first[kind], ZERO), flipped)
        yield sets


def _orbit_sums(s: Structure, generators: Sequence[Generator]) -> Listed:
    """Each parameter's signed sum of coefficients over each orbit of entries, which is the row. None is 0."""
    require_terms(s.n_terms, "Tying the orbits of entries with several parameters", 200)
    terms = Listed.joined(list(s.merged_blocks()))
    starts = group_starts(terms.rows, terms.cols)
    entries = Listed.untied(terms.rows[starts], terms.cols[starts])
    sets = SignedUnionFind(entries.n_terms)
    _tie_single_terms(Structure(s.shape, entries.n_terms, entries, True), generators, sets)
    orbits, signs = (values[starts.cumsum() - 1] for values in sets.roots())
    # The two signs are added apart, so that a parameter's negative gets the same rounding.
    halves = Listed(orbits, np.sign(signs * terms.coefs).astype(np.int64), terms.params, np.abs(terms.coefs))
    halves = halves.take((orbits != ZERO) & (terms.params != CONSTANT)).merged()
    sums = Listed(halves.rows, halves.rows, halves.params, halves.cols * halves.coefs).merged()
    return sums.take(sums.coefs != 0)


def _tied(terms: Listed, roots: Array, signs: Array) -> Listed:
    """The merged terms on the parameters that stand for their sets, without the set that is 0."""
    trained = terms.take(terms.params != CONSTANT)
    trained = trained.times(signs[trained.params]).with_params(roots[trained.params])
    return Listed.joined(
        [trained.take(trained.params != ZERO), terms.take(terms.params == CONSTANT)]
    ).merged()


def _beside_images(s: Structure, generators: Sequence[Generator]) -> Iterator[tuple[int, Listed, Listed]]:
    """A generator's number, a block of merged terms, and the terms that it maps these rows onto, moved back."""
    read, inverses = s.terms.row_reader(), [generator.inverse() for generator in generators]
    for ours in s.merged_blocks():
        rows = ours.rows[group_starts(ours.rows)]
        for number, (generator, inverse) in enumerate(zip(generators, inverses, strict=True)):
            yield number, ours, inverse.applied(read(np.sort(generator.rows.images[rows]))).merged()


def _require_same_entries(number: int, generator: Generator, ours: Listed, theirs: Listed) -> None:
    if all(map(np.array_equal, ours.first[:2], theirs.first[:2])):
        return
    for terms, others, stray in ((ours, theirs, "second"), (theirs, ours, "first")):
        if (lost := np.flatnonzero(find_pairs(*others.first[:2], *terms.first[:2]) < 0)).size:
            raise ValueError(
                f"{_describe(number, generator, terms.rows[lost[0]], terms.cols[lost[0]])}, but the {stray} is not "
                "in the pattern. Pass only symmetries of the pattern."
            )


def _describe(number: int, generator: Generator, row: int, col: int) -> str:
    image = f"({generator.rows.images[row]}, {generator.cols.images[col]})"
    return f"Generator {number} maps the entry ({row}, {col}) to {image}"
