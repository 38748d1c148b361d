"""One rank's rows, and the three contractions of the whole matrix on them, without derivatives.

The *interior* has the terms on this rank's own columns, and runs while the halo is on its way. The *boundary*
has the rest. It is numbered compactly, so that its cost is the halo's and not that of all rows and parameters.
Data is `(matrices, batch, nodes, features)` and θ is `(matrices, n_params)`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..kernels import calls, outer, product
from ..pattern import Pattern
from ..pattern.structure import Structure
from ..pattern.terms import COL, PARAM, ROW, Explicit, Runs
from .exchange import Copies, Halo, Index
from .partition import Partition
from .ranks import Ranks
from .spans import Spans


class Rows:
    """It keeps nothing of the whole pattern but its sizes."""

    def __init__(self, pattern: Pattern, owners: Any, ranks: Ranks) -> None:
        partition = Partition(pattern, owners, ranks)
        whole, nodes = pattern._structure, partition.nodes
        self.ranks, self.name, self.nodes = ranks, partition.name, nodes
        self.whole_nodes, self.whole_params = whole.shape[0], whole.n_params
        with ranks.checking():
            terms = _compact(nodes.select(whole.terms.explicit(), ROW))
            self.params = Spans.covering(terms, PARAM)
            terms = self.params.select(terms, PARAM)
            inside = _compact(nodes.select(terms, COL))
            outside = nodes.complement(whole.shape[0]).select(terms, COL, renumber=False)
            rows, halo, params = used = [Spans.covering(outside, axis) for axis in (ROW, COL, PARAM)]
            for axis, spans in enumerate(used):
                outside = _compact(spans.select(outside, axis))
            self.interior = Structure((nodes.count, nodes.count), self.params.count, inside, whole.distinct)
            #: The interior as a pattern: this rank's own block of the matrix.
            self.block = Pattern._of(self.interior)
            self.boundary = Structure((rows.count, halo.count), params.count, outside, whole.distinct)
            inner = Spans.covering(inside, PARAM)
        ranks.agree(f"plans the exchanges of sharding {self.name}")
        self.halo, self.copies = Halo(halo, partition, ranks), Copies(self.params, inner, params, ranks)
        self.boundary_rows, self.boundary_params = Index(rows.listed()), self.copies.outer

    def product(
        self, backend: str, theta: Tensor, x: Tensor, constants: bool = True
    ) -> tuple[Tensor, Tensor]:
        """W·x, and x at the halo."""
        arrival = self.halo.fetch(x)
        y = product(self.interior, backend, theta, x, -2, False, constants)
        halo, theta = arrival(), self.boundary_params.take(theta, 1)
        rest = product(self.boundary, backend, theta, halo, -2, False, constants)
        return self.boundary_rows.add(y, 2, rest), halo

    def transposed(self, backend: str, theta: Tensor, g: Tensor, constants: bool = True) -> Tensor:
        """Wᵀ·g."""
        near = self.boundary_params.take(theta, 1), self.boundary_rows.take(g, 2)
        finish = self.halo.send_back(product(self.boundary, backend, *near, -2, True, constants))
        return finish(product(self.interior, backend, theta, g, -2, True, constants))

    def outer(self, backend: str, g: Tensor, x: Tensor, halo: Tensor | None = None) -> Tensor:
        """The whole dθ of this rank's parameters. `halo` is x there, if a product has fetched it."""

        def start(halo: Tensor) -> Callable[[Tensor], Tensor]:
            return self.copies.total(
                outer(self.boundary, backend, self.boundary_rows.take(g, 2), halo, -2, 1)
            )

        if halo is not None:
            return start(halo)(outer(self.interior, backend, g, x, -2, 1))
        arrival, dtheta = self.halo.fetch(x), outer(self.interior, backend, g, x, -2, 1)
        return start(arrival())(dtheta)

    def backward(
        self, backend: str, theta: Tensor, g: Tensor, x: Tensor, halo: Tensor, constants: bool
    ) -> tuple[Tensor, Tensor]:
        """Both gradients of a real product, in one pass where the backend has one."""
        boundary, interior = (
            calls.Call(s, backend, -2, False, constants) for s in (self.boundary, self.interior)
        )
        near = self.boundary_params.take(theta, 1), self.boundary_rows.take(g, 2)
        rest, dhalo = calls.run_backward(*near, halo, boundary)
        finish_x, finish_theta = self.halo.send_back(dhalo), self.copies.total(rest)
        dtheta, dx = calls.run_backward(theta, g, x, interior)
        return finish_theta(dtheta), finish_x(dx)


def _compact(store: Explicit) -> Explicit:
    """A scattered partition shreds runs, and then a list is smaller."""
    return store.listed() if isinstance(store, Runs) and store.n_terms < 2 * len(store.length) else store
