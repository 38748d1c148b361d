"""For a small or a full A: the singular value decomposition of A, above a root of the penalty if there is one."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import LinAlgError

from ...._util.memory import memory_size
from ....operator import Operator
from ...normal_equations import NormalEquations
from ...singular import ADVICE
from ...solver import Info, Method, Options, Unsolved
from ..direct import require_room
from .augmented import Augmented

# `auto` raises another method's error, rather than wait longer than this.
_MOST_SECONDS = 60


def _shape(system: NormalEquations) -> tuple[int, int]:
    return system.m + system.n * system.is_penalised, system.n


def _cost(system: NormalEquations, options: Options) -> float:
    short, long = sorted(_shape(system))
    return (2e-8 + 3e-10 * short) * long * short + 1e-9 * short**3


def _applies(system: NormalEquations, options: Options) -> bool:
    return options.method == "direct" or _cost(system, options) <= _MOST_SECONDS


class SVD(Augmented):
    """The pseudo-inverse is `right @ left.mT`."""

    def __init__(self, system: NormalEquations, options: Options) -> None:
        self.system, (m, n) = system, _shape(system)
        require_room(48.0 * system.count * m * n, memory_size(), options)
        matrix = Operator(*system.data, backend=system.backend).to_dense()
        rounding = system.eps * max(m, n)
        if system.is_penalised:
            root, is_exact = _root(system)
            matrix = torch.cat([matrix.expand(system.count, -1, -1), root], 1)
            rounding = rounding if is_exact else system.limit**-0.5

        def kept(values: Tensor) -> Tensor:
            """What rounding θ can make of a zero counts as one. A penalty is meant as it is, however small."""
            of_theta = (
                0
                if system.is_penalised
                else torch.finfo(system.dtype).eps * values.norm(dim=-1, keepdim=True)
            )
            return values > (rounding * values[:, :1]).clamp(min=of_theta)

        # At full rank the units of the shorter side do not change the answer, so they must not decide the rank.
        axis = -2 if m >= n else -1
        units = matrix.abs().amax(axis, keepdim=True).reciprocal().nan_to_num(1, 1)
        left, values, right = torch.linalg.svd(matrix * units, full_matrices=False)
        is_full = kept(values).all(-1)
        self.is_unique = (all_full := bool(is_full.all())) and m >= n
        if not all_full:
            if system.is_penalised:
                raise LinAlgError(f"{system.which(int(is_full.byte().argmin()))} is singular. {ADVICE}")
            units = torch.where(is_full[:, None, None], units, 1)
            left, values, right = torch.linalg.svd(matrix * units, full_matrices=False)
        left, right = (left, right * units) if m >= n else (left * units, right)
        self.left, self.right = left, right.mT * torch.where(kept(values), 1 / values, 0)[:, None]

    def minimise(self, f: Tensor, g: Tensor, guess: Tensor | None, strict: bool) -> Tensor:
        self.info, (left, right) = Info("svd"), (self.left, self.right)
        f = F.pad(f, (0, 0, 0, left.shape[1] - f.shape[1]))
        return right @ (left.mT @ (f - left @ (right.mT @ g)))


def _root(system: NormalEquations) -> tuple[Tensor, bool]:
    """R with RᵀR = P, and whether P is diagonal. If not, the roots of its rounding errors are in R."""
    matrix, diagonal = (
        Operator(system.pattern, system.theta, backend=system.backend).to_dense(),
        system.penalty.diagonal,
    )
    scales = diagonal.sqrt()
    if torch.equal(matrix, diagonal[..., 0].diag_embed()):
        return scales[..., 0].diag_embed(), True
    scales = scales.masked_fill(scales == 0, 1)
    values, vectors = torch.linalg.eigh(matrix / scales / scales.mT)
    if (values < -64 * system.eps * values[:, -1:]).any():
        raise Unsolved("The penalty is not positive semidefinite, so it has no root.")
    return (scales * vectors * values.clamp(min=0).sqrt()[:, None]).mT, False


METHOD = Method("svd", "direct", _applies, _cost, SVD)
