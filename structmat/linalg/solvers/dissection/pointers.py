"""Pointers inside a kernel: from an address that a table holds, and from another pointer."""

from __future__ import annotations

from typing import Any

from numba import types
from numba.extending import intrinsic

from ....simd.registers import REGISTER, Lanes


def _pointer_to(element: Any) -> Any:
    kind = types.CPointer(element)

    @intrinsic
    def cast(typing: Any, place: Any) -> Any:
        return kind(place), lambda context, builder, _, args: builder.inttoptr(
            args[0], context.get_value_type(kind)
        )

    return cast


table_at, indices_at, doubles_at = map(_pointer_to, (types.int64, types.int32, types.float64))


@intrinsic
def shifted(typing: Any, pointer: Any, index: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


@intrinsic
def one_register(typing: Any) -> Any:
    """The lanes of float64 that fill it."""
    count = REGISTER // 8
    return Lanes(types.float64, count)(), lambda context, *_: context.get_constant(types.int64, count)
