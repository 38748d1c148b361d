"""Differences along edges, which are taken before anything is multiplied."""

from __future__ import annotations

from typing import cast

from torch import Tensor

from ..._util.memory import empty
from ...pattern.terms import Runs
from ...pattern.terms.differences import Differences
from ..choice import CERTAIN, Chooser, Layout
from ..plan import Plan, Sizes
from .runs import are_long_diagonals


def _build(chooser: Chooser) -> Plan:
    pairs, kernels = cast(Differences, chooser.terms).pairs, chooser.kernels
    runs = pairs.as_runs()
    if runs and are_long_diagonals(runs) and kernels.sweeps_well(runs, chooser.n_params):
        one_way, both_ways = (
            kernels.differences(terms, chooser.shape, chooser.n_params, in_runs=True)
            for terms in (runs, Runs.joined([runs, runs.transposed()]))
        )
        return DifferencePlan(one_way, both_ways)
    return DifferencePlan(kernels.differences(pairs, chooser.shape, chooser.n_params, in_runs=False), None)


LAYOUT = Layout(lambda c, _: CERTAIN if isinstance(c.terms, Differences) else None, _build)


class DifferencePlan(Plan):
    """A product reaches both ends of each pair. Without a plan for `both_ways`, it takes one end after the other."""

    def __init__(self, one_way: Plan, both_ways: Plan | None) -> None:
        self.one_way, self.both_ways = one_way, both_ways
        # Two halves that were rounded to half precision could cancel.
        self.takes_half = both_ways is not None and both_ways.takes_half

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        (self.both_ways or self.one_way).product(theta, x, out, sizes, False, constants)
        if self.both_ways is None:
            other_ends = empty(out.shape, out)
            self.one_way.product(theta, x, other_ends, sizes, True, constants)
            out += other_ends

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        self.one_way.outer(g, x, out, sizes)
