"""The pseudo-inverse of a bare Laplacian: P·S·P, where S has one node per component fixed and P removes means."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..solver import Options, Solver
from ..system import System
from .wrapper import Wrapper

# How far from zero a row's sum may be, relative to the sum of its magnitudes.
_ROUNDING = {torch.float32: 2e-6, torch.float64: 1e-12}
# The same for b. Centring leaves a rounding error of the mean that it took away, which may be far larger than b.
_CENTRED = {torch.float32: 1e-4, torch.float64: 1e-10}


class NullspaceSolver(Wrapper):
    """A component *floats* if no fixed node holds it. The others are solved as usual."""

    def __init__(self, system: System, options: Options, make: Callable[[System, Options], Solver]) -> None:
        self.system, whole = system, system if system.fixed is None else system.with_fixed(None)
        _require_laplacian(whole)
        self.components = parts = whole.components
        floats = parts.sums(1 - system.ones) == 0
        #: At each node, 1 over its component's size; or 0, if that does not float.
        self.shares = floats / parts.sums(whole.ones)
        # The first of the best-attached nodes, since all else hangs on it.
        best = whole.diagonal == parts.at_nodes(parts.maxima(whole.diagonal))
        ranking = torch.where(best, -system.node_numbers().to(whole.ones), -torch.inf)
        self.pins = floats & (ranking == parts.at_nodes(parts.maxima(ranking)))
        if whole.has_entries and whole.anywhere(whole.sums.abs() * system.limit > whole.sizes).any():
            system = whole.with_zero_sums().with_fixed(system.fixed)
        whole.forget()
        if options.rtol is not None or options.method != "auto":
            # A pinned node's residual is the sum of the others'.
            options = options._replace(rtol_share=system.size**-0.5, lenient=True)
        self.inner = make(system.with_fixed((self.pins | (system.ones == 0))[..., 0]), options)

    def _means(self, x: Tensor) -> Tensor:
        """At each node, its component's mean; or 0, if that does not float."""
        return torch.where(self.shares > 0, self.components.sums(x) * self.shares, 0)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        if strict:
            self._require_balanced(b)
        if guess is not None:
            guess = guess - self.components.sums(guess * self.pins)
        x = self.inner.solve(b - self._means(b), transpose, guess, strict)
        return x - self._means(x)

    def _require_balanced(self, b: Tensor) -> None:
        system, means, magnitudes = self.system, self._means(b), b.abs()
        scale = self._means(magnitudes) + system.total(magnitudes.sum(-2, keepdim=True)) / system.size / 16
        misses = means.abs() / (_CENTRED[system.dtype] * scale)
        if not system.anywhere(misses > 1).any():
            return
        # A large mean leaves its mark: all that remains are multiples of its last bit.
        last_bit = (means.abs() / 4).log2().floor().exp2()
        is_coarse = self.components.sums((b % last_bit != 0).to(b)) == 0
        if found := system.find(misses > torch.where(is_coarse, 50, 1), means, self.shares):
            matrix, node, mean, share = found
            which = f" in matrix {matrix} of the batch" if system.numbers else ""
            raise ValueError(
                "With nullspace='constant', b must sum to zero on each connected component, but on that of node "
                f"{node}{which}, of size {1 / share:.0f}, it sums to {mean / share:.3g}. Subtract each "
                "component's mean from b."
            )

    def slogdet(self) -> tuple[Tensor, Tensor]:
        """Of the product of the non-zero eigenvalues, by the matrix-tree theorem."""
        signs, logs = self.inner_factors.slogdet()
        return signs, logs - torch.where(self.pins, self.shares, 1).log().sum((1, 2))

    def inverse_entries(self) -> Tensor:
        """Those of S, which has the same gradient wherever θ keeps the matrix a Laplacian."""
        return self.inner_factors.inverse_entries()

    def inverse_diagonal(self) -> Tensor:
        means = self.inner_factors.solve(self.shares, False)
        return self.inner_factors.inverse_diagonal() + (self._means(means) - 2 * means)[..., 0]

    def sample(self, noise: Tensor) -> Tensor:
        draws = self.inner_factors.sample(noise)
        return draws - self._means(draws)


def _require_laplacian(system: System) -> None:
    if not system.traits.symmetric:
        cause = "this one is not symmetric"
    elif found := system.find(system.sums.abs() > _ROUNDING[system.dtype] * system.sizes, system.sums):
        cause = f"row {found[1]} sums to {found[2]:.3g}"
    else:
        return
    raise ValueError(
        f"nullspace='constant' needs a Laplacian: a symmetric matrix whose rows sum to zero. But {cause}. Pass "
        "W.laplacian() of a symmetric W, or leave nullspace out."
    )
