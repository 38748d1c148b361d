"""Preconditioned conjugate gradients, for symmetric positive definite matrices."""

from __future__ import annotations

import torch
from torch import Tensor

from .krylov import Correction, dot, norm, ratio
from .solver import Unsolved


class NotDefinite(Unsolved):
    """Conjugate gradients cannot solve with this matrix, though another method may."""


def conjugate_gradients(task: Correction) -> tuple[Tensor, int]:
    apply, precondition, r, goal, budget, _ = task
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
                    f"{float(least[bent].min()):.2g}. Use method='direct' or 'gmres'."
                )
            if not going:
                return x, iteration
        z = precondition(r)
        previous, rz = rz, dot(r, z)
        p = z.addcmul_(ratio(rz, previous, active), p)
    return x, budget
