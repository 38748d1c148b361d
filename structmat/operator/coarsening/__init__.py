"""The graph between groups of an operator's nodes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array
from ..._util.cache import cached
from ..._util.checks import as_flag, as_integers, require_square
from ..._util.modes import outside_graphs
from ..._util.torch_private import plain_tensors
from ...kernels.scatter import added_at, widest
from ...pattern import Pattern
from ...pattern.terms import are_ones
from ..arithmetic import concatenated
from .entries import coarsened


class Coarsening(NamedTuple):
    """A coarse pattern. Its parameter `entries[i]` sums `coefs[i] * theta[params[i]]` of the fine one."""

    pattern: Pattern
    entries: Tensor
    params: Tensor
    coefs: Tensor | None
    has_constants: bool  # they are on one more parameter


class _Request(NamedTuple):
    given: Any
    labels: Array
    self_loops: bool
    result: Coarsening


def coarse_values(coarsening: Coarsening, theta: Tensor) -> Tensor:
    """Labels may be new on each step, so the values are gathered and summed without a plan.

    An entry may have millions of terms, and a tied parameter as many, so both sums are in double precision.
    """
    pattern, entries, params, coefs, has_constants = coarsening
    theta = concatenated(theta, theta.new_ones(1)) if has_constants else theta
    wide, is_tied = torch.promote_types(theta.dtype, widest(theta.device)), 2 * theta.shape[-1] < len(params)
    values = (theta.to(wide) if is_tied else theta).index_select(-1, params).to(wide)
    return added_at(values if coefs is None else values * coefs, entries, pattern.n_params)


def _last_requests(_: Pattern) -> dict[torch.device, _Request]:
    return {}


@outside_graphs
def coarsening_of(pattern: Pattern, given: Any, self_loops: bool, device: torch.device) -> Coarsening:
    """The last one is kept, with its plans, for the same object of labels with the same values."""
    require_square(pattern.shape, "coarsen")
    labels, self_loops = as_integers(given, "labels"), as_flag(self_loops, "self_loops")
    if len(labels) != pattern.shape[0]:
        raise ValueError(
            f"labels has {len(labels)} values but there are {pattern.shape[0]} nodes. Pass one per node."
        )
    kept = cached(pattern, _last_requests)
    last = kept.get(device)
    if last and last.given is given and last.self_loops == self_loops and np.array_equal(last.labels, labels):
        return last.result
    fine = pattern._structure
    fine = fine.terms.source or fine if fine.has_degrees else fine  # as `Operator._matrix` has it
    structure, terms = coarsened(fine.without_constants() if fine.has_constants else fine, labels, self_loops)
    with plain_tensors():
        entries, params = (torch.from_numpy(index).to(device) for index in (terms.rows, terms.params))
        coefs = (
            None if are_ones(terms.coefs) else torch.tensor(terms.coefs, dtype=widest(device), device=device)
        )
        result = Coarsening(Pattern._of(structure), entries, params, coefs, fine.has_constants)
    kept[device] = _Request(given, labels, self_loops, result)
    return result
