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
from ..direct import obstacle_of
from ..forms import form_of
from ..substitution.factors import Factors, Triangle


class SuperLU(Factored):
    """L D Lᵀ if the matrices are symmetric positive definite, and LU otherwise, always in double precision.

    One that is complex keeps both triangles. So does one that is symmetric only to rounding, so that all results are
    those of the matrix as given.
    """

    def __init__(self, system: System) -> None:
        self.system, self.form = system, form_of(system)
        self.assembly = assembly = Assembly(system, self.form)
        require_anchored(system)
        _require_matching(assembly)
        definite = _definite_factors(assembly)
        self.lu = definite or _general_factors(assembly)
        if not definite:
            self.obstacle = obstacle_of(system)
        require_regular(system, self.solve)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        return self.form.through(self.lu.solve, b, transpose)

    def slogdet(self) -> tuple[Tensor, Tensor]:
        assembly, (rows, cols) = self.assembly, self._positions
        pivots = self.lu.pivots[rows]
        swaps = 0 if self.lu.upper is None else _swaps(np.argsort(cols)[rows])
        half_turns = assembly.per_matrix(np.angle(pivots) / np.pi + swaps) % 2
        signs = np.exp(1j * np.pi * half_turns) if np.iscomplexobj(pivots) else 1 - 2 * half_turns
        logs = self.form.copies * assembly.per_matrix(np.log(np.abs(pivots)))
        return self._on_device(signs), self._on_device(logs)

    def inverse_entries(self) -> Tensor:
        assembly, (rows, cols) = self.assembly, self._positions
        result = np.zeros((self.system.count, self.form.pattern.nnz), self.lu.pivots.dtype)
        result.ravel()[assembly.places] = self.lu.inverse_at(cols[assembly.cols], rows[assembly.rows]).conj()
        return self.form.real_values(self._on_device(result))

    def sample(self, noise: Tensor) -> Tensor:
        """L⁻ᴴ D^(-1/2) noise."""
        factors = self.lu
        nothing = Triangle.identity(len(factors.pivots))
        half = Factors(factors.lower, np.sqrt(factors.pivots), nothing, factors.rows, factors.cols)
        return self.form.through(half.solve, noise, True)

    @cached_property
    def _positions(self) -> tuple[Array, Array]:
        """Where each of the assembly's rows lies in the factors, and each of its columns."""
        return np.argsort(self.lu.rows), np.argsort(self.lu.cols)

    def _on_device(self, array: Array) -> Tensor:
        dtype = self.system.theta.dtype
        return torch.from_numpy(array).to(
            self.system.device, dtype.to_complex() if np.iscomplexobj(array) else dtype
        )


def _swaps(permutation: Array) -> Array:
    """1 for each element but the first of its cycle: in all, the exchanges that make the permutation."""
    n = len(permutation)
    cycles = connected_components(csr_array((np.ones(n), permutation, np.arange(n + 1)), (n, n)))[1]
    result = np.ones(n, np.int64)
    result[np.unique(cycles, return_index=True)[1]] = 0
    return result


def _require_matching(assembly: Assembly) -> None:
    """Raise if the zeros alone make the matrix singular. SuperLU must not see such a matrix."""
    system = assembly.system
    if assembly.matrix.diagonal().all():
        return
    partners = maximum_bipartite_matching(assembly.nonzeros(), perm_type="column")
    if (partners < 0).any():
        matrix, row = divmod(int(assembly.nodes[partners.argmin()]), assembly.form.n)
        node = int(system.node_numbers()[row])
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
        return Factors(
            Triangle.identity(0), np.ones(0, assembly.matrix.dtype), None, assembly.nodes, assembly.nodes
        )
    system = assembly.system
    if not system.traits.may_be_definite:
        return None
    closely = system.traits.closely_symmetric and not system.dtype.is_complex
    lu = _superlu(assembly.matrix.T if closely else assembly.matrix.tocsc(), True)
    if lu is None or not np.array_equal(lu.perm_r, lu.perm_c):
        return None
    pivots, order = lu.U.diagonal(), assembly.nodes[np.argsort(lu.perm_c)]
    if not (pivots.real > 0).all():
        return None
    return Factors(Triangle.of(lu.L, True), pivots, None if closely else _unit_upper(lu), order, order)


def _unit_upper(lu: Any) -> Triangle:
    upper = lu.U.copy()
    with np.errstate(over="ignore"):
        upper.data /= upper.diagonal()[upper.indices]
    return Triangle.of(upper, False)


def _shifted(values: Array, exponents: Array) -> Array:
    """`np.ldexp`, also of complex values."""
    return np.ldexp(values.reshape(-1, 1).view(np.float64), exponents[:, None]).view(values.dtype)[:, 0]


def _general_factors(assembly: Assembly) -> Factors:
    # Rows are scaled by powers of two, so that their units do not decide the pivots.
    matrix, system = assembly.nonzeros(), assembly.system
    dominant = max(system.traits.dominance, float(system.dominance(True).min())) > -16 * system.eps
    exponents = np.frexp(np.maximum.reduceat(np.abs(matrix.data), matrix.indptr[:-1]))[1]
    matrix.data = _shifted(matrix.data, -np.repeat(exponents, np.diff(matrix.indptr)))
    lu = _superlu(matrix.tocsc(), dominant)
    if lu is None:
        require_anchored(system, suspect=True)
        which = system.which(0) if system.count == 1 else "A matrix of the batch"
        raise LinAlgError(f"{which} is singular: its factorisation met a pivot of exactly zero. {ADVICE}")
    rows, cols = np.argsort(lu.perm_r), np.argsort(lu.perm_c)
    lower, pivots, exponents = lu.L, lu.U.diagonal(), exponents[rows]
    with np.errstate(over="ignore"):
        lower.data = _shifted(
            lower.data, exponents[lower.indices] - np.repeat(exponents, np.diff(lower.indptr))
        )
        pivots = _shifted(pivots, exponents)
    return Factors(
        Triangle.of(lower, True), pivots, _unit_upper(lu), assembly.nodes[rows], assembly.nodes[cols]
    )
