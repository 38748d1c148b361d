"""`@`, `*` and `/` between a tensor and an operator, when torch hands them to `__torch_function__`."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from .._util.torch_private import keep_operand_order, reflected_matmul

_MATMUL = (
    operator.matmul,
    torch.matmul,
    Tensor.matmul,
    Tensor.__matmul__,
    Tensor.__rmatmul__,
    reflected_matmul,
)
_MUL = (operator.mul, torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)
_DIV = (operator.truediv, torch.div, Tensor.div, Tensor.__truediv__, Tensor.__rtruediv__)
_REFLECTED = (reflected_matmul, Tensor.__rmatmul__, Tensor.__rmul__, Tensor.__rtruediv__)
_COUNTERPARTS = {
    **dict.fromkeys(["solve", "solve_ex", "solve_triangular", "triangular_solve"], "sm.linalg.solve(W, b)"),
    **dict.fromkeys(
        ["inv", "inverse", "cholesky", "cholesky_ex", "lu_factor"], "sm.linalg.factorize(W).solve(b)"
    ),
    **dict.fromkeys(["eigh", "eigvalsh", "lobpcg"], "sm.linalg.eigsh(W, k)"),
    **dict.fromkeys(["slogdet", "det"], "sm.linalg.slogdet(W)"),
    "logdet": "sm.linalg.logdet(W)",
    "matrix_exp": "sm.linalg.expm_multiply(W, x)",
}


def dispatch(kind: type[Any], function: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Pass the operation to the method of the operand that is a `kind`."""
    if not torch.compiler.is_dynamo_compiling():
        _point_to_linalg(function)
    if kwargs or len(args) != 2:
        return NotImplemented
    left, right = args[::-1] if _is_among(function, _REFLECTED) else args
    if _is_among(function, _MATMUL):
        if torch.compiler.is_dynamo_compiling():
            keep_operand_order()
        return left.__matmul__(right) if isinstance(left, kind) else right.__rmatmul__(left)
    if _is_among(function, _MUL):
        return left.__mul__(right) if isinstance(left, kind) else right.__mul__(left)
    if _is_among(function, _DIV) and isinstance(left, kind):
        return left.__truediv__(right)
    return NotImplemented


def _point_to_linalg(function: Any) -> None:
    """`sm.linalg` lies above this package, so torch's dense algebra cannot be passed on to it."""
    full = getattr(function, "__name__", "")
    name = full.removeprefix("linalg_")
    if name in _COUNTERPARTS or name not in (full, "matmul"):
        use = f"Use {_COUNTERPARTS[name]}, or pass" if name in _COUNTERPARTS else "Pass"
        raise TypeError(
            f"torch's {name} takes dense tensors, but got an Operator. {use} W.to_dense() if it is small."
        )


def _is_among(function: Any, functions: tuple[Any, ...]) -> bool:
    return any(function is candidate for candidate in functions)
