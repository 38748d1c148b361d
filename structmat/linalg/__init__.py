"""Differentiable solves, least squares, determinants, eigenpairs and matrix exponentials."""

from .determinants import logdet, slogdet
from .eigenpairs import eigsh
from .exponential import expm_multiply
from .factorization import Factorization, factorize
from .least_squares import lstsq
from .solver import Attempt, Info
from .solving import solve

Factorization.__module__ = __name__  # the name that pickles hold

__all__ = [
    "Attempt",
    "Factorization",
    "Info",
    "eigsh",
    "expm_multiply",
    "factorize",
    "logdet",
    "lstsq",
    "slogdet",
    "solve",
]
