"""One cycle of GMRES with right preconditioning, for general matrices. The caller restarts it."""

from __future__ import annotations

import torch
from torch import Tensor

from .krylov import Correction, dot, norm, ratio

# A cycle keeps 30 vectors, or up to 200 while they hold no more than this many values together.
_BASIS_VALUES = 1 << 21


def gmres(task: Correction) -> tuple[Tensor, int]:
    apply, jacobi, r, goal, budget = task
    length = min(budget, r.shape[-2], max(30, min(200, _BASIS_VALUES // r.numel())))
    size = norm(r)
    active = size > goal
    basis, columns = [r * ratio(torch.ones_like(size), size, active)], []
    # The product of the Givens rotations so far, which makes the Hessenberg matrix triangular.
    rotations = r.new_zeros((length + 1, length + 1, *size.shape))
    rotations[0, 0] = 1
    for j in range(length):
        w, overlaps = apply(jacobi * basis[j]), []
        for v in basis:
            overlaps.append(dot(v, w))
            w.addcmul_(overlaps[-1], v, value=-1)
        column, rest = (rotations[: j + 1, : j + 1] * torch.stack(overlaps)).sum(1), norm(w)
        radius = torch.hypot(column[j], rest)
        active = active & (radius > 0)
        cos, sin = ratio(column[j], radius, active), ratio(rest, radius, active)
        rotations[j + 1] = -sin * rotations[j]
        rotations[j] *= cos
        rotations[j, j + 1], rotations[j + 1, j + 1] = sin, cos
        column[j] = radius * active
        columns.append(column)
        active = active & (size * rotations[j + 1, 0].abs() > goal)
        if not active.any():
            break
        basis.append(w * ratio(torch.ones_like(rest), rest, active))
    x, target = torch.zeros_like(r), size * rotations[:, 0]
    for j, column in reversed(list(enumerate(columns))):
        weight = ratio(target[j], column[j], column[j] != 0)
        target[: j + 1] -= weight * column
        x.addcmul_(weight, basis[j])
    return x.mul_(jacobi), len(columns)
