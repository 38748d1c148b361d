"""One rank's rows, as a pattern whose columns are its own nodes and then its halo."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from ..operator import Operator
from ..pattern import Pattern
from ..pattern.structure import Structure
from ..pattern.terms import COL, PARAM, ROW, Explicit, concatenate
from .exchange import Copies, Halo
from .linear_maps import LinearMap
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
            outside = nodes.complement(whole.shape[0]).select(terms, COL, renumber=False)
            halo = Spans.covering(outside, COL)
            terms = concatenate(
                [nodes.select(terms, COL), halo.select(outside, COL).shifted(0, nodes.count, 0)]
            )
            shape = (nodes.count, nodes.count + halo.count)
            self.pattern = Pattern._of(Structure(shape, self.params.count, _compact(terms), whole.distinct))
        ranks.agree(f"plans the exchanges of sharding {self.name}")
        self.halo, self.copies = Halo(halo, partition, ranks), Copies(self.params, ranks)

    def exchange(self, dim: int, action: str = "exchanges a halo") -> LinearMap:
        """From data at this rank's nodes, along the axis `dim`, to data at the pattern's columns."""
        extend, fold = (partial(function, dim=dim) for function in (self.halo.extend, self.halo.fold))
        return LinearMap(self.ranks, f"{action} of sharding {self.name}", extend, fold, dim, is_private=True)

    def shared(self, W: Operator) -> Operator:
        """The same rows, such that each copy of a parameter gets the gradient of all."""
        action = f"shares the parameters of sharding {self.name}"
        share = LinearMap(
            self.ranks, action, Tensor.detach, self.copies.total, -1, is_silent=True, is_private=True
        )
        return Operator(W.pattern, share(W._values()), backend=W._backend)


def _compact(terms: Explicit) -> Explicit:
    """A scattered partition shreds runs, and then a list is smaller."""
    return terms.listed() if terms.n_terms < 2 * len(terms.coefs) else terms
