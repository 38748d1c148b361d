"""One matrix's eigenpairs, by SciPy's ARPACK on our factors or our product, and the solve for their derivatives.

All is done for C = ±M^(-1/2) W M^(-1/2), in float64, whose smallest eigenvalues are the wanted ones.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.linalg import LinAlgError

from .._util.memory import memory_size, require_memory
from ..operator import Operator
from ..operator.arithmetic import add_diagonal
from .solver import OUT_OF_MEMORY, Factored
from .solvers.auto import factor_seconds, make_factors
from .solvers.krylov.cg import NotDefinite, conjugate_gradients
from .solvers.krylov.correction import Correction
from .system import System

# Up to this many rows the matrix is made dense. So it is if the vectors asked for take a third of that room.
DENSE_ROWS = 200
# A factorisation that is estimated to take longer than this many seconds is left for plain Lanczos iterations.
_FACTOR_SECONDS = 20
# Relative to the norm: how far below the spectrum a shift stays, and how near two eigenvalues are the same.
_MARGIN, _SAME = 1e-9, 1e-13
MAX_RESTARTS = 1000


class Pencil:
    """`values` and `vectors` are as `eigsh` returns them."""

    def __init__(self, system: System, mass: Tensor, sign: int, k: int) -> None:
        self.system = system
        if not system.traits.symmetric:
            raise ValueError(
                "eigsh needs a symmetric matrix, but this one is not symmetric. Use a symmetric pattern, or pass "
                "(W + W.T) / 2. For a normalised Laplacian, pass W.laplacian() with mass=W.degree()."
            )
        self.sign, self.mass, n = sign, mass[None, :, None].clone(), system.n
        self.roots = self.mass.rsqrt()
        # Gershgorin's bounds, for M⁻¹W.
        centres, radii = (
            sign * system.diagonal / self.mass,
            (system.sizes - system.diagonal.abs()) / self.mass,
        )
        self.floor, self.norm = float((centres - radii).min()), float((centres.abs() + radii).max()) or 1.0
        self.shift: float | None = None
        self.factors: Factored | None = None
        self.rest: tuple[Tensor, Tensor] | None = None  # all other eigenpairs, if they are known
        self.random = np.random.default_rng(0)
        require_memory(8 * n * min(8 * k + 40, 4 * n), f"{k:,} eigenvectors", "Ask for fewer.")
        self.levels, self.basis = self._densely(k) if n <= max(DENSE_ROWS, 3 * k) else self._iteratively(k)

        if sign < 0:
            self.levels, self.basis = self.levels.flip(0), self.basis.flip(1)
        magnitudes = (self.roots[0] * self.basis).abs()
        leading = (magnitudes >= 0.4999 * magnitudes.amax(0)).byte().argmax(0, keepdim=True)
        self.basis = self.basis * self.basis.gather(0, leading).sign()
        self.values, self.vectors = sign * self.levels, self.roots[0] * self.basis
        self.same = self._are_same(self.levels)

    def _are_same(self, others: Tensor) -> Tensor:
        """For each of some eigenvalues and each of ours, whether only rounding parts them."""
        sizes = torch.maximum(others.abs()[:, None], self.levels.abs())
        return (others[:, None] - self.levels).abs() <= _SAME * self.norm + 8 * self.system.eps * sizes

    def _apply(self, x: Tensor) -> Tensor:
        return self.system.apply(self.roots * x).mul_(self.sign * self.roots)

    def _invert(self, x: Tensor) -> Tensor:
        """(C − shift)⁻¹ x."""
        assert self.factors is not None
        return self.factors.solve(x / self.roots, False).div_(self.roots)

    def _densely(self, k: int) -> tuple[Tensor, Tensor]:
        system = self.system
        matrix = Operator(system.pattern, system.theta[0], backend=system.backend).to_dense()
        levels, basis = torch.linalg.eigh(
            self.sign / 2 * self.roots[0] * (matrix + matrix.T) * self.roots[0].T
        )
        self.rest = levels[k:], basis[:, k:]
        return levels[:k], basis[:, :k]

    def _iteratively(self, k: int) -> tuple[Tensor, Tensor]:
        if factor_seconds(self.system) <= _FACTOR_SECONDS:
            with contextlib.suppress(*OUT_OF_MEMORY):
                self._choose_shift()
        operator = self._reflect if self.factors is None else self._invert
        levels, basis = self._polish(self._dominant(operator, k, 1e-12), k)
        # An eigenvalue very near the shift drowns the others' last digits, so those are found again without it.
        good = self.system.norm(self._apply(basis[None]) - basis * levels).flatten() <= 1e-11 * self.norm
        if good.any() and not good.all():
            again = self._dominant(_without(basis[:, good], operator), int((~good).sum()), 1e-12)
            levels, basis = self._polish(torch.cat([basis[:, good], again], 1), k)
        # Lanczos can miss a copy of a repeated eigenvalue. That then dominates what is left without the others.
        while True:
            deflated = _without(basis, operator)
            other = self._dominant(deflated, 1, 1e-3)
            if not (other.T @ self._apply(other[None])[0] < levels[-1] - _SAME * self.norm):
                return levels, basis
            before = levels.sum()
            levels, basis = self._polish(torch.cat([basis, self._dominant(deflated, 1, 1e-12)], 1), k)
            if not levels.sum() < before:
                return levels, basis

    def _reflect(self, x: Tensor) -> Tensor:
        """Positive definite, and largest where C is smallest."""
        return 2 * x - self._apply(x) / self.norm

    def _dominant(self, operator: Callable[[Tensor], Tensor], k: int, tolerance: float) -> Tensor:
        from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

        n, like, unit = self.system.n, self.mass, self.norm if self.factors else 1

        def multiply(x: np.ndarray) -> np.ndarray:
            return (unit * operator(torch.from_numpy(x).to(like).view(1, n, 1))).numpy(force=True).ravel()

        scipys, start = LinearOperator((n, n), multiply, dtype=float), self.random.standard_normal(n)
        room = min(n, 2 * k + (8 if self.factors else 40))
        try:
            vectors = eigsh(scipys, k, which="LA", v0=start, ncv=room, maxiter=MAX_RESTARTS, tol=tolerance)[1]
        except ArpackError as error:
            raise LinAlgError(
                f"eigsh did not converge ({error}). The eigenvalues at this end lie too close together for the "
                "matrix's norm. Ask for another k, or narrow the range of the weights."
            ) from error
        return torch.from_numpy(vectors).to(like)

    def _polish(self, vectors: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k lowest Ritz pairs of C itself."""
        basis = torch.linalg.qr(vectors)[0].contiguous()
        levels, turn = torch.linalg.eigh(basis.T @ self._apply(basis[None])[0])
        return levels[:k], basis @ turn[:, :k]

    def _choose_shift(self) -> None:
        """Factor just below the spectrum. That a Cholesky factorisation succeeds proves that it is below."""
        shifts, constant = [self.floor], (1 / self.roots) / self.mass.sum().sqrt()
        if float((constant * self._apply(constant)).sum()) > self.floor + 1e-6 * self.norm:  # no Laplacian
            rough = self._dominant(self._reflect, 1, 1e-3)
            estimate = float(rough.T @ self._apply(rough[None])[0])
            guesses = [estimate - gap * self.norm for gap in (1e-3, 1e-2, 1e-1)]
            if 0 < estimate < 1e-2 * self.norm:  # many matrices are semi-definite
                guesses.append(0.0)
            shifts = sorted({self.floor, *(guess for guess in guesses if guess > self.floor)}, reverse=True)
        for shift in shifts:
            self.shift = shift - _MARGIN * self.norm
            with contextlib.suppress(LinAlgError):
                if (factors := self._factor()).obstacle is None:
                    self.factors = factors
                    return
        self.shift = None

    def _factor(self) -> Factored:
        system = self.system
        assert self.shift is not None
        pattern, theta = add_diagonal(
            system.entries, self.sign * system.symmetric_values, -self.shift * self.mass[..., 0]
        )
        return make_factors(System(pattern, system.backend, theta, None, theta.dtype))

    def keep_factors(self, matrices: int) -> None:
        """Only if those of a whole batch fit. Otherwise a derivative factors again."""
        if self.factors is not None and 4 * matrices * self.factors.nbytes > memory_size():
            self.factors = None

    def resolve(self, b: Tensor) -> Tensor:
        """For b `(count, n, k)`: (W − λM)⁻¹ on each column at its own λ, without the eigenvectors of that λ."""
        b = self.roots * b
        x = self._within(b, self.levels, self.basis)
        if self.rest is not None:
            x += self._within(b, *self.rest)
        else:
            columns = self._beyond(b.transpose(0, 1).flatten(1)[None], self.levels.repeat(len(b)))
            x += columns[0].unflatten(1, (len(b), -1)).transpose(0, 1)
        return self.sign * self.roots * x

    def _within(self, b: Tensor, levels: Tensor, basis: Tensor) -> Tensor:
        gaps = (levels[:, None] - self.levels).masked_fill(self._are_same(levels), torch.inf)
        return basis @ (basis.T @ b / gaps)

    def _beyond(self, b: Tensor, levels: Tensor) -> Tensor:
        """The part outside our vectors, where C − λ is positive: one solve by conjugate gradients."""
        scale = b.abs().amax(-2, keepdim=True)
        used = (scale.isfinite() & (scale > 0)).flatten()
        x, b, levels = 0 * b, (b / scale)[..., used], levels[used]
        if not b.numel():
            return x
        refactors, known = self.factors is None and self.shift is not None, self.basis
        if refactors:
            self.factors = self._factor()

        def project(y: Tensor) -> Tensor:
            return y[0].addmm_(known, known.T @ y[0], alpha=-1)[None]

        def apply(p: Tensor) -> Tensor:
            return project(self._apply(p).addcmul_(p, levels, value=-1))

        def precondition(r: Tensor) -> Tensor:
            return project(r.clone() if self.factors is None else self._invert(r))

        goal, r = max(1e-10, torch.finfo(b.dtype).eps / 10) * self.system.norm(b), project(project(b.clone()))
        try:
            while True:
                budget = 300 if self.factors else 20_000
                task = Correction(self.system, apply, precondition, r.clone(), goal, budget, 1)
                with contextlib.suppress(NotDefinite):
                    step = conjugate_gradients(task)[0]
                    size = self.system.norm(step)
                    converged = self.system.norm(r - apply(step)) <= 10 * goal + 1e-14 * self.norm * size
                    if (converged & (_SAME * self.norm * size <= self.system.norm(b))).all():
                        x[..., used] = step * scale[..., used]
                        return x
                known = self._with_a_twin(known)
                project(r)
        finally:
            self.factors = None if refactors else self.factors

    def _with_a_twin(self, known: Tensor) -> Tensor:
        """k may have cut through a repeated eigenvalue, whose other vectors must be left out too."""
        operator = self._reflect if self.factors is None else self._invert
        other = self._dominant(_without(known, operator), 1, 1e-12)
        level = (other * self._apply(other[None])[0]).sum(0)
        if not self._are_same(level).any() or known.shape[1] > self.basis.shape[1] + 32:
            raise LinAlgError(
                "The solve for the eigenvectors' derivative did not converge, since eigenvalues beyond the k asked "
                "for lie at or near the last. Raise k to take them in, and use only the vectors that you need."
            )
        return torch.cat([known, other], 1)


def _without(known: Tensor, operator: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def deflated(x: Tensor) -> Tensor:
        y = operator(x - known @ (known.T @ x))
        return y - known @ (known.T @ y)

    return deflated
