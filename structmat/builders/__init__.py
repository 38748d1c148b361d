"""Functions that return a `Pattern`, one family per file."""
