"""The three contractions of a pattern's terms: W·x, Wᵀ·g and dθ.

`product` is the way in. Below it come the derivative rules, the call into a backend, and the backends.
"""

from . import forks  # noqa: F401
from .backends import BACKENDS, resolve
from .entry import product

__all__ = ["BACKENDS", "product", "resolve"]
