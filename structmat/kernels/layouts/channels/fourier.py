"""A circulant, a Toeplitz matrix or a wide stencil with channels: one complex matrix for each frequency."""

from __future__ import annotations

import math
from typing import cast

import torch
from torch import Tensor

from ...._util.modes import without_autocast
from ....pattern.terms import COL, ROW
from ...choice import CERTAIN, Workload
from ...plan import ChannelSide, Pair
from ..fourier import Stencil, stencil_for, transform_cost, transformable
from .choice import Method, SideChooser
from .sums import NodeSums

# The padded filters may take this many values, or this many times as many as the weights and the data.
_SPARE_VALUES, _SPARE_SHARE = 1 << 22, 4
_COMPLEX = 4  # half as many frequencies as nodes, each with four real products, in double precision


def _cost(chooser: SideChooser, workload: Workload) -> float | None:
    nodes, area, width = chooser.nodes, chooser.area, workload.width
    stencil = stencil_for(nodes) if workload.rates or nodes.is_large(workload) else None
    if stencil is None or stencil.rest.n_terms:
        return None
    size, channels = math.prod(stencil.lengths), sum(chooser.channels)
    if size * area > max(_SPARE_VALUES, _SPARE_SHARE * (nodes.n_params * area + width * size * channels)):
        return None
    if (rates := workload.rates) is None:
        return CERTAIN
    cost = (
        transform_cost(size, width * channels / 2 + area, rates) + _COMPLEX * size * width * area * rates.blas
    )
    return CERTAIN if cost < nodes.n_terms * width * area * rates.blas else None


class FourierSide(ChannelSide):
    def __init__(self, chooser: SideChooser) -> None:
        nodes, self.kernels = chooser.nodes, chooser.nodes.kernels
        self.images, self.lengths, slots, _ = cast(Stencil, stencil_for(nodes))
        taps, self.axes = slots.terms.listed(), tuple(range(3, 3 + len(self.lengths)))
        self.filters = NodeSums(
            nodes.kernels, (slots.size, nodes.n_params), taps.rows, taps.params, taps.coefs
        )

    def _spectrum(self, data: Tensor, image: tuple[int, ...]) -> Tensor:
        """From `(matrices, a, b, nodes)` to `(matrices, frequencies, a, b)`."""
        images = transformable(self.kernels.contiguous(data)).unflatten(3, image)
        return self.kernels.contiguous(
            torch.fft.rfftn(images, self.lengths, self.axes).flatten(3).movedim(3, 1)
        )

    def _restored(self, spectrum: Tensor, image: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The inverse of `_spectrum`, cut down to `image`."""
        spectrum = self.kernels.contiguous(spectrum.movedim(1, 3)).unflatten(3, (*self.lengths[:-1], -1))
        values = torch.fft.irfftn(spectrum, self.lengths, self.axes)
        return (values if image == self.lengths else values[..., *map(slice, image)]).to(dtype).flatten(3)

    def run(self, source: Tensor, product: Pair | None, outer: Pair | None) -> None:
        with without_autocast(source):
            of_source, dtype = self._spectrum(source.mT, self.images[COL]), source.dtype
            if product is not None:
                weights, out = product
                filters = self._spectrum(self.filters(weights.mT, 1).movedim(1, 3), self.lengths)
                values = self._restored(of_source @ filters.conj_physical_(), self.images[ROW], dtype)
                self.kernels.copy(out.mT, values)
            if outer is not None:
                other, dweights = outer
                of_other = self._spectrum(other.mT, self.images[ROW]).conj_physical_()
                dfilters = self._restored(of_other.mT @ of_source, self.lengths, dtype).movedim(3, 1)
                self.kernels.copy(dweights, self.filters(dfilters, 1, True))


METHOD = Method(_cost, FourierSide)
