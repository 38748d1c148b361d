"""The direct solver for any pattern: SciPy's SuperLU factors the matrix, and our kernels substitute."""

from __future__ import annotations

import math

from ...._util.memory import memory_size
from ....kernels import resolve
from ....pattern.terms import require_terms
from ...solver import Factored, Method, Options
from ...system import System
from .. import direct
from ..dissection import rough_estimate
from ..fill import graph_fill, grid_of
from ..forms import form_of

_BYTES_PER_TERM = 200  # while the matrix is assembled


def _cost(system: System, options: Options) -> float:
    if grid_of(system):  # a grid's fill follows from its shape, and finding its band would take long
        return rough_estimate(system).cost(options)
    if _BYTES_PER_TERM * system.pattern._structure.n_terms > memory_size():
        return math.inf
    return _estimate(system).cost(options)


def _make(system: System, options: Options) -> Factored:
    resolve("numba", "cpu")
    from .factorization import SuperLU

    require_terms(system.pattern._structure.n_terms, "Factoring this matrix", _BYTES_PER_TERM)
    estimate = _estimate(system)
    if options.method != "auto":
        estimate = estimate._replace(workspace=0)
    elif estimate.entries > direct.MAX_FACTOR_ENTRIES:
        raise MemoryError(
            f"A factor with {estimate.entries:.1e} entries is too large. Use method='iterative'."
        )
    kept = 12 * estimate.entries + 100 * system.pattern.nnz
    return direct.in_pieces(SuperLU, system, options, estimate, kept, memory_size())


METHOD = Method("direct", "direct", lambda system, options: True, _cost, _make)


def _estimate(system: System) -> direct.Estimate:
    pattern = form_of(system).pattern
    entries = graph_fill(pattern)
    estimate = direct.Estimate(6e-8 * entries + 1e-9 * entries**2 / pattern.shape[0], entries, 52 * entries)
    return estimate.in_dtype_of(system)
