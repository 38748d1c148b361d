"""A small vector compiler over Numba, whose kernels run on torch's threads. It knows nothing of patterns.

Importing the package loads no compiler; its other modules do.
"""

from . import forks

__all__ = ["forks"]
