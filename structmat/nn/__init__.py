"""Layers."""

from .linear import Linear

Linear.__module__ = __name__  # the name that pickles hold

__all__ = ["Linear"]
