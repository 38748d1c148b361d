"""Toeplitz and circulant matrices and wide shared stencils, which are correlations, through `torch.fft`."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array, number_groups, sort_order
from ..._util.memory import deliver
from ..._util.modes import allows_less_precision
from ...pattern.structure import Structure
from ...pattern.terms import COL, PARAM, ROW, Listed, Runs
from ..choice import CERTAIN, FEW_TERMS, SMALL, Chooser, Layout, Workload
from ..gathered import GROUP_ELEMENTS
from ..plan import Plan, Rates, Sizes, Slots
from ..scatter import widest
from .parts import PartsPlan, Piece

_FEW_TAPS = 16  # up to this, runs beat an FFT
_TRANSFORMS = 6.0  # a step's transforms in double precision, for each n log₂ n, in terms of runs

Image = tuple[tuple[int, ...], tuple[bool, ...]]  # an unmasked grid's shape, and its periodic axes


class Stencil(NamedTuple):
    """`y[p] = Σ filter[d] · x[p + d]`, on images padded to `lengths`. `rest` has the terms that are not such."""

    images: tuple[tuple[int, ...], tuple[int, ...]]  # the shapes of y and of x
    lengths: tuple[int, ...]
    slots: Slots
    rest: Runs


def _cost(chooser: Chooser, workload: Workload) -> float | None:
    if not chooser.is_large(workload) or (stencil := stencil_for(chooser)) is None:
        return None
    if (rates := workload.rates) is None:
        return CERTAIN
    width, n = workload.width, chooser.n_terms
    transforms = transform_cost(math.prod(stencil.lengths), width + 1, rates)
    cost = transforms + width * rates.lane * stencil.rest.n_terms * rates.run_term
    # Where nothing else can win, the other layouts' slow searches are left out.
    return CERTAIN if n >= FEW_TERMS and cost < n * width * rates.blas else cost


def _build(chooser: Chooser) -> Plan:
    stencil = cast(Stencil, chooser.found(_search))
    plan = chooser.kernels.on_theta(FourierPlan(stencil), stencil.slots, chooser.n_params)
    rest = Structure(chooser.shape, chooser.n_params, stencil.rest)
    if not rest.n_terms:
        return plan
    return PartsPlan([Piece(lambda *_: plan), Piece(chooser.of(rest).plan)])


LAYOUT = Layout(_cost, _build)


def transform_cost(size: int, count: float, rates: Rates) -> float:
    """A step's transforms of `count` images."""
    return count * size * math.log2(size) * rates.run_term * _TRANSFORMS + 4 * rates.call


def transform_dtype(data: Tensor) -> torch.dtype:
    """Each output's error is relative to the largest, so single precision is used only where it was allowed."""
    return torch.float32 if data.itemsize < 8 and allows_less_precision(data) else torch.float64


def transformable(data: Tensor) -> Tensor:
    return data.to(transform_dtype(data))


def stencil_for(chooser: Chooser) -> Stencil | None:
    """If the terms have one, and the device has double precision."""
    return chooser.found(_search)


def _search(chooser: Chooser) -> Stencil | None:
    has_taps = chooser.n_terms >= max(SMALL, _FEW_TAPS * max(chooser.shape))
    runs = has_taps and widest(chooser.kernels.device) == torch.float64 and chooser.explicit.as_runs()
    return find_stencil(runs, chooser.shape, chooser.image) if runs else None


def find_stencil(runs: Runs, shape: tuple[int, int], image: Image | None) -> Stencil | None:
    """The stencil that covers most terms: on the grid if there is one, and else along whole diagonals."""
    shared = (runs.step[:PARAM] == 1).all(0) & (runs.step[PARAM] == 0)
    if 2 * runs.length[shared].sum(dtype=np.float64) <= runs.n_terms:
        return None
    flat = ((shape[0],), (shape[1],))
    ways = (
        [((image[0], image[0]), image[1])]
        if image
        else [(flat, (True,))] * (shape[0] == shape[1]) + [(flat, (False,))]
    )
    found = [_stencil(runs, np.flatnonzero(shared), *way) for way in ways]
    return min(filter(None, found), key=lambda stencil: stencil.rest.n_terms, default=None)


def _stencil(
    runs: Runs, which: Array, images: tuple[tuple[int, ...], tuple[int, ...]], periodic: tuple[bool, ...]
) -> Stencil | None:
    part, wraps = runs.take(which), np.array(periodic)[:, None]
    outputs, inputs = (np.array(sizes)[:, None] for sizes in images)
    ends = [
        [np.array(np.unravel_index(end[axis], images[axis])) for axis in (ROW, COL)]
        for end in (part.start, part.last)
    ]
    offset, at_end = (np.where(wraps, (q - p) % inputs, q - p) for p, q in ends)
    # A run keeps its offset if its ends agree, and it moves by 0 along the axes that it passes through whole.
    moves = np.cumsum(ends[0][0] != ends[1][0], 0)
    inner = np.concatenate([np.zeros_like(moves[:1]), moves[:-1]]) > 0
    steady = (offset == at_end).all(0) & ~(inner & (offset != 0)).any(0)
    # A tap is an offset, a parameter and a coefficient. Its runs must cover each of its pixels once.
    tap, first = number_groups(*offset, part.params, part.coefs)
    order = sort_order(tap, part.start[ROW])
    clash = (np.diff(tap[order]) == 0) & (np.diff(part.start[ROW, order]) < part.length[order[:-1]])
    steady[order[1:][clash]] = False
    offset = offset[:, first]
    pixels = np.where(
        wraps, outputs, np.minimum(outputs + np.minimum(offset, 0), inputs - np.maximum(offset, 0))
    ).prod(0)
    whole = (np.bincount(tap, part.length) == pixels) & (np.bincount(tap, ~steady) == 0)
    if 2 * pixels[whole].sum(dtype=np.float64) <= runs.n_terms:
        return None
    offset, taps = offset[:, whole], part.take(first[whole])
    needed = np.maximum(
        inputs[:, 0] - np.minimum(offset.min(1), 0), outputs[:, 0] + np.maximum(offset.max(1), 0)
    )
    lengths = tuple(
        size if wrap else _fast_length(int(n))
        for size, wrap, n in zip(images[1], periodic, needed, strict=True)
    )
    places = np.ravel_multi_index(tuple(offset), lengths, mode="wrap")
    rest = np.ones(len(runs.length), bool)
    rest[which[whole[tap]]] = False
    return Stencil(
        images,
        lengths,
        Slots(Listed(places, places, taps.params, taps.coefs), math.prod(lengths)),
        runs.take(rest),
    )


