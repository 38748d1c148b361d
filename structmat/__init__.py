"""Trainable structured matrices for PyTorch."""

from . import _released, distributed, linalg, nn, plot  # noqa: F401
from .builders.bands import banded, circulant, diagonals, toeplitz
from .builders.blocks import block, block_diag, dense, kron
from .builders.convolution import convolution
from .builders.elements import elements
from .builders.graph import graph
from .builders.grid import grid
from .builders.masks import from_index_map, from_mask
from .builders.neighbors import neighbors
from .builders.random import random
from .builders.triangles import symmetric, triangular
from .io import as_operator, read, write
from .operator import Operator
from .pattern import Pattern, Terms

__version__ = "0.2.0"

__all__ = [
    "Operator",
    "Pattern",
    "Terms",
    "as_operator",
    "banded",
    "block",
    "block_diag",
    "circulant",
    "convolution",
    "dense",
    "diagonals",
    "distributed",
    "elements",
    "from_index_map",
    "from_mask",
    "graph",
    "grid",
    "kron",
    "linalg",
    "neighbors",
    "nn",
    "plot",
    "random",
    "read",
    "symmetric",
    "toeplitz",
    "triangular",
    "write",
]
