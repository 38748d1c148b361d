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
        nodes = chooser.nodes
        self.images, self.lengths, slots, _ = cast(Stencil, stencil_for(nodes))
        taps, self.axes = slots.terms.listed(), tuple(range(2, 2 + len(self.lengths)))
        self.filters = NodeSums(
            nodes.kernels, (slots.size, nodes.n_params), taps.rows, taps.params, taps.coefs
        )

    def _spectrum(self, data: Tensor, image: tuple[int, ...]) -> Tensor:
        """From `(matrices, a, nodes, b)` to `(matrices, *frequencies, a, b)`."""
        spectrum = torch.fft.rfftn(transformable(data).unflatten(2, image), self.lengths, self.axes)
        return spectrum.contiguous().movedim(1, -2)  # a transposition within each sample stays in cache

    def _restored(self, spectrum: Tensor, image: tuple[int, ...]) -> Tensor:
        """The other way, but with the image's axes apart."""
        values = torch.fft.irfftn(spectrum.movedim(-2, 1).contiguous(), self.lengths, self.axes)
        return values if image == self.lengths else values[:, :, *map(slice, image)]

    def run(self, source: Tensor, product: Pair | None, outer: Pair | None) -> None:
        with without_autocast(source):
            of_source = self._spectrum(source, self.images[COL])
            if product is not None:
                weights, out = product
                filters = self._spectrum(self.filters(weights.mT, 1).transpose(1, 2), self.lengths)
                values = self._restored(of_source @ filters.conj_physical_(), self.images[ROW])
                out.unflatten(2, self.images[ROW]).copy_(values)
            if outer is not None:
                other, dweights = outer
                of_other = self._spectrum(other, self.images[ROW]).conj_physical_()
                dfilters = self._restored(of_other.mT @ of_source, self.lengths).flatten(2, -2)
                dweights.copy_(self.filters(dfilters.transpose(1, 2).to(source.dtype), 1, True))


METHOD = Method(_cost, FourierSide)
