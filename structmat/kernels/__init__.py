"""The three contractions of a pattern's terms: W·x, Wᵀ·g and dθ.

A call goes down through `dispatch`, `derivatives`, `calls` and `choice` to a backend's plan.
"""

from .backends import BACKENDS, resolve
from .dispatch import outer, product

__all__ = ["BACKENDS", "outer", "product", "resolve"]
