"""The plan for diagonal runs: grids, bands and stencils."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array, offsets_of, sort_order
from ...pattern.terms import COL, CONSTANT, PARAM, ROW, Runs
from ...simd.launch import MANY_TASKS, Launch, address
from ...simd.widths import lanes_for, tile_width
from ..plan import BindingPlan, Contraction, Pass, Sizes, kept_pass
from .segments import Segments
from .sweep_kernels import GROUP, sweep_features, sweep_nodes

# A block's θ and dθ stay in cache while the batch passes through it.
BLOCK_NODES = 8192
BLOCK_NODES_WITH_FEATURES = 512
BLOCK_TERMS = 1 << 16
_PARAM_CELL = 2048
_NO_PRODUCT, _NO_OUTER = (0,) * 7, (0,) * 14


class _Blocks:
    """The runs' tables for one size of block. Each is made when first needed."""

    def __init__(self, runs: Runs, shape: tuple[int, int], n_params: int, nodes: int) -> None:
        self.runs, self.shape, self.n_params = runs, shape, n_params
        self.count = max(1, -(-max(shape) // nodes), min(runs.n_terms // BLOCK_TERMS, max(shape) // 128))
        self.cells = [64 * max(1, -(-size // (64 * self.count))) for size in shape]

    @cached_property
    def by_row(self) -> Segments:
        return Segments(self.runs.with_axes(ROW, PARAM, COL), self.shape[0], self.cells[0], self.count)

    @cached_property
    def by_col(self) -> Segments:
        return Segments(self.runs.with_axes(COL, PARAM, ROW), self.shape[1], self.cells[1], self.count)

    @cached_property
    def by_param(self) -> Segments:
        moving = self.runs.take(self.runs.step[PARAM] == 1).with_axes(PARAM, ROW, COL)
        return Segments(moving, self.n_params, _PARAM_CELL, self.count, follow=self.cells[0])

    @cached_property
    def shared(self) -> tuple[Runs, tuple[np.ndarray, ...], tuple[int, ...]]:
        runs = self.runs.take((self.runs.step[PARAM] == 0) & (self.runs.params != CONSTANT))
        runs = runs.cut(ROW, self.cells[0])
        runs = runs.take(sort_order(runs.start[ROW] // self.cells[0]))
        tasks = offsets_of(np.bincount(runs.start[ROW] // self.cells[0], minlength=self.count))
        arrays = (tasks, np.ascontiguousarray(np.stack([runs.start[ROW], runs.start[COL], runs.length], 1)))
        return runs, arrays, tuple(map(address, arrays))


class SweepPlan(BindingPlan):
    def __init__(self, runs: Runs, shape: tuple[int, int], n_params: int, subtracts: bool = False) -> None:
        self.shape, self.n_params, self.n_terms, self.subtracts = shape, n_params, runs.n_terms, subtracts
        self.runs, self.blocks = runs, dict[int, _Blocks]()
        self.passes: dict[Any, Pass] = {}

    def split(self, sizes: Sizes) -> tuple[_Blocks, int, int]:
        """The blocks of nodes, the chunks of the batch, and the work. Together they make enough tasks.

        Each chunk has its own copy of dθ, so blocks get smaller before chunks get many.
        """
        matrices, batch, features = sizes
        work = (self.n_terms + self.shape[0]) * matrices * batch * features // 4
        wanted, nodes = (
            min(MANY_TASKS, work >> 15),
            BLOCK_NODES if features == 1 else BLOCK_NODES_WITH_FEATURES,
        )
        least, free_chunks = nodes // 8, max(1, batch // 64)
        while nodes > least and matrices * free_chunks * -(-max(self.shape) // nodes) < wanted:
            nodes //= 2
        blocks = self.blocks.get(nodes) or self.blocks.setdefault(
            nodes, _Blocks(self.runs, self.shape, self.n_params, nodes)
        )
        return (
            blocks,
            max(1, min(max(batch // 4, min(batch, 2)), -(-wanted // (matrices * blocks.count)))),
            work,
        )

    def bind(self, contraction: Contraction) -> Pass:
        return kept_pass(self.passes, self._pass, contraction)

    def outers(self, gs: Sequence[Tensor], xs: Sequence[Tensor], out: Tensor, sizes: Sizes) -> None:
        """The kernel finds each sample where it lies, so nothing is copied."""
        matrices, batch, features = sizes
        firsts = (
            np.array([[t.data_ptr() - side[0].data_ptr() for t in side] for side in (gs, xs)]).T
            // out.itemsize
        )
        samples = np.arange(matrices * batch).reshape(matrices, 1, batch, 1) * features * np.array(self.shape)
        places = np.ascontiguousarray(samples + firsts[:, None])
        whole = Contraction(Sizes(matrices, len(xs) * batch, features), out.dtype, False, True)
        self._pass(whole, places)(None, xs[0], None, gs[0], out)

    def _pass(self, contraction: Contraction, places: Array | None = None) -> Pass:
        """`places` is for samples that lie apart."""
        sizes, dtype, multiplies, dots, transpose, constants, _ = contraction
        (blocks, chunks, work), features = self.split(sizes), sizes.features
        held: list[Any] = []
        arguments = [
            sizes.matrices * chunks * blocks.count,
            work,
            chunks,
            blocks.count,
            *sizes[1:],
            self.n_params,
        ]
        if multiplies:
            held.append(table := blocks.by_col if transpose else blocks.by_row)
            arguments += *(self.shape if transpose else self.shape[::-1]), constants, *table.addresses
        else:
            arguments += _NO_PRODUCT
        if features == 1:
            kernel = sweep_nodes(dtype, tile_width(dtype), subtracts=self.subtracts)
        else:
            kernel = sweep_features(dtype, *lanes_for(features, dtype), subtracts=self.subtracts)
        if not dots:
            return partial(_multiply, kernel.bind(*arguments, *_NO_OUTER, holds=held))
        is_apart = places is not None
        places = np.outer(np.arange(GROUP) * features, self.shape) if places is None else places
        d_table, (shared, arrays, addresses) = blocks.by_param, blocks.shared
        held += places, d_table, arrays
        launch = kernel.bind(
            *arguments, *self.shape, is_apart, address(places), *d_table.addresses, *addresses, holds=held
        )
        copies = (sizes.matrices, chunks, self.n_params)
        return partial(_correlate, launch, copies, shared, transpose)


def _multiply(launch: Launch, theta: Tensor, source: Tensor, out: Tensor, *_: None) -> None:
    launch(theta.data_ptr(), source.data_ptr(), out.data_ptr())


def _correlate(
    launch: Launch,
    shape: tuple[int, int, int],
    shared: Runs,
    transpose: bool,
    theta: Any,
    source: Tensor,
    out: Any,
    other: Tensor,
    dtheta: Tensor,
) -> None:
    """dθ, and the product if θ is given. `shape` is that of dθ's copies, one for each chunk of the batch."""
    (matrices, chunks, n_params), (g, x) = shape, (source, other) if transpose else (other, source)
    copies = dtheta if chunks == 1 else dtheta.new_empty(shape)
    dots = np.zeros((matrices, chunks, len(shared.length))) if len(shared.length) else None
    product = (0, 0, 0) if theta is None else (theta.data_ptr(), source.data_ptr(), out.data_ptr())
    launch(0 if dots is None else address(dots), g.data_ptr(), x.data_ptr(), copies.data_ptr(), *product)
    if chunks > 1:
        torch.sum(copies, 1, out=dtheta.view(matrices, -1))
    if dots is not None:
        params = np.add.outer(np.arange(matrices) * n_params, shared.params).ravel()
        with np.errstate(all="ignore"):
            sums = np.bincount(params, (dots.sum(1) * shared.coefs).ravel(), dtheta.numel())
        dtheta.view(-1).add_(torch.from_numpy(sums))
