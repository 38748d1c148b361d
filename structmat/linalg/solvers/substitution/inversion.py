"""Numba kernels for the entries of an inverse that lie within its sparse factors' pattern."""

from __future__ import annotations

from ....simd.launch import Indices, Reals, Table, kernel


@kernel
def fill_in(
    begin: int,
    end: int,
    n: int,
    starts: Table,
    cols: Table,
    parent: Table,
    seen: Table,
    cursor: Table,
    rows: Table,
    writes: int,
) -> None:
    """The pattern of a symmetric matrix's factor: row i has the elimination tree's paths from its entries.

    Each entry of column j advances `cursor[j]`, and is first recorded there if the kernel `writes`.
    """
    for i in range(n):
        parent[i], seen[i] = -1, i
        for e in range(starts[i], starts[i + 1]):
            j = cols[e]
            while j < i and seen[j] != i:
                if parent[j] < 0:
                    parent[j] = i
                if writes:
                    rows[cursor[j]] = i
                cursor[j] += 1
                seen[j] = i
                j = parent[j]


@kernel
def spread_factor(
    begin: int,
    end: int,
    n: int,
    factor_starts: Table,
    factor_rows: Indices,
    factor_values: Reals,
    starts: Table,
    rows: Table,
    spread: Reals,
    values: Reals,
) -> None:
    """A factor's values on the larger pattern that `fill_in` gave. `spread` arrives as zeros."""
    for j in range(n):
        for e in range(factor_starts[j], factor_starts[j + 1]):
            spread[factor_rows[e]] = factor_values[e]
        for e in range(starts[j], starts[j + 1]):
            values[e], spread[rows[e]] = spread[rows[e]], 0.0


@kernel
def invert_selected(
    begin: int,
    end: int,
    n: int,
    reciprocals: Reals,
    starts: Table,
    rows: Table,
    column: Reals,
    row: Reals,
    below: Reals,
    above: Reals,
    diagonal: Reals,
    symmetric: bool,
) -> None:
    """Takahashi's recurrence for Z = (L D U)⁻¹, which overwrites L in `below` and Uᵀ in `above`.

    On column j's rows S, Z[S, j] = −Z[S, S] · L[S, j] and Z[j, S] = −U[j, S] · Z[S, S]. For `symmetric` factors
    the two arrays are one.
    """
    for j in range(n - 1, -1, -1):
        top, count = starts[j], starts[j + 1] - starts[j]
        for p in range(count):
            column[p], row[p] = below[top + p], above[top + p]
            below[top + p] = above[top + p] = 0.0
        result = reciprocals[j]
        for p in range(count):
            k, own = rows[top + p], column[p]
            e, total, rest = starts[k], own * diagonal[k], count - p - 1
            if symmetric and starts[k + 1] - e == rest:  # the same rows, as within a supernode
                for q in range(rest):
                    z = below[e + q]
                    total += z * column[p + 1 + q]
                    below[top + p + 1 + q] -= z * own
            else:
                for q in range(p + 1, count):
                    while rows[e] != rows[top + q]:
                        e += 1
                    total += above[e] * column[q]
                    below[top + q] -= below[e] * own
                    if not symmetric:
                        above[top + p] -= row[q] * below[e]
                        above[top + q] -= row[p] * above[e]
                    e += 1
            below[top + p] -= total
            if not symmetric:
                above[top + p] -= row[p] * diagonal[k]
            result -= below[top + p] * row[p]
        diagonal[j] = result
