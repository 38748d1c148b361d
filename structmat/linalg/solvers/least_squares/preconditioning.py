"""Preconditioners for AᵀA + P, which has no entries to factor."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ....pattern.geometry import Geometry
from ...normal_equations import NormalEquations
from ...preconditioners import jacobi
from ...solver import Preconditioner


def preconditioner_for(system: NormalEquations) -> Preconditioner:
    """On an image, a circulant if that clearly does better than the diagonal."""
    diagonal = _diagonal(system)
    if (grid := _image(system)) is None:
        return diagonal
    circulant, noise = _circulant(system, grid), system.noise()
    product = system.apply(noise)

    def spread(apply: Callable[[Tensor], Tensor]) -> Tensor:
        """The variance of the preconditioned matrix's eigenvalues, over their squared mean."""
        y = apply(product)
        return (system.dot(y, y) * system.dot(noise, noise) / system.dot(y, noise).square()).max() - 1

    return circulant if spread(circulant.apply) < spread(diagonal.apply) / 2 else diagonal


def _diagonal(system: NormalEquations) -> Preconditioner:
    """Only where it varies widely. It would spread the one eigenvalue that a ridge has where A is blind."""
    low, high = system.diagonal.aminmax(dim=1)
    is_even = (system.is_ridge and system.m < system.n) or (high <= 4 * low).all()
    return Preconditioner(torch.clone) if is_even else jacobi.make(system)


def _image(system: NormalEquations) -> Geometry | None:
    """The whole grid that the penalty or A has the unknowns on."""
    of_data = system.data[0]._metadata
    grids = system.pattern._metadata.grid, of_data.grid, of_data.sides[1]
    return next((grid for grid in grids if grid and not grid.masked and grid.n_nodes == system.n), None)


def _circulant(system: NormalEquations, grid: Geometry) -> Preconditioner:
    """Blurs and projections treat all pixels about alike, so the response to the middle one stands for all."""
    shape, axes = grid.shape, tuple(range(1, 1 + len(grid.shape)))
    impulse = system.theta.new_zeros(system.count, *shape)
    impulse.flatten(1)[:, 0] = 1
    impulse = torch.fft.fftshift(impulse, axes)
    response = system.apply(impulse.view(system.count, -1, 1)).view(*impulse.shape, 1)
    for axis, size, wraps in zip(axes, shape, grid.periodic, strict=True):
        if not wraps:  # a taper, so that the image's edge does not ring
            lags = torch.arange(size, device=system.device) - size // 2
            response.movedim(axis, -1).mul_(1 - lags.abs() / (size // 2 + 1))
    transform = functools.partial(torch.fft.rfftn, dim=axes)
    eigenvalues = transform(torch.fft.ifftshift(response, axes)).real.abs()
    inverse = 1 / eigenvalues.clamp(min=eigenvalues.amax(axes, keepdim=True) / system.limit)

    def apply(r: Tensor) -> Tensor:
        spectra = transform(r.unflatten(1, shape)).mul_(inverse)
        return torch.fft.irfftn(spectra, shape, axes).flatten(1, -2).contiguous()

    return Preconditioner(apply, stride=1)
