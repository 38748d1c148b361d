"""A Laplacian's θ is that of its weights. Operators compute on its source, whose θ has the degrees too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._util import registry
from .._util.cache import cached
from .._util.modes import are_plain
from .._util.torch_private import only_reverse_mode, version
from ..kernels.prepared import RowSums
from ..pattern import Pattern, derived
from ..pattern.structure import Structure
from ..pattern.terms import CONSTANT
from .arithmetic import Matrix, concatenated, row_sums


def source_of(pattern: Pattern) -> Pattern:
    return cached(pattern, _source)


def _source(pattern: Pattern) -> Pattern:
    return derived(pattern, lambda s: s.terms.source, False)


def _stretches(s: Any) -> tuple[Tensor, tuple[tuple[Structure | None, bool, bool, bool], ...]]:
    """The sizes and then the units, as a shape so that compiled code lets them vary; and what each stretch is."""
    stretches = s.terms.stretches
    numbers = registry.numbers_as_shape(*(t.size for t in stretches), *(max(t.unit, 0) for t in stretches))
    return numbers, tuple((t.weights, t.is_passed_on, t.has_unit, t.unit == CONSTANT) for t in stretches)


def expanded(pattern: Pattern, theta: Tensor, backend: str, sums: Callable[..., Tensor] = row_sums) -> Matrix:
    """The same matrix on a pattern without degrees, differentiably."""
    if not pattern._structure.has_degrees:
        return pattern, theta
    numbers, stretches = cached(pattern._structure, _stretches)
    count, values = len(stretches), []
    parts = theta.split(list(numbers.shape[1 : 1 + count]), -1) if count > 1 else (theta,)
    for k, (weights, is_passed_on, has_unit, unit_is_one) in enumerate(stretches):
        part = parts[k]
        if has_unit:
            unit = theta.new_ones(1) if unit_is_one else theta.narrow(-1, numbers.shape[1 + count + k], 1)
            part = concatenated(part, unit)
        if weights is not None:
            values += [-part, sums(weights, part, backend)]
        elif is_passed_on:
            values.append(part)
    return source_of(pattern), torch.cat(values, -1)


class Expansion:
    """`expanded` for one θ, kept from its first use, so that a loop of products sums the degrees once."""

    kept: tuple[Any, Tensor] | None = None

    def __call__(self, pattern: Pattern, theta: Tensor, backend: str) -> Matrix:
        if torch.jit.is_tracing() or not (only_reverse_mode() and are_plain(theta)):
            return expanded(pattern, theta, backend)
        changes = None if theta.is_inference() else version(theta)
        key = changes, theta.requires_grad, theta.data_ptr(), torch.is_inference_mode_enabled()
        if (kept := self.kept) is None or kept[0] != key:
            with torch.enable_grad():
                kept = self.kept = key, expanded(pattern, theta, backend, RowSums.apply)[1]
        return source_of(pattern), kept[1]
