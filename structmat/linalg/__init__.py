"""Differentiable solves, determinants, eigenpairs and matrix exponentials."""

from .determinants import logdet, slogdet
from .exponential import expm_multiply
from .solving import Factorization, factorize, solve
from .spectra import eigsh

Factorization.__module__ = __name__  # the name that pickles hold

__all__ = ["Factorization", "eigsh", "expm_multiply", "factorize", "logdet", "slogdet", "solve"]
