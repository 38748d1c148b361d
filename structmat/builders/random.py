"""Random patterns.

A seed gives the same pattern in every release. So the only source of randomness is the raw PCG64 stream,
which NumPy keeps fixed, and the way in which it is consumed here must not change.
"""

from __future__ import annotations

from numbers import Real

import numpy as np

from .._util.arrays import Array, group_starts, offsets_of
from .._util.checks import as_flag, as_int, as_shape, require_square
from .._util.memory import require_memory
from .._util.modes import outside_graphs
from ..pattern import Pattern
from .masks import from_entries


@outside_graphs
def random(
    shape: int | tuple[int, int],
    *,
    density: float | None = None,
    fan_in: int | None = None,
    symmetric: bool = False,
    seed: int,
) -> Pattern:
    """Entries drawn uniformly without replacement. θ is row-major.

    Args:
        shape: `(rows, cols)`, or one integer for a square.
        density: the share of all entries, rounded to a whole count.
        fan_in: the number of entries in every row, in place of `density`.
        symmetric: draw `density` of the upper triangle and mirror it.
        seed: the same seed gives the same pattern on every machine and in every release.

    Returns:
        A pattern with one parameter per entry, or per mirrored pair.

    Raises:
        ValueError: unless exactly one of `density` and `fan_in` is given, within its range.

    Examples:
        >>> sm.random((100, 50), fan_in=3, seed=0).nnz
        300
    """
    n_rows, n_cols = shape = as_shape(shape)
    stream = np.random.PCG64(as_int(seed, "seed", minimum=0))
    if as_flag(symmetric, "symmetric"):
        require_square(shape, "symmetric=True")
    if (density is None) == (fan_in is None):
        raise ValueError(f"random needs one of density and fan_in, but got {density} and {fan_in}. Pass one.")
    if fan_in is not None or symmetric:
        require_memory(32 * n_rows, f"A random pattern of {n_rows:,} rows", "Use fewer rows.")
    if fan_in is not None:
        if symmetric:
            raise ValueError("fan_in cannot be combined with symmetric=True. Pass density=fan_in / n.")
        if as_int(fan_in, "fan_in", minimum=0) > n_cols:
            raise ValueError(f"fan_in must be at most the {n_cols} columns, but is {fan_in}. Lower it.")
        cols = _sample(stream, n_rows, int(fan_in), n_cols).ravel()
        return from_entries(shape, np.repeat(np.arange(n_rows), fan_in), cols, False)
    if isinstance(density, bool) or not isinstance(density, Real) or not 0 <= float(density) <= 1:
        raise ValueError(f"density must be a number from 0 to 1, but is {density!r}. Pass 0.01 for 1%.")
    total = as_int(n_rows * (n_rows + 1) // 2 if symmetric else n_rows * n_cols, "rows × columns")
    places = _sample(stream, 1, round(float(density) * total), total)[0]
    if not symmetric:
        return from_entries(shape, places // max(n_cols, 1), places % max(n_cols, 1), False)
    starts = offsets_of(np.arange(n_rows, 0, -1))
    rows = np.searchsorted(starts, places, side="right") - 1
    return from_entries(shape, rows, rows + places - starts[rows], True)


def _sample(stream: np.random.PCG64, sets: int, count: int, total: int) -> Array:
    """`sets` sorted rows, each of `count` distinct numbers below `total`."""
    require_memory(64 * sets * count, f"A pattern of {sets * count:,} entries", "Draw fewer entries.")
    if 2 * count > total:
        chosen = np.ones((sets, total), dtype=bool)
        np.put_along_axis(chosen, _sample(stream, sets, total - count, total), False, axis=1)
        return np.nonzero(chosen)[1].reshape(sets, count)
    values = np.empty((sets, count), dtype=np.int64)
    redraw = np.ones((sets, count), dtype=bool)
    while redraw.any():
        values[redraw] = stream.random_raw(int(redraw.sum())) % np.uint64(total)
        values.sort(axis=1)
        redraw = ~group_starts(values.ravel()).reshape(sets, count)
        redraw[:, 0] = False
    return values
