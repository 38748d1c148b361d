"""SuperLU's factors of a system, in the form that our kernels substitute with."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.sparse import csc_array, csr_array
from scipy.sparse.csgraph import connected_components, maximum_bipartite_matching
from scipy.sparse.linalg import splu
from torch import Tensor
from torch.linalg import LinAlgError

from ...._util.arrays import Array
from ...singular import ADVICE, require_anchored, require_regular
from ...solver import Factored
from ...system import System
from ..assembly import Assembly
from ..substitution.factors import Factors, Triangle


class SuperLU(Factored):
    """L D Lᵀ if the matrices are symmetric positive definite, and LU otherwise, always in float64.

    One that is symmetric only to rounding keeps both triangles, so all results are those of the matrix as given.
    """

    def __init__(self, system: System) -> None:
        self.system = system
        self.assembly = assembly = Assembly(system)
        require_anchored(system)
        _require_matching(assembly)
        definite = _definite_factors(assembly)
        self.lu = definite or _general_factors(assembly)
        if not definite:
            self.obstacle = (
                "symmetric but not positive definite" if system.traits.symmetric else "not symmetric"
            )
        require_regular(system, self.solve)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        return self.lu.solve(b, transpose)

    def slogdet(self) -> tuple[Tensor, Tensor]:
        assembly, (rows, cols) = self.assembly, self._positions
        pivots = self.lu.pivots[rows]
        flips = (pivots < 0) if self.lu.upper is None else (pivots < 0) + _swaps(np.argsort(cols)[rows])
        signs, logs = 1 - assembly.per_matrix(flips) % 2 * 2, assembly.per_matrix(np.log(np.abs(pivots)))
        return self._on_device(signs), self._on_device(logs)

    def inverse_entries(self) -> Tensor:
        assembly, (rows, cols) = self.assembly, self._positions
        result = np.zeros(self.system.values.shape)
        result.ravel()[assembly.places] = self.lu.inverse_at(cols[assembly.cols], rows[assembly.rows])
        return self._on_device(result)

    def sample(self, noise: Tensor) -> Tensor:
        """L⁻ᵀ D^(-1/2) noise."""
        factors = self.lu
        nothing = Triangle.identity(len(factors.pivots))
        half = Factors(factors.lower, np.sqrt(factors.pivots), nothing, factors.rows, factors.cols)
        return half.solve(noise, True)

    @cached_property
    def _positions(self) -> tuple[Array, Array]:
        """Where each of the assembly's rows lies in the factors, and each of its columns."""
        return np.argsort(self.lu.rows), np.argsort(self.lu.cols)

    def _on_device(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.system.theta)


def _swaps(permutation: Array) -> Array:
    """1 for each element but the first of its cycle: in all, the exchanges that make the permutation."""
    n = len(permutation)
    cycles = connected_components(csr_array((np.ones(n), permutation, np.arange(n + 1)), (n, n)))[1]
    result = np.ones(n, np.int64)
    result[np.unique(cycles, return_index=True)[1]] = 0
    return result


def complex_angles(system: System) -> Tensor:
    """The angles of the determinants of complex matrices, from their real form [[Re, −Im], [Im, Re]]."""
    angles, n = np.zeros(system.count), system.n // 2
    for matrix in range(system.count if n else 0):
        left = Assembly(system.part(slice(matrix, matrix + 1))).matrix[:, :n]
        lu = splu((left[:n] + 1j * left[n:]).tocsc())
        angles[matrix] = np.angle(lu.U.diagonal()).sum() + np.pi * (_swaps(lu.perm_r[lu.perm_c]).sum() % 2)
    return torch.from_numpy(angles % (2 * np.pi)).to(system.theta)


def _require_matching(assembly: Assembly) -> None:
    """Raise if the zeros alone make the matrix singular. SuperLU must not see such a matrix."""
    system = assembly.system
    if system.diagonal.all():
        return
    partners = maximum_bipartite_matching(assembly.nonzeros(), perm_type="column")
    if (partners < 0).any():
        matrix, node = divmod(int(assembly.nodes[partners.argmin()]), system.n)
        raise LinAlgError(
            f"{system.which(matrix)} is singular: it has too few non-zero entries to give row {node} a pivot. "
            f"{ADVICE}"
        )


