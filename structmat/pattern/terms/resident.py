"""Terms that stay on an accelerator, so that a graph made there is normalised and planned there."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..._util.torch_private import plain_tensors
from .listed import Listed
from .storage import COL, PARAM, ROW, Storage, ones


def stays_on_device(edges: Tensor) -> bool:
    return not (edges.is_cpu or edges.is_meta)


@dataclass(frozen=True, eq=False)
class Resident(Storage):
    """As `Listed`, in int64 tensors, with coefficients of 1 and no constants.

    Only the steps of a graph network keep to the device. Anything else takes `explicit()`, a copy on the host.
    """

    rows: Tensor
    cols: Tensor
    params: Tensor
    has_constants, on_device = False, True

    @property
    def n_terms(self) -> int:
        return self.rows.shape[0]

    def explicit(self) -> Listed:
        return self._on_host

    @cached_property
    def _on_host(self) -> Listed:
        with plain_tensors():
            rows, cols, params = (index.numpy(force=True) for index in (self.rows, self.cols, self.params))
        return Listed(rows, cols, params, ones(self.n_terms))

    def index(self, axis: int, device: torch.device) -> Tensor:
        return (self.rows, self.cols, self.params)[axis].to(device)

    def with_axes(self, rows: int, cols: int, params: int) -> Resident:
        return Resident(*(self.index(axis, self.rows.device) for axis in (rows, cols, params)))

    def transposed(self) -> Resident:
        return self.with_axes(COL, ROW, PARAM)

    def magnitudes(self) -> Resident:
        return self

    def with_diagonal(self, length: int, param: int, shared: bool) -> Resident:
        nodes = torch.arange(length, device=self.rows.device)
        params = torch.full_like(nodes, param) if shared else nodes + param
        return Resident(
            torch.cat([self.rows, nodes]), torch.cat([self.cols, nodes]), torch.cat([self.params, params])
        )

    def has_own_params(self) -> bool:
        return len(self.params.unique()) == self.n_terms

    def count_entries(self, shape: tuple[int, int]) -> int:
        return self.numbered(shape, ROW, False)[0].n_terms

    def numbered(self, shape: tuple[int, int], axis: int, distinct: bool) -> tuple[Resident, Resident]:
        major, minor, size = (self.cols, self.rows, shape[0]) if axis else (self.rows, self.cols, shape[1])
        keys, entry = torch.unique(major * size + minor, return_inverse=True)
        entries = Resident(keys // size, keys % size, torch.arange(len(keys), device=keys.device))
        return entries.transposed() if axis else entries, Resident(entry, major, self.params)

    def row_counts_on(self, n_rows: int, device: torch.device) -> Tensor:
        return self.rows.new_zeros(n_rows).index_add_(0, self.rows, torch.ones_like(self.rows)).to(device)
