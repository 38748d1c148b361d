"""The matrices as direct methods factor them: a system's own, or the complex ones whose real form it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._util.arrays import Array, number_groups
from ..._util.cache import cached
from ...pattern import Pattern
from ...pattern.state import Metadata
from ...pattern.structure import Structure
from ...pattern.terms import Listed
from ..entries import indices_of, take
from ..system import System


class Form:
    """Real matrices, as they are."""

    #: How many of the system's nodes stand for one of these.
    copies = 1

    def __init__(self, system: System) -> None:
        self.source, self.n = system.pattern, system.n // self.copies

    @property
    def pattern(self) -> Pattern:
        return self.source

    def values(self, values: Tensor) -> Tensor:
        """From one value per entry of the system to one per entry of `pattern`."""
        return values

    def real_values(self, values: Tensor) -> Tensor:
        """The inverse of `values`."""
        return values

    def through(self, solve: Callable[..., Tensor], b: Tensor, transpose: bool, *arguments: Any) -> Tensor:
        """The system's x, from a `solve(b, transpose, ...)` with these matrices."""
        return solve(b, transpose, *arguments)


class ComplexForm(Form):
    """W, where the system is [[Re W, −Im W], [Im W, Re W]]. The transpose of that is the real form of Wᴴ."""

    copies = 2

    @property
    def pattern(self) -> Pattern:
        return cached(self.source, _halved)[0]

    def values(self, values: Tensor) -> Tensor:
        parts = take(F.pad(values, (0, 1)), cached(self.source, _tables, values.device)[0])
        return torch.complex(parts[:, ::2], parts[:, 1::2])

    def real_values(self, values: Tensor) -> Tensor:
        parts = torch.stack([values.real, values.imag, -values.imag], -1).flatten(1)
        return take(parts, cached(self.source, _tables, values.device)[1])

    def through(self, solve: Callable[..., Tensor], b: Tensor, transpose: bool, *arguments: Any) -> Tensor:
        real, imaginary = b[:, : self.n], b[:, self.n :]
        x = solve(torch.complex(real, -imaginary if transpose else imaginary), transpose, *arguments)
        return torch.cat([x.real, -x.imag if transpose else x.imag], 1)


def form_of(system: System) -> Form:
    return ComplexForm(system) if system.dtype.is_complex else Form(system)


def _halved(pattern: Pattern) -> tuple[Pattern, Array]:
    """W's entries, and for each of the real form's values its place among W's (Re, Im, −Im)."""
    (rows, cols, places), n = indices_of(pattern), pattern.shape[0] // 2
    entry, first = number_groups(rows % n, cols % n)
    parts = np.empty_like(entry)
    parts[places] = 3 * entry + (rows // n - cols // n) % 3
    structure = Structure((n, n), len(first), Listed.untied(rows[first] % n, cols[first] % n), True)
    return Pattern._of(structure, Metadata(grid=pattern._metadata.sides[0])), parts


def _tables(pattern: Pattern, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where the real and the imaginary part of each of W's entries lie among the values, and the way back."""
    half, parts = cached(pattern, _halved)
    sources = np.full((half.n_params, 3), len(parts))
    sources.ravel()[parts] = np.arange(len(parts))
    return torch.from_numpy(sources[:, :2].flatten()).to(device), torch.from_numpy(parts).to(device)
