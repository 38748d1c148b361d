"""SIMD vectors for Numba, as target-independent LLVM IR.

LLVM splits a vector over as many of the CPU's registers as it takes, so a kernel can keep 64 sums in
registers across a loop, which Numba's own vectoriser will not do. A `lanes` argument carries the element
type and the width in its type, and optionally a mask of the lanes that touch memory.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_I1, _I32, _I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
_FAST = ("contract", "reassoc", "nsz")
CACHE_LINE = 64


class Vector(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


class Lanes(types.Type):
    def __init__(self, dtype: Any, width: int, masked: bool) -> None:
        self.dtype, self.width, self.masked = dtype, width, masked
        self.vector = Vector(dtype, width)
        self.line = min(width, CACHE_LINE * 8 // dtype.bitwidth)  # the lanes in one cache line
        super().__init__(f"Lanes({dtype}, {width}, {masked})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(
            manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.width)
        )


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    """At run time, the number of active lanes."""

    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, _I64)


def _numbers(values: Any) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(_I32, len(values)), values)


def _splat(builder: Any, value: Any, width: int) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, _I32(0))
    return builder.shuffle_vector(one, one, _numbers([0] * width))


def _mask(builder: Any, active: Any, width: int) -> Any:
    return builder.icmp_signed(
        "<", _numbers(range(width)), _splat(builder, builder.trunc(active, _I32), width)
    )


def _call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **options)


def _at(builder: Any, pointer: Any, index: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), vector.as_pointer())


def _load(context: Any, builder: Any, kind: Lanes, pointer: Any, index: Any, active: Any) -> Any:
    vector, size = context.get_value_type(kind.vector), kind.dtype.bitwidth // 8
    place = _at(builder, pointer, index, vector)
    if not kind.masked:
        return builder.load(place, align=size, typ=vector)
    name, mask = f"llvm.masked.load.v{kind.width}f{8 * size}.p0", _mask(builder, active, kind.width)
    return _call(builder, name, vector, place, _I32(size), mask, vector(None))


def _store(builder: Any, kind: Lanes, pointer: Any, index: Any, value: Any, active: Any) -> None:
    size, place = kind.dtype.bitwidth // 8, _at(builder, pointer, index, value.type)
    if not kind.masked:
        builder.store(value, place, align=size)
        return
    name, mask = f"llvm.masked.store.v{kind.width}f{8 * size}.p0", _mask(builder, active, kind.width)
    _call(builder, name, ir.VoidType(), value, place, _I32(size), mask)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    return _splat(builder, context.cast(builder, value, kind, vector.dtype), vector.width)


def _interleave(builder: Any, a: Any, b: Any) -> tuple[Any, Any]:
    width = a.type.count
    order = [k // 2 + width * (k % 2) for k in range(2 * width)]
    return builder.shuffle_vector(a, b, _numbers(order[:width])), builder.shuffle_vector(
        a, b, _numbers(order[width:])
    )


@intrinsic
def width(typing: Any, lanes: Lanes) -> Any:
    return types.int64(lanes), lambda context, builder, signature, args: _I64(lanes.width)


@intrinsic
def line(typing: Any, lanes: Lanes) -> Any:
    """Unmasked lanes that fill at most one cache line."""
    kind = Lanes(lanes.dtype, lanes.line, False)
    return kind(lanes), lambda context, builder, signature, args: _I64(lanes.line)


@intrinsic
def masked(typing: Any, lanes: Lanes) -> Any:
    """The same lanes, able to take a `limit`."""
    return Lanes(lanes.dtype, lanes.width, True)(lanes), lambda context, builder, signature, args: args[0]


@intrinsic
def limit(typing: Any, lanes: Lanes, count: Any) -> Any:
    """At most the first `count` of masked lanes. Unmasked lanes stay whole."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.icmp_signed("<", args[1], args[0]), args[1], args[0])

    return lanes(lanes, types.int64), generate


@intrinsic
def zeros(typing: Any, lanes: Lanes) -> Any:
    return lanes.vector(lanes), lambda context, builder, signature, args: context.get_value_type(
        lanes.vector
    )(None)


