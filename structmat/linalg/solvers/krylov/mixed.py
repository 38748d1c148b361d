"""Conjugate gradients in rounds, each with products in single precision and then one true residual."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .cg import NotDefinite, conjugate_gradients
from .correction import Correction

# A round aims to leave this share of its residual, in at most so many iterations.
_AIM, _LENGTH = 1e-6, 50


class MixedCG:
    """A Krylov method for one symmetric system, whose product `roughly` is quicker.

    A restart costs little only where convergence is fast. After a round that was slow, or that gained far less than it
    seemed to, all goes to plain conjugate gradients.
    """

    def __init__(self, roughly: Callable[[Tensor], Tensor]) -> None:
        self.roughly, self.pays = roughly, True

    def __call__(self, task: Correction) -> tuple[Tensor, int]:
        norm, r, x, used = task.system.norm, task.r, torch.zeros_like(task.r), 0
        while self.pays and used < task.budget:
            aim, budget = torch.maximum(task.goal, _AIM * norm(r)), min(_LENGTH, task.budget - used)
            try:
                step, count = conjugate_gradients(
                    task._replace(apply=self.roughly, r=r.clone(), goal=aim, budget=budget)
                )
            except NotDefinite:
                self.pays = False
                break
            left, used = r - task.apply(step), used + count
            self.pays = count < _LENGTH and bool((norm(left) <= 100 * aim).all())
            if self.pays or (norm(left) <= norm(r)).all():
                x, r = x.add_(step), left
            if (norm(r) <= 2 * task.goal).all():
                return x, used
        step, count = conjugate_gradients(task._replace(r=r, budget=task.budget - used))
        return x.add_(step), used + count
