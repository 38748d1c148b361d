"""BiCGSTAB with right preconditioning, for general matrices."""

from __future__ import annotations

import torch
from torch import Tensor

from ...solver import Method, Options, Solver
from ...system import System
from . import cg
from .correction import Correction, ratio
from .iterative import Iterative, cost


def bicgstab(task: Correction) -> tuple[Tensor, int]:
    system, apply, precondition, r, goal, budget, _ = task
    dot, norm = system.dot, system.norm
    # The usual shadow, r itself, breaks down at once where r is sparse, as a point source is.
    shadow, x, p = system.noise(), torch.zeros_like(r), r.clone()
    rho, active = dot(shadow, r), norm(r) > goal
    for iteration in range(1, budget + 1):
        step = precondition(p)
        v = apply(step)
        alpha = ratio(rho, dot(shadow, v), active)
        x.addcmul_(alpha, step)
        r.addcmul_(alpha, v, value=-1)
        step = precondition(r)
        t = apply(step)
        omega = ratio(dot(t, r), dot(t, t), active)
        x.addcmul_(omega, step)
        r.addcmul_(omega, t, value=-1)
        active = active & (norm(r) > goal) & (alpha != 0) & (omega != 0)
        if task.is_due(iteration) and not active.any():
            return x, iteration
        previous, rho = rho, dot(shadow, r)
        beta = ratio(rho * alpha, previous * omega, active)
        p = torch.addcmul(r, beta, p.addcmul_(omega, v, value=-1))
    return x, budget


def _applies(system: System, options: Options) -> bool:
    """It seldom converges on a symmetric matrix that conjugate gradients found indefinite."""
    return not (cg.applies(system, options) and system.traits.closely_symmetric)


def _make(system: System, options: Options) -> Solver:
    return Iterative(system, options, "bicgstab", bicgstab)


METHOD = Method("bicgstab", "iterative", _applies, cost, _make)
