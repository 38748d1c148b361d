"""A circulant, in any number of dimensions, from its eigenvalues."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from ...filters import Filter
from ...singular import require_conditioned, require_regular, suspect_from
from ...solver import Factored, Info, Unsolved
from ...system import ASYMMETRY, System
from ..direct import residual_of

# With `checks_tails`, each equation must hold to this share of its own terms.
_TAILS = 1e-9


class Circulant(Factored):
    """An FFT's errors are relative to x's largest value. If it `checks_tails`, it gives up where that is too little."""

    info = Info("fourier")

    def __init__(self, system: System, kernel: Filter, checks_tails: bool) -> None:
        self.system, self.kernel, self.checks_tails = system, kernel, checks_tails
        self.inverse = kernel.eigenvalues().reciprocal_()
        self.nbytes = self.inverse.nbytes / system.count
        conditions = kernel.values.abs().sum(1) * self.inverse.abs().flatten(1).amax(1)
        if not conditions.max().item() < suspect_from(system):
            require_conditioned(system, conditions[:, None, None])
            require_regular(system, self.solve, exact=False)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        system = self.system
        x = self.kernel.multiply(self.inverse.conj() if transpose else self.inverse, b)
        if strict and self.checks_tails:
            scale = system.apply_magnitudes(x.abs(), transpose) + b.abs()
            if residual_of(system, x, b, transpose, scale)[1] > max(_TAILS, 1e3 * torch.finfo(x.dtype).eps):
                raise Unsolved("x has values so far below its largest that an FFT loses them.")
        return x

    @cached_property
    def obstacle(self) -> str | None:  # type: ignore[override]
        values, axes = self.kernel.values.unflatten(1, self.kernel.taps.shape), self.kernel.taps.axes
        gaps = (values - values.flip(axes).roll((1,) * len(axes), axes).conj()).abs().flatten(1).amax(1)
        if (gaps > ASYMMETRY * self.system.eps * self.kernel.values.norm(dim=1)).any():
            return "not symmetric"
        return None if (self.inverse.real > 0).all() else "symmetric but not positive definite"

    def slogdet(self) -> tuple[Tensor, Tensor]:
        inverse, logs = self.inverse, -self.inverse.abs().log()
        if self.kernel.is_complex:
            return (-1j * inverse.angle().flatten(1).sum(1)).exp(), 2 * logs.flatten(1).sum(1)
        # A real transform leaves out the conjugates of these. Only an eigenvalue that is its own has a sign.
        shape = self.kernel.taps.shape
        logs[..., 1 : (shape[-1] + 1) // 2] *= 2
        own = inverse[tuple(slice(0, None, size if size % 2 else size // 2) for size in (1, 1, *shape))]
        return own.real.sign().flatten(1).prod(1), logs.flatten(1).sum(1)

    def _first_column(self) -> Tensor:
        """Of the inverse, `(matrices, n)`."""
        return self.kernel.restore(self.inverse, self.kernel.taps.shape).flatten(1)

    def logdet_gradient(self) -> Tensor:
        return self.kernel.gradient(self._first_column())

    def inverse_diagonal(self) -> Tensor:
        return self._first_column()[:, :1].real.repeat(1, self.system.n)

    def sample(self, noise: Tensor) -> Tensor:
        return self.kernel.multiply(self.inverse.real.sqrt(), noise).contiguous()