@intrinsic
def load(typing: Any, pointer: Any, index: Any, lanes: Lanes) -> Any:
    """`pointer[index : index + width]`, with zeros in the inactive lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(context, builder, lanes, *args)

    return lanes.vector(pointer, types.int64, lanes), generate


@intrinsic
def store(typing: Any, pointer: Any, index: Any, value: Vector, lanes: Lanes) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _store(builder, lanes, *args)

    return types.void(pointer, types.int64, value, lanes), generate


@intrinsic
def prefetch(typing: Any, pointer: Any, index: Any, lanes: Lanes) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for start in range(0, lanes.width, lanes.line):
            place = _at(builder, args[0], builder.add(args[1], _I64(start)), ir.IntType(8))
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _I32(0), _I32(3), _I32(1))

    return types.void(pointer, types.int64, lanes), generate


@intrinsic
def add(typing: Any, a: Vector, b: Vector) -> Any:
    return a(a, b), lambda context, builder, signature, args: builder.fadd(*args, flags=_FAST)


@intrinsic
def times(typing: Any, a: Any, b: Vector) -> Any:
    """`a * b`, where `a` may be a scalar. LLVM fuses it with an `add`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fmul(_as_vector(context, builder, args[0], a, b), args[1], flags=_FAST)

    return b(a, b), generate


@intrinsic
def line_dot(typing: Any, a: Vector, b: Vector, lanes: Lanes) -> Any:
    """`a * b`, folded into one cache line's lanes with the same total."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = None
        for start in range(0, lanes.width, lanes.line):
            part = _numbers(range(start, start + lanes.line))
            term = builder.fmul(*(builder.shuffle_vector(v, v, part) for v in args[:2]), flags=("contract",))
            result = term if result is None else builder.fadd(result, term, flags=("contract",))
        return result

    return Vector(lanes.dtype, lanes.line)(a, b, lanes), generate


@intrinsic
def total(typing: Any, value: Vector) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = args[0].type.element
        name = f"llvm.vector.reduce.fadd.v{value.width}f{value.dtype.bitwidth}"
        return _call(builder, name, element, element(0), args[0], fastmath=_FAST)

    return value.dtype(value), generate


@intrinsic
def totals(typing: Any, pointer: Any, index: Any, lanes: Lanes) -> Any:
    """The totals of `width` consecutive vectors, as one vector: three operations each, not eight."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        size = lanes.width
        places = [builder.add(args[1], _I64(k * size)) for k in range(size)]
        rows = [_load(context, builder, lanes, args[0], place, args[2]) for place in places]
        even, odd = _numbers(range(0, 2 * size, 2)), _numbers(range(1, 2 * size, 2))
        while len(rows) > 1:
            rows = [
                builder.fadd(builder.shuffle_vector(a, b, even), builder.shuffle_vector(a, b, odd))
                for a, b in zip(rows[::2], rows[1::2], strict=True)
            ]
        return rows[0]

    return lanes.vector(pointer, types.int64, lanes), generate


@intrinsic
def transpose_block(
    typing: Any,
    source: Any,
    start: Any,
    stride: Any,
    target: Any,
    to: Any,
    step: Any,
    reads: Lanes,
    writes: Lanes,
) -> Any:
    """Transpose a square block: row `k` is read at `start + k * stride` and written at `to + k * step`.

    Masked `reads` and `writes` give the source's active columns and rows.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, start, stride, target, to, step, n_cols, n_rows = args
        size = reads.width

        def lanes_of(k: int, count: Any, active: Any) -> Any:
            return builder.select(builder.icmp_signed("<", _I64(k), count), active, _I64(0))

        rows = [
            _load(
                context,
                builder,
                reads,
                source,
                builder.add(start, builder.mul(stride, _I64(k))),
                lanes_of(k, n_rows, n_cols),
            )
            for k in range(size)
        ]
        for _ in range(size.bit_length() - 1):
            rows = [v for k in range(size // 2) for v in _interleave(builder, rows[k], rows[k + size // 2])]
        for k, row in enumerate(rows):
            _store(
                builder,
                writes,
                target,
                builder.add(to, builder.mul(step, _I64(k))),
                row,
                lanes_of(k, n_cols, n_rows),
            )

    index = types.int64
    return types.void(source, index, index, target, index, index, reads, writes), generate


SCRATCH_LINES = 128


@intrinsic
def scratch(typing: Any, lanes: Lanes) -> Any:
    """Zeroed room on the stack for `SCRATCH_LINES` vectors of `line(lanes)`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = context.get_value_type(lanes.dtype)
        room = cgutils.alloca_once(builder, ir.ArrayType(element, SCRATCH_LINES * lanes.line))
        room.align = CACHE_LINE
        return builder.bitcast(room, element.as_pointer())

    return types.CPointer(lanes.dtype)(lanes), generate
