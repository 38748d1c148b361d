"""Matrices that apply one filter at every node: circulants, Toeplitz matrices and shared stencils on a grid."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._util.arrays import Array
from .._util.cache import cached
from ..kernels import outer
from ..kernels.layouts.fourier import Stencil, find_stencil
from ..kernels.sums import row_sums
from ..pattern import Pattern
from ..pattern.structure import Structure
from ..pattern.terms import COL, ROW

#: A filter with more taps than this is wide. Sparse factors suit a narrower one.
FEW_TAPS = 32
#: A Toeplitz matrix with fewer rows than this may as well be dense.
LARGE_FROM = 512


class Taps:
    """Where θ lies in the filter: (W x)[p] = Σ filter[d] · x[p + d], on an image padded to `lengths`, plus a diagonal.

    `copies` is 2 if the pattern is the real form of a complex matrix, and all else is then about that matrix.
    """

    def __init__(self, stencil: Stencil, offsets: Array, n_params: int, copies: int) -> None:
        self.shape, self.lengths, self.copies = stencil.images[0], stencil.lengths, copies
        self.n, self.axes = math.prod(self.shape), tuple(range(-len(self.shape), 0))
        (terms, size), rest = stencil.slots, stencil.rest.listed()
        terms = terms.listed()
        #: Their row sums are the filter, and what else lies on the diagonal.
        self.slots, self.diagonal = (
            Structure((rows, 1), n_params, replace(part, cols=0 * part.cols))
            for rows, part in ((size, terms), (self.n, rest))
        )
        self.are_theta, self.is_circular = stencil.slots.are_theta(n_params), self.lengths == self.shape
        #: How many diagonals the matrix reaches above and below the main one.
        self.above, self.below = int(offsets.max(initial=0)), -int(offsets.min(initial=0))
        self.is_wide = len(np.unique(terms.rows)) > FEW_TAPS
        self.is_toeplitz = len(self.shape) == 1 and not self.is_circular
        self.is_large_toeplitz = self.is_toeplitz and self.is_wide and self.n >= LARGE_FROM


def taps_of(pattern: Pattern, is_complex: bool) -> Taps | None:
    """Only where parameters are shared is there a search."""
    structure = pattern._structure
    return None if structure.n_terms < 2 * structure.n_params else cached(pattern, _find_taps, 1 + is_complex)


def _find_taps(pattern: Pattern, copies: int) -> Taps | None:
    structure, metadata = pattern._structure, pattern._metadata
    n, grid = structure.shape[0] // copies, metadata.grid or metadata.sides[0]
    if structure.shape[0] != structure.shape[1] or not n or not (runs := structure.terms.find_runs()):
        return None
    if copies == 2:
        runs = runs.clipped(ROW, 0, n).clipped(COL, 0, n)
    is_image = grid is not None and not grid.masked and grid.n_nodes == n
    stencil = find_stencil(runs, (n, n), (grid.shape, grid.periodic) if grid and is_image else None)
    if stencil is None or stencil.rest.on_diagonal().n_terms != stencil.rest.n_terms:
        return None
    return Taps(stencil, runs.start[COL] - runs.start[ROW], structure.n_params // copies**2, copies)


class Filter:
    """The values that θ, `(matrices, n_params)`, gives the taps. Where the diagonal varies, they have its median.

    Images are `(matrices, k, *shape)`, and complex if the matrix is.
    """

    def __init__(self, taps: Taps, theta: Tensor, backend: str) -> None:
        self.taps, self.backend, self.is_complex = taps, backend, taps.copies == 2
        if self.is_complex:
            real, _, imaginary, _ = theta.tensor_split(4, -1)
            theta = torch.complex(real, imaginary)
        values = theta if taps.are_theta else row_sums(taps.slots, theta, backend)
        #: The whole diagonal, `(matrices, n)`, unless the taps are all of it.
        self.diagonal: Tensor | None = None
        if taps.diagonal.n_terms:
            self.diagonal = row_sums(taps.diagonal, theta, backend) + values[:, :1]
            middle = self.diagonal.abs().argsort(stable=True, dim=1)[:, taps.n // 2, None]
            values = torch.cat([self.diagonal.gather(1, middle), values[:, 1:]], 1)
        #: `(matrices, size)`, row-major over `taps.lengths`. Negative offsets wrap around.
        self.values = values

    @cached_property
    def is_exact(self) -> bool:
        """Whether the diagonal is even, to rounding, as a periodic Laplacian's is."""
        centre, eps = self.values[:, :1], torch.finfo(self.values.dtype).eps
        return self.diagonal is None or bool(((self.diagonal - centre).abs() <= 8 * eps * centre.abs()).all())

    def transform(self, images: Tensor, lengths: tuple[int, ...]) -> Tensor:
        return (torch.fft.fftn if self.is_complex else torch.fft.rfftn)(images, lengths, self.taps.axes)

    def restore(self, spectra: Tensor, lengths: tuple[int, ...]) -> Tensor:
        return (torch.fft.ifftn if self.is_complex else torch.fft.irfftn)(spectra, lengths, self.taps.axes)

    def eigenvalues(self, window: Tensor | None = None) -> Tensor:
        """Those of the circulant on the padded image, in the order of `transform`: `(matrices, 1, ...)`."""
        values = self.values.view(-1, 1, *self.taps.lengths)
        values = values if window is None else values * window
        return self.transform(values.conj(), self.taps.lengths).conj_physical_()

    def through(self, function: Callable[[Tensor], Tensor], b: Tensor) -> Tensor:
        """A function of images, on a system's node data."""
        rows = (torch.complex(*b.tensor_split(2, 1)) if self.is_complex else b).mT
        x = function(rows.unflatten(2, self.taps.shape)).flatten(2).mT
        return torch.cat([x.real, x.imag], 1) if self.is_complex else x

    def multiply(self, eigenvalues: Tensor, b: Tensor) -> Tensor:
        """By the corner of the circulant that has these."""
        taps = self.taps

        def on_images(images: Tensor) -> Tensor:
            padded = self.restore(self.transform(images, taps.lengths).mul_(eigenvalues), taps.lengths)
            return padded if taps.is_circular else padded[(slice(None),) * 2 + tuple(map(slice, taps.shape))]

        return self.through(on_images, b)

    def gradient(self, per_tap: Tensor) -> Tensor:
        """In a circulant's θ, from the gradient in any one entry of each tap, `(matrices, n)`."""
        taps, one = self.taps, per_tap.new_ones(len(per_tap), 1)
        gradient = taps.n * outer(taps.slots, self.backend, per_tap, one, -1, 1)
        if taps.diagonal.n_terms:
            gradient += outer(taps.diagonal, self.backend, per_tap[:, :1].repeat(1, taps.n), one, -1, 1)
        if not self.is_complex:
            return gradient
        return torch.cat([gradient.real, gradient.imag, -gradient.imag, gradient.real], -1)

    def column_and_row(self) -> tuple[Tensor, Tensor]:
        """A Toeplitz matrix's first ones, `(matrices, n)`."""
        taps, values = self.taps, self.values
        ends = values.flip(1).roll(1, 1)[:, : taps.below + 1], values[:, : taps.above + 1]
        column, row = (F.pad(end, (0, taps.n - end.shape[1])) for end in ends)
        return column, row
