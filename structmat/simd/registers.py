"""Numba types for SIMD vectors, and their loads and stores as target-independent LLVM IR.

A vector is a few of the CPU's registers, so a kernel can keep 64 sums in them across a loop, which Numba's
own vectoriser will not do. A `lanes` argument carries the element type and the width in its type. Its value
is the number of active lanes, which counts only in the registers that its type masks.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import models, register_model

I32, I64 = ir.IntType(32), ir.IntType(64)
CACHE_LINE = 64


def _register_bytes() -> int:
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten() if config.ENABLE_AVX else ""
    names = features.split(",")
    return 64 if "+avx512f" in names else 32 if "+avx" in names else 16


#: The size of the CPU's vector registers. It affects speed alone: the code is right on any CPU.
REGISTER = _register_bytes()
#: Whether one instruction moves a register's first lanes to those that a mask picks.
EXPANDS = REGISTER == 64


class Vector(types.Type):
    """`width` is a power of two below one register's lanes, or a multiple of them.

    A complex lane is two reals side by side. Such vectors can be loaded, stored, added, multiplied and totalled.
    """

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width, self.itemsize = dtype, width, dtype.bitwidth // 8
        self.register = min(width, REGISTER // self.itemsize)
        self.starts = range(0, width, self.register)
        self.reals = 2 if isinstance(dtype, types.Complex) else 1  # per lane
        self.real_size = self.itemsize // self.reals
        real = ir.FloatType() if self.real_size == 4 else ir.DoubleType()
        self.part = ir.VectorType(real, self.register * self.reals)
        super().__init__(f"Vector({dtype}, {width})")


class Lanes(types.Type):
    """The last `masked` registers are masked."""

    def __init__(self, dtype: Any, width: int, masked: int = 0) -> None:
        self.dtype, self.width, self.masked, self.vector = dtype, width, masked, Vector(dtype, width)
        self.whole = width - masked * self.vector.register  # the lanes that are always active
        super().__init__(f"Lanes({dtype}, {width}, {masked})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.ArrayType(kind.part, len(kind.starts)))


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, I64)


def split(builder: Any, vector: Any) -> list[Any]:
    return [builder.extract_value(vector, k) for k in range(vector.type.count)]


def join(builder: Any, parts: Iterable[Any]) -> Any:
    return cgutils.pack_array(builder, list(parts))


def numbers(values: Iterable[int]) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(I32, len(values)), values)


def splat(builder: Any, value: Any, width: int) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
    return builder.shuffle_vector(one, one, numbers([0] * width))


def below(builder: Any, kind: Vector, start: int, count: Any) -> Any:
    """For the register at `start`: which lanes are among the vector's first `count`."""
    places = numbers(start + place // kind.reals for place in range(kind.part.count))
    return builder.icmp_signed("<", places, splat(builder, builder.trunc(count, I32), kind.part.count))


def call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **options)


def place_of(builder: Any, pointer: Any, index: Any, start: int, kind: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [builder.add(index, I64(start))]), kind.as_pointer())


def load_parts(builder: Any, lanes: Lanes, pointer: Any, index: Any, active: Any) -> list[Any]:
    kind, parts = lanes.vector, []
    name = f"llvm.masked.load.v{kind.part.count}f{8 * kind.real_size}.p0"
    for start in kind.starts:
        place = place_of(builder, pointer, index, start, kind.part)
        if start < lanes.whole:
            parts.append(builder.load(place, align=kind.real_size, typ=kind.part))
        else:
            mask = below(builder, kind, start, active)
            parts.append(call(builder, name, kind.part, place, I32(kind.real_size), mask, kind.part(None)))
    return parts


def store_parts(builder: Any, lanes: Lanes, pointer: Any, index: Any, parts: list[Any], active: Any) -> None:
    """A masked store is slow on some CPUs, so only the register that the mask cuts gets one."""
    kind = lanes.vector
    name = f"llvm.masked.store.v{kind.part.count}f{8 * kind.real_size}.p0"
    for start, part in zip(kind.starts, parts, strict=True):
        place = place_of(builder, pointer, index, start, kind.part)
        if start < lanes.whole:
            builder.store(part, place, align=kind.real_size)
            continue
        with builder.if_else(builder.icmp_signed(">=", active, I64(start + kind.register))) as (whole, cut):
            with whole:
                builder.store(part, place, align=kind.real_size)
            with cut, builder.if_then(builder.icmp_signed(">", active, I64(start))):
                mask = below(builder, kind, start, active)
                call(builder, name, ir.VoidType(), part, place, I32(kind.real_size), mask)
