"""A small vector compiler over Numba, whose kernels run on torch's threads. It knows nothing of patterns."""

#: Whether this process has a kernel. Numba is then loaded and works, so one more costs little.
is_running = False
