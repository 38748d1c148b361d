"""A Laplacian's θ is that of its weights. Operators compute on its source, whose θ has the degrees too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._util import registry
from .._util.cache import cached
from .._util.torch_private import changes, runs_plainly
from ..kernels.sums import RowSums, row_sums
from ..pattern import Pattern, derived
from ..pattern.structure import Structure
from ..pattern.terms import CONSTANT
from .arithmetic import Matrix, concatenated


def source_of(pattern: Pattern) -> Pattern:
    return cached(pattern, _source)


def _source(pattern: Pattern) -> Pattern:
    return derived(pattern, lambda s: s.terms.source, False)


def _kinds(s: Any) -> tuple[tuple[Structure | None, bool, bool, bool], ...]:
    return tuple((t.weights, t.is_passed_on, t.has_unit, t.unit == CONSTANT) for t in s.terms.slices)


def _numbers(s: Any) -> tuple[int, ...]:
    """The sizes, and then the units."""
    return *(t.size for t in s.terms.slices), *(max(t.unit, 0) for t in s.terms.slices)


def _numbers_as_shape(s: Structure) -> Tensor:
    """So that compiled code lets them vary. Any other trace would record the tensor."""
    return registry.numbers_as_shape(*_numbers(s))


def with_degrees(
    pattern: Pattern, theta: Tensor, backend: str, sums: Callable[..., Tensor] = row_sums
) -> Matrix:
    """The same matrix on a pattern without degrees, differentiably."""
    s = pattern._structure
    if not s.has_degrees:
        return pattern, theta
    slices, in_graph = cached(s, _kinds), torch.compiler.is_dynamo_compiling()
    numbers = cached(s, _numbers_as_shape).shape[1:] if in_graph else cached(s, _numbers)
    count, values = len(slices), []
    parts = theta.split(list(numbers[:count]), -1) if count > 1 else (theta,)
    for k, (weights, is_passed_on, has_unit, unit_is_one) in enumerate(slices):
        part = parts[k]
        if has_unit:
            unit = theta.new_ones(1) if unit_is_one else theta.narrow(-1, numbers[count + k], 1)
            part = concatenated(part, unit)
        if weights is not None:
            values += [-part, sums(weights, part, backend)]
        elif is_passed_on:
            values.append(part)
    return source_of(pattern), torch.cat(values, -1)


class DegreeCache:
    """`with_degrees` for one θ, kept from its first use, so that a loop of products sums the degrees once."""

    kept: tuple[Any, Tensor] | None = None

    def __call__(self, pattern: Pattern, theta: Tensor, backend: str) -> Matrix:
        if not runs_plainly(theta):
            return with_degrees(pattern, theta, backend)
        key = changes(theta), theta.requires_grad, theta.data_ptr(), torch.is_inference_mode_enabled()
        if (kept := self.kept) is None or kept[0] != key:
            with torch.enable_grad():
                kept = self.kept = key, with_degrees(pattern, theta, backend, RowSums.apply)[1]
        return source_of(pattern), kept[1]
