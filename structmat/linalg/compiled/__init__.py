"""The solvers' Numba kernels. They have a folder of their own because any change in it recompiles them."""
