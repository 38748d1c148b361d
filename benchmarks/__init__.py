"""Benchmarks. Run each as a module from the repository's root: `python -m benchmarks.race`."""
