"""Preconditioned conjugate gradients, for symmetric positive definite matrices."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from .krylov import Correction, dot, norm, ratio


class NotDefinite(LinAlgError):
    """Conjugate gradients cannot solve with this matrix, though another method may."""


def conjugate_gradients(task: Correction) -> tuple[Tensor, int]:
    apply, jacobi, r, goal, budget = task
    x, p = torch.zeros_like(r), jacobi * r
    rz, active = dot(r, p), norm(r) > goal
    for iteration in range(1, budget + 1):
        q = apply(p)
        curvature = dot(p, q)
        alpha, bent = ratio(rz, curvature, active), active & (curvature <= 0)
        x.addcmul_(alpha, p)
        r.addcmul_(alpha, q, value=-1)
        active = active & (norm(r) > goal)
        going, indefinite = torch.stack([active.any(), bent.any()]).tolist()  # one wait for the device
        if indefinite:
            raise NotDefinite(
                "method='cg' needs a positive definite matrix, but this one is indefinite or singular: "
                f"iteration {iteration} met a direction p with pᵀWp = {float(curvature[bent].min()):.2g}. Use "
                "method='direct' or 'gmres'."
            )
        if not going:
            return x, iteration
        z = jacobi * r
        previous, rz = rz, dot(r, z)
        p = z.addcmul_(ratio(rz, previous, active), p)
    return x, budget
