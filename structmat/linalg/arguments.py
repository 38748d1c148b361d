"""Checking the public functions' arguments, and bringing b to the one shape that solvers take."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_array, as_choice, as_int, require_square
from ..operator import Operator
from ..operator.arithmetic import broadcast_batches
from .choice import METHODS, triangle
from .solver import Options
from .tracing import refuse_recording


def check_operator(W: Any, what: str) -> None:
    refuse_recording()
    if not isinstance(W, Operator):
        raise TypeError(
            f"{what} needs an Operator, but got a {type(W).__name__}. Use sm.Operator(pattern, theta), "
            "sm.as_operator(matrix) or layer.operator()."
        )
    require_square(W.pattern.shape, what)
    if W.dtype in (torch.float16, torch.bfloat16):
        raise TypeError(
            f"{what} needs single or double precision, but theta is {W.dtype}. Use theta.float()."
        )


def as_options(
    W: Operator, method: Any, rtol: Any, maxiter: Any, preconditioner: Any, nullspace: Any
) -> Options:
    as_choice(method, "method", METHODS)
    as_choice(nullspace, "nullspace", (None, "constant"))
    if not callable(preconditioner):
        as_choice(preconditioner, "Unless it is a function, preconditioner", ("auto", "jacobi", "laplacian"))
    if nullspace and W.dtype.is_complex:
        raise TypeError(
            f"nullspace='constant' needs a real Laplacian, but theta is {W.dtype}. Use theta.real."
        )
    if method == "triangular" and not triangle(W.pattern):
        raise ValueError(
            "method='triangular' needs a triangular pattern, but this one has entries on both sides of the "
            "diagonal. Use method='auto'."
        )
    if rtol is not None and not (isinstance(rtol, numbers.Real) and 0 < float(rtol) < 1):
        raise ValueError(f"rtol must be a number between 0 and 1, but is {rtol!r}. Pass one such as 1e-8.")
    maxiter = None if maxiter is None else as_int(maxiter, "maxiter", minimum=0)
    return Options(method, None if rtol is None else float(rtol), maxiter, preconditioner, nullspace)


def as_fixed(fixed: Any, W: Operator) -> Tensor | None:
    """A copy of the mask, on W's device."""
    if fixed is None:
        return None
    if not isinstance(fixed, Tensor):
        fixed = as_array(fixed, "fixed")
        fixed = torch.from_numpy(fixed.copy()) if fixed.dtype == bool else fixed
    n = W.pattern.shape[0]
    if fixed.dtype is not torch.bool:
        raise TypeError(f"fixed must be a bool mask, but holds {fixed.dtype}. Pass a mask, not indices.")
    if fixed.shape[-1:] != (n,):
        raise ValueError(
            f"fixed has shape {tuple(fixed.shape)} but the matrix has {n} nodes. Pass (..., {n}); for an "
            "image, use pattern.flatten."
        )
    return fixed.to(W.device, copy=True)


def check_data(data: Any, name: str, W: Operator) -> None:
    if not isinstance(data, Tensor) or data.layout != torch.strided or data.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor, but is a sparse or nested one, or a {type(data).__name__}. Use "
            "torch.as_tensor or .to_dense()."
        )
    if data.dtype != W.dtype:
        raise TypeError(f"{name} has dtype {data.dtype} but theta has {W.dtype}. Convert one with .to().")
    if data.device != W.device:
        raise ValueError(
            f"{name} is on device {data.device} but theta is on {W.device}. Move one with .to()."
        )


class Columns:
    """Node data as `(*batch, n, k)`, where `batch` is the matrices' own: what shares a matrix goes into k."""

    def __init__(self, data: Any, name: str, dim: Any, W: Operator, fixed: Tensor | None = None) -> None:
        check_data(data, name, W)
        if dim is not None and as_int(dim, "dim") != -1:
            raise ValueError(
                f"dim must be None, for {name} shaped as in W @ x, or -1, as in W.matvec(x), but is {dim!r}. "
                "Move the node axis with movedim."
            )
        self.n, self.inner = W.pattern.shape[0], 2 if dim is None and data.ndim > 1 else 1
        if not data.ndim or data.shape[-self.inner] != self.n:
            raise ValueError(
                f"{name} has shape {tuple(data.shape)}, but the matrix has {self.n} nodes. Pass ({self.n},) or "
                f"(..., {self.n}, k), or (..., {self.n}) with dim=-1."
            )
        self.shape: tuple[int, ...] = data.shape
        self.is_plain = data.ndim == self.inner == 2 and fixed is None and len(W.shape) == 2
        self.batch: tuple[int, ...] = ()
        self.count, self.is_view = data.shape[-1], False  # k, and whether no value needs to move
        if not self.is_plain:
            self._arrange(data, name, dim, W, fixed)

    def _arrange(self, data: Tensor, name: str, dim: int | None, W: Operator, fixed: Tensor | None) -> None:
        batches = {"theta": W.shape[:-2], "fixed": () if fixed is None else fixed.shape[:-1]}
        if dim is not None:
            _require_equally_many({**batches, name: data.shape[:-1]})
        self.batch = broadcast_batches(*batches.values())
        outer = broadcast_batches(self.batch, data.shape[: -self.inner])
        self.shape = (*outer, *data.shape[-self.inner :])
        sizes = (1,) * (len(outer) - len(self.batch)) + self.batch
        self.axes = [*(axis for axis, size in enumerate(sizes) if size != 1), len(outer)]
        self.front = list(range(len(self.axes)))
        self.rest = [size for axis, size in enumerate(self.shape) if axis not in self.axes]
        self.is_plain = self.shape == data.shape and self.inner == 2 and outer == self.batch
        self.count = math.prod(self.rest)
        self.is_view = self.count == 1 and self.shape == data.shape

    def gather(self, data: Tensor) -> Tensor:
        if self.is_plain:
            return data
        moved = data if self.is_view else data.expand(self.shape).movedim(self.axes, self.front)
        return moved.reshape(*self.batch, self.n, self.count)

    def restore(self, columns: Tensor) -> Tensor:
        if self.is_plain:
            return columns
        if self.is_view:
            return columns.reshape(self.shape)
        moved = columns.reshape(*(self.shape[axis] for axis in self.axes), *self.rest)
        return moved.movedim(self.front, self.axes).contiguous()


def _require_equally_many(batches: dict[str, tuple[int, ...]]) -> None:
    batches = {name: tuple(batch) for name, batch in batches.items() if batch}
    if len({len(batch) for batch in batches.values()}) > 1:
        fewest = min(batches, key=lambda name: len(batches[name]))
        raise ValueError(
            f"With dim=-1, arguments that have batch axes must have equally many, but they are {batches}. Add "
            f"an axis of size 1 where values are shared, as in {fewest}[:, None]."
        )
