"""A small vector compiler over Numba, whose kernels run on torch's threads. It knows nothing of patterns."""
