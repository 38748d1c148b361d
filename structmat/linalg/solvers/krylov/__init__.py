"""Krylov methods. Each finds corrections for `iterative.Iterative`, which vouches for the result."""
