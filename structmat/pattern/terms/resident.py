"""Terms that stay on an accelerator, so that a graph made there is normalised and planned there."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..._util.streams import refuse_capture
from ..._util.torch_private import plain_tensors
from .listed import Listed
from .storage import COL, PARAM, ROW, Storage, ones


def stays_on_device(edges: Tensor) -> bool:
    return not (edges.is_cpu or edges.is_meta)


class Axis(NamedTuple):
    """Each term's row, column or parameter, with what the host must know to plan without waiting for the device."""

    values: Tensor
    #: No value occurs more often than this.
    most: int
    ascends: bool = False

    @staticmethod
    def numbering(count: int, device: torch.device) -> Axis:
        return Axis(torch.arange(count, device=device), 1, True)

    def counts_to(self, size: int) -> bool:
        """Whether it is 0, 1, … `size - 1`, given that its values lie below `size`."""
        return self.ascends and self.most <= 1 and len(self.values) == size

    def take(self, order: Tensor, ascends: bool = False) -> Axis:
        return Axis(self.values[order], self.most, ascends)


@dataclass(frozen=True, eq=False)
class Resident(Storage):
    """As `Listed`, in int64 tensors, with coefficients of 1 and no constants.

    Only the steps of a graph network keep to the device. Anything else takes `explicit()`, a copy on the host.
    """

    axes: tuple[Axis, Axis, Axis]
    #: No entry has more terms than this.
    per_entry: int
    has_constants, on_device = False, True

    @staticmethod
    def of(rows: Tensor, cols: Tensor) -> tuple[Resident, list[int], list[int]]:
        """One parameter per edge, with the lowest and the highest row and column. It waits for the device once."""
        params = Axis.numbering(len(rows), rows.device)
        if not len(rows):
            return Resident((Axis(rows, 0), Axis(cols, 0), params), 0), [0, 0], [-1, -1]
        # Beyond 2³² nodes two entries may have one key, which only makes `per_entry` too high.
        keys = torch.stack([rows, cols, rows * 2**32 + cols]).sort().values
        repeats = torch.searchsorted(keys, keys, right=True).sub_(params.values).amax(1)
        most, lowest, highest = torch.stack([repeats, keys[:, 0], keys[:, -1]]).tolist()
        return Resident((Axis(rows, most[0]), Axis(cols, most[1]), params), most[2]), lowest[:2], highest[:2]

    @property
    def n_terms(self) -> int:
        return self.axes[ROW].values.shape[0]

    @property
    def device(self) -> torch.device:
        return self.axes[ROW].values.device

    def to(self, device: torch.device) -> Resident:
        rows, cols, params = (axis._replace(values=axis.values.to(device)) for axis in self.axes)
        return Resident((rows, cols, params), self.per_entry)

    def explicit(self) -> Listed:
        return self._on_host

    @cached_property
    def _on_host(self) -> Listed:
        with plain_tensors():
            rows, cols, params = (axis.values.numpy(force=True) for axis in self.axes)
        return Listed(rows, cols, params, ones(self.n_terms))

    def index(self, axis: int, device: torch.device) -> Tensor:
        refuse_capture(self.device)
        return self.axes[axis].values.to(device)

    def with_axes(self, rows: int, cols: int, params: int) -> Resident:
        a, b, c = (self.axes[axis] for axis in (rows, cols, params))
        return Resident((a, b, c), self.per_entry if {rows, cols} == {ROW, COL} else min(a.most, b.most))

    def transposed(self) -> Resident:
        return self.with_axes(COL, ROW, PARAM)

    def magnitudes(self) -> Resident:
        return self

    def with_diagonal(self, length: int, param: int, shared: bool) -> Resident:
        refuse_capture(self.device)
        nodes, old = torch.arange(length, device=self.device), self.axes[PARAM]
        rows, cols = (Axis(torch.cat([axis.values, nodes]), axis.most + 1) for axis in self.axes[:PARAM])
        params = torch.cat([old.values, torch.full_like(nodes, param) if shared else nodes + param])
        most = max(old.most, length if shared else 1)
        return Resident((rows, cols, Axis(params, most, old.ascends)), self.per_entry + 1)

    def has_own_params(self) -> bool:
        return self.axes[PARAM].most <= 1

    def count_entries(self, shape: tuple[int, int]) -> int:
        return self.n_terms if self.per_entry <= 1 else self.numbered(shape, ROW, False)[0].n_terms

    def by_entry(self, shape: tuple[int, int]) -> Resident:
        """The same terms, sorted by row and then by column."""
        return self._sorted(shape[1])[0]

    def _sorted(self, n_cols: int) -> tuple[Resident, Tensor]:
        refuse_capture(self.device)
        rows, cols, params = self.axes
        keys, order = (rows.values * n_cols + cols.values).sort(stable=True)
        return Resident((rows.take(order, True), cols.take(order), params.take(order)), self.per_entry), keys

    def numbered(self, shape: tuple[int, int], axis: int, distinct: bool) -> tuple[Resident, Resident]:
        size = shape[1 - axis]
        terms, keys = (self.transposed() if axis else self)._sorted(size)
        major, minor, params = terms.axes
        if distinct or self.per_entry <= 1:
            entry = Axis.numbering(self.n_terms, self.device)
            entries = Resident((major, minor, entry), 1)
        else:
            keys, numbers = torch.unique_consecutive(keys, return_inverse=True)
            entry, own = Axis(numbers, self.per_entry, True), Axis.numbering(len(keys), self.device)
            entries = Resident(
                (major._replace(values=keys // size), minor._replace(values=keys % size), own), 1
            )
        return entries.transposed() if axis else entries, Resident((entry, major, params), entry.most)

    def row_counts_on(self, n_rows: int, device: torch.device) -> Tensor:
        rows = self.index(ROW, self.device)
        return rows.new_zeros(n_rows).index_add_(0, rows, torch.ones_like(rows)).to(device)
