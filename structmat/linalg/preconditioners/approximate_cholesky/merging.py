"""Numba kernels that merge a graph's tightly joined nodes, and smooth within the groups. Weights are by rows."""

from __future__ import annotations

from ....simd.launch import Doubles, Indices, Table, kernel

# Nodes merge if their mass is at most this many times the weight that joins them. Smoothing then damps
# whatever varies between them in about that many sweeps.
_SLACK = 6.0


@kernel
def pair_up(
    begin: int,
    end: int,
    n: int,
    starts: Table,
    cols: Indices,
    weights: Doubles,
    leaks: Doubles,
    masses: Doubles,
    labels: Table,
    paired: Table,
) -> None:
    """Number the groups from 0, given `labels` of −2. A node that leaks as fast as it would merge gets −1.

    Each node takes its best free neighbour, or else joins a neighbour's pair, or else stays alone.
    """
    count = 0
    for i in range(n):
        if masses[i] <= _SLACK * leaks[i]:
            labels[i] = -1
    for i in range(n):
        if labels[i] != -2:
            continue
        free, taken, best, strongest = -1, -1, 1 / _SLACK, masses[i] / _SLACK
        for e in range(starts[i], starts[i + 1]):
            j = cols[e]
            if labels[j] == -2 and j != i:
                tightness = weights[e] / masses[i] + weights[e] / masses[j]
                if tightness > 1.01 * best:
                    free, best = j, tightness
            elif paired[j] and weights[e] > strongest:
                taken, strongest = j, weights[e]
        if free < 0 and taken >= 0:
            labels[i] = labels[taken]
            continue
        labels[i] = count
        count += 1
        if free >= 0:
            labels[free], paired[i], paired[free] = labels[i], 1, 1


@kernel
def contract(
    begin: int,
    end: int,
    n: int,
    members: Table,
    labels: Table,
    starts: Table,
    cols: Indices,
    weights: Doubles,
    seen: Table,
    new_starts: Table,
    new_cols: Indices,
    new_weights: Doubles,
    new_leaks: Doubles,
) -> None:
    """The graph between the groups, whose n `members` come sorted by label. `seen` arrives as −1.

    An edge to a node of no group is added to the leaks.
    """
    count = 0
    for m in range(n):
        i = members[m]
        own = labels[i]
        for e in range(starts[i], starts[i + 1]):
            other = labels[cols[e]]
            if other < 0:
                new_leaks[own] += weights[e]
            elif other != own and weights[e] > 0:
                if seen[other] < new_starts[own]:
                    seen[other], new_cols[count], new_weights[count] = count, other, 0.0
                    count += 1
                new_weights[seen[other]] += weights[e]
        new_starts[own + 1] = count


@kernel
def sweep_down(
    begin: int,
    end: int,
    n: int,
    starts: Table,
    cols: Indices,
    weights: Doubles,
    reciprocals: Doubles,
    groups: Indices,
    r: Doubles,
    z: Doubles,
    coarse: Doubles,
) -> None:
    """A Gauss-Seidel sweep from zero, whose residual is added up by groups in `coarse`. Columns ascend."""
    for i in range(n):
        total, stop = r[i], starts[i]
        while stop < starts[i + 1] and cols[stop] < i:
            total += weights[stop] * z[cols[stop]]
            stop += 1
        z[i] = total = total * reciprocals[i]
        while stop > starts[i] and cols[stop - 1] < i:
            stop -= 1
            coarse[groups[cols[stop]]] += weights[stop] * total


@kernel
def sweep_up(
    begin: int,
    end: int,
    n: int,
    starts: Table,
    cols: Indices,
    weights: Doubles,
    reciprocals: Doubles,
    groups: Indices,
    r: Doubles,
    z: Doubles,
    coarse: Doubles,
) -> None:
    """The mirror image: add the groups' correction, and sweep backwards."""
    for i in range(n):
        z[i] += coarse[groups[i]]
    for i in range(n - 1, -1, -1):
        total, e = r[i], starts[i]
        while e < starts[i + 1] and cols[e] >= 0:  # too short to vectorise, which the second test prevents
            total += weights[e] * z[cols[e]]
            e += 1
        z[i] = total * reciprocals[i]
