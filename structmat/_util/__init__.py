"""Checks, arrays, memory, the cache and torch's private names. Nothing here knows of patterns."""

from . import threads  # noqa: F401  Python refuses to import its thread pool once the main thread has ended.
