"""Recognising, on all ranks together, the matrices that conjugate gradients cannot solve with."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.linalg import LinAlgError

from .components import Components
from .problem import EPS, Problem, flat

ANCHOR = "Add to the diagonal with add_diagonal, or fix a node of each connected component with fixed=."
_ONE_PROCESS = "Other matrices can be solved only in one process."


def indefinite(sign: str) -> LinAlgError:
    return LinAlgError(
        f"A sharded solve needs a positive definite matrix, but this one is indefinite or singular: {sign}. "
        f"{_ONE_PROCESS}"
    )


def require_symmetric(problem: Problem) -> None:
    """By a random vector, on the matrix scaled to a unit diagonal, so that weak rows count too."""
    generator = torch.Generator().manual_seed(problem.ranks.rank)
    noise = torch.randn(problem.ones.shape, generator=generator, device="cpu").to(problem.ones)
    root = problem.pivots.abs().rsqrt() * problem.ones
    y, mirrored = (root * problem.apply(root * noise, transpose) for transpose in (False, True))
    gap, size = problem.largest(y - mirrored), problem.largest(y.abs() + noise.abs())
    if (gap > 256 * problem.eps * size).any():
        raise LinAlgError(
            "A sharded solve needs a symmetric positive definite matrix, but this one is not symmetric. Check that "
            f"the ranks' copies of theta are equal, as in theta[part.params]. {_ONE_PROCESS}"
        )


class NullSpace:
    """The constants on the components that *float*: their rows sum to zero, and no fixed node holds them.

    Unless `allowed`, such a component is an error.
    """

    def __init__(self, problem: Problem, allowed: bool) -> None:
        self.problem, self.shares = problem, None
        #: A node of each floating component that lies on this rank alone.
        self.grounded = np.zeros(0, dtype=np.int64)
        if problem.anywhere(problem.diagonal < 0):
            raise indefinite("its diagonal has a negative entry")
        loose = problem.free(problem.sums.abs() <= 1000 * problem.eps * problem.diagonal)
        self._examined = allowed or problem.anywhere(loose)
        if not self._examined:
            floats = torch.zeros_like(loose)
        else:
            self.components = Components(problem, *problem.links)
            floats = self._floats(allowed)
        if problem.anywhere(floats):
            if not allowed:
                raise self._singular(floats)
            self.shares = floats / self.components.sums(torch.ones_like(problem.ones))
            labels, first = np.unique(self.components.labels, return_index=True)
            self.grounded = first[(labels >= self.components.crossing) & flat(floats)[first]]
        if problem.anywhere(problem.free((problem.diagonal == 0) & ~floats)):
            raise indefinite("its diagonal has a zero")

    @property
    def is_known(self) -> bool:
        """Whether there is sure to be no other null vector, as for a Laplacian."""
        return self._examined and self.problem.is_laplacian

    def _floats(self, allowed: bool) -> Tensor:
        problem, shift = self.problem, self.problem.matrix.diagonal
        held = -problem.apply(1 - problem.ones)  # the edges to fixed nodes
        leaks = problem.sums - held
        sizes = np.add(*(abs(part) @ np.ones(part.shape[1]) for part in problem.links))
        counts = np.add(*(np.diff(part.indptr) for part in problem.links))
        # A self-loop cancels against the shift, but leaves its rounding.
        noise = (
            problem.on_nodes(sizes) + held.abs() + problem.diagonal + (0 if shift is None else shift.abs())
        )
        noise *= problem.on_nodes(np.sqrt(1.0 + counts))
        plain = leaks.abs() > problem.eps * noise
        if allowed and problem.anywhere(plain):
            raise ValueError(
                "nullspace='constant' needs a Laplacian, whose rows sum to zero, but some of this matrix's do not. "
                "Pass W.laplacian(), or leave nullspace out."
            )
        # A leak below the caller's precision is real only if it has one sign all over its component.
        marks = torch.cat([plain | (held != 0), leaks > EPS * noise, leaks < -EPS * noise], 1)
        anchored, up, down = (self.components.sums(marks.double()) > 0).split(1, 1)
        return problem.free(~anchored if allowed else ~anchored & (down | ~up))

    def _singular(self, floats: Tensor) -> LinAlgError:
        rows = self.problem.rows
        nodes = rows.nodes.listed()[flat(floats.any(0))]
        node = min(rows.ranks.collect(int(nodes.min(initial=rows.whole_nodes))))
        return LinAlgError(
            f"The matrix is singular: the connected component of node {node} has no fixed node, and its rows sum "
            f"to zero, as a Laplacian's do. {ANCHOR} Or pass nullspace='constant'."
        )

    def project(self, x: Tensor) -> Tensor:
        """Remove the fixed nodes and the null space, in place."""
        x = self.problem.free(x)
        return x if self.shares is None else x.sub_(self.components.sums(x) * self.shares)

    def require_balanced(self, b: Tensor) -> None:
        if self.shares is None:
            return
        problem = self.problem
        excess, size = (self.components.sums(part) * (self.shares > 0) for part in (b, b.abs()))
        if problem.anywhere(excess.abs() > max(16 * problem.eps, 1e-12) * size):
            raise ValueError(
                "With nullspace='constant', b must sum to zero on each connected component, but on one it sums to "
                f"±{float(problem.largest(excess).max()):.3g}. Subtract each component's mean over all ranks."
            )
