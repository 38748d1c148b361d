"""What ranks send each other: the values of halo nodes, and the gradients of the parameters that they share.

Data is `(matrices, batch, nodes, features)` and θ is `(matrices, n_params)`, without autograd history.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, group_starts, sort_order, to_tensor
from .._util.cache import Owner, cached
from .._util.torch_private import plain_tensors
from .partition import Partition
from .ranks import Ranks
from .spans import Spans


class Index(Owner):
    """Places along one axis, kept on each device that they are used on."""

    def __init__(self, places: Array) -> None:
        self.places = places
        self._open_cache()

    def on(self, device: torch.device) -> Tensor:
        return cached(self, _on_device, device)

    def _spread(self, like: Tensor, dim: int) -> Tensor:
        """`gather` and `scatter_add` are several times faster than `index_select` on an inner axis."""
        shape = (*like.shape[:dim], len(self.places), *like.shape[dim + 1 :])
        return self.on(like.device)[(slice(None), *[None] * (like.ndim - dim - 1))].expand(shape)

    def take(self, source: Tensor, dim: int) -> Tensor:
        return source.gather(dim, self._spread(source, dim))

    def add(self, target: Tensor, dim: int, values: Tensor) -> Tensor:
        return target.scatter_add_(dim, self._spread(target, dim), values)


def _on_device(index: Index, device: torch.device) -> Tensor:
    return to_tensor(index.places, device)


class Halo:
    """The other ranks' nodes that this rank's rows read, in ascending order."""

    def __init__(self, nodes: Spans, partition: Partition, ranks: Ranks) -> None:
        self.ranks, wanted = ranks, nodes.listed()
        owners = partition.owners_of(wanted)
        order = sort_order(owners)
        self._received: list[int] = np.bincount(owners, minlength=ranks.size).tolist()
        self._sent: list[int] = [counts[ranks.rank] for counts in ranks.collect(self._received)]
        with plain_tensors():
            asked = ranks.swap(to_tensor(wanted[order], ranks.device), self._received, self._sent)()
            self._asked = Index(partition.nodes.numbers(asked.numpy(force=True)))
        # Messages are in the order of their owners, which for consecutive blocks is that of the nodes.
        in_order = bool((np.diff(owners) >= 0).all())
        self._orders = None if in_order else (Index(order), Index(sort_order(order)))

    def fetch(self, x: Tensor) -> Callable[[], Tensor]:
        """Start the exchange. The result waits for x at the halo."""
        wait = self.ranks.swap(self._asked.take(x, 2).movedim(2, 0), self._sent, self._received)

        def finish() -> Tensor:
            halo = wait().movedim(0, 2)
            return halo if self._orders is None else self._orders[1].take(halo, 2)

        return finish

    def send_back(self, halo: Tensor) -> Callable[[Tensor], Tensor]:
        """The adjoint. The result adds what arrives to its argument, in place."""
        halo = halo if self._orders is None else self._orders[0].take(halo, 2)
        wait = self.ranks.swap(halo.movedim(2, 0), self._received, self._sent)
        return lambda x: self._asked.add(x, 2, wait().movedim(0, 2))


class Copies:
    """This rank's parameters that other ranks hold too.

    `inner` and `outer` are the numbers of those of `params` that the interior and the boundary use.
    """

    def __init__(self, params: Spans, inner: Spans, outer: Spans, ranks: Ranks) -> None:
        self.ranks, self.outer = ranks, Index(outer.listed())
        shared = [
            params.starts[:0] if rank == ranks.rank else params.shared_with(Spans(*theirs))
            for rank, theirs in enumerate(ranks.collect((params.starts, params.stops)))
        ]
        self._counts = [len(places) for places in shared]
        self._sent = Index(np.concatenate(shared))
        self._any = Index(_distinct(self._sent.places))
        #: Those that a lower rank holds, and speaks for where each parameter must count once.
        self.echoes = Index(_distinct(self._sent.places[: sum(self._counts[: ranks.rank])]))
        # If only edges that cross are shared, their gradients can travel while the interior runs.
        crossing = (inner.numbers(self._any.places) < 0).all()
        self._early = Index(outer.numbers(self._sent.places)) if crossing else None

    def total(self, boundary: Tensor) -> Callable[[Tensor], Tensor]:
        """Takes the boundary's dθ. The result adds it, and the other ranks', to the interior's, in place."""
        early = None if self._early is None else self._send(self._early.take(boundary, 1))

        def finish(dtheta: Tensor) -> Tensor:
            self.outer.add(dtheta, 1, boundary)
            wait = early or self._send(self._sent.take(dtheta, 1))
            shared, own = self._any.on(dtheta.device), self._any.take(dtheta, 1)
            dtheta.index_fill_(1, shared, 0)
            sent = self._sent.on(dtheta.device).split(self._counts)
            # All ranks add in the same order, so they get the same bits.
            for rank, received in enumerate(wait().split(self._counts)):
                places, values = (shared, own) if rank == self.ranks.rank else (sent[rank], received.T)
                if len(places):
                    dtheta.scatter_add_(1, places.expand(values.shape), values)
            return dtheta

        return finish

    def _send(self, values: Tensor) -> Callable[[], Tensor]:
        return self.ranks.swap(values.T, self._counts, self._counts)


def _distinct(values: Array) -> Array:
    """`np.unique` hashes integers, which is many times slower than sorting them."""
    values = np.sort(values)
    return values[group_starts(values)]
