"""`@`, `*` and `/` between a tensor and an operator, when torch hands them to `__torch_function__`."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from .._util.torch_private import keep_operand_order

_MATMUL = (operator.matmul, torch.matmul, Tensor.matmul, Tensor.__matmul__, Tensor.__rmatmul__)
_MUL = (operator.mul, torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)
_DIV = (operator.truediv, torch.div, Tensor.div, Tensor.__truediv__, Tensor.__rtruediv__)
_REFLECTED = (Tensor.__rmatmul__, Tensor.__rmul__, Tensor.__rtruediv__)


def dispatch(kind: type[Any], function: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Pass the operation to the method of the operand that is a `kind`."""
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


def _is_among(function: Any, functions: tuple[Any, ...]) -> bool:
    return any(function is candidate for candidate in functions)