def _superlu(matrix: Any, pivots_on_diagonal: bool) -> Any:
    """`None` if a pivot is exactly zero."""
    if max(matrix.nnz, matrix.shape[0]) >= 2**31:
        raise MemoryError(f"SuperLU takes under 2**31 entries, not {matrix.nnz}. Use method='iterative'.")
    matrix = csc_array(
        (matrix.data, matrix.indices.astype(np.intc), matrix.indptr.astype(np.intc)), matrix.shape
    )
    # Minimum degree gives the least fill, but takes quadratic time around a hub, which COLAMD sets aside.
    has_hub = np.diff(matrix.indptr).max() > max(1000, 10 * matrix.shape[0] ** 0.5)
    try:
        return splu(
            matrix,
            permc_spec="MMD_AT_PLUS_A" if pivots_on_diagonal and not has_hub else "COLAMD",
            diag_pivot_thresh=0.0 if pivots_on_diagonal else 1.0,
            relax=1,
            panel_size=4,
            options={"SymmetricMode": pivots_on_diagonal},
        )
    except (RuntimeError, MemoryError, SystemError) as error:
        if "singular" in str(error):
            return None
        raise MemoryError(
            f"SuperLU found no room for the factors of a matrix with {matrix.shape[0]:,} rows ({error!r}). "
            "Use solve with method='iterative'."
        ) from error


def _definite_factors(assembly: Assembly) -> Factors | None:
    if not assembly.size:
        return Factors(Triangle.identity(0), np.ones(0), None, assembly.nodes, assembly.nodes)
    system = assembly.system
    if not (system.traits.positive_diagonal and system.traits.symmetric):
        return None
    closely = system.traits.closely_symmetric
    lu = _superlu(assembly.matrix.T if closely else assembly.matrix.tocsc(), True)
    if lu is None or not np.array_equal(lu.perm_r, lu.perm_c):
        return None
    pivots, order = lu.U.diagonal(), assembly.nodes[np.argsort(lu.perm_c)]
    if not (pivots > 0).all():
        return None
    return Factors(Triangle.of(lu.L, True), pivots, None if closely else _unit_upper(lu), order, order)


def _unit_upper(lu: Any) -> Triangle:
    upper = lu.U.copy()
    with np.errstate(over="ignore"):
        upper.data /= upper.diagonal()[upper.indices]
    return Triangle.of(upper, False)


def _general_factors(assembly: Assembly) -> Factors:
    # Rows are scaled by powers of two, so that their units do not decide the pivots.
    matrix, system = assembly.nonzeros(), assembly.system
    dominant = max(system.traits.dominance, float(system.dominance(True).min())) > -16 * system.eps
    exponents = np.frexp(np.maximum.reduceat(np.abs(matrix.data), matrix.indptr[:-1]))[1]
    matrix.data = np.ldexp(matrix.data, -np.repeat(exponents, np.diff(matrix.indptr)))
    lu = _superlu(matrix.tocsc(), dominant)
    if lu is None:
        require_anchored(system, suspect=True)
        which = system.which(0) if system.count == 1 else "A matrix of the batch"
        raise LinAlgError(f"{which} is singular: its factorisation met a pivot of exactly zero. {ADVICE}")
    rows, cols = np.argsort(lu.perm_r), np.argsort(lu.perm_c)
    lower, pivots, exponents = lu.L, lu.U.diagonal(), exponents[rows]
    with np.errstate(over="ignore"):
        lower.data = np.ldexp(
            lower.data, exponents[lower.indices] - np.repeat(exponents, np.diff(lower.indptr))
        )
        pivots = np.ldexp(pivots, exponents)
    return Factors(
        Triangle.of(lower, True), pivots, _unit_upper(lu), assembly.nodes[rows], assembly.nodes[cols]
    )