def _fast_length(least: int) -> int:
    """The first length from `least` on that is a power of two times a small odd number."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))


class FourierPlan(Plan):
    """A plan whose θ is the padded filter.

    Setting a transform up costs as much as several small images. So the filter is transformed as one more image
    after x's, and its gradient after dx's. Spectra are `(matrices, images, *frequencies)`.
    """

    keeps_values = True

    def __init__(self, stencil: Stencil) -> None:
        self.stencil, self.images, self.lengths = stencil, stencil.images, stencil.lengths
        self.axes = tuple(range(-len(self.lengths), 0))
        self.corners: list[Any] = [(..., *map(slice, image)) for image in self.images]

    def _images(self, data: Tensor, sizes: Sizes, side: int) -> Tensor:
        """A view as `(matrices, batch, features, *image)`."""
        if sizes.features == 1:
            return data.view(*sizes, *self.images[side])
        return data.view(*sizes[:2], *self.images[side], sizes.features).movedim(-1, 2)

    def _spectrum(self, data: Tensor, sizes: Sizes, side: int) -> Tensor:
        images = transformable(self._images(data, sizes, side))
        return torch.fft.rfftn(images, self.lengths, self.axes).flatten(1, 2)

    def _spectra(self, theta: Tensor, x: Tensor, sizes: Sizes, side: int, again: bool) -> Sequence[Tensor]:
        """Those of x and of the filter, for a product or `again` for its backward pass."""
        width, is_padded = sizes.batch * sizes.features, self.images[side] != self.lengths
        stack = (x.new_zeros if is_padded else x.new_empty)(
            (sizes.matrices, width + 1, *self.lengths), dtype=transform_dtype(x)
        )
        images, weights = stack.split_with_sizes((width, 1), 1)
        images = images[self.corners[side]] if is_padded else images
        images.unflatten(1, sizes[1:]).copy_(self._images(x, sizes, side))
        weights.copy_(theta.view(weights.shape))
        return torch.fft.rfftn(stack, self.lengths, self.axes).split_with_sizes((width, 1), 1)

    def _write(self, images: Tensor, out: Tensor, sizes: Sizes, side: int) -> None:
        images = images if self.images[side] == self.lengths else images[self.corners[side]]
        deliver(out, self._images(out, sizes, side), images)

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        of_x, weights = self._spectra(theta, x, sizes, not transpose, False)
        of_y = of_x * (weights if transpose else weights.conj_physical())
        self._write(torch.fft.irfftn(of_y, self.lengths, self.axes), out, sizes, transpose)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        total = self._spectrum(g, sizes, ROW).conj_physical_().mul_(self._spectrum(x, sizes, COL)).sum(1)
        deliver(out, out, torch.fft.irfftn(total, self.lengths, self.axes))

    def backward(
        self,
        theta: Tensor,
        g: Tensor,
        x: Tensor,
        dtheta: Tensor,
        dx: Tensor,
        sizes: Sizes,
        transpose: bool,
        constants: bool,
    ) -> None:
        of_x, weights = self._spectra(theta, x, sizes, not transpose, True)
        of_g, parts = self._spectrum(g, sizes, transpose), (sizes.batch * sizes.features, 1)
        stack = of_g.new_empty((sizes.matrices, sum(parts), *of_g.shape[2:]))
        of_dx, of_dtheta = stack.split_with_sizes(parts, 1)
        torch.mul(of_g, weights.conj_physical() if transpose else weights, out=of_dx)
        torch.sum(of_g.conj_physical_().mul_(of_x), 1, True, out=of_dtheta)
        if transpose:
            of_dtheta.conj_physical_()
        images, dweights = torch.fft.irfftn(stack, self.lengths, self.axes).split_with_sizes(parts, 1)
        dtheta.copy_(dweights.view(dtheta.shape))
        self._write(images, dx, sizes, not transpose)

    def prepared(self, for_many: bool) -> Plan:
        return _KeptSpectra(self.stencil)


class _KeptSpectra(FourierPlan):
    """It keeps the last product's spectra, if they are small, for that product's backward pass."""

    kept: tuple[weakref.ref[Tensor], tuple[Sizes, int], Sequence[Tensor]] | None = None

    def _spectra(self, theta: Tensor, x: Tensor, sizes: Sizes, side: int, again: bool) -> Sequence[Tensor]:
        kept, self.kept = self.kept, None
        if again and kept and kept[0]() is x and kept[1] == (sizes, side):
            return kept[2]
        spectra = super()._spectra(theta, x, sizes, side, again)
        if not again and x.requires_grad and spectra[0].numel() <= GROUP_ELEMENTS:
            self.kept = weakref.ref(x), (sizes, side), spectra
        return spectra
