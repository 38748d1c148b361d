"""What ranks send each other: the values of halo nodes, and the gradients of the parameters that they share.

Data has any leading axes, and no autograd history. Its axis of nodes or parameters, `dim`, is negative.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array, group_starts, sort_order, to_tensor
from .._util.cache import Owner, cached
from .._util.memory import empty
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

    def spread(self, like: Tensor, dim: int) -> Tensor:
        """For `gather` and `scatter`, which are several times faster than `index_select` on an inner axis."""
        shape = list(like.shape)
        shape[dim] = len(self.places)
        return self.on(like.device)[(slice(None), *[None] * (-1 - dim))].expand(shape)

    def take(self, source: Tensor, dim: int) -> Tensor:
        """With the axis in front, as a message has it."""
        return source.gather(dim, self.spread(source, dim)).movedim(dim, 0)


def _on_device(index: Index, device: torch.device) -> Tensor:
    return to_tensor(index.places, device)


class Halo:
    """The other ranks' nodes that this rank's rows read. They follow its own nodes, in ascending order."""

    def __init__(self, nodes: Spans, partition: Partition, ranks: Ranks) -> None:
        self.ranks, self.own, self.count, wanted = ranks, partition.nodes.count, nodes.count, nodes.listed()
        owners = partition.owners_of(wanted)
        order = sort_order(owners)
        self._received: list[int] = np.bincount(owners, minlength=ranks.size).tolist()
        self._sent: list[int] = [counts[ranks.rank] for counts in ranks.collect(self._received)]
        with plain_tensors():
            asked = ranks.swap(to_tensor(wanted[order], ranks.device), self._received, self._sent)()
            self._asked = Index(partition.nodes.numbers(asked.numpy(force=True)))
        self._arriving = Index(self.own + order)

    def extend(self, x: Tensor, dim: int = -2) -> Tensor:
        """x, followed by its values at the halo."""
        wait = self.ranks.swap(self._asked.take(x, dim), self._sent, self._received)
        if not self.count:
            wait()
            return x
        shape = list(x.shape)
        shape[dim] += self.count
        result = empty(shape, x)
        result.narrow(dim, 0, self.own).copy_(x)
        return result.scatter_(dim, self._arriving.spread(x, dim), wait().movedim(0, dim))

    def fold(self, y: Tensor, dim: int = -2) -> Tensor:
        """The adjoint of `extend`, in place."""
        arrived = self.ranks.swap(self._arriving.take(y, dim), self._received, self._sent)()
        return y.narrow(dim, 0, self.own).scatter_add_(
            dim, self._asked.spread(y, dim), arrived.movedim(0, dim)
        )


class Copies:
    """This rank's parameters that other ranks hold too."""

    def __init__(self, params: Spans, ranks: Ranks) -> None:
        shared = [
            params.starts[:0] if rank == ranks.rank else params.shared_with(Spans(*theirs))
            for rank, theirs in enumerate(ranks.collect((params.starts, params.stops)))
        ]
        self.ranks, self._counts = ranks, [len(places) for places in shared]
        self._sent = Index(np.concatenate(shared))
        own = Index(_distinct(self._sent.places))
        self._by_rank = [own if rank == ranks.rank else Index(places) for rank, places in enumerate(shared)]
        #: Those that a lower rank holds too. Where each parameter must count once, that rank's copy counts.
        self.echoes = Index(_distinct(self._sent.places[: sum(self._counts[: ranks.rank])]))

    def total(self, dtheta: Tensor) -> Tensor:
        """Give each copy the sum over all copies, in place. All ranks add in one order, and get the same bits."""
        parts = list(
            self.ranks.swap(self._sent.take(dtheta, -1), self._counts, self._counts)().split(self._counts)
        )
        own = self._by_rank[self.ranks.rank]
        parts[self.ranks.rank] = own.take(dtheta, -1)
        dtheta.index_fill_(-1, own.on(dtheta.device), 0)
        for index, part in zip(self._by_rank, parts, strict=True):
            if len(part):
                dtheta.scatter_add_(-1, index.spread(dtheta, -1), part.movedim(0, -1))
        return dtheta


def _distinct(values: Array) -> Array:
    """`np.unique` hashes integers, which is many times slower than sorting them."""
    values = np.sort(values)
    return values[group_starts(values)]
