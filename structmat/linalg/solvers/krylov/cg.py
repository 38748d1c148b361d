"""Preconditioned conjugate gradients, for symmetric positive definite matrices."""

from __future__ import annotations

import torch
from torch import Tensor

from ...singular import require_anchored
from ...solver import FamilyFailed, Method, Options, Solver, Unsolved
from ...system import System
from .correction import Correction, ratio
from .iterative import Iterative, cost

_OTHERS = "Use method='direct' or 'iterative'."


class NotDefinite(Unsolved):
    """Conjugate gradients cannot solve with this matrix, though another method may."""


def conjugate_gradients(task: Correction) -> tuple[Tensor, int]:
    system, apply, precondition, r, goal, budget, _ = task
    dot, norm = system.dot, system.norm
    x, p = torch.zeros_like(r), precondition(r)
    rz, active = dot(r, p), norm(r) > goal
    least = torch.zeros_like(rz)
    for iteration in range(1, budget + 1):
        q = apply(p)
        curvature = dot(p, q)
        alpha, least = ratio(rz, curvature, active), torch.minimum(least, curvature)
        x.addcmul_(alpha, p)
        r.addcmul_(alpha, q, value=-1)
        if task.is_due(iteration) or iteration == budget:
            active = active & (norm(r) > goal)
            bent = (least < 0) | (active & (alpha == 0))
            going, indefinite = torch.stack([active.any(), bent.any()]).tolist()
            if indefinite:
                raise NotDefinite(
                    "method='cg' needs a positive definite matrix and preconditioner, but one of them is "
                    f"indefinite or singular: by iteration {iteration} it met a direction p with pᵀWp = "
                    f"{float(least[bent].min()):.2g}. {system.advise(_OTHERS)}"
                )
            if not going:
                return x, iteration
        z = precondition(r)
        previous, rz = rz, dot(r, z)
        p = z.addcmul_(ratio(rz, previous, active), p)
    return x, budget


def applies(system: System, options: Options) -> bool:
    return system.traits.may_be_definite


def _make(system: System, options: Options) -> Solver:
    if applies(system, options):
        failure = FamilyFailed if system.traits.closely_symmetric else Unsolved
        return Iterative(system, options, "cg", conjugate_gradients, failure)
    require_anchored(system)
    obstacle = "not symmetric"
    if system.traits.symmetric:
        obstacle = (
            f"indefinite or singular: its diagonal holds {-float(system.highest(-system.diagonal).max()):g}"
        )
    raise NotDefinite(
        f"method='cg' needs a symmetric positive definite matrix, but this one is {obstacle}. "
        f"{system.advise(_OTHERS)}"
    )


METHOD = Method("cg", "iterative", applies, cost, _make)
