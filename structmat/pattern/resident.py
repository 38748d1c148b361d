"""Terms that stay on an accelerator, so that a graph made there is normalised and planned there."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .._util.torch_private import plain_tensors
from .storage import Listed, ones


def stays_on_device(edges: Tensor) -> bool:
    return not (edges.is_cpu or edges.is_meta)


@dataclass(frozen=True, eq=False)
class Resident:
    """As `Listed`, in int64 tensors, with coefficients of 1 and no constants.

    Only the steps of a graph network keep to the device. Anything else takes `joined()`, a copy on the host.
    """

    rows: Tensor
    cols: Tensor
    params: Tensor
    has_constants = False

    @property
    def n_terms(self) -> int:
        return self.rows.shape[0]

    def joined(self) -> Listed:
        return self._on_host

    @cached_property
    def _on_host(self) -> Listed:
        with plain_tensors():
            rows, cols, params = (index.numpy(force=True) for index in (self.rows, self.cols, self.params))
        return Listed(rows, cols, params, ones(self.n_terms))

    def transposed(self) -> Resident:
        return replace(self, rows=self.cols, cols=self.rows)

    def with_diagonal(self, length: int, first: int, shared: bool) -> Resident:
        nodes = torch.arange(length, device=self.rows.device)
        params = torch.full_like(nodes, first) if shared else nodes + first
        return Resident(
            torch.cat([self.rows, nodes]), torch.cat([self.cols, nodes]), torch.cat([self.params, params])
        )

    def numbered(self, n_cols: int) -> tuple[Resident, Tensor]:
        """The distinct entries, row-major, and each term's entry."""
        keys, entry = torch.unique(self.rows * n_cols + self.cols, return_inverse=True)
        return Resident(keys // n_cols, keys % n_cols, torch.arange(len(keys), device=keys.device)), entry
