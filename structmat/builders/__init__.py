"""Functions that return a `Pattern`, one family a file."""
