"""One matrix's eigenpairs, by SciPy's ARPACK on our factors or our product, and the test that vouches for them.

All is done for C = ±M^(-1/2) W M^(-1/2), in float64, whose smallest eigenvalues are the wanted ones.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools

import numpy as np
import torch
from torch import Tensor
from torch.linalg import LinAlgError

from .._util.memory import memory_size, require_memory
from ..operator import Operator
from ..operator.arithmetic import add_diagonal
from .solver import OUT_OF_MEMORY, Factored
from .solvers.assembly import Assembly
from .solvers.auto import factor_seconds, make_factors
from .system import System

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
    """`values` and `vectors` are as `eigsh` returns them. `levels` and `basis` are the same for C."""

    def __init__(self, system: System, mass: Tensor, sign: int, k: int) -> None:
        if not system.traits.symmetric:
            raise ValueError(
                "eigsh needs a symmetric matrix, but this one is not symmetric. Use a symmetric pattern, or pass "
                "(W + W.T) / 2. For a normalised Laplacian, pass W.laplacian() with mass=W.degree()."
            )
        if not system.traits.closely_symmetric:
            system = System(system.entries, system.backend, system.symmetric_values, None, system.dtype)
        self.system, self.sign, self.mass, n = system, sign, mass[None, :, None].clone(), system.n
        self.roots = self.mass.rsqrt()
        self.centres, links = sign * system.diagonal / self.mass, system.sizes - system.diagonal.abs()
        # Gershgorin's bounds, for M⁻¹W.
        self.floor = float((self.centres - links / self.mass).min())
        self.norm = float((system.sizes / self.mass).max()) or 1.0
        #: The norm, unless a few nodes with next to no mass, or with a huge diagonal, inflate that.
        self.scale = min(self.norm, 100 * float(links.sum() / mass.sum()))
        if self.scale <= 0:
            self.scale = min(self.norm, float(self.centres.abs().where(self.centres != 0, torch.inf).min()))
        self.is_graded = self.norm > 10 * self.scale
        self.shift: float | None = None
        self.factors: Factored | None = None
        self.rest: tuple[Tensor, Tensor] | None = None  # all other eigenpairs, if they are known
        self.random = np.random.default_rng(0)
        require_memory(8 * n * min(8 * k + 40, 4 * n), f"{k:,} eigenvectors", "Ask for fewer.")
        self.levels, self.basis = self._densely(k) if n <= max(DENSE_ROWS, 3 * k) else self._iteratively(k)
        self._turn_repeated()
        self._vouch()

        if sign < 0:
            self.levels, self.basis = self.levels.flip(0), self.basis.flip(1)
        magnitudes = (self.roots[0] * self.basis).abs()
        leading = (magnitudes >= 0.4999 * magnitudes.amax(0)).byte().argmax(0, keepdim=True)
        self.basis = self.basis * self.basis.gather(0, leading).sign()
        self.values, self.vectors = sign * self.levels, self.roots[0] * self.basis

    def are_same(self, a: Tensor, b: Tensor) -> Tensor:
        """Whether only float64's rounding parts these eigenvalues."""
        sizes = torch.maximum(a.abs(), b.abs()).clamp(min=self.scale)
        return (a - b).abs() <= max(SAME, 8 * torch.finfo(a.dtype).eps) * sizes

    def apply(self, x: Tensor) -> Tensor:
        """C x, for x `(1, n, columns)`."""
        return self.system.apply(self.roots * x).mul_(self.sign * self.roots)

    def invert(self, x: Tensor) -> Tensor:
        """(C − shift)⁻¹ x."""
        assert self.factors is not None
        return self.factors.solve(x / self.roots, False).div_(self.roots)

    def _reflect(self, x: Tensor) -> Tensor:
        """Positive definite, and largest where C is smallest."""
        return 2 * x - self.apply(x) / self.norm

    def _draws(self, *shape: int) -> Tensor:
        return torch.from_numpy(self.random.standard_normal(shape)).to(self.mass.dtype).to(self.mass.device)

    def _densely(self, k: int) -> tuple[Tensor, Tensor]:
        system = self.system
        matrix = Operator(system.pattern, system.theta[0], backend=system.backend).to_dense()
        matrix = self.sign / 2 * self.roots[0] * (matrix + matrix.T) * self.roots[0].T
        levels, basis = torch.linalg.eigh(matrix)
        if self.is_graded and self._loose(levels[:k], basis[:, :k], 1e-11).any():
            levels, basis = _graded_eigh(matrix, self.scale)
        self.rest = levels[k:], basis[:, k:]
        return levels[:k], basis[:, :k]

    def _iteratively(self, k: int) -> tuple[Tensor, Tensor]:
        if factor_seconds(self.system) <= _FACTOR_SECONDS:
            with contextlib.suppress(*OUT_OF_MEMORY):
                self._choose_shift()
        nothing = self.mass.new_zeros(self.system.n, 0)
        levels, basis, tolerance = nothing[0], nothing, 1e-12
        if self.shift is not None:
            # Inverse iteration finds the eigenvalues next to the shift, however many copies they have, and
            # bounds the others. The nearer they are, the fewer digits of the inverse's are needed, or to be had.
            levels, basis = self._polish(nothing, self.invert(self._draws(1, self.system.n, k))[0], k)
            if levels[min(1, k - 1)] - self.shift < 100 * _MARGIN * self.scale:
                self._factor_at(self.shift + 0.999 * _MARGIN * self.scale)  # they crowd, so go nearer
                for _ in range(2):
                    levels, basis = self._polish(nothing, self.invert(basis[None])[0], k)
            tolerance = min(max(1e-15 * self.scale / abs(float(levels[-1]) - self.shift), 1e-12), 1e-3)
        # An eigenvalue very near the shift drowns the others' last digits, so those are found again without it.
        rounds = [(1e-14, tolerance), (1e-11, tolerance), (1e-11, tolerance)]
        for bound, tol in rounds if self.factors else [(_RESIDUAL, tolerance), (_RESIDUAL, 1e-15)]:
            known = basis[:, ~self._loose(levels, basis, bound).any(0)]
            if known.shape[1] < k:
                levels, basis = self._polish(known, self._lanczos(known, k - known.shape[1], tol), k)
        # Lanczos can miss a copy of a repeated eigenvalue. That then dominates what is left without the others.
        while True:
            other = self._lanczos(basis, 1, 1e-3)
            level = (other * self.apply(other[None])[0]).sum()
            if not level < levels[-1] or self.are_same(level, levels[-1]):
                return levels, basis
            before = levels.sum()
            levels, basis = self._polish(basis, self._lanczos(basis, 1, tolerance), k)
            if not levels.sum() < before:
                return levels, basis

    def _lanczos(self, known: Tensor, k: int, tolerance: float) -> Tensor:
        """The vectors of the k lowest eigenvalues but for the `known` ones."""
        from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

        n, like = self.system.n, self.mass
        if self.factors is None:
            operator, unit, room, restarts = self._reflect, 1.0, 2 * k + 40, 3 * MAX_RESTARTS
        else:
            operator, unit, room, restarts = self.invert, self.norm, 2 * k + 8, MAX_RESTARTS

        def multiply(x: np.ndarray) -> np.ndarray:
            column = without(known, torch.from_numpy(x).to(like).view(1, n, 1))
            return (unit * without(known, operator(column))).numpy(force=True).ravel()

        scipys = LinearOperator((n, n), multiply, dtype=float)
        # From SciPy 1.17 on, ARPACK draws fresh entropy unless it is given a generator.
        options = {"rng": self.random} if "rng" in inspect.signature(eigsh).parameters else {}
        for tol, ncv in (tolerance, room), (max(tolerance, 1e-9), 2 * room + 20):
            with contextlib.suppress(ArpackError):
                start = self.random.standard_normal(n)
                found = eigsh(
                    scipys, k, which="LA", v0=start, ncv=min(n, ncv), maxiter=restarts, tol=tol, **options
                )
                vectors = torch.from_numpy(found[1]).to(like)
                return (
                    vectors if self.factors is None else _unit(without(known, self.invert(vectors[None])[0]))
                )
        raise LinAlgError(
            "eigsh did not converge. The eigenvalues at this end lie too close together for the matrix's norm. "
            "Ask for another k, or narrow the range of the weights and of the mass."
        )

    def _polish(self, known: Tensor, new: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k lowest Ritz pairs of C itself. Each row is a sum of its own entries, so small ones stay exact."""
        basis = torch.cat([known, new], 1)
        for _ in range(2):
            basis = torch.linalg.solve_triangular(
                torch.linalg.qr(basis, "r")[1], basis, upper=True, left=False
            )
        basis = basis.contiguous()
        levels, turn = torch.linalg.eigh(basis.T @ self.apply(basis[None])[0])
        return levels[:k], basis @ turn[:, :k]

    def _choose_shift(self) -> None:
        """Factor just below the spectrum. That a Cholesky factorisation succeeds proves that it is below."""
        constant = _unit(1 / self.roots)
        estimate = min(float((constant * self.apply(constant)).sum()), float(self.centres.min()))
        if estimate > self.floor + 1e-6 * self.scale and not self.is_graded:  # no Laplacian
            rough = self._lanczos(constant[0, :, :0], 1, 1e-3)
            estimate = float(rough.T @ self.apply(rough[None])[0])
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
        system = self.system
        pattern, theta = add_diagonal(
            system.entries, self.sign * system.symmetric_values, -shift * self.mass[..., 0]
        )
        return make_factors(System(pattern, system.backend, theta, None, theta.dtype))

    def keep_factors(self, matrices: int) -> None:
        """Only if those of a whole batch fit. Otherwise a derivative factors again."""
        if self.factors is not None and 4 * matrices * self.factors.nbytes > memory_size():
            self.factors = None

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
        residuals = (self.apply(basis[None])[0] - basis * levels).mul_(self.roots[0]).abs_()
        sizes = (self.system.sizes / self.mass)[0] + (levels.abs() + self.scale / 100)
        tolerance = bound if basis.dtype is torch.float64 else 1e-4  # on a device without float64
        return ~(residuals <= sizes.mul_(tolerance * (self.roots[0] * basis).abs_().amax(0)))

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
                mended = mended - self.solve_at(nodes, level, self.apply(mended[None])[0])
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
        """x with (C − level) x = b at these nodes and 0 elsewhere, or NaN if there is none. b is `(n, columns)`."""
        from scipy.sparse import diags_array
        from scipy.sparse.linalg import splu

        system, mass = self.system, self.mass[0, nodes, 0].numpy(force=True)
        block = Assembly(system).matrix[where := nodes.numpy(force=True)][:, where]
        # Just off the eigenvalue, which a component of such nodes may share.
        block = self.sign * block - diags_array((float(level) - SAME * self.scale / 100) * mass)
        rows = 1 / abs(block).sum(1)
        x, right = torch.zeros_like(b), (b / self.roots[0])[nodes].numpy(force=True)
        try:
            found = splu((diags_array(rows) @ block).tocsc()).solve(rows[:, None] * right)
        except RuntimeError:
            return x + torch.nan
        x[nodes] = torch.from_numpy(found).to(x)
        return x / self.roots[0]


def without(known: Tensor, x: Tensor) -> Tensor:
    """x less its part along some orthonormal vectors."""
    return x - known @ (known.T @ x)


def _unit(x: Tensor) -> Tensor:
    x = x / x.abs().amax(-2, keepdim=True)
    return x / x.norm(dim=-2, keepdim=True)


def _graded_eigh(matrix: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """For rows of very different sizes. Jacobi's method on a Cholesky factor keeps the small eigenvalues too."""
    from scipy.linalg.lapack import dgejsv

    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    for power, sign in itertools.product(range(-2, 15), (1, -1)):
        shift = scale * 10.0**power
        factor, failed = torch.linalg.cholesky_ex(sign * matrix + shift * identity)
        if not failed:
            roots, _, basis, units, _, _ = dgejsv(factor.T.numpy(force=True), joba=0, jobu=3, jobv=0, jobr=0)
            levels = sign * (torch.from_numpy(roots * (units[0] / units[1])).to(matrix) ** 2 - shift)
            levels, order = levels.sort(stable=True)
            return levels, torch.from_numpy(basis).to(matrix)[:, order]
    return torch.linalg.eigh(matrix)
