"""The terms of a convolution, described by its sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ..._util.checks import as_int
from ..._util.memory import require_memory
from ..structure import Structure
from .factored import Factored
from .runs import Runs
from .storage import CHUNK


@dataclass(frozen=True, eq=False)
class Convolution(Factored):
    """`torch.nn.ConvNd`, with θ as its flattened weight. `padding` is both sides' together."""

    in_channels: int
    out_channels: int
    sizes: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    gaps: tuple[int, ...]
    padding: tuple[int, ...]
    is_transposed: bool = field(default=False, kw_only=True)
    has_constants = False

    @property
    def outputs(self) -> tuple[int, ...]:
        axes = zip(self.sizes, self.kernel, self.strides, self.gaps, self.padding, strict=True)
        return tuple((size + pad - gap * (k - 1) - 1) // stride + 1 for size, k, stride, gap, pad in axes)

    @property
    def shape(self) -> tuple[int, int]:
        """Before any transpose."""
        return self.out_channels * math.prod(self.outputs), self.in_channels * math.prod(self.sizes)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels, *self.kernel

    def structure(self) -> Structure:
        shape = as_int(self.shape[0], "The output size"), as_int(self.shape[1], "The input size")
        require_memory(100 * max(self.kernel), f"A kernel of size {self.kernel}", "Use a smaller one.")
        result = Structure(shape, as_int(math.prod(self.weight_shape), "The number of weights"), self, True)
        if self.in_channels == self.out_channels == 1 and self.outputs == self.sizes:
            result.image = self.sizes, (False,) * len(self.sizes)
        return result

    def _reach(self, axis: int, taps: Array) -> tuple[Array, Array, Array]:
        """For these taps: the input under output 0, the first output that reads inside, and how many do."""
        shift, stride = taps * self.gaps[axis] - self.padding[axis] // 2, self.strides[axis]
        first = np.maximum(-(shift // stride), 0)
        stop = np.minimum((self.sizes[axis] - 1 - shift) // stride + 1, self.outputs[axis])
        return shift, first, np.maximum(stop - first, 0)

    @cached_property
    def n_terms(self) -> int:
        counts = (sum(self._reach(axis, np.arange(k))[2].tolist()) for axis, k in enumerate(self.kernel))
        return self.in_channels * self.out_channels * math.prod(counts)

    def state(self) -> dict[str, Any]:
        return {"convolution": astuple(self)[:-1]}

    def transposed(self) -> Convolution:
        return replace(self, is_transposed=not self.is_transposed)

    def largest_coefficient(self) -> float:
        return 1

    def has_only_signs(self) -> bool:
        return True

    def magnitudes(self) -> Convolution:
        return self

    def factors(self) -> list[Structure]:
        """The channels, and then a line for each axis."""
        rows, width = np.arange(self.out_channels), self.in_channels
        channels = Runs.of((rows, 0, rows * width), (0, 1, 1), width)
        axes = zip(self.sizes, self.kernel, self.strides, self.gaps, self.padding, strict=True)
        lines = [Convolution(1, 1, *((value,) for value in axis)) for axis in axes]
        factors = [
            Structure((len(rows), width), len(rows) * width, channels, True),
            *(Structure(line.shape, line.kernel[0], line.explicit(), True) for line in lines),
        ]
        return [factor.transposed() for factor in factors] if self.is_transposed else factors

    def explicit(self) -> Runs:
        return self._runs(0, self.out_channels * self.in_channels)

    def pieces(self) -> Iterator[Runs]:
        pairs, step = self.out_channels * self.in_channels, max(1, CHUNK // self._runs_per_pair)
        for start in range(0, pairs, step):
            yield self._runs(start, min(start + step, pairs))

    @property
    def _runs_per_pair(self) -> int:
        return math.prod(self.kernel) * math.prod(self.outputs[:-1])

    def _runs(self, start: int, stop: int) -> Runs:
        """For these pairs of channels, one run along the last axis per weight and per output on the other axes."""
        outputs, ndim = self.outputs, len(self.sizes)
        require_memory(
            300 * (stop - start) * self._runs_per_pair,
            f"The terms of a convolution of shape {self.shape}",
            "Products need no such list.",
        )
        pair, *index = np.indices((stop - start, *self.kernel, *outputs[:-1]), sparse=True)
        (rows, cols), taps, places = np.divmod(pair + start, self.in_channels), index[:ndim], index[ndim:]
        _, first, length = self._reach(ndim - 1, taps[-1])
        for a, place in enumerate((*places, first)):
            source = place * self.strides[a] + self._reach(a, taps[a])[0]
            length = np.where((source >= 0) & (source < self.sizes[a]), length, 0)
            rows, cols = rows * outputs[a] + place, cols * self.sizes[a] + source
        params = (pair + start) * math.prod(self.kernel) + np.ravel_multi_index(taps, self.kernel)
        runs = Runs.of((rows, cols, params), (1, self.strides[-1], 0), length)
        return runs.transposed() if self.is_transposed else runs
