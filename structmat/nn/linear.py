"""Layers."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_choice, as_flag, as_int, require_version
from .._util.modes import outside_graphs
from ..builders.masks import from_mask
from ..kernels import BACKENDS, resolve
from ..operator import Operator, check_tensor
from ..pattern import Pattern
from . import checkpoint, rewiring
from .initial import half_widths
from .obstacles import has_own_forward

STATE_VERSION = 1


class Linear(torch.nn.Module):
    """`y = W·x + b`, where W has a pattern and only its parameters are stored and trained.

    `weight` is θ, a plain 1-D `Parameter`. The `state_dict` also holds the pattern's fingerprint, so that
    a checkpoint cannot be loaded into a layer with another pattern.

    Args:
        pattern: the structure, of shape `(out_features, in_features)`.
        bias: add a trained bias.
        dim: the axis of x that holds the nodes.
        backend: as for `Operator`.
        store_pattern: put the pattern itself in the `state_dict`, so that `sm.nn.load` can restore it.
        device: the parameters' device.
        dtype: the parameters' dtype.

    Examples:
        >>> layer = sm.nn.Linear(sm.triangular(4))
        >>> layer(torch.ones(8, 4)).shape, layer.weight.shape
        (torch.Size([8, 4]), torch.Size([10]))
    """

    pattern: Pattern
    store_pattern = False
    _packed_pattern = None  # torch's tools look up each key of a state_dict as an attribute

    def __init__(
        self,
        pattern: Pattern,
        bias: bool = True,
        *,
        dim: int = -1,
        backend: str = "auto",
        store_pattern: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _require_pattern(pattern)
        as_choice(backend, "backend", ("auto", *BACKENDS))
        resolve(backend, "meta")  # it must be installed; the layer may yet move to its device
        self._set_pattern(pattern)
        self.dim, self.backend = as_int(dim, "dim"), backend
        self.store_pattern = as_flag(store_pattern, "store_pattern")
        self.out_features, self.in_features = pattern.shape
        self.weight = torch.nn.Parameter(torch.empty(pattern.n_params, device=device, dtype=dtype))
        self.bias: torch.nn.Parameter | None
        values = torch.empty(self.out_features, device=device, dtype=dtype)
        self.register_parameter("bias", torch.nn.Parameter(values) if as_flag(bias, "bias") else None)
        self.reset_parameters()

    @classmethod
    def from_dense(
        cls, linear: torch.nn.Linear, pattern: Pattern | None = None, *, store_pattern: bool = False
    ) -> Linear:
        """The layer nearest to a `torch.nn.Linear`, with its device, dtype, mode and frozen parameters.

        Args:
            linear: the dense layer, which may have been pruned with `torch.nn.utils.prune`.
            pattern: by default the weight's non-zeros.
            store_pattern: as for `Linear`.
        """
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"from_dense needs a torch.nn.Linear, but got a {type(linear).__name__}.")
        if has_own_forward(linear, torch.nn.Linear):
            warnings.warn(
                f"This {type(linear).__name__} has its own forward, but from_dense reads only its weight and bias, "
                "so the new layer may compute something else. If it applies a mask, pass "
                "pattern=sm.from_mask(mask).",
                stacklevel=2,
            )
        weight, bias = current(linear, "weight"), current(linear, "bias")
        pattern = from_mask(weight) if pattern is None else pattern
        layer = cls(pattern, bias is not None, device="meta", dtype=weight.dtype)
        layer.weight = torch.nn.Parameter(pattern.params_from(weight.detach()), weight.requires_grad)
        layer.store_pattern = as_flag(store_pattern, "store_pattern")
        if bias is not None:
            layer.bias = torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return layer.train(linear.training)

    @classmethod
    def from_operator(
        cls, W: Operator, bias: bool = False, *, dim: int = -1, store_pattern: bool = False
    ) -> Linear:
        """A layer with W's pattern and backend, and a copy of its values. A bias starts at 0.

        After `.requires_grad_(False)` it holds a fixed matrix that moves, casts and saves with its module.

        Examples:
            >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0]))
            >>> sm.nn.Linear.from_operator(W).requires_grad_(False)(torch.ones(3))
            tensor([2., 5., 3.])
        """
        if not isinstance(W, Operator):
            raise TypeError(
                f"W must be an Operator, but is a {type(W).__name__}. Use sm.Operator or from_dense."
            )
        theta = W._values().detach()
        if theta.dim() != 1:
            raise ValueError(
                f"A layer holds one matrix, but W has shape {tuple(W.shape)}. Pass one of the batch."
            )
        layer = cls(W.pattern, bias, dim=dim, backend=W._backend, store_pattern=store_pattern, device="meta")
        layer.weight = torch.nn.Parameter(theta.clone(memory_format=torch.contiguous_format))
        if bias:
            layer.bias = torch.nn.Parameter(theta.new_zeros(layer.out_features))
        return layer

    @outside_graphs
    def reset_parameters(self) -> None:
        """Draw as `torch.nn.Linear` does, from each row's real fan-in, for the same output variance."""
        if self.weight.is_meta:
            return
        widths = half_widths(self.pattern._structure)
        with torch.no_grad():
            for parameter, width in zip((self.weight, self.bias), widths, strict=True):
                if parameter is not None:
                    scale = torch.from_numpy(width).to(parameter.device, parameter.dtype)
                    if hasattr(parameter, "device_mesh"):  # sharded by FSDP2
                        from torch.distributed.tensor import distribute_tensor

                        scale = distribute_tensor(scale, parameter.device_mesh, parameter.placements)  # type: ignore[attr-defined]
                    parameter.uniform_(-1, 1).mul_(scale)

    @outside_graphs
    def rewire(self, pattern: Pattern, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Move to another pattern of the same shape, between two steps. An error changes nothing.

        Kept entries keep their weight and gradient, and new ones start at 0. `weight` stays the same
        `Parameter`, and `store_pattern` is turned on.

        Args:
            pattern: the new pattern, which may have more parameters or fewer.
            optimizer: the one that trains this layer. Its state moves along.

        Examples:
            >>> layer = sm.nn.Linear(sm.triangular(3))
            >>> layer.rewire(layer.pattern.prune(torch.arange(6) < 2))
            >>> layer.weight.shape
            torch.Size([4])
        """
        self._require_shape(pattern)
        rewiring.move(self.weight, self.pattern, pattern, optimizer)
        self._set_pattern(pattern)
        self.store_pattern = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "pattern":
            self._require_shape(value)
            if self.weight.shape[-1:] != (value.n_params,):
                raise ValueError(
                    f"The pattern has {value.n_params} parameters but the layer's weight has shape "
                    f"{tuple(self.weight.shape)}. Call layer.rewire(pattern, optimizer), or assign the new weight "
                    "first."
                )
        super().__setattr__(name, value)

    def _set_pattern(self, pattern: Pattern) -> None:
        self.__dict__["pattern"] = pattern

    def _require_shape(self, pattern: Any) -> None:
        _require_pattern(pattern)
        if pattern.shape != (self.out_features, self.in_features):
            raise ValueError(
                f"The pattern must have the layer's shape {(self.out_features, self.in_features)}, but has "
                f"{pattern.shape}. Make a new layer for another shape."
            )

    def operator(self) -> Operator:
        """W as an `Operator` on the current weight."""
        return Operator(self.pattern, self.weight, backend=self.backend)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and x.is_nested and self.dim == -1:
            return self._forward_nested(x)
        check_tensor(x)
        if not -x.dim() <= self.dim < x.dim():
            raise ValueError(f"dim is {self.dim} but x has shape {tuple(x.shape)}. Pass x with that axis.")
        dim, W = self.dim - x.dim() if self.dim >= 0 else self.dim, self.operator()
        y = W.matvec(x) if dim == -1 else W._apply(x, dim, -dim, False)
        bias = self.bias
        if bias is None:
            return y
        return y + (bias if dim == -1 else bias.reshape(-1, *[1] * (-dim - 1))).to(y.dtype)

    def _forward_nested(self, x: Any) -> Tensor:
        """In evaluation, `TransformerEncoder` turns a padded batch into a nested tensor."""
        if x.layout == torch.jagged:
            ragged = next(axis for axis, size in enumerate(x.shape) if not isinstance(size, int))
            values = Linear.forward(self, x.values())
            return torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths(), ragged)
        parts = x.unbind()
        rows = [part.reshape(-1, part.shape[-1]) for part in parts]
        results = Linear.forward(self, torch.cat(rows)).split([len(part) for part in rows])
        return torch.nested.as_nested_tensor(
            [y.reshape(*part.shape[:-1], self.out_features) for y, part in zip(results, parts, strict=True)]
        )

    def extra_repr(self) -> str:
        return f"{self.pattern!r}, bias={self.bias is not None}" + (f", dim={self.dim}" * (self.dim != -1))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "version": STATE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(state, STATE_VERSION, "layer")
        super().__setstate__({name: value for name, value in state.items() if name != "version"})

    def get_extra_state(self) -> Tensor:
        """The pattern's fingerprint, after its version."""
        return checkpoint.fingerprint(self.pattern)

    def set_extra_state(self, state: Any) -> None:
        """The fingerprint was checked before anything was loaded."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.store_pattern:
            destination[prefix + checkpoint.PACKED] = checkpoint.packed(self.pattern)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if (pattern := checkpoint.saved_pattern(self.pattern, state_dict, prefix)) is not self.pattern:
            rewiring.require_plain(self.weight)
            with torch.no_grad():
                rewiring.resize(self.weight, self.operator()._matrix()[1], None)
            self._set_pattern(pattern)
        state_dict.pop(prefix + checkpoint.PACKED, None)  # from torch's own copy of the dictionary
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _require_pattern(pattern: Any) -> None:
    if not isinstance(pattern, Pattern):
        raise TypeError(f"pattern must be a Pattern, but is a {type(pattern).__name__}. Use a builder.")


def current(linear: torch.nn.Module, name: str) -> Any:
    """A pruned layer refreshes `weight` only in its forward pass, so it may lag behind an optimiser step."""
    with torch.enable_grad():
        if hasattr(linear, f"{name}_orig") and hasattr(linear, f"{name}_mask"):
            return getattr(linear, f"{name}_orig") * getattr(linear, f"{name}_mask")
        return getattr(linear, name)
