"""SIMD vectors for Numba, as target-independent LLVM IR.

LLVM splits a vector over as many of the CPU's registers as it takes, so a kernel can keep 64 sums in
registers across a loop, which Numba's own vectoriser will not do. A `lanes` argument carries the element
type and the width in its type, and optionally a mask of the lanes that touch memory.
"""

from __future__ import annotations

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_I1, _I32, _I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
_FAST = ("contract", "reassoc", "nsz")
CACHE_LINE = 64


def _register_bytes() -> int:
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten() if config.ENABLE_AVX else ""
    names = features.split(",")
    return 64 if "+avx512f" in names else 32 if "+avx" in names else 16


#: The size of the CPU's vector registers. It affects speed alone: the code is right on any CPU.
REGISTER = _register_bytes()


class Vector(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


class Lanes(types.Type):
    def __init__(self, dtype: Any, width: int, masked: bool) -> None:
        self.dtype, self.width, self.masked = dtype, width, masked
        self.vector = Vector(dtype, width)
        self.line = min(width, CACHE_LINE * 8 // dtype.bitwidth)  # the lanes in one cache line
        self.register = min(width, REGISTER * 8 // dtype.bitwidth)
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


def _exchange(width: int, level: int, dtype: Any) -> list[list[int]]:
    """The two shuffles of a pair of vectors that are step `level` of a transposition.

    They move groups of `2**level` lanes, and keep within 128 bits while they can: crossing costs more.
    """
    if level == 0 and dtype.bitwidth == 32:
        return [
            [k // 4 * 4 + k // 2 % 2 + width * (k % 2) + 2 * half for k in range(width)] for half in (0, 1)
        ]
    size = 1 << level
    return [[k + (width - size) * (k // size % 2) + size * half for k in range(width)] for half in (0, 1)]


@intrinsic
def width(typing: Any, lanes: Lanes) -> Any:
    return types.int64(lanes), lambda context, builder, signature, args: _I64(lanes.width)


def _narrower(kind: Lanes, count: int) -> Any:
    return Lanes(kind.dtype, count, False)(kind), lambda context, builder, signature, args: _I64(count)


@intrinsic
def line(typing: Any, lanes: Lanes) -> Any:
    """Unmasked lanes that fill at most one cache line."""
    return _narrower(lanes, lanes.line)


@intrinsic
def register(typing: Any, lanes: Lanes) -> Any:
    """Unmasked lanes that fill at most one register."""
    return _narrower(lanes, lanes.register)


@intrinsic
def narrow(typing: Any, lanes: Lanes) -> Any:
    """Unmasked lanes of 128 bits."""
    return _narrower(lanes, 128 // lanes.dtype.bitwidth)


@intrinsic
def single(typing: Any, lanes: Lanes) -> Any:
    return _narrower(lanes, 1)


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
def without_first(typing: Any, value: Vector, count: Any) -> Any:
    """`value` with zeros in its first `count` lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_mask(builder, args[1], value.width), args[0].type(None), args[0])

    return value(value, types.int64), generate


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
def folded_dot(typing: Any, a: Vector, b: Vector, lanes: Lanes) -> Any:
    """`a * b`, folded into one register's lanes with the same total."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = None
        for start in range(0, lanes.width, lanes.register):
            part = _numbers(range(start, start + lanes.register))
            term = builder.fmul(*(builder.shuffle_vector(v, v, part) for v in args[:2]), flags=("contract",))
            result = term if result is None else builder.fadd(result, term, flags=("contract",))
        return result

    return Vector(lanes.dtype, lanes.register)(a, b, lanes), generate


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
        for level in range(size.bit_length() - 1):
            low, high = map(_numbers, _exchange(size, level, lanes.dtype))
            rows = [
                builder.fadd(builder.shuffle_vector(a, b, low), builder.shuffle_vector(a, b, high))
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
        columns = [list(range(size))] * size  # for each vector, the source column of each lane
        for level in range(size.bit_length() - 1):
            orders = _exchange(size, level, reads.dtype)
            for a, b in ((k, k + (1 << level)) for k in range(size) if not k >> level & 1):
                rows[a], rows[b] = [builder.shuffle_vector(rows[a], rows[b], _numbers(o)) for o in orders]
                columns[a], columns[b] = [[(columns[a] + columns[b])[k] for k in o] for o in orders]
        for (k, *_), row in zip(columns, rows, strict=True):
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


SCRATCH_VECTORS = 128


@intrinsic
def scratch(typing: Any, lanes: Lanes) -> Any:
    """Zeroed room on the stack for `SCRATCH_VECTORS` vectors of `register(lanes)`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = context.get_value_type(lanes.dtype)
        room = cgutils.alloca_once(builder, ir.ArrayType(element, SCRATCH_VECTORS * lanes.register))
        room.align = CACHE_LINE
        return builder.bitcast(room, element.as_pointer())

    return types.CPointer(lanes.dtype)(lanes), generate
