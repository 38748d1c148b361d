"""Direct solves by FFT: a circulant is diagonal in that basis, and a Toeplitz triangle is substituted in blocks."""

from __future__ import annotations

from ...solver import Method, Options, Solver
from ...system import System
from .causal import CausalFilter
from .circulant import Circulant

# A narrow filter on fewer nodes than this has sparse factors that are as quick.
NARROW_FROM = 2000


def _is_one_filter(system: System) -> bool:
    return (
        system.fixed is None
        and not system.theta.is_meta
        and system.filter is not None
        and system.filter.is_exact
    )


def _applies(system: System, options: Options) -> bool:
    """A triangle gives no determinant's gradient or variances, so a single call that asks for factors gets others."""
    if (taps := system.taps) is None:
        return False
    if taps.is_circular:
        suits = taps.is_wide or (taps.n >= NARROW_FROM and taps.above + taps.below > 0)
    else:
        suits = taps.is_large_toeplitz and not (taps.above and taps.below)
        suits &= options.method != "direct" or options.reused
    return suits and _is_one_filter(system)


def _make(system: System, options: Options) -> Solver:
    if _is_one_filter(system) and (kernel := system.filter) is not None:
        taps = kernel.taps
        if taps.is_circular:
            return Circulant(system, kernel, checks_tails=not taps.is_wide and options.method != "fourier")
        if taps.is_toeplitz and not (taps.above and taps.below):
            return CausalFilter(system, kernel)
    raise ValueError(
        "method='fourier' needs a circulant, a periodic grid with share=True or a triangular Toeplitz pattern, with "
        "an even diagonal and no fixed nodes, but this is none. Use method='auto'."
    )


METHOD = Method("fourier", "direct", _applies, lambda system, options: 0, _make, stays_on_device=True)
