"""Which rank owns each node, and the check that all ranks mean the same pattern and partition."""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._util.arrays import Array, offsets_of
from .._util.checks import as_integers, check_range, require_square
from ..pattern import Pattern
from ..pattern.structure import Structure
from ..pattern.terms import ROW
from .ranks import Ranks
from .spans import Spans

_SAME_PATTERN = "Build the same pattern on every rank: seed what is random, and list nodes in one order."
_SAME_OWNERS = "Pass the same owners on every rank: compute them on one, and broadcast them."


class Partition:
    """`nodes` are this rank's. `name` is the same on all ranks, and tells this sharding from others."""

    def __init__(self, pattern: Any, owners: Any, ranks: Ranks) -> None:
        with ranks.checking():
            if not isinstance(pattern, Pattern):
                raise TypeError(
                    f"shard needs a Pattern, but got a {type(pattern).__name__}. Use a builder, or W.pattern."
                )
            require_square(pattern.shape, "shard")
            n = pattern.shape[0]
            self._owners = None if owners is None else _as_owners(owners, n, ranks.size)
        content = _agree_on_pattern(pattern, ranks)
        with ranks.checking():
            if self._owners is None:
                first, given = _first_row(pattern._structure, ranks.rank / ranks.size), "no owners"
            else:
                given = f"the owners {_digest([self._owners])}"
        ranks.agree(f"has a partition with {given}", advice=_SAME_OWNERS)
        if self._owners is None:
            self._bounds = np.maximum.accumulate([*ranks.collect(first), n])
            self.nodes = Spans(self._bounds[[ranks.rank]], self._bounds[[ranks.rank + 1]])
        else:
            self.nodes = Spans.where(self._owners == ranks.rank)
        self.name = _digest([(content + given).encode()])[:6]

    def owners_of(self, nodes: Array) -> Array:
        if self._owners is None:
            return np.searchsorted(self._bounds, nodes, side="right") - 1
        return self._owners[nodes]


def _as_owners(owners: Any, n: int, size: int) -> Array:
    array = as_integers(owners, "owners")
    if len(array) != n:
        raise ValueError(
            f"owners has {len(array)} values but the pattern has {n} nodes. Pass one rank per node."
        )
    check_range(array, "owners", size, hint=f"start more than {size} ranks")
    return array


def _digest(buffers: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for buffer in buffers:
        digest.update(buffer if isinstance(buffer, bytes) else np.ascontiguousarray(buffer).data)
    return digest.hexdigest()[:16]


def _agree_on_pattern(pattern: Pattern, ranks: Ranks) -> str:
    """A hash of the pattern. The fingerprint walks every term, so it is taken only if the storage differs."""
    if ranks.size == 1:
        return ""
    with ranks.checking():
        sizes = f"has a pattern of shape {pattern.shape} with {pattern.n_params} parameters"
        if pattern.row_labels is not None:
            # Only these types are sure to print alike in two processes.
            labels = [label if type(label) in (str, int) else None for label in pattern.row_labels]
            sizes += f" and the labels {_digest([repr(labels).encode()])}"
        content = _digest(vars(pattern._structure.terms.explicit()).values())
    ranks.agree(sizes, advice=_SAME_PATTERN)
    if len(set(ranks.collect(content))) > 1:
        with ranks.checking():
            content = pattern.fingerprint[:16]
        ranks.agree(f"has the pattern with the fingerprint {content}", advice=_SAME_PATTERN)
    return content


def _first_row(structure: Structure, share: float) -> int:
    """The row before which the entries come nearest to that share of them all."""
    if not share:
        return 0
    n, before = structure.shape[0], _entries_before(structure)
    if not before(n):
        return round(share * n)
    wanted = share * before(n)
    row = bisect.bisect_left(range(n + 1), wanted, key=before)
    return row - 1 if wanted - before(row - 1) < before(row) - wanted else row


def _entries_before(structure: Structure) -> Callable[[int], int]:
    """Of runs that cross one another, such as a triangle's Laplacian, the terms are counted instead."""
    terms, runs = structure.terms, structure.terms.as_runs()
    if not structure.distinct and (runs is None or runs.is_diagonal):
        terms = terms.numbered(structure.shape, ROW, False)[0]
    if (runs := terms.as_runs()) is not None:
        return lambda row: runs.clipped(ROW, 0, row).n_terms
    return offsets_of(terms.row_counts(structure.shape[0])).item
