"""Checks, arrays, memory, the cache and torch's private names. Nothing here knows of patterns."""

from . import threads  # noqa: F401
