"""Finite-element assembly."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.checks import as_array, as_int, as_integers, as_shape, require_constant
from .._util.modes import outside_graphs
from ..pattern import Pattern
from ..pattern.structure import Structure
from ..pattern.terms import Listed, require_terms

# A cell's matrix is made symmetric if it misses that by no more than this share of its diagonal.
_ROUNDING = 8 * np.finfo(np.float64).eps


@outside_graphs
def elements(cells: Any, local: Any = None, *, dofs: int = 1, n_nodes: int | None = None) -> Pattern:
    """The sum of one small matrix per cell of a mesh. Unknown `d` of node `i` is row `i * dofs + d`.

    With `local`, θ has one value per cell, and W = Σ θₑ Kₑ. Without it, θ is the cells' own matrices,
    `(E, k·dofs, k·dofs)` flattened, as for a mesh that moves. A cell's matrix goes node by node, in the cell's order.

    Args:
        cells: `(E, k)` node numbers. A collapsed cell may have a node twice, and its rows then add up.
        local: real constants, `(k·dofs, k·dofs)` for all cells or `(E, k·dofs, k·dofs)`. Its size gives `dofs`.
            Where it is symmetric to float64's rounding, it is made exactly so.
        dofs: the unknowns per node.
        n_nodes: the number of nodes; by default the highest number plus one.

    Returns:
        A square pattern with `n_nodes * dofs` rows.

    Raises:
        ValueError: naming the cell, if it has a node out of range or a matrix that is not finite; or if
            `local` has the wrong shape or needs a gradient.
        TypeError: if `cells` does not hold integers, or `local` real numbers.

    Examples:
        >>> springs = sm.elements([[0, 1], [1, 2]], [[1, -1], [-1, 1]])
        >>> sm.Operator(springs, torch.tensor([2.0, 3.0])).to_dense()
        tensor([[ 2., -2.,  0.],
                [-2.,  5., -3.],
                [ 0., -3.,  3.]])
    """
    cells, dofs = _as_cells(cells), as_int(dofs, "dofs", minimum=1)
    n_nodes = as_int(cells.max(initial=-1) + 1 if n_nodes is None else n_nodes, "n_nodes", minimum=0)
    if (is_outside := ((cells < 0) | (cells >= n_nodes)).any(1)).any():
        number = int(is_outside.argmax())
        raise ValueError(
            f"A cell's nodes must lie in [0, {n_nodes}), but cell {number} is {cells[number].tolist()}. Number "
            "the nodes from 0, and correct the cell or n_nodes."
        )
    count, k = cells.shape
    if local is not None:
        local = _as_local(local, count, k, dofs)
        dofs = local.shape[-1] // k
    shape, size = as_shape(n_nodes * dofs), k * dofs
    require_terms(count * size**2, "These cells", 32)
    unknowns = (cells[..., None] * dofs + np.arange(dofs)).reshape(count, size)
    rows, cols = unknowns.repeat(size), np.tile(unknowns, size).ravel()
    if local is None:
        return Pattern._of(Structure(shape, len(rows), Listed.untied(rows, cols)))
    coefs = np.broadcast_to(local, (count, size, size)).flatten()
    return Pattern._of(Structure(shape, count, Listed(rows, cols, np.arange(count).repeat(size**2), coefs)))


def _as_cells(cells: Any) -> Array:
    if isinstance(cells, list | tuple) and all(isinstance(c, Sized) and getattr(c, "ndim", 1) for c in cells):
        for number, cell in enumerate(cells):
            if len(cell) != len(cells[0]):
                raise ValueError(
                    f"All cells must have equally many nodes, but cell 0 has {len(cells[0])} and cell {number} "
                    f"has {len(cell)}. Build one pattern per kind of cell, with one n_nodes, and add them."
                )
    array = as_array(cells, "cells")
    if array.ndim == 2 and array.dtype.kind == "f" and (is_bad := (array != array.round()).any(1)).any():
        number = int(is_bad.argmax())
        raise TypeError(
            f"cells must hold integers, but cell {number} is {array[number].tolist()}. Pass node numbers, not "
            "coordinates."
        )
    array = as_integers(array, "cells", ndim=2)
    if not array.shape[1]:
        raise ValueError(f"A cell needs at least one node, but cells has shape {array.shape}. Pass (E, k).")
    return array


def _as_local(local: Any, count: int, k: int, dofs: int) -> Array:
    require_constant(local, "local")
    array = as_array(local, "local")
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"local must hold real numbers, but holds {array.dtype}. Leave it out, and pass the cells' matrices "
            "as theta."
        )
    size = array.shape[-1] if array.ndim and dofs == 1 else k * dofs
    if not size or size % k or array.shape not in ((size, size), (count, size, size)):
        side = f"{k}·dofs" if dofs == 1 else size
        raise ValueError(
            f"For {count} cells of {k} nodes, local must have shape ({side}, {side}) or ({count}, {side}, {side}), "
            f"but has {array.shape}. Give it one row and one column per unknown of a cell."
        )
    array = array.astype(np.float64)
    if not (is_finite := np.isfinite(array)).all():
        which = f"the matrix of cell {is_finite.all((1, 2)).argmin()}" if array.ndim == 3 else "it"
        raise ValueError(
            f"local must be finite, but {which} holds {array[~is_finite][0]}. Look for a cell without area or volume."
        )
    # An entry of W that should cancel would else differ from its mirror image, and each solve would be refined.
    roots = np.sqrt(np.abs(array.diagonal(0, -2, -1)))
    is_near = np.abs(array - array.mT) <= _ROUNDING * roots[..., None] * roots[..., None, :]
    return np.where(is_near.all((-2, -1), keepdims=True), array / 2 + array.mT / 2, array)
