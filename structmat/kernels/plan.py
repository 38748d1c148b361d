"""What a backend supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, offsets_of
from .._util.memory import empty
from .._util.streams import lasting
from ..pattern.terms import PARAM, ROW, Explicit, Listed, Runs, Storage, are_ones

_KEPT_PASSES = 64


class Sizes(NamedTuple):
    """θ is `(matrices, n_params)`, and node data is `(matrices, batch, nodes, features)`."""

    matrices: int
    batch: int
    features: int

    def view(self, data: Tensor) -> Tensor:
        return data.view(self.matrices, self.batch, -1, self.features)


class Contraction(NamedTuple):
    """All that a pass over the terms depends on, other than the tensors' values."""

    sizes: Sizes
    dtype: torch.dtype
    multiplies: bool  # `out = W·source`, or `Wᵀ·source`
    dots: bool  # dθ, from `source` and from `other`, which lies on `out`'s side. Alone, it is not transposed
    transpose: bool = False
    constants: bool = False
    #: The first two strides of `source` and of `other`, where they come as a plan that `takes_heads` allows.
    strides: tuple[tuple[int, ...] | None, tuple[int, ...] | None] = (None, None)


#: Takes θ, `source`, `out`, `other` and dθ. Those that its contraction does not need are `None`.
Pass = Callable[[Any, Tensor, Any, Any, Any], None]


class Plan(ABC):
    """The contractions of one structure on one device.

    Tensors arrive contiguous, not empty, of one real dtype and with checked sizes, but in the caller's
    shape: `sizes` says how to read them. Outputs arrive uninitialised, and every element must be written.
    A plan keeps nothing that depends on θ, may be used by several threads at once, and must not refer to
    its `Structure`, which owns it.
    """

    #: Whether float16 and bfloat16 are taken as they are. Otherwise they are converted to float32.
    takes_half = False
    #: Whether a product's laid-out values are worth keeping for its backward pass.
    keeps_values = False
    #: Whether x and g may come to `bind` as `(matrices, nodes, features)` with the first two axes swapped in memory.
    takes_heads = False
    #: Whether, for one matrix and one feature, it writes node data only through `deliver`, and so needs no memory.
    delivers = False

    @abstractmethod
    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        """`out = W·x`, or `Wᵀ·x`. The constant terms are left out unless `constants`."""

    @abstractmethod
    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        """`out[param] = Σ coef · g[row] · x[col]`, over terms, batch and features."""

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
        """Both gradients of `product`. Override it where one pass can give both."""
        self.product(theta, g, dx, sizes, not transpose, constants)
        self.outer(*((x, g) if transpose else (g, x)), dtheta, sizes)

    def outers(self, gs: Sequence[Tensor], xs: Sequence[Tensor], out: Tensor, sizes: Sizes) -> None:
        """The sum of `outer` over pairs that each have these sizes."""
        self.outer(joined(gs, sizes), joined(xs, sizes), out, sizes._replace(batch=len(xs) * sizes.batch))

    def bind(self, contraction: Contraction) -> Pass:
        """`product`, `outer` or `backward`, which callers keep. Override it to decide once what each would decide."""
        sizes, _, multiplies, dots, transpose, constants, _ = contraction
        if not dots:
            return lambda theta, x, out, *_: self.product(theta, x, out, sizes, transpose, constants)
        if not multiplies:
            return lambda _, x, __, g, dtheta: self.outer(g, x, dtheta, sizes)
        return lambda theta, g, dx, x, dtheta: self.backward(
            theta, g, x, dtheta, dx, sizes, not transpose, constants
        )

    def prepared(self, for_many: bool) -> Plan:
        """A plan for one θ only, which may remember what it makes of it: for one step, or `for_many` products."""
        return self


class BindingPlan(Plan):
    """A plan that supplies `bind`, and takes the three contractions from it. Those take only contiguous tensors."""

    @abstractmethod
    def bind(self, contraction: Contraction) -> Pass: ...

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        self.bind(Contraction(sizes, x.dtype, True, False, transpose, constants))(theta, x, out, None, None)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        self.bind(Contraction(sizes, x.dtype, False, True))(None, x, None, g, out)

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
        self.bind(Contraction(sizes, x.dtype, True, True, not transpose, constants))(theta, g, dx, x, dtheta)


def kept_pass(passes: dict[Any, Pass], make: Callable[..., Pass], *arguments: Any) -> Pass:
    """`make(*arguments)`, kept among a few others. It must not refer to the owner of `passes`."""
    found = passes.get(arguments)
    if found is None:
        if len(passes) >= _KEPT_PASSES:
            passes.clear()
        found = passes[arguments] = make(*arguments)
    return found


