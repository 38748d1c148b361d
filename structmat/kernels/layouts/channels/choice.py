"""Which method runs one side of a product with channels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ...._util.modes import uses_tf32
from ...._util.torch_private import plain_tensors
from ....pattern.structure import Structure
from ...choice import Chooser, Workload, costs_in
from ...plan import ChannelSide, Pair


class Method(NamedTuple):
    """A row of the table, as a `Layout` is."""

    cost: Callable[[SideChooser, Workload], float | None]
    build: Callable[[SideChooser], ChannelSide]


class SideChooser(ChannelSide):
    """The side that passes each call on to the cheapest method for its width."""

    def __init__(self, nodes: Chooser, channels: tuple[int, int], methods: Mapping[str, Method]) -> None:
        self.nodes, self.channels, self.methods = nodes, channels, methods
        self.area = channels[0] * channels[1]
        self.sides: dict[str, ChannelSide] = {}
        self.chosen: dict[tuple[Any, ...], ChannelSide] = {}

    def of(self, nodes: Structure) -> SideChooser:
        """For other nodes with the same parameters."""
        return SideChooser(self.nodes.of(nodes), self.channels, self.methods)

    def method_for(self, workload: Workload) -> str:
        costs = costs_in(self.methods, self, workload)
        return min(costs, key=costs.__getitem__)

    def _side(self, source: Tensor) -> ChannelSide:
        octave, dtype = (source.shape[1] - 1).bit_length(), source.dtype
        side = self.chosen.get(key := (octave, dtype, source.is_cpu or uses_tf32()))
        if side is None:
            name = self.method_for(Workload(1 << octave, dtype, False, self.nodes.kernels.rates(dtype)))
            with plain_tensors():
                side = self.sides.get(name) or self.sides.setdefault(name, self.methods[name].build(self))
            self.chosen[key] = side
        return side

    def make_tables(self, source: Tensor) -> None:
        self._side(source).make_tables(source)

    def run(self, source: Tensor, product: Pair | None, outer: Pair | None) -> None:
        self._side(source).run(source, product, outer)
