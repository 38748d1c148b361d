"""The diagonal as a preconditioner, on any device."""

from __future__ import annotations

import torch

from ..solver import Preconditioner
from ..system import System


def is_dominant(system: System) -> bool:
    """Whether iterations with the diagonal are over before a better preconditioner has been made."""
    return system.traits.dominance >= 1e-3


def make(system: System, named: bool = True) -> Preconditioner:
    pivots = system.diagonal
    return Preconditioner(torch.where(system.anywhere(pivots == 0), 1, 1 / pivots).mul)
