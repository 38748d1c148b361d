"""Sparse triangular factors on the CPU, and their Numba kernels."""
