"""Layers, and whole models made sparse."""

from .linear import Linear
from .models import densify, load, sparsify

Linear.__module__ = __name__  # the name that pickles hold

__all__ = ["Linear", "densify", "load", "sparsify"]
