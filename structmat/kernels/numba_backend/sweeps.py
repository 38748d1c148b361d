"""The plan for diagonal runs: grids, bands and stencils."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array, offsets_of, sort_order
from ...pattern.terms import COL, CONSTANT, PARAM, ROW, Runs
from ...simd.launch import MANY_TASKS, address
from ...simd.widths import lanes_for, tile_width
from ..plan import Plan, Sizes
from .segments import Segments
from .sweep_kernels import sweep_features, sweep_nodes

# A block's θ and dθ stay in cache while the batch passes through it.
BLOCK_NODES = 8192
BLOCK_NODES_WITH_FEATURES = 512
BLOCK_TERMS = 1 << 16
_PARAM_CELL = 2048
_NO_PRODUCT, _NO_OUTER = (0,) * 10, (0,) * 14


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


class SweepPlan(Plan):
    def __init__(self, runs: Runs, shape: tuple[int, int], n_params: int, subtracts: bool = False) -> None:
        self.shape, self.n_params, self.n_terms, self.subtracts = shape, n_params, runs.n_terms, subtracts
        self.runs, self.blocks = runs, dict[int, _Blocks]()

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

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        self._run(sizes, (theta, x, out, transpose, constants), None)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        self._run(sizes, None, (g, x, out))

    def outers(self, gs: Sequence[Tensor], xs: Sequence[Tensor], out: Tensor, sizes: Sizes) -> None:
        """The kernel finds each sample where it lies, so nothing is copied."""
        matrices, batch, features = sizes
        firsts = (
            np.array([[t.data_ptr() - side[0].data_ptr() for t in side] for side in (gs, xs)]).T
            // out.itemsize
        )
        samples = np.arange(matrices * batch).reshape(matrices, 1, batch, 1) * features * np.array(self.shape)
        places = np.ascontiguousarray(samples + firsts[:, None])
        self._run(Sizes(matrices, len(xs) * batch, features), None, (gs[0], xs[0], out), places)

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
        self._run(
            sizes, (theta, g, dx, not transpose, constants), (x, g, dtheta) if transpose else (g, x, dtheta)
        )

    def _run(
        self,
        sizes: Sizes,
        product: tuple[Tensor, Tensor, Tensor, bool, bool] | None,
        outer: tuple[Tensor, Tensor, Tensor] | None,
        places: Array | None = None,
    ) -> None:
        """Two threads may each make a table, of which one is kept. So tables are held in locals here."""
        matrices, batch, features = sizes
        blocks, chunks, work = self.split(sizes)
        product_args: tuple[int, ...] = _NO_PRODUCT
        outer_args: tuple[int, ...] = _NO_OUTER
        if product is not None:
            theta, x, out, transpose, constants = product
            table = blocks.by_col if transpose else blocks.by_row
            n_source, n_out = self.shape if transpose else self.shape[::-1]
            product_args = (
                theta.data_ptr(),
                x.data_ptr(),
                out.data_ptr(),
                n_source,
                n_out,
                constants,
                *table.addresses,
            )
        if outer is not None:
            g, x, dtheta = outer
            d_table, (shared, _arrays, shared_addresses) = blocks.by_param, blocks.shared
            copies = dtheta if chunks == 1 else dtheta.new_empty((matrices, chunks, self.n_params))
            dots = np.zeros((matrices, chunks, len(shared.length)))
            outer_args = (
                g.data_ptr(),
                x.data_ptr(),
                copies.data_ptr(),
                *self.shape,
                *((0, 0) if places is None else (1, address(places))),
                *d_table.addresses,
                *shared_addresses,
                address(dots) if dots.size else 0,
            )
        if features == 1:
            launch = sweep_nodes(x.dtype, tile_width(x.dtype), subtracts=self.subtracts)
        else:
            launch = sweep_features(x.dtype, *lanes_for(features, x.dtype), subtracts=self.subtracts)
        n_tasks = matrices * chunks * blocks.count
        launch(
            n_tasks, work, chunks, blocks.count, batch, features, self.n_params, *product_args, *outer_args
        )
        if outer is None:
            return
        if chunks > 1:
            torch.sum(copies, 1, out=dtheta.view(matrices, -1))
        if dots.size:
            places = np.add.outer(np.arange(matrices) * self.n_params, shared.params).ravel()
            with np.errstate(all="ignore"):
                sums = np.bincount(places, (dots.sum(1) * shared.coefs).ravel(), dtheta.numel())
            dtheta.view(-1).add_(torch.from_numpy(sums))
