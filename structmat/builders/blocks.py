"""Dense blocks, and patterns put together from other patterns."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._util.checks import Labels, as_int, as_reals, as_shape, require_constant
from .._util.memory import require_memory
from .._util.modes import outside_graphs
from ..pattern import Pattern, algebra
from ..pattern.matrices import entries_of
from ..pattern.state import Metadata, common_labels
from ..pattern.structure import Structure
from ..pattern.terms import CONSTANT, Listed, Runs
from ..pattern.terms.kronecker import Kronecker

_SHORT_ROW = 16


@outside_graphs
def dense(shape: int | tuple[int, int]) -> Pattern:
    """A full matrix. Nothing is stored for each entry.

    Args:
        shape: `(rows, cols)`, or one integer for a square.

    Returns:
        A pattern with one parameter per entry, row-major.

    Raises:
        ValueError: if a size is negative.

    Examples:
        >>> sm.dense((2, 3)).index_map().tolist()
        [[0, 1, 2], [3, 4, 5]]
    """
    height, width = shape = as_shape(shape)
    n_params = as_int(height * width, "The number of entries")
    if width < min(height, _SHORT_ROW):
        cols = np.arange(width)
        runs = Runs.of((0, cols, cols), (1, 0, width), height)
    else:
        require_memory(300 * height, f"A dense pattern of shape {shape}", "Use a smaller shape.")
        rows = np.arange(height)
        runs = Runs.of((rows, 0, rows * width), (0, 1, 1), width)
    return Pattern._of(Structure(shape, n_params, runs, True))


@outside_graphs
def kron(a: Any, b: Any) -> Pattern:
    """The Kronecker product of two patterns, or of a pattern and a fixed matrix in either order.

    With a fixed matrix, θ is the pattern's. A pattern of only constants counts as such a matrix.

    Two patterns give one parameter for each pair: number `i * b.n_params + j` joins a's parameter `i` and b's `j`.
    So `kron(p, dense(d))` has a d × d block where p has a number. Tied blocks are equal, not transposed. For two
    trained factors, pass `torch.outer(theta_a, theta_b).flatten()` as θ.

    Returns:
        A pattern whose numbers of rows and columns are the products of the factors'.

    Raises:
        TypeError: if neither factor is a pattern.
        ValueError: if both have parameters, and one has constants too.

    Examples:
        >>> sm.kron(torch.eye(2), sm.triangular(2))
        Pattern(shape=(4, 4), nnz=6, n_params=3)
        >>> sm.kron(sm.triangular(2), sm.dense(3))
        Pattern(shape=(6, 6), nnz=27, n_params=27)
    """
    if not (isinstance(a, Pattern) or isinstance(b, Pattern)):
        raise TypeError(
            f"kron needs at least one Pattern, but got a {type(a).__name__} and a {type(b).__name__}. For two "
            "fixed matrices, use torch.kron."
        )
    if isinstance(a, Pattern) and isinstance(b, Pattern):
        fixed = next((k for k, p in enumerate((a, b)) if p._structure.has_constants and not p.n_params), None)
    else:
        fixed = int(isinstance(a, Pattern))
    return Pattern._of(Kronecker(_factor(a), _factor(b), fixed).structure())


def _factor(factor: Any) -> Structure:
    if isinstance(factor, Pattern):
        return factor._structure
    require_constant(factor, "The fixed factor")
    shape, rows, cols, values = entries_of(factor, "The fixed factor")
    coefs = as_reals(values, "The fixed factor", len(rows), "per entry")
    return Structure(shape, 0, Listed(rows, cols, np.full(len(rows), CONSTANT), coefs), True)


@outside_graphs
def block(rows_of_blocks: Sequence[Sequence[Pattern | None]]) -> Pattern:
    """A block matrix, where `None` is an empty block.

    Labels are kept on an axis where every block row or column has them and no two are equal.

    Returns:
        A pattern whose θ is the blocks' θ, row by row.

    Raises:
        ValueError: if the blocks of a row or column differ in size, or all of them are `None`.
        TypeError: if a block is neither a pattern nor `None`.

    Examples:
        >>> sm.block([[sm.triangular(2), None], [sm.toeplitz((1, 2)), sm.symmetric(1)]]).shape
        (3, 3)
    """
    if not isinstance(rows_of_blocks, Sequence) or not all(isinstance(r, Sequence) for r in rows_of_blocks):
        raise TypeError(
            f"block needs a list of lists, but got {type(rows_of_blocks)}. Pass [[a, b], [c, d]]."
        )
    if len({len(row) for row in rows_of_blocks}) > 1:
        lengths = [len(row) for row in rows_of_blocks]
        raise ValueError(f"Block rows must be equally long, but have {lengths} blocks. Fill up with None.")
    placed = [(p, i, j) for i, row in enumerate(rows_of_blocks) for j, p in enumerate(row) if p is not None]
    return _assemble(placed, len(rows_of_blocks), len(rows_of_blocks[0]) if rows_of_blocks else 0)


@outside_graphs
def block_diag(*patterns: Pattern) -> Pattern:
    """The patterns along the diagonal of a larger matrix.

    Returns:
        A pattern whose θ is the blocks' θ, one after another.

    Raises:
        TypeError: if a block is no pattern.

    Examples:
        >>> sm.block_diag(sm.symmetric(2), sm.triangular(3))
        Pattern(shape=(5, 5), nnz=10, n_params=9)
    """
    return _assemble([(p, k, k) for k, p in enumerate(patterns)], len(patterns), len(patterns))


def _assemble(placed: list[tuple[Pattern, int, int]], n_rows: int, n_cols: int) -> Pattern:
    rows: list[list[Pattern]] = [[] for _ in range(n_rows)]
    cols: list[list[Pattern]] = [[] for _ in range(n_cols)]
    for pattern, i, j in placed:
        if not isinstance(pattern, Pattern):
            raise TypeError(f"Block ({i}, {j}) is a {type(pattern).__name__}. Pass a Pattern.")
        rows[i].append(pattern)
        cols[j].append(pattern)
    (tops, row_labels), (lefts, col_labels) = _axis(rows, 0), _axis(cols, 1)
    parts = [(pattern._structure, tops[i], lefts[j]) for pattern, i, j in placed]
    structure = algebra.assemble(as_shape((tops[-1], lefts[-1])), parts, disjoint=True)
    return Pattern._of(structure, Metadata(row_labels, col_labels))


def _axis(lines: list[list[Pattern]], axis: int) -> tuple[list[int], Labels | None]:
    """Where each block row or column starts, and the labels along the axis."""
    starts, names = [0], []
    for number, line in enumerate(lines):
        sizes = sorted({pattern.shape[axis] for pattern in line})
        if len(sizes) != 1:
            kind = ("row", "column")[axis]
            raise ValueError(
                f"Block {kind} {number} needs one number of {kind}s, but its blocks have {sizes or 'none'}. "
                "Give it blocks of one size; sm.Pattern(shape, [], []) is an empty one."
            )
        starts.append(starts[-1] + sizes[0])
        names.append(functools.reduce(common_labels, ((p.row_labels, p.col_labels)[axis] for p in line)))
    labels = tuple(itertools.chain.from_iterable(name or () for name in names))
    return starts, labels if labels and len(set(labels)) == starts[-1] else None
