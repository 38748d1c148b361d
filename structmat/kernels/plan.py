"""What a backend supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor


class Sizes(NamedTuple):
    """θ is `(matrices, n_params)`, and node data is `(matrices, batch, nodes, features)`."""

    matrices: int
    batch: int
    features: int

    def view(self, data: Tensor) -> Tensor:
        return data.view(self.matrices, self.batch, -1, self.features)


class Plan(ABC):
    """The contractions of one structure on one device.

    Tensors arrive contiguous, not empty, of one real dtype and with checked sizes, but in the caller's
    shape: `sizes` says how to read them. Outputs arrive uninitialised, and every element must be written.
    A plan keeps nothing that depends on θ, may be used by several threads at once, and must not refer to
    its `Structure`, which owns it.
    """

    #: Whether float16 and bfloat16 are taken as they are. Otherwise they are converted to float32.
    takes_half = False

    @abstractmethod
    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        """`out = W·x`, or `Wᵀ·x`. The constant terms are left out unless `constants`."""

    @abstractmethod
    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        """`out[param] = Σ coef · g[row] · x[col]`, over terms, batch and features."""

    def backward(
        self,
        theta: Tensor,
        g: Tensor,
        x: Tensor,
        dtheta: Tensor,
        dx: Tensor,
        sizes: Sizes,
        transpose: bool,
        constants: bool,
    ) -> None:
        """Both gradients of `product`. Override it where one pass can give both."""
        self.product(theta, g, dx, sizes, not transpose, constants)
        self.outer(*((x, g) if transpose else (g, x)), dtheta, sizes)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of `dtype` are taken."""
    return torch.promote_types(dtype, torch.float32)
