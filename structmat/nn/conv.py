"""A layer with a matrix of channels for each parameter of a pattern."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from .._util.cache import cached
from .._util.checks import as_flag, as_int, require_version
from .._util.modes import outside_graphs
from ..builders.blocks import dense, kron
from ..operator import Operator, check_tensor
from ..pattern import Pattern
from . import fingerprint
from .checkpoint import FINGERPRINT
from .initial import draw, half_widths
from .layer import Layer, require_pattern

STATE_VERSION = 1


class Conv(Layer):
    """`y[row] += coef * weight[:, :, param] @ x[col]` for each term: a matrix where `Linear` has a number.

    x is `(..., cols, in_channels)` and y is `(..., rows, out_channels)`. `weight` is `(out_channels, in_channels,
    n_params)`, as in torch's convolutions, and `bias` is `(out_channels,)`. As in `Linear`, a buffer holds the
    pattern's fingerprint, so that weights which belong to another pattern are refused.

    Args:
        pattern: which nodes are joined, and through which matrix.
        in_channels: the length of x's last axis.
        out_channels: the length of y's last axis.
        bias: add a trained bias.
        backend: as for `Operator`.
        store_pattern: put the pattern itself in the `state_dict`, so that `sm.nn.load` can restore it.
        device: the parameters' device.
        dtype: the parameters' dtype.

    Raises:
        ValueError: if the pattern has constant terms.

    Examples:
        >>> typed_edges = sm.Pattern(3, rows=[0, 1, 2], cols=[1, 2, 0], params=[0, 0, 1])
        >>> conv = sm.nn.Conv(typed_edges, 4, 8)
        >>> conv(torch.ones(3, 4)).shape, conv.weight.shape
        (torch.Size([3, 8]), torch.Size([8, 4, 2]))
    """

    weight: Parameter
    bias: Parameter | None
    _trained_name = "weight"
    _how_to_change = "For another graph with the same parameters, call conv(x, pattern=other)."

    def __init__(
        self,
        pattern: Pattern,
        in_channels: int,
        out_channels: int,
        bias: bool = True,
        *,
        backend: str = "auto",
        store_pattern: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(pattern, backend)
        _require_no_constants(pattern)
        self.in_channels = as_int(in_channels, "in_channels", minimum=0)
        self.out_channels = as_int(out_channels, "out_channels", minimum=0)
        shape = self.out_channels, self.in_channels, pattern.n_params
        self.weight = Parameter(torch.empty(shape, device=device, dtype=dtype))
        values = self.weight.new_empty(self.out_channels)
        self.register_parameter("bias", Parameter(values) if as_flag(bias, "bias") else None)
        self._fill_buffers(values.device, as_flag(store_pattern, "store_pattern"))
        self.reset_parameters()

    @outside_graphs
    def reset_parameters(self) -> None:
        """Draw the weights again, in place, as torch's convolutions do. A row's fan-in is its terms × `in_channels`."""
        if self.weight.is_meta:
            return
        of_params, of_rows = half_widths(self.pattern._structure)
        # The bias serves all rows, and a parameter without terms may get some from the pattern of a later call.
        typical = np.sqrt(np.mean(of_rows[of_rows > 0] ** 2) if of_rows.any() else 1 / max(len(of_params), 1))
        scale = max(self.in_channels, 1) ** -0.5
        draw(self.weight, scale * np.where(of_params > 0, of_params, typical))
        draw(self.bias, np.full(1, scale * typical))

    def operator(self) -> Operator:
        """The whole matrix, without the bias.

        Returns:
            An operator on `kron(dense((out, in)), pattern)`, which acts on `x.mT.flatten(-2)`.

        Examples:
            >>> conv = sm.nn.Conv(sm.toeplitz(5, [-1, 0, 1]), 2, 3)
            >>> conv.operator().shape
            torch.Size([15, 10])
        """
        factor = fingerprint.guard(self.pattern, self.pattern_fingerprint)
        theta = self._checked_weight().flatten()
        theta = theta if factor is None else theta * factor
        whole = cached(self.pattern, _channels_first, self.out_channels, self.in_channels)
        return Operator(whole, theta, backend=self.backend)

    def forward(self, x: Tensor, pattern: Pattern | None = None) -> Tensor:
        """Apply the layer.

        Args:
            x: `(..., cols, in_channels)`.
            pattern: one for this call, in place of the layer's own. It may have any shape, but needs the same
                `n_params`.

        Returns:
            `(..., rows, out_channels)`.

        Raises:
            ValueError: if x does not fit the pattern and the channels, or the pattern does not fit the weight.

        Examples:
            >>> conv = sm.nn.Conv(sm.toeplitz(5, [-1, 0, 1]), 2, 3)
            >>> conv(torch.ones(7, 2), sm.toeplitz(7, [-1, 0, 1])).shape
            torch.Size([7, 3])
        """
        check_tensor(x)
        if pattern is None:
            pattern = self.pattern
        else:
            self._require_fit(pattern)
        n_rows, n_cols = pattern.shape
        if x.dim() < 2 or x.shape[-2] != n_cols or x.shape[-1] != self.in_channels:
            raise ValueError(
                f"x must be (..., {n_cols}, {self.in_channels}), with the nodes on axis -2 and the channels on the "
                f"last axis, but has shape {tuple(x.shape)}. Pass images of (batch, channels, ...) as x.flatten(2).mT."
            )
        factor = fingerprint.guard(self.pattern, self._buffers[FINGERPRINT])  # type: ignore[arg-type]
        whole = cached(pattern, _channels_last, self.out_channels, self.in_channels)
        W = Operator(whole, self._checked_weight().permute(2, 1, 0).flatten(), backend=self.backend)
        y = W.matvec(x.flatten(-2)).unflatten(-1, (n_rows, self.out_channels))
        y = y if factor is None else y * factor
        bias = self.bias
        return y if bias is None else y + bias.to(y.dtype)

    def _checked_weight(self) -> Tensor:
        """One with its axes in another order would have the right number of values."""
        weight = self.weight
        if weight.dim() != 3 or weight.shape[0] != self.out_channels or weight.shape[1] != self.in_channels:
            raise ValueError(
                f"weight must be (out_channels, in_channels, n_params), which is ({self.out_channels}, "
                f"{self.in_channels}, {self.pattern.n_params}), but has shape {tuple(weight.shape)}. Use permute."
            )
        return weight

    def _require_fit(self, pattern: Any) -> None:
        require_pattern(pattern)
        _require_no_constants(pattern)
        if pattern.n_params != self.pattern.n_params:
            raise ValueError(
                f"The pattern must have the layer's {self.pattern.n_params} parameters, but has {pattern.n_params}. "
                f"If its last ones have no terms, build it with n_params={self.pattern.n_params}."
            )

    def extra_repr(self) -> str:
        return f"{self.pattern!r}, {self.in_channels}, {self.out_channels}, bias={self.bias is not None}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "version": STATE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(state, STATE_VERSION, "layer")
        super().__setstate__({name: value for name, value in state.items() if name != "version"})


def _require_no_constants(pattern: Pattern) -> None:
    if pattern._structure.has_constants:
        raise ValueError(
            f"Conv needs a parameter in every term, to pick its matrix, but {pattern!r} has constant terms. Build "
            "the pattern without them, and add their product to the layer's result."
        )


def _channels_first(pattern: Pattern, out_channels: int, in_channels: int) -> Pattern:
    return kron(dense((out_channels, in_channels)), pattern)


def _channels_last(pattern: Pattern, out_channels: int, in_channels: int) -> Pattern:
    """θ is `(n_params, in, out)`, which is how the kernels of a forward pass read it."""
    return kron(pattern, dense((in_channels, out_channels)).T)
