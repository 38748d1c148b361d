"""One cycle of GMRES with right preconditioning, for general matrices. The caller restarts it."""

from __future__ import annotations

import torch
from torch import Tensor

from ...solver import Method, Options, Solver
from ...system import System
from .correction import Correction, ratio
from .iterative import Iterative, cost

# A cycle keeps 30 vectors, or up to 200 while they hold no more than this many values together.
_BASIS_VALUES = 1 << 21


def gmres(task: Correction) -> tuple[Tensor, int]:
    """It needs all nodes in one process. Inside, vectors are rows: `(matrices, k, vectors, n)`."""
    system, apply, precondition, r, goal, budget, _ = task
    length = min(budget, r.shape[-2], max(30, min(200, _BASIS_VALUES // r.numel())))
    size, goal = system.norm(r).mT[..., None], goal.mT[..., None]
    active, one = size > goal, torch.ones_like(size)
    basis = r.new_empty(*size.shape[:2], length + 1, r.shape[-2])
    basis[:, :, :1] = r.mT[:, :, None] * ratio(one, size, active)
    # The product of the Givens rotations so far, and the triangle that it makes of the Hessenberg matrix.
    rotations, triangle = r.new_zeros(2, *size.shape[:2], length + 1, length + 1)
    rotations[..., 0, 0] = 1
    for used in range(1, length + 1):
        j, known = used - 1, basis[:, :, :used]
        w = apply(precondition(basis[:, :, j].mT.contiguous())).mT[:, :, None].contiguous()
        overlaps = w @ known.mT
        w -= overlaps @ known
        lost = w @ known.mT  # one pass of classical Gram-Schmidt leaves errors, which a second removes
        w -= lost @ known
        column, rest = (overlaps + lost) @ rotations[..., :used, :used].mT, w.norm(dim=-1, keepdim=True)
        radius = torch.hypot(column[..., j:], rest)
        active = active & (radius > 0)
        cos, sin = ratio(column[..., j:], radius, active), ratio(rest, radius, active)
        row, following = rotations[..., j:used, :], rotations[..., used : used + 1, :]
        torch.mul(row, -sin, out=following)
        row *= cos
        row[..., used : used + 1], following[..., used : used + 1] = sin, cos
        column[..., j:] = radius * active
        triangle[..., j:used, :used] = column * active
        active = active & (size * following[..., :1].abs() > goal)
        if task.is_due(used) and not active.any():
            break
        basis[:, :, used : used + 1] = w * ratio(one, rest, active)
    triangle = triangle[..., :used, :used].mT
    pivots = triangle.diagonal(0, -2, -1)
    target = size * rotations[..., :used, :1] * (pivots != 0)[..., None]
    pivots += pivots == 0
    weights = torch.linalg.solve_triangular(triangle, target, upper=True)
    return precondition((weights.mT @ basis[:, :, :used])[:, :, 0].mT.contiguous()), used


def _make(system: System, options: Options) -> Solver:
    return Iterative(system, options, "gmres", gmres)


METHOD = Method("gmres", "iterative", lambda system, options: True, cost, _make)
