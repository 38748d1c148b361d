"""A layer whose weight is a pattern's matrix."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils import prune

from .._util.cache import cached
from .._util.checks import as_flag, as_int, require_version
from .._util.modes import outside_graphs
from .._util.torch_private import runs_plainly
from ..builders.masks import from_mask
from ..kernels import resolve
from ..operator import Operator, check_tensor, products
from ..operator.checks import check_theta
from ..operator.degrees import with_degrees
from ..pattern import Pattern
from . import checkpoint, fingerprint, holders
from .changes import Changes
from .checkpoint import FINGERPRINT
from .indexed import of_any, of_weight
from .initial import bias_half_widths, draw, half_widths
from .layer import LAYERS, Layer, require_pattern
from .obstacles import has_hooks, has_own_forward
from .tables import Parameters, buffers, with_theta_renamed
from .weight import READ_ONLY, ReadOnly, weight_of

#: Version 1 calls θ `weight`, and has no buffers. Version 3 adds `bias_pattern`, and is written only with it.
STATE_VERSION = 3


class Linear(Layer):
    """`y = W·x + b`, where W has a pattern and only its parameters are stored and trained.

    `theta` is the parameter, and `weight` is the `(out, in)` matrix, which can be read but not written to. A buffer
    holds the pattern's fingerprint, so that weights which belong to another pattern are refused.

    Args:
        pattern: the structure, of shape `(out_features, in_features)`.
        bias: add a trained bias, with one value per row. Or a pattern of shape `(out_features, 1)`: then
            `layer.bias` is that pattern's θ, and `layer.bias_vector()` is b.
        dim: the axis of x that holds the nodes.
        backend: as for `Operator`.
        store_pattern: put the patterns themselves in the `state_dict`, so that `sm.nn.load` can restore them.
        device: the parameters' device.
        dtype: the parameters' dtype.

    Raises:
        TypeError: if `pattern` is no pattern.
        ValueError: if the bias's pattern is not one column of `out_features` rows.

    Examples:
        >>> layer = sm.nn.Linear(sm.triangular(4))
        >>> layer(torch.ones(8, 4)).shape, layer.theta.shape, layer.weight.shape
        (torch.Size([8, 4]), torch.Size([10]), torch.Size([4, 4]))
    """

    theta: Parameter
    bias: Parameter | None
    _trained_name = "theta"
    _how_to_change = "Call layer.rewire(pattern, optimizer)."
    #: For a layer that was made of one whose weight is `(in, out)`: that one's class.
    _transposed_class: type[torch.nn.Module] | None = None

    def __init__(
        self,
        pattern: Pattern,
        bias: bool | Pattern = True,
        *,
        dim: int = -1,
        backend: str = "auto",
        store_pattern: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(pattern, backend)
        vars(self).update(_parameters=Parameters())
        self.dim = as_int(dim, "dim")
        self.out_features, self.in_features = pattern.shape
        self.theta = Parameter(torch.empty(pattern.n_params, device=device, dtype=dtype))
        self._add_bias(bias)
        self._fill_buffers(self.theta.device, as_flag(store_pattern, "store_pattern"))
        self.reset_parameters()

    def _add_bias(self, bias: bool | Pattern) -> None:
        """It starts at 0."""
        if not isinstance(bias, Pattern | bool | np.bool_):
            raise TypeError(f"bias must be True or False, or a Pattern, but is {bias!r}. Pass one of those.")
        if isinstance(bias, Pattern):
            if bias.shape != (self.out_features, 1):
                raise ValueError(
                    f"A bias pattern must be one column, of shape {(self.out_features, 1)}, but has shape "
                    f"{bias.shape}. Start from sm.dense(({self.out_features}, 1))."
                )
            vars(self).update(bias_pattern=bias)
        size = bias.n_params if isinstance(bias, Pattern) else self.out_features
        self.register_parameter("bias", Parameter(self.theta.new_zeros(size)) if bias else None)

    @classmethod
    def from_dense(
        cls, linear: torch.nn.Linear, pattern: Pattern | None = None, *, store_pattern: bool | None = None
    ) -> Linear:
        """Convert a `torch.nn.Linear`, which is left as it is.

        Args:
            linear: the dense layer, which may have been pruned with `torch.nn.utils.prune`.
            pattern: by default the weight's non-zeros.
            store_pattern: as for `Linear`; by default true if the pattern was read off the weight.

        Returns:
            The layer on that pattern whose matrix is nearest to the dense one, with its device, dtype, mode and
            frozen parameters.

        Raises:
            ValueError: if `linear` has hooks, or has its own `forward` and no `pattern` is given.

        Examples:
            >>> sm.nn.Linear.from_dense(torch.nn.Linear(4, 4), sm.triangular(4)).theta.shape
            torch.Size([10])
        """
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"from_dense needs a torch.nn.Linear, but got a {type(linear).__name__}.")
        if has_hooks(linear, "forward") or has_hooks(linear, "backward"):
            raise ValueError(
                f"This {type(linear).__name__} has hooks, which the new layer would lack, so it may compute "
                "something else. Remove them first, and register them on the new layer."
            )
        if has_own_forward(linear, torch.nn.Linear) and pattern is None:
            raise ValueError(
                f"This {type(linear).__name__} has its own forward, but from_dense reads only its weight and bias. "
                "If all that it does is apply a mask, pass pattern=sm.from_mask(mask)."
            )
        weight, bias = current(linear, "weight"), current(linear, "bias")
        stores = pattern is None if store_pattern is None else store_pattern
        pattern = from_mask(weight.detach() != 0) if pattern is None else pattern
        require_pattern(pattern)
        layer = cls._holding(pattern, pattern.params_from(weight.detach()), stores)
        layer.theta.requires_grad_(weight.requires_grad)
        if bias is not None:
            layer.bias = Parameter(bias.detach().clone(), bias.requires_grad)
        if hasattr(linear, "bias_orig"):
            prune.custom_from_mask(layer, "bias", linear.bias_mask)
        return layer.train(linear.training)

    @classmethod
    def _holding(
        cls,
        pattern: Pattern,
        theta: Tensor,
        store_pattern: bool,
        bias: bool | Pattern = False,
        **options: Any,
    ) -> Linear:
        layer = cls(pattern, False, device="meta", **options)
        layer.theta = Parameter(theta)
        layer._add_bias(bias)
        layer._fill_buffers(theta.device, as_flag(store_pattern, "store_pattern"))
        return layer

    @classmethod
    def from_operator(
        cls, W: Operator, bias: bool | Pattern = False, *, dim: int = -1, store_pattern: bool = False
    ) -> Linear:
        """Make a layer of an operator.

        After `.requires_grad_(False)` it holds a fixed matrix that moves, casts and saves with its module.

        Returns:
            A layer with W's pattern and backend, and a copy of its values. A bias, or its θ, starts at 0.

        Raises:
            ValueError: if W is a batch of matrices.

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
        theta = theta.clone(memory_format=torch.contiguous_format)
        return cls._holding(W.pattern, theta, store_pattern, bias, dim=dim, backend=W._backend)

    @outside_graphs
    def reset_parameters(self) -> None:
        """Draw the weights again, in place. Each row's real fan-in gives it `torch.nn.Linear`'s output variance."""
        if self.theta.is_meta:
            return
        of_theta, of_rows = half_widths(self.pattern._structure)
        draw(self.theta, of_theta)
        bias = self.bias_pattern
        draw(self.bias, of_rows if bias is None else bias_half_widths(bias._structure, of_rows))

    @outside_graphs
    def rewire(self, pattern: Pattern, optimizer: torch.optim.Optimizer | None) -> None:
        """Move to another pattern of the same shape, between two steps. An error changes nothing.

        Kept entries keep their weight and gradient, and new ones start at 0. `theta` stays the same `Parameter`,
        and `store_pattern` is turned on. A layer that shares `theta`, with this pattern or its transpose, follows.
        The bias stays as it is.

        Args:
            pattern: the new pattern, which may have more parameters or fewer.
            optimizer: the one that trains this layer, whose state moves along; or `None` if there is none.

        Raises:
            ValueError: if the pattern has another shape or ties a kept entry differently, or if the optimiser's
                state or a layer that shares `theta` cannot follow.

        Examples:
            >>> layer = sm.nn.Linear(sm.triangular(3))
            >>> layer.rewire(layer.pattern.prune(torch.arange(6) < 2), None)
            >>> layer.theta.shape
            torch.Size([4])
        """
        self._require_shape(pattern)
        old, theta = self.pattern, self.theta
        self._require_match()
        changes = Changes(holders.given(optimizer, theta), is_strict=True)
        changes.move(theta, lambda values, fill: pattern.transfer(old, values, fill))
        self._take_pattern(pattern, True, changes)
        for other in list(LAYERS):
            if other is not self and isinstance(other, Linear) and _shares(other, theta):
                other._take_pattern(_following(other.pattern, old, pattern), True, changes)
        changes.make()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(READ_ONLY)
        if name == "bias_pattern":
            raise AttributeError(
                "A layer's bias_pattern cannot be assigned. Make a new layer with bias=pattern."
            )
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name == "weight" or isinstance(param, ReadOnly):
            raise RuntimeError(READ_ONLY)
        super().register_parameter(name, param)

    def _require_shape(self, pattern: Any) -> None:
        require_pattern(pattern)
        if pattern.shape != (self.out_features, self.in_features):
            raise ValueError(
                f"The pattern must have the layer's shape {(self.out_features, self.in_features)}, but has "
                f"{pattern.shape}. Make a new layer for another shape."
            )

    @property
    def weight(self) -> Tensor:
        """The matrix, `(out, in)`. Its shape, dtype and device cost nothing, and `F.linear` with it is sparse.

        Any other use makes it dense, differentiably. Writing to it raises: change `theta`.
        """
        W = self.operator()
        return weight_of(W if self._transposed_class is None else W.T)

    def operator(self) -> Operator:
        """The layer's matrix, without the bias.

        Returns:
            An operator of shape `(out_features, in_features)` that follows `theta`, until the layer is rewired.

        Examples:
            >>> sm.nn.Linear(sm.triangular(4)).operator().degree().shape
            torch.Size([4])
        """
        factor = fingerprint.guard(self.pattern, self.pattern_fingerprint, self.bias_pattern)
        theta = self.theta if factor is None else self.theta * factor
        return Operator(self.pattern, theta, backend=self.backend)

    def bias_vector(self) -> Tensor | None:
        """The bias as a plain vector.

        Returns:
            `(out_features,)`, or `None` without a bias. It is `bias` itself, unless that is the θ of a pattern.

        Examples:
            >>> odd = sm.dense((3, 1)).tie_orbits([[2, 1, 0]], cols=[[[-1]]])
            >>> layer = sm.nn.Linear(sm.dense(3), bias=odd)
            >>> layer.bias.shape, layer.bias_vector().shape
            (torch.Size([1]), torch.Size([3]))
        """
        bias = self.bias
        if bias is None or self.bias_pattern is None:
            return bias
        if runs_plainly(bias) and bias.is_cpu and self.backend == "auto":
            table = cached(self.bias_pattern._structure, of_any, bias.dtype)
            if table and bias.shape == table.theta_shape:
                return table.values(bias)
        return Operator(self.bias_pattern, bias, backend=self.backend).matvec(bias.new_ones(1))

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer to x, which has `in_features` values on the axis `dim`.

        Returns:
            A tensor like x, with `out_features` values on that axis.

        Raises:
            ValueError: if x does not fit.
            RuntimeError: if the weights belong to another pattern.

        Examples:
            >>> sm.nn.Linear(sm.dense((2, 4)), dim=1)(torch.ones(8, 4, 5)).shape
            torch.Size([8, 2, 5])
        """
        found: Any = self._buffers[FINGERPRINT]
        own: Any = self._parameters  # quicker than the attributes, unless they are parametrised
        theta = own["theta"] if "theta" in own else self.theta  # noqa: SIM401
        bias = own["bias"] if "bias" in own and self.bias_pattern is None else self.bias_vector()
        pattern, dim = self.pattern, self.dim
        matches = runs_plainly(theta, x, found) and fingerprint.plainly_matches(
            pattern, found, self.bias_pattern
        )
        if matches and self.backend == "auto" and dim == -1:
            table = cached(pattern._structure, of_weight, theta.dtype)
            if table and table.takes(theta, x, bias):
                return table.linear(theta, x, bias)
        if isinstance(x, Tensor) and x.is_nested and dim == -1:
            return self._forward_nested(x)
        ndim = check_tensor(x)
        if not -ndim <= dim < ndim:
            raise ValueError(f"dim is {dim} but x has shape {tuple(x.shape)}. Pass x with that axis.")
        dim = dim - ndim if dim >= 0 else dim
        factor = None if matches else fingerprint.guard(pattern, found, self.bias_pattern)
        if isinstance(theta, Tensor) and theta.dim() > 1 and dim == -1:
            y = Operator(pattern, theta, backend=self.backend).matvec(x)  # which lines up batch axes
        else:  # making an operator would slow a single token down
            if pattern._structure.has_degrees or not isinstance(theta, Tensor):
                check_theta(pattern._structure, theta)
                pattern, theta = with_degrees(pattern, theta, resolve(self.backend, theta.device.type))
            y = products.apply(pattern._structure, self.backend, theta, x, dim, -dim, False)
        y = y if factor is None else y * factor
        if bias is None:
            return y
        bias = bias if dim == -1 else bias.reshape(-1, *[1] * (-dim - 1))
        return y + (bias if bias.dtype is y.dtype else bias.to(y.dtype))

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
        options = f", dim={self.dim}" * (self.dim != -1)
        bias = self.bias is not None and (self.bias_pattern or True)
        return f"{self.pattern!r}, theta=({self.pattern.n_params},), bias={bias!r}{options}"

    def __getstate__(self) -> dict[str, Any]:
        version = 2 if self.bias_pattern is None else STATE_VERSION
        return {**super().__getstate__(), "_parameters": dict(self._parameters), "version": version}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(state, STATE_VERSION, "layer")
        is_old, state = state.get("version", 0) < 2, {k: v for k, v in state.items() if k != "version"}
        state = with_theta_renamed(state) if is_old else state
        stores = state.pop("store_pattern", False)
        super().__setstate__(state | {"_parameters": Parameters(state["_parameters"])})
        LAYERS.add(self)
        if is_old:
            self._fill_buffers(self.theta.device, stores)

    def _take_blank_bias(self, pattern: Pattern | None, changes: Changes) -> None:
        """A stored pattern, or none, for a bias that is about to be loaded."""
        size = self.out_features if pattern is None else pattern.n_params
        if self.bias is not None:
            changes.move(self.bias, lambda old, fill: old.new_full((size,), fill))
        attributes = vars(self) | buffers(self, self.pattern, True, self.pattern_fingerprint.device, pattern)
        changes.become(self, type(self), attributes | {"bias_pattern": pattern})
        changes.call(self._register)

    def _accept(self, state_dict: dict[str, Any], prefix: str) -> None:
        pattern, order = checkpoint.match(self.pattern, state_dict, prefix, self.bias_pattern)
        if pattern is not self.pattern:
            changes = Changes(holders.Holders())
            self._take_blank(pattern, changes, self.operator()._matrix()[1].detach())
            changes.make()
        checkpoint.upgrade(state_dict, prefix, order)


def _shares(layer: Linear, theta: Tensor) -> bool:
    names = [name for name, p in layer.named_parameters(remove_duplicate=False) if p is theta]
    if any(name.startswith(("theta_", "parametrizations.theta.")) for name in names):
        raise ValueError(
            "Another layer shares this theta, and cannot follow since it is parametrised or pruned. Remove that "
            "first, or give it a Parameter of its own."
        )
    return "theta" in names


def _following(own: Pattern, old: Pattern, new: Pattern) -> Pattern:
    """The pattern for another layer on the same θ, which has `own` while this one moves from `old` to `new`."""
    ways = (old, new), (old.T, new.T)
    found = [b for a, b in ways if own is a] or [b for a, b in ways if own == a]
    if not found or found[0] != found[-1]:
        raise ValueError(
            f"Another layer shares this theta, and its pattern {own!r} cannot follow: it must be this layer's "
            "pattern, or that pattern's .T. Give it a Parameter of its own first."
        )
    return found[0]


def current(linear: torch.nn.Module, name: str) -> Any:
    """A pruned layer refreshes `weight` only in its forward pass, so it may lag behind an optimiser step."""
    with torch.enable_grad():
        if hasattr(linear, f"{name}_orig") and hasattr(linear, f"{name}_mask"):
            return getattr(linear, f"{name}_orig") * getattr(linear, f"{name}_mask")
        return getattr(linear, name)
