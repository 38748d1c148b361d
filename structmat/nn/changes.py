"""Changing layers in place, with all that torch keeps for a parameter: gradient, optimiser state, DDP's buckets.

All that can fail happens while a change is prepared. Making it only assigns.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Number
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..operator.freshness import count_move
from .holders import Holders

#: Takes values in a parameter's old order, and a value for what is new. Gives them in its new order.
Carry = Callable[[Tensor, Any], Tensor]


class Changes:
    """Assignments to be made together. With `is_strict`, optimiser state that cannot be carried is an error."""

    def __init__(self, holders: Holders, is_strict: bool = False) -> None:
        self.holders, self.is_strict = holders, is_strict
        self.steps: list[tuple[Callable[..., None], tuple[Any, ...], tuple[Any, ...]]] = []  # how, new, old
        self.wrappers: dict[Module, None] = {}

    def become(self, module: Module, kind: type[Module], attributes: dict[str, Any]) -> None:
        """The module keeps its identity, with this class and this `__dict__`."""
        self.steps.append((_become, (module, kind, attributes), (module, type(module), vars(module))))

    def call(self, function: Callable[[], None]) -> None:
        """Once they are made, and again if they are undone."""
        self.steps.append((function, (), ()))

    def move(self, parameter: Tensor, carry: Carry, values: Tensor | None = None) -> None:
        """The parameter keeps its identity, with its values, gradient and state carried to another shape."""
        if type(parameter) is not torch.nn.Parameter:
            raise TypeError(
                f"To change the pattern, theta must be a plain Parameter, but it is a {type(parameter).__name__}: "
                "the layer is parametrised, pruned or sharded. Change the pattern before that is applied."
            )
        with torch.inference_mode(False), torch.no_grad():
            old = parameter.detach(), parameter.grad
            new = carry(old[0], 0) if values is None else values, None if old[1] is None else carry(old[1], 0)
            if new[0].shape == parameter.shape:  # the gradient is overwritten
                old = old[0], None if old[1] is None else old[1].clone()
            else:
                self.wrappers |= dict.fromkeys(self.holders.wrappers(parameter))
            self.steps.append((_assign, (parameter, *new), (parameter, *old)))
            for optimizer, group in self.holders.optimizers(parameter):
                state, before = (
                    self._carried(optimizer, group, parameter, carry),
                    optimizer.state.get(parameter),
                )
                self.steps.append((_set_state, (optimizer, parameter, state), (optimizer, parameter, before)))

    def _carried(self, optimizer: Optimizer, group: dict[str, Any], parameter: Tensor, carry: Carry) -> Any:
        """The parameter's new state, or `None` to start afresh."""
        if isinstance(optimizer, torch.optim.LBFGS) and (self.is_strict or any(optimizer.state.values())):
            raise _cannot_carry(optimizer, "history, which spans all parameters,")
        if getattr(optimizer, "parameters_as_bucket_view", False):
            raise _cannot_carry(optimizer, "bucket, of which the parameters are views,")
        # What torch starts these at. From 0, Rprop would never move a new weight.
        starts = {"step_size": group.get("lr", 0)} if isinstance(optimizer, torch.optim.Rprop) else {}
        if isinstance(optimizer, torch.optim.Adagrad):
            starts["sum"] = optimizer.defaults["initial_accumulator_value"]
        state = dict(optimizer.state.get(parameter, {}))
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.layout == torch.strided:
                start = float(starts.get(name, 0))
                state[name] = carry(
                    value, (complex(start, start) if value.is_complex() else start) if start else 0
                )
                if isinstance(optimizer, torch.optim.Adafactor) and state[name].dim() > 1:
                    return None  # it keeps other state for a matrix
            elif not (
                value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Number | str | None)
            ):
                if self.is_strict:
                    raise _cannot_carry(optimizer, f"state {name!r}, which is not one value per weight,")
                return None
        return state

    def make(self) -> None:
        """An interrupt does not leave them half made: each step can be taken twice."""
        self._take([(how, new) for how, new, _ in self.steps])

    def undo(self) -> None:
        self._take([(how, old) for how, _, old in reversed(self.steps)])

    def _take(self, steps: list[tuple[Callable[..., None], tuple[Any, ...]]]) -> None:
        def take() -> None:
            for how, arguments in steps:
                how(*arguments)
            for wrapper in self.wrappers:
                wrapper.__setstate__(wrapper.__getstate__())  # lays its buckets out again

        try:
            take()
        except BaseException:
            take()
            raise


def _cannot_carry(optimizer: Optimizer, what: str) -> ValueError:
    return ValueError(
        f"{type(optimizer).__name__}'s {what} cannot be carried to another pattern. Delete the optimiser (for "
        "rewire, pass None), and make a new one afterwards."
    )


def _become(module: Module, kind: type[Module], attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__class__", kind)
    object.__setattr__(module, "__dict__", attributes)


def _assign(parameter: Tensor, values: Tensor, grad: Tensor | None) -> None:
    """The old memory keeps its values: an earlier `state_dict` has it too, beside the old fingerprint."""
    is_alike = values.shape == parameter.shape and values.dtype == parameter.dtype
    if is_alike and parameter.grad is not None and grad is not None:
        parameter.grad.detach().copy_(grad)  # it may be a view of DDP's bucket
        grad = parameter.grad
    if not (is_alike and dist.is_available() and dist.is_initialized()):  # DDP has its hooks on that node
        _close_earlier_graphs(parameter)
    parameter.data, parameter.grad = values, grad
    count_move(parameter)


def _close_earlier_graphs(parameter: Tensor) -> None:
    """While an earlier loss lives, so does the node that adds to `.grad` in the old shape."""
    if parameter.requires_grad:
        with torch.inference_mode(False):
            torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(_refuse_gradient)
    other = torch.float16 if parameter.dtype == torch.float32 else torch.float32
    parameter.grad, parameter.data = None, parameter.new_empty(0, dtype=other)  # a new dtype gets a new node


def _refuse_gradient(*_: Any) -> None:
    raise RuntimeError(
        "This loss was computed before the layer's pattern changed, so its gradient would land on other entries. "
        "Call backward() first, or run the forward pass again."
    )


def _set_state(optimizer: Optimizer, parameter: Tensor, state: Any) -> None:
    if state:
        optimizer.state[parameter] = state
    else:
        optimizer.state.pop(parameter, None)
