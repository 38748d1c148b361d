"""A Kronecker product of two patterns, with one as the nodes and the other as a matrix of channels.

Each method has a file that says when it applies, what it costs and how it runs one side: W, or its transpose.
"""

from __future__ import annotations

from typing import cast

from ....pattern.structure import Structure
from ...choice import CERTAIN, Chooser, Layout
from ...plan import Plan
from . import blocks, fourier, ranges, tiles
from .choice import Method, SideChooser
from .factors import Factors, factors_of
from .plan import ChannelPlan

_SHORT_RUN = 4  # shorter runs are no wide stencil, and are listed once for both sides

#: Asked in this order. The first needs no list of the nodes' terms.
METHODS: dict[str, Method] = {
    "fourier": fourier.METHOD,
    "ranges": ranges.METHOD,
    "blocks": blocks.METHOD,
    "tiles": tiles.METHOD,
}


def _search(chooser: Chooser) -> Factors | None:
    return factors_of(chooser.terms)


def _build(chooser: Chooser) -> Plan:
    factors = cast(Factors, chooser.found(_search))
    nodes = factors.nodes
    if (runs := nodes.terms.as_runs()) and runs.n_terms < _SHORT_RUN * len(runs.length):
        factors = factors._replace(nodes=Structure(nodes.shape, nodes.n_params, runs.listed()))
    plan = ChannelPlan(factors, SideChooser(chooser.of(factors.nodes), factors.channels.shape, METHODS))
    return plan if factors.is_dense else chooser.kernels.on_theta(plan, factors.slots(), chooser.n_params)


LAYOUT = Layout(lambda chooser, _: CERTAIN if chooser.found(_search) else None, _build)
