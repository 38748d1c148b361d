"""Differentiable solves, log-determinants and matrix exponentials."""

from .equations import Factorization, factorize, logdet, solve
from .exponential import expm_multiply

Factorization.__module__ = __name__  # the name that pickles hold

__all__ = ["Factorization", "expm_multiply", "factorize", "logdet", "solve"]
