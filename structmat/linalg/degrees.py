"""Undoing the rounding of a Laplacian's degrees in single precision.

`Operator.laplacian` keeps each degree as a parameter. Its rounding error acts as a leak of 1e-7 at every node,
which outweighs a weak edge. Multiples, sums and `add_diagonal` leave those n parameters in one block, right
after the weights that they sum. A block that equals such sums to rounding, in every row, is summed again.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import to_tensor
from .._util.cache import cached
from .._util.modes import can_inspect
from ..kernels import product
from ..pattern.structure import Structure

# How many places before a block are tried as the start of its weights, besides the first parameter.
_STARTS = 3


class _Blocks(NamedTuple):
    """Each block's first parameter, with those at which its weights may start, nearest first."""

    starts: dict[int, list[int]]
    terms: Tensor  # (2, n): how many each row has, and each column


def _find_blocks(structure: Structure, device: torch.device) -> _Blocks:
    n, size = structure.shape[0], structure.n_params
    # The last place takes the constants.
    uses, on_diagonal, firsts = np.zeros((3, size + 1), np.int64)
    terms = np.zeros((2, n), np.int64)
    for chunk in structure.terms.chunks():
        own = chunk.take(chunk.rows == chunk.cols)
        np.add.at(uses, chunk.params, 1)
        np.add.at(on_diagonal, own.params, 1)
        np.add.at(firsts, (own.params - own.rows)[(own.coefs == 1) & (own.params >= own.rows)], 1)
        np.add.at(terms[0], chunk.rows, 1)
        np.add.at(terms[1], chunk.cols, 1)
    kinds = np.sign(on_diagonal[:size]) + (on_diagonal == uses)[:size] * (uses[:size] > 0)
    changes = np.flatnonzero(np.diff(kinds)) + 1
    starts: dict[int, list[int]] = {}
    for first in np.flatnonzero(firsts == n).tolist():
        if first and (uses[first : first + n] == 1).all():
            places = {0, *changes[changes < first][-_STARTS:].tolist(), *(p + n for p in list(starts)[-1:])}
            starts[first] = sorted(places - {first}, reverse=True)
    return _Blocks(starts, to_tensor(terms, device, torch.float32))


def restore_degrees(structure: Structure, backend: str, theta: Tensor) -> Tensor:
    """Mend `theta`, float32 values in float64, in place. Returns it with zeros for the Laplacians found."""
    blocks, rest = cached(structure, _find_blocks, theta.device), theta.clone()
    n, rounding = structure.shape[0], torch.finfo(torch.float32)
    ones = theta.new_ones(len(theta), n)
    for first, starts in blocks.starts.items():
        degrees, found = theta[:, first : first + n], torch.zeros_like(ones[:, :1], dtype=torch.bool)
        for start, transpose in ((start, transpose) for start in starts for transpose in (False, True)):
            weights = torch.zeros_like(theta)
            weights[:, start:first] = theta[:, start:first]
            sums = -product(structure, backend, weights, ones, -1, transpose, False)
            sizes = product(
                cached(structure, Structure.magnitudes), backend, weights.abs_(), ones, -1, transpose, False
            )
            errors = (degrees - sums).abs_() / (rounding.eps * (sizes + rounding.tiny))
            terms = blocks.terms[int(transpose)]
            possible = (errors <= 2 + terms / 2).all(-1, keepdim=True)
            likely = (errors / (1 + terms.sqrt() / 2)).mean(-1, keepdim=True) <= 1
            match = possible & likely & ~found
            degrees.copy_(torch.where(match, sums, degrees))
            rest[:, start : first + n].masked_fill_(match, 0)
            found |= match
            if can_inspect(found) and found.all():
                break
    return rest
