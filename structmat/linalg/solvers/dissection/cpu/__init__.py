"""What a CPU runs in place of batched torch: kernels for small fronts and for substitution, and their order."""
