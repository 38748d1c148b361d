"""The pseudo-inverse of a bare Laplacian: P·S·P, where S has one node a component fixed and P removes means."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from .._util.arrays import group_starts, sort_order
from .assembly import Assembly
from .problem import Problem
from .solver import Factored, Options, Solver

# How far from zero a sum may be, relative to the sum of its terms' magnitudes.
_ROUNDING = {torch.float32: 2e-6, torch.float64: 1e-12}


class Floating(Factored):
    """A component *floats* if no fixed node holds it. The others are solved as usual."""

    def __init__(
        self, problem: Problem, options: Options, make: Callable[[Problem, Options], Solver]
    ) -> None:
        self.problem, whole = problem, problem if problem.fixed is None else problem.pinned(None)
        _require_laplacian(whole)
        labels = connected_components(Assembly(whole).nonzeros(), directed=False)[1]
        floats = np.ones(labels.max() + 1, bool)
        if problem.fixed is not None:
            floats[labels[problem.fixed.numpy(force=True).ravel()]] = False
        # The best-attached node, since all else hangs on it.
        order = sort_order(labels, -whole.diagonal.numpy(force=True).ravel())
        pins = np.zeros(len(labels), bool)
        pins[order[group_starts(labels[order])][floats]] = True
        self.labels = torch.from_numpy(labels).to(problem.device, torch.int64)
        self.shares = torch.from_numpy(floats / np.bincount(labels)).to(problem.theta)[:, None]
        self.pins = torch.from_numpy(pins).to(problem.device).view(problem.count, problem.n)
        if options.rtol is not None or options.method != "auto":
            # A pinned node's residual is the sum of the others'.
            rtol = options.rtol or (1e-6 if problem.dtype == torch.float32 else 1e-10)
            options = options._replace(rtol=rtol / math.sqrt(problem.n), lenient=True)
        fixed = self.pins if problem.fixed is None else self.pins | problem.fixed
        self.inner: Any = make(problem.pinned(fixed), options._replace(nullspace=None))
        self.exact = self.inner.exact

    @property
    def obstacle(self) -> str | None:  # type: ignore[override]
        return self.inner.obstacle

    def _means(self, x: Tensor) -> Tensor:
        """At each node, its component's mean; or 0, if that does not float."""
        sums = x.new_zeros(len(self.shares), x.shape[-1]).index_add_(0, self.labels, x.flatten(0, 1))
        return torch.where(self.shares > 0, sums * self.shares, 0)[self.labels].view(x.shape)

    def project(self, x: Tensor) -> Tensor:
        x = x.to(self.shares.dtype)
        return x - self._means(x)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        if strict:
            self._require_balanced(b.to(self.shares.dtype))
        if guess is not None:
            at_pins = self._means(guess.to(self.shares.dtype) * self.pins[..., None])
            guess = guess - (at_pins / self.shares[self.labels].view(*self.pins.shape, 1)).nan_to_num(0)
        x = self.inner.solve(self.project(b), transpose, guess, strict)
        self.info = self.inner.info
        return self.project(x).to(b.dtype)

    def _require_balanced(self, b: Tensor) -> None:
        means, magnitudes = self._means(b), b.abs()
        scale = self._means(magnitudes) + magnitudes.mean(-2, keepdim=True) / 16
        wrong = means.abs() > _ROUNDING[self.problem.dtype] * scale
        if wrong.any():
            matrix, node, column = wrong.nonzero()[0].tolist()
            size = round(1 / float(self.shares[self.labels[matrix * self.problem.n + node]]))
            which = f" in matrix {matrix} of the batch" if self.problem.numbers else ""
            raise ValueError(
                "With nullspace='constant', b must sum to zero on each connected component, but on that of node "
                f"{node}{which}, of size {size}, it sums to {size * float(means[matrix, node, column]):.3g}. "
                "Subtract each component's mean from b."
            )

    def slogdet(self) -> tuple[Tensor, Tensor]:
        """Of the product of the non-zero eigenvalues, by the matrix-tree theorem."""
        signs, logs = self.inner.slogdet()
        shares = self.shares[self.labels].view(self.pins.shape)
        return signs, logs - torch.where(self.pins, shares, 1).log().sum(-1)

    def inverse_entries(self) -> Tensor:
        """Those of S, which has the same gradient wherever θ keeps the matrix a Laplacian."""
        return self.inner.inverse_entries()

    def inverse_diagonal(self) -> Tensor:
        means = self.inner.solve(self.shares[self.labels].view(*self.pins.shape, 1), False)
        return self.inner.inverse_diagonal() + (self._means(means) - 2 * means)[..., 0]

    def colour(self, noise: Tensor) -> Tensor:
        return self.project(self.inner.colour(noise))


def _require_laplacian(problem: Problem) -> None:
    wrong = problem.sums.abs() > _ROUNDING[problem.dtype] * problem.sizes
    if not problem.traits.symmetric:
        cause = "this one is not symmetric"
    elif wrong.any():
        matrix, node, _ = wrong.nonzero()[0].tolist()
        cause = f"row {node} sums to {float(problem.sums[matrix, node]):.3g}"
    else:
        return
    raise ValueError(
        f"nullspace='constant' needs a symmetric matrix whose rows sum to zero, but {cause}. Pass "
        "W.laplacian() of a symmetric W, or leave nullspace out."
    )