def joined(data: Sequence[Tensor], sizes: Sizes) -> Tensor:
    """Node data of these sizes, as one batch."""
    room = empty((sizes.matrices, len(data) * data[0].numel() // sizes.matrices), data[0])
    return torch.cat([t.view(sizes.matrices, -1) for t in data], 1, out=room)


#: A part's plan for these sizes and this data.
Planner = Callable[[Sizes, Tensor], Plan]


class Slots(NamedTuple):
    """How θ fills a layout's array of `size` values: `values[row] += coef * theta[param]`.

    The columns of `terms` mean nothing.
    """

    terms: Explicit
    size: int

    def are_theta(self, n_params: int) -> bool:
        """Whether the values are θ as it stands."""
        terms = self.terms
        if not self.size == n_params == terms.n_terms or terms.has_constants or not are_ones(terms.coefs):
            return False
        if (runs := terms.as_runs()) and (runs.step[[ROW, PARAM]] == 1).all():
            return bool((runs.start[[ROW, PARAM]] == offsets_of(runs.length)[:-1]).all())
        listed = terms.listed()
        return np.array_equal(listed.rows, np.arange(n_params)) and np.array_equal(listed.rows, listed.params)


class Panels(NamedTuple):
    """Dense blocks, each of whole rows, stored row-major one after another. Rows in none are empty.

    `blocks` is `(panels, 4)`: first row, end row, first column, end column.
    """

    blocks: Array

    @property
    def offsets(self) -> Array:
        top, bottom, left, right = self.blocks.T
        return offsets_of((bottom - top) * (right - left))


class PanelStyle(NamedTuple):
    """What suits a device's BLAS."""

    fill: int = 16  # the most values per term
    most: int | None = None  # the most panels
    align: int = 1  # columns start and end at multiples of this


class RowTable(NamedTuple):
    """Row `r` has the entries `starts[r]` to `starts[r + 1]`, by ascending column. There is at least one."""

    starts: Array
    cols: Array
    params: Array
    n_cols: int


class Extremes(ABC):
    """Tensors arrive as for a `Plan`, in float32 or float64. θ is `(matrices, n_params)`."""

    #: Whether `backward` is supplied. Otherwise torch's gather and scatter-add give the gradients.
    has_backward = False

    @abstractmethod
    def forward(
        self, theta: Tensor, x: Tensor, out: Tensor, winners: Tensor, sizes: Sizes, sign: int
    ) -> None:
        """For each row and lane, find the entry e with the largest `sign * theta[params[e]] * x[cols[e]]`.

        `out` gets that product without the sign, and `winners`, which has `out`'s shape and integers of its
        size, gets `e - starts[row]`. An empty row gets 0 and -1. The first NaN wins, and else the first of equals.
        """

    def backward(
        self,
        theta: Tensor,
        x: Tensor,
        winners: Tensor,
        g: Tensor,
        dtheta: Tensor | None,
        dx: Tensor | None,
        sizes: Sizes,
    ) -> None:
        """Add to the gradients that are given, which arrive as zeros."""
        raise NotImplementedError


Pair = tuple[Tensor, Tensor]


class ChannelSide(ABC):
    """W or its transpose, for nodes whose parameters are matrices. Tensors arrive as views, with any strides."""

    @abstractmethod
    def run(self, source: Tensor, product: Pair | None, outer: Pair | None) -> None:
        """Node data is `(matrices, width, nodes, channels)`, and weights are `(matrices, n_params, out, in)`.

        `product` is (weights, out), for `out[row] = Σ coef · weights[param] @ source[col]`. `outer` is (other,
        dweights), for `dweights[param] = Σ coef · other[row] ⊗ source[col]`, summed over the width too.
        """

    def make_tables(self, source: Tensor) -> None:  # noqa: B027
        """Make now all that `run` would make on first use, for data of this width and dtype."""


class Segments(NamedTuple):
    """Segment `s` has the items `starts[s]` to `starts[s + 1]`. There is at least one."""

    starts: Array
    a: Array
    b: Array
    coefs: Array


class BlockSums(ABC):
    @abstractmethod
    def __call__(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        """`out[:, s] = Σ coefs[k] · a[:, a[k]] @ b[:, b[k]]` over segment s, for views of four axes."""


class Rates(NamedTuple):
    """A backend's nanoseconds for the parts of a training step, in one dtype. Only their ratios matter."""

    lane: float  # what one lane counts for in `row_term`, `row_node`, `run_term` and `run`
    reorder: float  # to gather one value from θ, and its gradient back
    row: float  # a term of compressed rows
    row_term: float  # a term and lane
    row_node: float  # a node and lane
    run_term: float  # a term and lane of runs
    run: float  # a run and lane
    panel_value: float
    blas: float  # a panel's value and lane
    call: float  # a call into torch


class Kernels(ABC):
    """A backend on one device: the layouts that it has kernels for. The table in `layouts/` picks among them.

    Only `rows`, `differences` and `on_theta` are required. A backend that gives `rates` supplies the rest too.
    """

    panel_style = PanelStyle()
    most_listed = -1
    #: Whether `rows` and `block_sums` take float16 and bfloat16 as they are.
    takes_half = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def rows(self, terms: Storage, shape: tuple[int, int], n_params: int) -> Plan:
        """The plan that takes any terms. Those that lie `on_device` are best planned there."""

    def listed(self, terms: Listed, shape: tuple[int, int], n_params: int) -> Plan:
        """A plan for one value per node that needs no tables: to derive values, or for up to `most_listed` terms."""
        raise NotImplementedError

    @abstractmethod
    def differences(self, terms: Storage, shape: tuple[int, int], n_params: int, in_runs: bool) -> Plan:
        """A plan that reads each value as its difference from the value at the term's other end.

        So a product adds θ (x[row] − x[col]) to each row, its transpose adds the negative to each column, and
        `outer` multiplies two differences. Coefficients are 1, and `in_runs` promises long diagonal runs.
        """

    def extremes(self, table: RowTable) -> Extremes | None:
        """A fused kernel for `reduce` with max and min. Without one, plain torch does it in chunks."""
        return None

    def resident_extremes(
        self, terms: Storage, starts: Tensor, shape: tuple[int, int], n_params: int
    ) -> Extremes | None:
        """The same for terms `on_device`, which are sorted by row and column. Row `r` begins at `starts[r]`."""
        return None

    def rates(self, dtype: torch.dtype) -> Rates | None:
        return None

    def runs(self, runs: Runs, shape: tuple[int, int], n_params: int) -> Plan:
        raise NotImplementedError

    def panels(self, panels: Panels, shape: tuple[int, int]) -> Plan:
        raise NotImplementedError

    def block_sums(self, segments: Segments) -> BlockSums:
        raise NotImplementedError

    def channel_tiles(
        self, terms: Explicit, shape: tuple[int, int], n_params: int, n_out: int
    ) -> ChannelSide | None:
        """A fused kernel for matrices of channels that many terms share. Without one, `rows` and `bmm` do it."""
        return None

    @abstractmethod
    def on_theta(self, inner: Plan, slots: Slots, n_params: int) -> Plan:
        """`inner`, which takes the values that `slots` describes, as a plan that takes θ."""

    def tree_sums(self, data: Tensor) -> Tensor:
        """From `(matrices, width, n, channels)` to a binary tree of `2 * n` nodes, whose second half is the data.

        Node `k` is the sum of the nodes `2 * k` and `2 * k + 1`. Node 0 is undefined.
        """
        end = data.shape[2]
        tree = data.new_empty((*data.shape[:2], 2 * end, data.shape[3]), dtype=accumulator(data.dtype))
        tree[:, :, end:] = data
        while end > 1:
            first = (end + 1) // 2
            left, right = (tree[:, :, 2 * first + k : 2 * end : 2] for k in (0, 1))
            torch.add(left, right, out=tree[:, :, first:end])
            end = first
        return tree.to(data.dtype)

    def copy(self, out: Tensor, source: Tensor) -> Tensor:
        """`out.copy_(source)`, for views of one shape whose axes may lie in different orders."""
        return out.copy_(source)

    def contiguous(self, data: Tensor) -> Tensor:
        return data if data.is_contiguous() else self.copy(empty(data.shape, data), data)

    def sweeps_well(self, runs: Runs, n_values: int) -> bool:
        return True

    def keeps_order(self, n_terms: int, shape: tuple[int, int], lanes: float) -> bool:
        """Whether `rows` takes a step with untied terms without reordering θ."""
        return False

    def build(self, make: Callable[[], Plan]) -> Plan:
        """Every plan is made through this."""
        return lasting(self.device, make)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of `dtype` are taken."""
    return torch.promote_types(dtype, torch.float32)
