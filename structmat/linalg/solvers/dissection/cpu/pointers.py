"""What the kernels need beyond `simd`: pointers from addresses, widths of vectors, and a shared counter."""

from __future__ import annotations

from typing import Any

from numba import types
from numba.extending import intrinsic

from .....simd.registers import REGISTER, Lanes


@intrinsic
def indices_at(typing: Any, place: Any) -> Any:
    kind = types.CPointer(types.int32)
    return kind(place), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(kind)
    )


@intrinsic
def values_at(typing: Any, place: Any, like: Any) -> Any:
    """A pointer of the same type as `like`."""
    return like(place, like), lambda context, builder, _, args: builder.inttoptr(args[0], args[1].type)


@intrinsic
def shifted(typing: Any, pointer: Any, index: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


@intrinsic
def one_register(typing: Any, like: Any) -> Any:
    """The lanes that fill it with values such as `like` points to."""
    count = 8 * REGISTER // like.dtype.bitwidth
    return Lanes(like.dtype, count)(like), lambda context, *_: context.get_constant(types.int64, count)


@intrinsic
def broad_lanes(typing: Any, lanes: Any) -> Any:
    """Four registers on a CPU that has 32 of them, as with AVX-512, and else the same lanes."""
    count = 4 * lanes.vector.register if REGISTER == 64 else lanes.width
    return Lanes(lanes.dtype, count)(lanes), lambda context, *_: context.get_constant(types.int64, count)


@intrinsic
def take_next(typing: Any, counter: Any) -> Any:
    """Add 1 to a counter that threads share, and return what it was."""
    return types.int64(counter), lambda context, builder, _, args: builder.atomic_rmw(
        "add", args[0], context.get_constant(types.int64, 1), "monotonic"
    )
