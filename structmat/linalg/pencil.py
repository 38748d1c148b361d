"""One matrix's eigenpairs, by SciPy's ARPACK on our factors or our product, and the test that vouches for them.

With M = D B D as in `Mass`, all is done for C u = λ B u in float64, where C = ±D⁻¹ W D⁻¹. The wanted eigenvalues are
its smallest, or those nearest to `sigma`.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import LinAlgError

from .._util.memory import memory_size, require_memory
from .._util.threads import scipy_on_one_thread
from .hermitian import Hermitian, Mass
from .solver import OUT_OF_MEMORY, Factored
from .solvers.assembly import Assembly
from .solvers.auto import factor_seconds, make_factors
from .solvers.forms import form_of

# Up to this many rows the matrix is made dense. So it is if the vectors asked for take a third of that room.
DENSE_ROWS = 200
# A factorisation that is estimated to take longer than this many seconds is left for plain Lanczos iterations.
_FACTOR_SECONDS = 20
# Relative to `Pencil.scale`: how far below the spectrum a shift stays, and how near two eigenvalues are the same.
_MARGIN, SAME = 1e-9, 1e-13
# The largest residual of a row, relative to that row's magnitudes and the vector's largest entry.
_RESIDUAL = 1e-9
MAX_RESTARTS = 300


class Pencil:
    """`values` and `vectors` are as `eigsh` returns them, up to sign. `levels` and `basis` are the same for C."""

    def __init__(self, matrix: Hermitian, mass: Mass, k: int, sign: int, sigma: float | None) -> None:
        (least, most), norm = mass.bounds(), float((matrix.sizes / mass.diagonal).max()) or 1.0
        # From far outside, all eigenvalues look alike to the inverse. `least` is an estimate unless M is diagonal.
        if sigma is not None and abs(sigma) > norm / least * (1 if mass.is_diagonal else 10):
            sign, sigma = -1 if sigma > 0 else 1, None
        self.matrix, self.metric, self.sign, self.sigma, n = matrix, mass, sign, sigma, matrix.n
        self.system, self.mass, self.roots, self.weigh = matrix.system, mass.diagonal, mass.roots, mass.weigh
        self.centres, links = sign * matrix.diagonal / self.mass, matrix.sizes - matrix.diagonal.abs()
        # Gershgorin's bounds, for D⁻²W.
        self.floor = float((self.centres - links / self.mass).min())
        #: The norm, unless a few nodes with next to no mass, or with a huge diagonal, inflate that.
        self.scale = min(norm, 100 * float(links.sum() / self.mass.sum()))
        if self.scale <= 0:
            self.scale = min(norm, float(self.centres.abs().where(self.centres != 0, torch.inf).min()))
        self.is_graded = norm > 10 * self.scale
        self.floor, self.norm = min(self.floor / least, self.floor / most), norm / least
        self.shift: float | None = None
        self.factors: Factored | None = None
        self.rest: tuple[Tensor, Tensor] | None = None  # all other eigenpairs, if they are known
        self.random = np.random.default_rng(0)
        require_memory(8 * self.system.n * min(8 * k + 40, 4 * n), f"{k:,} eigenvectors", "Ask for fewer.")
        self.levels, self.basis = self._densely(k) if n <= max(DENSE_ROWS, 3 * k) else self._iteratively(k)
        if sigma is not None:
            self.levels, order = self.levels.sort(stable=True)
            self.basis = self.basis[:, order]
        self._turn_repeated()
        self._vouch()

        if sign < 0:
            self.levels, self.basis = self.levels.flip(0), self.basis.flip(1)
        self.values, self.vectors = sign * self.levels, self.roots[0] * self.basis

    def are_same(self, a: Tensor, b: Tensor) -> Tensor:
        """Whether only float64's rounding parts these eigenvalues."""
        sizes = torch.maximum(a.abs(), b.abs()).clamp(min=self.scale)
        return (a - b).abs() <= max(SAME, 8 * torch.finfo(a.dtype).eps) * sizes

    def apply(self, x: Tensor) -> Tensor:
        """C x, for x `(1, n, columns)`."""
        return self.matrix.apply(self.roots * x).mul_(self.sign * self.roots)

    def invert(self, x: Tensor) -> Tensor:
        """(C − shift · B)⁻¹ x."""
        assert self.factors is not None
        return self.matrix.solve(self.factors, x / self.roots).div_(self.roots)

    def residual(self, levels: Tensor, x: Tensor) -> Tensor:
        """(C − λ B) x for each column of x, `(n, columns)`, and its own λ."""
        return self.apply(x[None])[0].addcmul_(self.weigh(x), levels, value=-1)

    def _reflect(self, x: Tensor) -> Tensor:
        """As `invert`, it is positive definite, and largest where C is smallest."""
        x = self.metric.unweigh(x)
        return 2 * x - self.metric.unweigh(self.apply(x)) / self.norm

    def _draws(self, *shape: int) -> Tensor:
        draws = torch.from_numpy(self.random.standard_normal((1 + self.matrix.is_complex, *shape)))
        return self._like(torch.complex(*draws) if self.matrix.is_complex else draws[0])

    def _like(self, x: Tensor) -> Tensor:
        return x.to(self.matrix.dtype).to(self.mass.device)

    def _level(self, x: Tensor) -> Tensor:
        """The Rayleigh quotient of one vector, `(n, 1)`."""
        return (x.conj() * self.apply(x[None])[0]).sum().real / (x.conj() * self.weigh(x)).sum().real

    def _distances(self, levels: Tensor) -> Tensor:
        """The least are wanted."""
        return levels if self.sigma is None else (levels - self.sigma).abs()

    def _ranked(self, levels: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
        """From ascending pairs to those with the wanted ones first."""
        if self.sigma is None:
            return levels, basis
        order = self._distances(levels).argsort(stable=True)
        return levels[order], basis[:, order]

    def _densely(self, k: int) -> tuple[Tensor, Tensor]:
        roots, change = self.roots[0], None
        matrix = self.sign * roots * self.matrix.to_dense() * roots.T
        if not self.metric.is_diagonal:
            change = _inverse_root(roots * self.metric.to_dense() * roots.T)
            matrix = change.mH @ matrix @ change

        def restored(levels: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
            return self._ranked(levels, basis if change is None else change @ basis)

        levels, basis = restored(*torch.linalg.eigh(matrix))
        if self.is_graded and self._loose(levels[:k], basis[:, :k], 1e-11).any():
            levels, basis = restored(*_graded_eigh(matrix, self.scale))
        self.rest = levels[k:], basis[:, k:]
        return levels[:k], basis[:, :k]

    def _iteratively(self, k: int) -> tuple[Tensor, Tensor]:
        if self.sigma is not None:
            self._factor_near(self.sigma)
        elif factor_seconds(self.system) <= _FACTOR_SECONDS:
            with contextlib.suppress(*OUT_OF_MEMORY):
                self._choose_shift()
        nothing = self._draws(self.matrix.n, 0)
        levels, basis, tolerance = nothing[0].real, nothing, 1e-12
        if self.shift is not None:
            # Inverse iteration finds the eigenvalues next to the shift, however many copies they have, and
            # bounds the others. The nearer they are, the fewer digits of the inverse's are needed, or to be had.
            levels, basis = self._polish(nothing, self.invert(self._draws(1, self.matrix.n, k))[0], k)
            crowd = self.sigma is None and levels[min(1, k - 1)] - self.shift < 100 * _MARGIN * self.scale
            if crowd:
                self._factor_at(self.shift + 0.999 * _MARGIN * self.scale)  # go nearer
            for _ in range(2 if crowd or self.sigma is not None else 0):
                levels, basis = self._polish(nothing, self.invert(self.weigh(basis)[None])[0], k)
            farthest = abs(float(levels[-1]) - self.shift) or self.scale
            # From a distant sigma, an error in the inverse counts for that much more in C.
            share = 1 if self.sigma is None else max(self.scale, float(levels.abs().min())) / farthest
            tolerance = min(max(1e-15 * self.scale / farthest, 1e-12 * min(share, 1), 1e-16), 1e-3)
        # An eigenvalue very near the shift drowns the others' last digits, so those are found again without it.
        rounds = [(1e-14, tolerance), (1e-11, tolerance), (1e-11, tolerance)]
        for bound, tol in rounds if self.factors else [(_RESIDUAL, tolerance), (_RESIDUAL, 1e-15)]:
            known = basis[:, ~self._loose(levels, basis, bound).any(0)]
            if known.shape[1] < k:
                levels, basis = self._polish(known, self._lanczos(known, k - known.shape[1], tol), k)
        # Lanczos can miss a copy of a repeated eigenvalue. That then dominates what is left without the others.
        while True:
            other = self._lanczos(basis, 1, max(tolerance, self._resolution(levels)))
            level, distances = self._level(other), self._distances(levels)
            if not self._distances(level) < distances[-1] or self.are_same(level, levels[-1]):
                return levels, basis
            levels, basis = self._polish(basis, self._lanczos(basis, 1, tolerance), k)
            if not self._distances(levels).sum() < distances.sum():
                return levels, basis

    def _resolution(self, levels: Tensor) -> float:
        """A tolerance at which `_lanczos` tells a copy of any of these eigenvalues from what lies beyond the last."""
        distances = self._distances(levels)
        gaps = (distances[-1] - distances)[~self.are_same(distances, distances[-1])]
        unit = self.norm if self.shift is None else abs(float(levels[-1]) - self.shift) or self.scale
        return min(max(float(gaps.min()) / unit / 100, 1e-9), 1e-3) if len(gaps) else 1e-3

    def _lanczos(self, known: Tensor, k: int, tolerance: float) -> Tensor:
        """The vectors of the k most wanted eigenvalues but for the `known` ones."""
        from scipy.sparse.linalg import ArpackError, LinearOperator, eigs, eigsh

        n, weighed, is_complex = self.matrix.n, self.weigh(known), self.matrix.is_complex
        if self.factors is None:
            operator, unit, room, restarts = self._reflect, 1.0, 2 * k + 40, 3 * MAX_RESTARTS
        else:
            operator, unit, room, restarts = self.invert, self.norm, 2 * k + 8, MAX_RESTARTS

        def for_scipy(function: Callable[[Tensor], Tensor]) -> Any:
            def multiply(x: np.ndarray) -> np.ndarray:
                return function(self._like(torch.from_numpy(x)).view(1, n, 1)).numpy(force=True).ravel()

            return LinearOperator((n, n), multiply, dtype=complex if is_complex else float)

        scipys = for_scipy(lambda y: unit * without(known, weighed, operator(without(weighed, known, y))))
        arpack, end = (eigs, "LR") if is_complex else (eigsh, "LA")
        options: dict[str, Any] = {"which": end if self.sigma is None else "LM", "maxiter": restarts}
        if not self.metric.is_diagonal:  # ARPACK then iterates with OPinv · M, in M's inner product
            options |= {"M": for_scipy(self.weigh), "sigma": 0, "OPinv": scipys}
        # From SciPy 1.17 on, ARPACK draws fresh entropy unless it is given a generator.
        if "rng" in inspect.signature(arpack).parameters:
            options["rng"] = self.random
        for tol, ncv in (tolerance, room), (max(tolerance, 1e-9), 2 * room + 20):
            with contextlib.suppress(ArpackError), scipy_on_one_thread():
                start = self.random.standard_normal(n)
                found = arpack(scipys, k, v0=start, ncv=min(n, ncv), tol=tol, **options)
                vectors = self._like(torch.from_numpy(found[1]))
                if self.factors is None:
                    return vectors
                return _unit(without(known, weighed, self.invert(self.weigh(vectors)[None])[0]))
        raise LinAlgError(
            "eigsh did not converge. The wanted eigenvalues lie too close together for the matrix's norm. "
            "Ask for another k, or narrow the range of the weights and of the mass."
        )

    def _polish(self, known: Tensor, new: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k most wanted Ritz pairs of C itself. Each row is a sum of its own entries, so small ones stay exact."""
        basis = torch.cat([known, new], 1)
        for _ in range(2):
            basis = torch.linalg.solve_triangular(
                torch.linalg.qr(basis, "r")[1], basis, upper=True, left=False
            )
        if not self.metric.is_diagonal:
            basis = basis @ _inverse_root(basis.mH @ self.weigh(basis))
        basis = basis.contiguous()
        levels, turn = self._ranked(*torch.linalg.eigh(basis.mH @ self.apply(basis[None])[0]))
        return levels[:k], basis @ turn[:, :k]

    def _factor_near(self, sigma: float) -> None:
        """At `sigma`; or if that is an eigenvalue, as 0 is a Laplacian's, just below it."""
        for step in 0, 1e-12, 1e-10, 1e-8, 1e-6:
            self.shift = sigma - step * max(self.scale, abs(sigma))
            with contextlib.suppress(LinAlgError):
                self.factors = self.factor(self.shift)
                return
        raise LinAlgError(f"eigsh found no stable factorisation near sigma={sigma:g}. Move sigma a little.")

    def _choose_shift(self) -> None:
        """Factor just below the spectrum. That a Cholesky factorisation succeeds proves that it is below."""
        constant = self._like(_unit(1 / self.roots[0]))
        estimate = min(float(self._level(constant)), float(self.centres.min()))
        if estimate > self.floor + 1e-6 * self.scale and not self.is_graded:  # no Laplacian
            estimate = float(self._level(self._lanczos(constant[:, :0], 1, 1e-3)))
        unit = max(self.scale, abs(estimate)) if self.is_graded else self.scale
        guesses = [estimate - unit * 10.0**power for power in range(-3, 17)]
        if -1e-6 * unit < estimate < 1e-2 * unit or self.is_graded:  # many matrices are semi-definite
            guesses.append(0.0)
        guesses = [guess for guess in guesses if self.floor < guess <= estimate + 1e-6 * unit]
        for shift in sorted({*guesses, self.floor, self.floor - 1e-5 * unit}, reverse=True):
            if self._factor_at(shift - _MARGIN * max(self.scale, abs(shift))):
                return

    def _factor_at(self, shift: float) -> bool:
        """Move to this shift, if it is below the spectrum."""
        with contextlib.suppress(LinAlgError, *(OUT_OF_MEMORY if self.factors else ())):
            if (factors := self.factor(shift)).obstacle is None:
                self.shift, self.factors = shift, factors
        return self.shift == shift

    def factor(self, shift: float) -> Factored:
        return make_factors(self.matrix.combined(self.sign, self.metric, shift))

    def keep_factors(self, matrices: int) -> None:
        """Only if those of a whole batch fit. Otherwise a derivative factors again."""
        if self.factors is not None and 4 * matrices * self.factors.nbytes > memory_size():
            self.factors = None
            self.metric.forget()

    def _turn_repeated(self) -> None:
        """Give each repeated eigenvalue a basis in general position, on which `resolvent.py` relies."""
        same, first = self.are_same(self.levels[:, None], self.levels).cpu(), 0
        while first < len(same):
            count = int(same[first, first:].sum()) or 1
            if count > 1:
                block = self.basis[:, first : first + count]
                block.copy_(block @ torch.linalg.qr(self._draws(count, count))[0])
            first += count

    def _loose(self, levels: Tensor, basis: Tensor, bound: float = _RESIDUAL) -> Tensor:
        """For each node and pair, whether its row of W v = λ M v fails, at the scale of that row."""
        if not basis.numel():
            return basis.bool()
        residuals = self.residual(levels, basis).mul_(self.roots[0]).abs()
        sizes = ((self.matrix.sizes + levels.abs() * self.metric.sizes) / self.mass)[0] + self.scale / 100
        return ~(residuals <= sizes.mul_(bound * (self.roots[0] * basis).abs().amax(0)))

    def _vouch(self) -> None:
        """Orthogonal methods leave errors of one size in `basis`, which swamp a node of little mass.

        Such nodes get their entries from their own rows. That must not move a vector as a whole.
        """
        loose = self._loose(self.levels, self.basis)
        for column in loose.any(0).nonzero().flatten().tolist():
            level, vector = self.levels[column, None], self.basis[:, column, None]
            nodes, mended = self.faint(vector)[:, 0] | loose[:, column], vector
            for _ in range(12):
                mended = mended.masked_fill(nodes[:, None], 0)
                mended = mended - self.solve_at(nodes, level, self.residual(level, mended))
                if not (failing := self._loose(level, mended)[:, 0]).any():
                    break
                nodes = nodes | failing
            if failing.any() or not (mended - vector).norm() <= 1e-7:
                raise LinAlgError(
                    f"eigsh cannot vouch for the eigenvalue {self.sign * float(level):.6g}: its residual is too "
                    f"large at node {int(loose[:, column].nonzero()[0])}. The mass runs from "
                    f"{float(self.mass.min()):.1e} to {float(self.mass.max()):.1e}. Narrow that range or the "
                    "weights', or ask for fewer pairs."
                )
            vector.copy_(mended)

    def faint(self, basis: Tensor) -> Tensor:
        """For each node and vector, whether the node has next to no mass and next to no part in the vector."""
        return (self.mass[0] < 1e-8 * self.mass.max()) & (basis.abs() < 1e-4)

    def solve_at(self, nodes: Tensor, level: Tensor, b: Tensor) -> Tensor:
        """x with (C − level · B) x = b at these nodes and 0 elsewhere, or NaN if there is none. b is `(n, columns)`."""
        from scipy.sparse import diags_array
        from scipy.sparse.linalg import splu

        # Just off the eigenvalue, which a component of such nodes may share.
        system = self.matrix.combined(self.sign, self.metric, float(level) - SAME * self.scale / 100)
        block = Assembly(system, form_of(system)).matrix[where := nodes.numpy(force=True)][:, where]
        rows = 1 / abs(block).sum(1)
        x, right = torch.zeros_like(b), (b / self.roots[0])[nodes].numpy(force=True)
        try:
            found = splu((diags_array(rows) @ block).tocsc()).solve(rows[:, None] * right)
        except RuntimeError:
            return x + torch.nan
        x[nodes] = torch.from_numpy(found).to(x)
        return x / self.roots[0]


def without(known: Tensor, duals: Tensor, x: Tensor) -> Tensor:
    """x less its part along the `known` vectors, where `duals.mH @ known` is the identity."""
    return x - known @ (duals.mH @ x)


def _inverse_root(matrix: Tensor) -> Tensor:
    """X with Xᴴ · matrix · X = I."""
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(matrix).mH, identity, upper=True)


def _unit(x: Tensor) -> Tensor:
    x = x / x.abs().amax(-2, keepdim=True)
    return x / x.norm(dim=-2, keepdim=True)


def _graded_eigh(matrix: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """For real rows of very different sizes. Jacobi's method on a Cholesky factor keeps the small eigenvalues too."""
    from scipy.linalg.lapack import dgejsv

    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    for power, sign in () if matrix.is_complex() else itertools.product(range(-2, 15), (1, -1)):
        shift = scale * 10.0**power
        factor, failed = torch.linalg.cholesky_ex(sign * matrix + shift * identity)
        if not failed:
            roots, _, basis, units, _, _ = dgejsv(factor.T.numpy(force=True), joba=0, jobu=3, jobv=0, jobr=0)
            levels = sign * (torch.from_numpy(roots * (units[0] / units[1])).to(matrix) ** 2 - shift)
            levels, order = levels.sort(stable=True)
            return levels, torch.from_numpy(basis).to(matrix)[:, order]
    return torch.linalg.eigh(matrix)
