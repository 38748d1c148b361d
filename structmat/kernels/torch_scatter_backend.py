"""The optional `torch_scatter` backend: gather, then `segment_csr` over terms sorted by their output."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
import torch_scatter
from torch import Tensor

from .._util.arrays import Array, group_starts, sort_order, to_tensor
from ..pattern.terms import CONSTANT, Listed, Storage
from .plan import Plan, Sizes
from .scatter import CHUNK_ELEMENTS, DEVICE_CHUNK_ELEMENTS, ScatterKernels


class _Sorted:
    """Terms sorted by `keys`, the output that each adds to."""

    def __init__(self, terms: Listed, keys: Array, device: torch.device) -> None:
        order = sort_order(keys)
        terms, keys = terms.take(order), keys[order]
        self.rows, self.cols, self.params = (
            to_tensor(i, device) for i in (terms.rows, terms.cols, terms.params)
        )
        self.coefs = None if (terms.coefs == 1).all() else to_tensor(terms.coefs, device)
        # The host's copy says which segments a chunk has, so that the device is never asked.
        self.starts = np.append(np.flatnonzero(group_starts(keys)), len(keys))
        self.bounds, self.targets = to_tensor(self.starts, device), to_tensor(keys[self.starts[:-1]], device)
        self.budget = CHUNK_ELEMENTS.get(device.type, DEVICE_CHUNK_ELEMENTS)

    def add_to(self, out: Tensor, sizes: Sizes, summands: Callable[[slice], Tensor]) -> None:
        """Add to axis 0 of `out` the summands of each range of terms, in chunks of bounded size."""
        step, n_terms = max(1, self.budget // (sizes.matrices * sizes.batch * sizes.features)), len(self.rows)
        for start in range(0, n_terms, step):
            stop = min(start + step, n_terms)
            first, end = np.searchsorted(self.starts, start, "right") - 1, np.searchsorted(self.starts, stop)
            bounds = self.bounds[first : end + 1].clamp(start, stop) - start
            values = summands(slice(start, stop)).to(out.dtype)
            if self.coefs is not None:
                values *= self.coefs[start:stop].to(out.dtype).view(-1, *[1] * (out.dim() - 1))
            out.index_add_(0, self.targets[first:end], torch_scatter.segment_csr(values, bounds))


def _nodes_first(data: Tensor, sizes: Sizes) -> Tensor:
    return sizes.view(data).permute(2, 0, 1, 3).contiguous()


class SegmentPlan(Plan):
    def __init__(self, stored: Storage, device: torch.device) -> None:
        terms = stored.listed()
        free, fixed = terms.take(terms.params != CONSTANT), terms.take(terms.params == CONSTANT)
        self.free, self.fixed = (
            [_Sorted(side, side.rows, device) for side in (part, part.transposed())] for part in (free, fixed)
        )
        self.by_param = _Sorted(free, free.params, device)

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        free, fixed = self.free[transpose], self.fixed[transpose]
        x, out = _nodes_first(x, sizes), sizes.view(out).permute(2, 0, 1, 3)
        weights, y = theta.view(sizes.matrices, theta.shape[-1]).T[..., None, None], x.new_zeros(out.shape)
        free.add_to(y, sizes, lambda k: x.index_select(0, free.cols[k]).mul_(weights[free.params[k]]))
        if constants:
            fixed.add_to(y, sizes, lambda k: x.index_select(0, fixed.cols[k]))
        out.copy_(y)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        terms, g, x = self.by_param, _nodes_first(g, sizes), _nodes_first(x, sizes)
        # One parameter may collect millions of terms, which float32 would add up poorly.
        sums = out.new_zeros((out.shape[-1], sizes.matrices), dtype=torch.float64)
        terms.add_to(
            sums,
            sizes,
            lambda k: g.index_select(0, terms.rows[k]).mul_(x.index_select(0, terms.cols[k])).sum((2, 3)),
        )
        out.view(sizes.matrices, -1).copy_(sums.T)


def check(device_type: str) -> None:
    if device_type not in ("cpu", "cuda"):
        raise ValueError(
            f"The torch_scatter backend takes CPU or CUDA tensors, but theta is on {device_type}. "
            "Use backend='auto'."
        )
    if device_type == "cuda" and torch.ops.torch_scatter.cuda_version() == -1:
        raise RuntimeError(
            "The torch_scatter backend needs a CUDA build for CUDA tensors, but this torch-scatter was built "
            "for the CPU. Build it again with the CUDA toolkit present, or use backend='auto'."
        )


class SegmentKernels(ScatterKernels):
    def rows(self, terms: Storage, shape: tuple[int, int], n_params: int) -> Plan:
        return SegmentPlan(terms, self.device)


KERNELS = SegmentKernels
