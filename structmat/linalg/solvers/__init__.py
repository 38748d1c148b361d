"""The table of solvers. Each method has a file or folder here, which loads SciPy and Numba on first use."""

from . import dissection, fourier, superlu, toeplitz, triangular
from .krylov import bicgstab, cg, gmres

#: Of two rows with the same cost, the earlier is tried first.
METHODS = [
    fourier.METHOD,
    triangular.METHOD,
    toeplitz.METHOD,
    toeplitz.LEVINSON,
    cg.METHOD,
    bicgstab.METHOD,
    gmres.METHOD,
    dissection.METHOD,
    superlu.METHOD,
]
