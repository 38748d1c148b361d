"""BiCGSTAB with right preconditioning, for general matrices."""

from __future__ import annotations

import torch
from torch import Tensor

from .krylov import Correction, dot, norm, ratio


def bicgstab(task: Correction) -> tuple[Tensor, int]:
    apply, precondition, r, goal, budget, _ = task
    # The usual shadow, r itself, breaks down at once where r is sparse, as a point source is.
    noise = torch.Generator().manual_seed(0)
    shadow = torch.randn(r.shape[-2], 1, generator=noise, dtype=r.dtype, device="cpu").to(r.device)
    x, p = torch.zeros_like(r), r.clone()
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
