"""A tied, scaled or frozen pattern in its source's layout: θ is mapped to the source's parameters first."""

from __future__ import annotations

from typing import cast

from ...pattern.terms.renumbered import Renumbered
from ..choice import CERTAIN, Chooser, Layout, Workload
from ..plan import Plan, Slots


def in_front_of(name: str) -> Layout:
    """For a layout that is worth keeping. One that gathers θ itself does better on the mapped terms."""

    def cost(chooser: Chooser, workload: Workload) -> float | None:
        source = chooser.is_large(workload) and chooser.found(_source)
        return CERTAIN if source and source.layout_for(*workload[:3]) == name else None

    def build(chooser: Chooser) -> Plan:
        source, terms = cast(Chooser, chooser.found(_source)), cast(Renumbered, chooser.terms).in_one_map()
        inner = source.plan_named(name)
        plan = chooser.kernels.on_theta(inner, Slots(terms.map(), source.n_params), chooser.n_params)
        plan.takes_half &= inner.takes_half
        return plan

    return Layout(cost, build)


def _source(chooser: Chooser) -> Chooser | None:
    if not isinstance(chooser.terms, Renumbered) or chooser.terms.find_runs():
        return None
    source = chooser.of(chooser.terms.in_one_map().source)
    source.image = source.image or chooser.image
    return source
