"""The table of solvers for `NormalEquations`. Each is an `Augmented` solver."""

from . import cg, formed, lsqr, svd

METHODS = [lsqr.METHOD, cg.METHOD, svd.METHOD, formed.METHOD]
