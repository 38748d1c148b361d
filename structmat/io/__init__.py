"""Operators from other libraries' objects, and from and to files."""

from .convert import as_operator
from .files import read, write

__all__ = ["as_operator", "read", "write"]
