"""A triangular Toeplitz matrix, by substitution in blocks: O(n log² n) time and O(n) memory.

Each block of x is one dense triangular solve. Whenever 2ʲ blocks are complete, one FFT takes their effect off the
next 2ʲ. So errors only travel forwards, as in plain substitution.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import LinAlgError

from ...filters import Filter
from ...solver import Info, Solver
from ...system import System
from ..triangular import zero_pivot

BLOCK = 256
# Where the condition number can cost half of the digits, the error is measured. It may be this share of x's largest.
_ERROR = 1e-7


class CausalFilter(Solver):
    info = Info("fourier")

    def __init__(self, system: System, kernel: Filter) -> None:
        self.system, self.kernel, self.is_upper = system, kernel, kernel.taps.above > 0
        taps = kernel.taps
        #: The first column of the lower triangle, which is the matrix itself or it turned by half a circle.
        column = kernel.column_and_row()[self.is_upper][:, None]
        if (zeros := column[:, 0, 0] == 0).any():
            raise zero_pivot(system.which(int(zeros.byte().argmax())), 0)
        size = min(BLOCK, taps.n)
        self.block = F.pad(column[:, 0, :size], (size - 1, 0)).unfold(1, size, 1).flip(2)
        #: For each level, how far back and ahead an update reaches, and the transform of the taps that it needs.
        self.levels: list[tuple[int, Tensor]] = []
        while size < taps.n:
            reach = min(size, 1 << max(taps.above, taps.below).bit_length())
            self.levels.append((reach, kernel.transform(column, (2 * reach,))))
            size *= 2
        self.size = column.abs().sum(2, keepdim=True)
        self.conditions: float | None = None

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        def on_signals(signals: Tensor) -> Tensor:
            """The adjoint is the matrix conjugated, and turned by half a circle."""
            turns = self.is_upper != transpose
            signals = signals.conj() if transpose else signals
            x = self._vouched(signals.flip(2) if turns else signals)
            x = x.flip(2) if turns else x
            return x.conj_physical() if transpose else x

        return self.kernel.through(on_signals, b)

    def _vouched(self, b: Tensor) -> Tensor:
        if self.conditions is None:  # the inverse's first column has all its entries
            impulse = torch.zeros_like(b[:, :1])
            impulse[..., 0] = 1
            x, response = self._substitute(torch.cat([b, impulse], 1)).tensor_split([b.shape[1]], 1)
            self.conditions = float((self.size * response.abs().sum(2, keepdim=True)).max())
        else:
            x = self._substitute(b)
        if self.conditions < self.system.limit**0.5:
            return x
        # A multiple of b has other rounding errors. NaN is left to the caller, who tells an overflow from a bad b.
        errors = (self._substitute(0.7 * b) / 0.7 - x).abs().amax(2) / x.abs().amax(2)
        if (errors > max(_ERROR, 1e3 * torch.finfo(errors.dtype).eps)).any():
            worst = errors.nan_to_num(0).amax(1)
            raise LinAlgError(
                f"{self.system.which(int(worst.argmax()))} is so ill-conditioned that rounding changes x by "
                f"{float(worst.max()):.1e} of its largest value: the inverse of its filter grows. Use lstsq with a "
                "penalty, or method='triangular' to substitute whatever the error."
            )
        return x

    def _substitute(self, b: Tensor) -> Tensor:
        kernel, n, size = self.kernel, b.shape[2], self.block.shape[1]
        x = b.clone(memory_format=torch.contiguous_format).resolve_conj()
        for done, first in enumerate(range(0, n, size), 1):
            part, end = x[..., first : first + size], first + size
            block = self.block[:, : part.shape[2], : part.shape[2]]
            part.copy_(torch.linalg.solve_triangular(block, part.mT, upper=False).mT)
            if end < n:
                reach, spectrum = self.levels[(done & -done).bit_length() - 1]
                lengths, ahead = (2 * reach,), x[..., end : end + reach]
                effect = kernel.restore(
                    kernel.transform(x[..., end - reach : end], lengths) * spectrum, lengths
                )
                ahead -= effect[..., reach : reach + ahead.shape[2]]
        return x
