"""Differentiable solves, log-determinants and matrix exponentials."""

from ._expm import expm_multiply
from ._solve import Factorization, factorize, logdet, solve

__all__ = ["Factorization", "expm_multiply", "factorize", "logdet", "solve"]
