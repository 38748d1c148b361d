"""Terms that a builder describes and does not list, so that a product can use what they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._util.arrays import Array
from .._util.checks import as_int, as_shape
from .._util.memory import require_memory
from .storage import PARAM, Deferred, Listed, Placed, Runs, Store, require_terms
from .structure import Structure

#: A structure, with its first row, column and parameter in a larger one.
Part = tuple[Structure, int, int, int]
#: From this many terms on, a part repays a plan of its own.
LARGE_PART = 1 << 18


@dataclass(frozen=True, eq=False)
class Convolution(Deferred):
    """`torch.nn.ConvNd`, with θ as its flattened weight. `padding` is both sides' together."""

    in_channels: int
    out_channels: int
    sizes: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    gaps: tuple[int, ...]
    padding: tuple[int, ...]
    has_constants = False

    @property
    def outputs(self) -> tuple[int, ...]:
        axes = zip(self.sizes, self.kernel, self.strides, self.gaps, self.padding, strict=True)
        return tuple((size + pad - gap * (k - 1) - 1) // stride + 1 for size, k, stride, gap, pad in axes)

    @property
    def shape(self) -> tuple[int, int]:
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
        return (
            shift,
            first,
            np.maximum(
                np.minimum((self.sizes[axis] - 1 - shift) // stride + 1, self.outputs[axis]) - first, 0
            ),
        )

    @cached_property
    def n_terms(self) -> int:  # type: ignore[override]
        counts = (sum(self._reach(axis, np.arange(k))[2].tolist()) for axis, k in enumerate(self.kernel))
        return self.in_channels * self.out_channels * math.prod(counts)

    def make(self) -> Runs:
        """One run along the last axis, for each weight and each output position on the other axes."""
        outputs, ndim = self.outputs, len(self.sizes)
        count = math.prod(self.weight_shape) * math.prod(outputs[:-1])
        require_memory(
            300 * count, f"The terms of a convolution of shape {self.shape}", "Products need no such list."
        )
        index = np.indices((*self.weight_shape, *outputs[:-1]), sparse=True)
        rows, cols, taps, places = index[0], index[1], index[2 : 2 + ndim], index[2 + ndim :]
        _, first, length = self._reach(ndim - 1, taps[-1])
        for a, place in enumerate((*places, first)):
            source = place * self.strides[a] + self._reach(a, taps[a])[0]
            length = np.where((source >= 0) & (source < self.sizes[a]), length, 0)
            rows, cols = rows * outputs[a] + place, cols * self.sizes[a] + source
        params = np.ravel_multi_index(index[: 2 + ndim], self.weight_shape)
        return Runs.of((rows, cols, params), (1, self.strides[-1], 0), length)


class Kronecker(Deferred):
    """The Kronecker product of two structures. `fixed` says which of them has only constants."""

    def __init__(self, left: Structure, right: Structure, fixed: int) -> None:
        self.factors, self.fixed = (left, right), fixed
        self.n_terms = left.n_terms * right.n_terms
        self.has_constants = bool(self.n_terms) and self.factors[1 - fixed].has_constants

    def structure(self) -> Structure:
        left, right = self.factors
        if not math.isfinite(math.prod(float(np.abs(s.store.coefs).max(initial=0)) for s in self.factors)):
            raise ValueError(
                "Coefficients must be finite, but a product of two overflows. Use smaller factors."
            )
        shape = as_shape((left.shape[0] * right.shape[0], left.shape[1] * right.shape[1]))
        return Structure(shape, self.factors[1 - self.fixed].n_params, self, left.distinct and right.distinct)

    def make(self) -> Listed:
        require_terms(self.n_terms, "Listing this Kronecker product", 48)
        (p, q), (height, width) = (factor.store.listed() for factor in self.factors), self.factors[1].shape
        return Listed(
            np.add.outer(p.rows * height, q.rows).ravel(),
            np.add.outer(p.cols * width, q.cols).ravel(),
            np.maximum.outer(p.params, q.params).ravel(),  # the fixed factor's are all -1
            np.multiply.outer(p.coefs, q.coefs).ravel(),
        )


class Assembled(Deferred):
    """A sum or a block matrix with parts that would lose their layout if all the terms were joined."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = tuple(parts)
        self.n_terms = sum(part.n_terms for part, *_ in parts)
        self.has_constants = any(part.has_constants for part, *_ in parts)

    @property
    def in_runs(self) -> bool:
        terms = (part.terms for part, *_ in self.parts)
        return all(isinstance(t, Runs) or (isinstance(t, Deferred) and t.in_runs) for t in terms)

    def make(self) -> Store:
        parts = tuple((part.store, row, col, param) for part, row, col, param in self.parts)
        Placed.require_room([store for store, *_ in parts])
        return Placed(parts, self.n_terms, self.has_constants).make()


def is_described(s: Structure) -> bool:
    return isinstance((s.mirror or s).terms, Convolution | Kronecker | Assembled)


def has_own_layout(s: Structure) -> bool:
    """Whether it is large, and either a builder's form or a wide stencil."""
    if s.n_terms < LARGE_PART or not s.n_params:
        return False
    if is_described(s):
        return True
    runs = s.terms
    return (
        isinstance(runs, Runs)
        and s.n_terms >= 64 * max(s.shape)
        and runs.is_diagonal
        and not runs.step[PARAM].any()
    )


class Transposed(Deferred):
    def __init__(self, terms: Deferred) -> None:
        self.terms, self.n_terms, self.has_constants = terms, terms.n_terms, terms.has_constants

    @property
    def in_runs(self) -> bool:
        return self.terms.in_runs

    def make(self) -> Store:
        return self.terms.joined().transposed()
