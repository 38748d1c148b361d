"""Layers, and whole models made sparse."""

from .conv import Conv
from .linear import Linear
from .models import densify, load, sparsify

Conv.__module__ = Linear.__module__ = __name__  # the name that pickles hold

__all__ = ["Conv", "Linear", "densify", "load", "sparsify"]
