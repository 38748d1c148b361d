"""Layers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import to_tensor
from .._util.checks import as_choice, as_flag, as_int, require_version
from ..builders.masks import from_mask
from ..kernels import BACKENDS, resolve
from ..operator import Operator, check_tensor
from ..pattern import Pattern
from ..pattern.storage import CONSTANT
from ..pattern.structure import FINGERPRINT_VERSION, Structure

STATE_VERSION = 1


class Linear(torch.nn.Module):
    """`y = W·x + b`, where W has a fixed pattern and only its parameters are stored and trained.

    `weight` is θ, a plain 1-D `Parameter`. The `state_dict` also holds the pattern's fingerprint, so that
    a checkpoint cannot be loaded into a layer with another pattern.

    Args:
        pattern: the structure, of shape `(out_features, in_features)`.
        bias: add a trained bias.
        dim: the axis of x that holds the nodes.
        backend: as for `Operator`.
        device: the parameters' device.
        dtype: the parameters' dtype.

    Examples:
        >>> layer = sm.nn.Linear(sm.triangular(4))
        >>> layer(torch.ones(8, 4)).shape, layer.weight.shape
        (torch.Size([8, 4]), torch.Size([10]))
    """

    def __init__(
        self,
        pattern: Pattern,
        bias: bool = True,
        *,
        dim: int = -1,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(pattern, Pattern):
            raise TypeError(f"pattern must be a Pattern, but is a {type(pattern).__name__}. Use a builder.")
        as_choice(backend, "backend", ("auto", *BACKENDS))
        resolve(backend, "meta")  # it must be installed; the layer may yet move to its device
        self.pattern, self.dim, self.backend = pattern, as_int(dim, "dim"), backend
        self.out_features, self.in_features = pattern.shape
        self.weight = torch.nn.Parameter(torch.empty(pattern.n_params, device=device, dtype=dtype))
        self.bias: torch.nn.Parameter | None
        values = torch.empty(self.out_features, device=device, dtype=dtype)
        self.register_parameter("bias", torch.nn.Parameter(values) if as_flag(bias, "bias") else None)
        self.reset_parameters()

    @classmethod
    def from_dense(cls, linear: torch.nn.Linear, pattern: Pattern | None = None) -> Linear:
        """The layer nearest to a `torch.nn.Linear`, with its device, dtype, mode and frozen parameters.

        Args:
            linear: the dense layer, which may have been pruned with `torch.nn.utils.prune`.
            pattern: by default the weight's non-zeros.
        """
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"from_dense needs a torch.nn.Linear, but got a {type(linear).__name__}.")
        weight, bias = _current(linear, "weight"), _current(linear, "bias")
        pattern = from_mask(weight) if pattern is None else pattern
        layer = cls(pattern, bias is not None, device="meta", dtype=weight.dtype)
        layer.weight = torch.nn.Parameter(pattern.params_from(weight.detach()), weight.requires_grad)
        if bias is not None:
            layer.bias = torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return layer.train(linear.training)

    def reset_parameters(self) -> None:
        """Draw as `torch.nn.Linear` does, from each row's real fan-in, for the same output variance."""
        if self.weight.is_meta:
            return
        with torch.no_grad():
            for parameter, bounds in zip(
                (self.weight, self.bias), _bounds(self.pattern._structure), strict=True
            ):
                if parameter is not None:
                    scale = to_tensor(bounds, parameter.device, parameter.dtype)
                    if hasattr(parameter, "device_mesh"):  # sharded by FSDP2
                        from torch.distributed.tensor import distribute_tensor

                        scale = distribute_tensor(scale, parameter.device_mesh, parameter.placements)  # type: ignore[attr-defined]
                    parameter.uniform_(-1, 1).mul_(scale)

    def operator(self) -> Operator:
        """W as an `Operator` on the current weight."""
        return Operator(self.pattern, self.weight, backend=self.backend)

    def forward(self, x: Tensor) -> Tensor:
        check_tensor(x)
        if not -x.dim() <= self.dim < x.dim():
            raise ValueError(f"dim is {self.dim} but x has shape {tuple(x.shape)}. Pass x with that axis.")
        dim, W = self.dim - x.dim() if self.dim >= 0 else self.dim, self.operator()
        y = W.matvec(x) if dim == -1 else W._apply(x, dim, -dim, False)
        bias = self.bias
        if bias is None:
            return y
        return y + (bias if dim == -1 else bias.reshape(-1, *[1] * (-dim - 1))).to(y.dtype)

    def extra_repr(self) -> str:
        return f"{self.pattern!r}, bias={self.bias is not None}" + (f", dim={self.dim}" * (self.dim != -1))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "version": STATE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(state, STATE_VERSION, "layer")
        super().__setstate__({name: value for name, value in state.items() if name != "version"})

    def get_extra_state(self) -> Tensor:
        """The format version and the fingerprint, as numbers below 256, which every float type holds exactly.

        They are int64, so that adding checkpoints to average them does not overflow.
        """
        return to_tensor(
            np.array([FINGERPRINT_VERSION, *self.pattern._structure.fingerprint], dtype=np.int64)
        )

    def set_extra_state(self, state: Any) -> None:
        """The fingerprint was checked before anything was loaded."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        saved = state_dict.get(prefix + "_extra_state")
        if isinstance(saved, Tensor) and not saved.is_meta:
            found, own = (
                saved.cpu().double().round().long().flatten().tolist(),
                self.get_extra_state().tolist(),
            )
            name = f"The checkpoint of layer {prefix[:-1]!r}" if prefix else "The checkpoint"
            if found[:1] != own[:1]:
                raise RuntimeError(
                    f"{name} has a pattern fingerprint of version {found[:1]}, and this release reads version "
                    f"{FINGERPRINT_VERSION}. Upgrade structmat."
                )
            if found != own:
                raise RuntimeError(
                    f"{name} was saved with another pattern than {self.pattern!r}: the fingerprints differ, so "
                    "its weights would land on other entries. Build the layer with the pattern it was trained "
                    "with, or convert the weights with pattern.params_from."
                )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _current(linear: torch.nn.Linear, name: str) -> Any:
    """A pruned layer refreshes `weight` only in its forward pass, so it may lag behind an optimiser step."""
    with torch.enable_grad():
        if hasattr(linear, f"{name}_orig") and hasattr(linear, f"{name}_mask"):
            return getattr(linear, f"{name}_orig") * getattr(linear, f"{name}_mask")
        return getattr(linear, name)


def _bounds(structure: Structure) -> tuple[np.ndarray, np.ndarray]:
    """The half-widths of the uniform distributions of θ and the bias.

    A row's fan-in is the sum of its squared coefficients. A parameter in several rows takes the weighted
    mean of their 1 / fan-in as its squared bound.
    """
    fan_in, count = np.zeros((2, structure.shape[0]))
    share, weight = np.zeros((2, structure.n_params))
    for terms in structure.store.chunks():
        terms = terms.take(terms.params != CONSTANT)
        np.add.at(fan_in, terms.rows, terms.coefs**2)
        np.add.at(count, terms.rows, 1.0)
    fan_in[fan_in == 0] = count[count == 0] = math.inf
    for terms in structure.store.chunks():
        terms = terms.take(terms.params != CONSTANT)
        np.add.at(share, terms.params, terms.coefs**2 / fan_in[terms.rows])
        np.add.at(weight, terms.params, terms.coefs**2)
    return np.sqrt(share / np.where(weight > 0, weight, 1)), count**-0.5
