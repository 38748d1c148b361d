"""For a filter that does not wrap around: the inverse of a circulant near it, by FFT on any device."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..filters import Taps
from ..solver import Preconditioner
from ..system import System


def applies(system: System) -> bool:
    return system.taps is not None and system.taps.is_wide


def make(system: System, named: bool) -> Preconditioner:
    if (kernel := system.filter) is None:
        raise ValueError(
            "preconditioner='circulant' needs one filter at every node, as toeplitz, circulant and grid(share=True) "
            "give, plus any diagonal, but this pattern is not of that kind. Use preconditioner='auto'."
        )
    eigenvalues = kernel.eigenvalues(_window(kernel.taps, system.theta))
    sizes = eigenvalues.abs()
    floor = sizes.amax(kernel.taps.axes, keepdim=True) / system.limit
    if system.traits.may_be_definite:  # conjugate gradients need it definite
        eigenvalues = sizes
    inverse, scales = (1 / torch.where(sizes > floor, eigenvalues, floor)).nan_to_num(1, 1, 1), system.ones
    if kernel.diagonal is not None:
        ratios = (kernel.values[:, :1] / kernel.diagonal).abs().sqrt().nan_to_num(0, 0)
        scales = scales * ratios.masked_fill(ratios == 0, 1).repeat(1, kernel.taps.copies)[..., None]

    def by(factors: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda r: kernel.multiply(factors, r * scales).contiguous().mul_(scales)

    return Preconditioner(by(inverse), stride=2, transposed=by(inverse.conj()))


def _window(taps: Taps, like: Tensor) -> Tensor:
    """Parzen's, along each axis that does not wrap. It makes each eigenvalue a Rayleigh quotient of the matrix."""
    window = like.new_ones(())
    for size, length in zip(taps.shape, taps.lengths, strict=True):
        places = torch.arange(length, dtype=like.dtype, device=like.device)
        is_below = places > (taps.above if taps.is_toeplitz else length // 2)
        lags = (torch.where(is_below, length - places, places) / size * (size != length)).clamp(max=1)
        window = window[..., None] * (2 * (1 - lags) ** 3 - (1 - 2 * lags).clamp(min=0) ** 3)
    return window
