"""A large Toeplitz matrix, in O(n) memory. Both rows iterate, so the result is vouched for as any iteration's is.

The first takes a circulant as the preconditioner. That suits a filter whose taps decay, and most others not. Then
Levinson's recursion, in O(n²) time on the host, finds two columns of the inverse, and so nearly all of it.
"""

from __future__ import annotations

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import LinAlgError

from ..._util.arrays import Array
from ..filters import Filter
from ..singular import ADVICE
from ..solver import FamilyFailed, Method, Options, OutOfTime, Preconditioner, Solver, Unsolved
from ..system import System
from .krylov import cg
from .krylov.gmres import gmres
from .krylov.iterative import Iterative, expects_iterations

# Up to this many rows, dense factors are worth a try after all else has failed.
_DENSE_ROWS = 4096
_FAILED = "This Toeplitz matrix is singular, or too ill-conditioned for Levinson's recursion"


class _Limited(Iterative):
    """It gets no second try when it runs out of time."""

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        try:
            return super().solve(b, transpose, guess, strict)
        except OutOfTime as error:
            if self.info.method != "levinson":
                raise self.failure(str(error)) from None
            raise self.failure(f"{_FAILED}: iterations with its inverse did not converge. {ADVICE}") from None


def _is_large(system: System, options: Options) -> bool:
    is_free = options.method != "iterative" and not expects_iterations(options)
    return is_free and system.taps is not None and system.taps.is_large_toeplitz


def _is_plain(system: System) -> bool:
    kernel = system.filter
    return kernel is not None and kernel.taps.is_toeplitz and system.fixed is None and kernel.is_exact


def _recursion_seconds(system: System, options: Options) -> float:
    return 3e-9 * system.n**2


def _by_circulant(system: System, options: Options) -> Solver:
    limited = options._replace(preconditioner="circulant", seconds=_recursion_seconds(system, options) / 2)
    name, krylov = ("cg", cg.conjugate_gradients) if cg.applies(system, options) else ("gmres", gmres)
    return _Limited(system, _lenient(limited), name, krylov, FamilyFailed if _is_plain(system) else Unsolved)


def _by_recursion(system: System, options: Options) -> Solver:
    if not _is_plain(system) or (kernel := system.filter) is None:
        raise ValueError(
            "method='levinson' needs a Toeplitz pattern with an even diagonal and no fixed nodes, but this is none. "
            "Use method='auto'."
        )
    failure = Unsolved if system.n <= _DENSE_ROWS else LinAlgError
    try:
        inverse = _inverse(kernel)
    except np.linalg.LinAlgError:
        raise failure(f"{_FAILED}, which broke down. {ADVICE}") from None
    limited = options._replace(preconditioner=lambda _: inverse, seconds=0)
    return _Limited(system, _lenient(limited), "levinson", gmres, failure)


def _lenient(options: Options) -> Options:
    return options._replace(lenient=options.lenient or options.rtol is None)


def _end_columns(column: Array, row: Array) -> Array:
    """The inverse's first and last, `(2, n)`. The recursion stops at a singular corner, which a nudge removes."""
    from scipy.linalg import solve_toeplitz

    first = np.eye(1, len(column))[0]
    for nudge in 0, 1e-7 * max(np.abs(column).max(), np.abs(row).max()):
        near = column + nudge * first, row + nudge * first
        try:
            x = solve_toeplitz(near, first)
            y = x.conj() if np.array_equal(column, row.conj()) else solve_toeplitz(near[::-1], first)
        except np.linalg.LinAlgError:
            continue
        if x[0] and np.isfinite(x).all() and np.isfinite(y).all():
            return np.stack([x, y[::-1]])
    raise np.linalg.LinAlgError


def _inverse(kernel: Filter) -> Preconditioner:
    """Gohberg and Semencul's formula: x₀ T⁻¹ = L(x) L(Jy)ᵀ − L(Zy) L(ZJx)ᵀ, for the end columns x and y.

    L makes a lower Toeplitz triangle of its first column, J reverses, and Z shifts down by one.
    """
    n, lengths = kernel.taps.n, (2 << (kernel.taps.n - 1).bit_length(),)
    ends = zip(*(end.numpy(force=True) for end in kernel.column_and_row()), strict=True)
    columns = torch.from_numpy(np.stack([_end_columns(*pair) for pair in ends]))
    x, y = columns.to(kernel.values.dtype).to(kernel.values.device)[:, :, None].unbind(1)
    left, right = (
        kernel.transform(torch.stack([a, F.pad(b, (1, -1))]), lengths)
        for a, b in ((x / x[..., :1], -y / x[..., :1]), (y.flip(2), x.flip(2)))
    )

    def triangles(spectra: Tensor, signals: Tensor) -> Tensor:
        return kernel.restore(spectra * kernel.transform(signals, lengths), lengths)[..., :n]

    def inverse(signals: Tensor) -> Tensor:
        return triangles(left, triangles(right, signals.flip(-1)).flip(-1)).sum(0)

    def adjoint(signals: Tensor) -> Tensor:
        return inverse(signals.conj().flip(-1)).flip(-1).conj()

    forward, backward = (functools.partial(kernel.through, function) for function in (inverse, adjoint))
    return Preconditioner(forward, stride=1, transposed=backward)


METHOD = Method("toeplitz", "iterative", _is_large, lambda system, options: 0, _by_circulant)
LEVINSON = Method(
    "levinson",
    "toeplitz",
    lambda system, options: _is_large(system, options) and _is_plain(system),
    _recursion_seconds,
    _by_recursion,
)
