"""What a kernel can do with lanes and vectors."""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .registers import (
    CACHE_LINE,
    I32,
    I64,
    Lanes,
    Vector,
    below,
    call,
    join,
    load_parts,
    numbers,
    place_of,
    splat,
    split,
    store_parts,
)

_FAST = ("contract", "reassoc", "nsz")
SCRATCH_VECTORS = 128


@intrinsic
def width(typing: Any, lanes: Lanes) -> Any:
    return types.int64(lanes), lambda context, builder, signature, args: I64(lanes.width)


@intrinsic
def after(typing: Any, index: Any) -> Any:
    """`index + 1`, hidden from LLVM, which then leaves a `while` loop as it is written.

    Unrolling a loop of a few turns adds branches that the CPU cannot predict.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [builder.add(args[0], I64(1))], False)

    return types.int64(types.int64), generate


def _narrower(lanes: Lanes, count: int) -> Any:
    count = min(count, lanes.width)
    return Lanes(lanes.dtype, count)(lanes), lambda context, builder, signature, args: I64(count)


@intrinsic
def register(typing: Any, lanes: Lanes) -> Any:
    """Unmasked lanes that fill at most one register."""
    return _narrower(lanes, lanes.vector.register)


@intrinsic
def narrow(typing: Any, lanes: Lanes) -> Any:
    """Unmasked lanes of at most 128 bits."""
    return _narrower(lanes, 128 // lanes.dtype.bitwidth)


@intrinsic
def single(typing: Any, lanes: Lanes) -> Any:
    return _narrower(lanes, 1)


@intrinsic
def masked(typing: Any, lanes: Lanes) -> Any:
    """The same lanes, able to take any `limit`."""
    kind = Lanes(lanes.dtype, lanes.width, len(lanes.vector.starts))
    return kind(lanes), lambda context, builder, signature, args: args[0]


@intrinsic
def limit(typing: Any, lanes: Lanes, count: Any) -> Any:
    """At most the first `count` lanes. Unmasked registers stay whole."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.icmp_signed("<", args[1], args[0]), args[1], args[0])

    return lanes(lanes, types.int64), generate


@intrinsic
def zeros(typing: Any, lanes: Lanes) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_value_type(lanes.vector)(None)

    return lanes.vector(lanes), generate


@intrinsic
def load(typing: Any, pointer: Any, index: Any, lanes: Lanes) -> Any:
    """`pointer[index : index + width]`, with zeros in the inactive lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return join(builder, load_parts(builder, lanes, *args))

    return lanes.vector(pointer, types.int64, lanes), generate


@intrinsic
def store(typing: Any, pointer: Any, index: Any, value: Vector, lanes: Lanes) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        store_parts(builder, lanes, args[0], args[1], split(builder, args[2]), args[3])

    return types.void(pointer, types.int64, value, lanes), generate


@intrinsic
def gather(typing: Any, pointer: Any, offset: Any, indices: Any, at: Any, lanes: Lanes) -> Any:
    """One register of `pointer[offset + i]`, for `i` in `indices[at:]`. A negative `i` gives 0, with no branch."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(context.get_value_type(indices.dtype), lanes.width)
        places = builder.load(place_of(builder, args[2], args[3], 0, kind), align=4, typ=kind)
        present = builder.icmp_signed(">=", places, kind(None))
        places, origin = builder.select(present, places, kind(None)), builder.gep(args[0], [args[1]])
        result = zero = lanes.vector.part(None)
        for k in map(I32, range(lanes.width)):
            value = builder.load(builder.gep(origin, [builder.extract_element(places, k)]))
            result = builder.insert_element(result, value, k)
        return join(builder, [builder.select(present, result, zero)])

    return lanes.vector(pointer, types.int64, indices, types.int64, lanes), generate


@intrinsic
def prefetch(typing: Any, pointer: Any, index: Any, lanes: Lanes) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = CACHE_LINE // lanes.vector.itemsize
        straddles = lanes.masked or (lanes.width > line and lanes.width % line)
        for start in [*range(0, lanes.width, line), *([lanes.width - 1] if straddles else [])]:
            place = place_of(builder, args[0], args[1], start, ir.IntType(8))
            call(builder, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(3), I32(1))

    return types.void(pointer, types.int64, lanes), generate


@intrinsic
def scratch(typing: Any, lanes: Lanes) -> Any:
    """Room on the stack for `SCRATCH_VECTORS` vectors."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        part = lanes.vector.part
        room = cgutils.alloca_once(builder, ir.ArrayType(part.element, SCRATCH_VECTORS * lanes.width))
        room.align = CACHE_LINE
        return builder.bitcast(room, part.element.as_pointer())

    return types.CPointer(lanes.dtype)(lanes), generate


@intrinsic
def without_first(typing: Any, value: Vector, count: Any) -> Any:
    """`value` with zeros in its first `count` lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        masks = [below(builder, value, start, args[1]) for start in value.starts]
        pairs = zip(masks, split(builder, args[0]), strict=True)
        return join(builder, [builder.select(mask, value.part(None), part) for mask, part in pairs])

    return value(value, types.int64), generate


def _each(builder: Any, operation: Any, a: Any, b: Any, flags: Any = _FAST) -> list[Any]:
    return [operation(p, q, flags=flags) for p, q in zip(split(builder, a), split(builder, b), strict=True)]


@intrinsic
def add(typing: Any, a: Vector, b: Vector) -> Any:
    return a(a, b), lambda context, builder, signature, args: join(
        builder, _each(builder, builder.fadd, *args)
    )


def _arithmetic(operation: str, a: Any, b: Vector) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = args[0]
        if not isinstance(a, Vector):
            part = splat(builder, context.cast(builder, first, a, b.dtype), b.register)
            first = join(builder, [part] * len(b.starts))
        return join(builder, _each(builder, getattr(builder, operation), first, args[1]))

    return b(a, b), generate


def _complex_product(a: Any, b: Vector) -> Any:
    """Re a · b + Im a · (i b), so that several products with one b share its shuffle."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        count, parts = b.part.count, []
        if isinstance(a, Vector):
            factors = [
                [
                    builder.shuffle_vector(p, p, numbers(place & ~1 | k for place in range(count)))
                    for k in (0, 1)
                ]
                for p in split(builder, args[0])
            ]
        else:
            scalar = context.cast(builder, args[0], a, b.dtype)
            factors = [[splat(builder, builder.extract_value(scalar, k), count) for k in (0, 1)]] * len(
                b.starts
            )
        for (real, imaginary), part in zip(factors, split(builder, args[1]), strict=True):
            swapped = builder.shuffle_vector(part, part, numbers(place ^ 1 for place in range(count)))
            turned = builder.fmul(swapped, b.part([-1.0, 1.0] * b.register))
            terms = (
                builder.fmul(real, part, flags=_FAST),
                builder.fmul(imaginary, turned, flags=("contract",)),
            )
            parts.append(builder.fadd(*terms, flags=_FAST))
        return join(builder, parts)

    return b(a, b), generate


@intrinsic
def times(typing: Any, a: Any, b: Vector) -> Any:
    """`a * b`, where `a` may be a scalar. LLVM fuses it with an `add`."""
    return _arithmetic("fmul", a, b) if b.reals == 1 else _complex_product(a, b)


@intrinsic
def minus(typing: Any, a: Any, b: Vector) -> Any:
    """`a - b`, where `a` may be a scalar."""
    return _arithmetic("fsub", a, b)


def _on_bits(builder: Any, kind: Vector, operation: Any, *vectors: Any) -> Any:
    """`operation` on each register of the vectors, as integers of the same size."""
    whole = ir.VectorType(ir.IntType(kind.dtype.bitwidth), kind.register)
    registers = zip(*(split(builder, vector) for vector in vectors), strict=True)
    results = [operation(*(builder.bitcast(part, whole) for part in parts)) for parts in registers]
    return join(builder, [builder.bitcast(result, kind.part) for result in results])


@intrinsic
def with_tag(typing: Any, value: Vector, tag: Any, mask: Any) -> Any:
    """`value` with the bits of `mask` replaced by `tag`. Such a key is for `lower` and `higher`, not for arithmetic."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tags, masks = (
            splat(builder, builder.trunc(arg, I32) if value.itemsize == 4 else arg, value.register)
            for arg in args[1:]
        )
        return _on_bits(
            builder, value, lambda p: builder.or_(builder.and_(p, builder.not_(masks)), tags), args[0]
        )

    return value(value, types.int64, types.int64), generate


def _by_bits(comparison: str, kind: Vector) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _on_bits(
            builder, kind, lambda p, q: builder.select(builder.icmp_signed(comparison, p, q), p, q), *args
        )

    return kind(kind, kind), generate


@intrinsic
def lower(typing: Any, a: Vector, b: Vector) -> Any:
    """Lane by lane, by their bits. That is the order of numbers which are not negative."""
    return _by_bits("<", a)


@intrinsic
def higher(typing: Any, a: Vector, b: Vector) -> Any:
    return _by_bits(">", a)


@intrinsic
def at_most(typing: Any, a: Vector, b: Vector) -> Any:
    """An integer whose bit `k` says whether `a <= b` in lane `k`, for up to 64 lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = I64(0)
        for start, p, q in zip(a.starts, *(split(builder, arg) for arg in args), strict=True):
            own = builder.bitcast(builder.fcmp_ordered("<=", p, q), ir.IntType(a.register))
            bits = builder.or_(bits, builder.shl(builder.zext(own, I64), I64(start)))
        return bits

    return types.int64(a, b), generate


@intrinsic
def folded_dot(typing: Any, a: Vector, b: Vector) -> Any:
    """`a * b`, folded into one register with the same total."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        terms = _each(builder, builder.fmul, args[0], args[1], ("contract",))
        return join(builder, [functools.reduce(functools.partial(builder.fadd, flags=("contract",)), terms)])

    return Vector(a.dtype, a.register)(a, b), generate


@intrinsic
def total(typing: Any, value: Vector) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        part, element = functools.reduce(builder.fadd, split(builder, args[0])), value.part.element
        name, sums = f"llvm.vector.reduce.fadd.v{value.register}f{8 * value.real_size}", []
        for k in range(value.reals):
            own = builder.shuffle_vector(part, part, numbers(range(k, value.part.count, value.reals)))
            sums.append(call(builder, name, element, element(0), own, fastmath=_FAST))
        return sums[0] if value.reals == 1 else cgutils.pack_struct(builder, sums)

    return value.dtype(value), generate


@intrinsic
def as_lanes(typing: Any, number: Any, lanes: Lanes) -> Any:
    """An integer's bits in every lane. Such a vector can be selected and stored, but takes no arithmetic."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = lanes.vector
        bits = builder.trunc(args[0], I32) if kind.itemsize == 4 else args[0]
        return join(
            builder,
            [splat(builder, builder.bitcast(bits, kind.part.element), kind.register)] * len(kind.starts),
        )

    return lanes.vector(types.int64, lanes), generate


@intrinsic
def take_greater(typing: Any, best: Vector, tag: Vector, value: Vector, new_tag: Vector) -> Any:
    """`(value, new_tag)` in the lanes where `value` is greater or the first NaN, and else `(best, tag)`."""
    result = types.UniTuple(best, 2)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bests, tags = [], []
        for old, old_tag, new, tagged in zip(*(split(builder, arg) for arg in args), strict=True):
            wins = builder.and_(builder.fcmp_unordered(">", new, old), builder.fcmp_ordered("==", old, old))
            bests.append(builder.select(wins, new, old))
            tags.append(builder.select(wins, tagged, old_tag))
        return context.make_tuple(builder, result, [join(builder, bests), join(builder, tags)])

    return result(best, tag, value, new_tag), generate


@intrinsic
def prefetch_value(typing: Any, pointer: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place = place_of(builder, args[0], args[1], 0, ir.IntType(8))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(3), I32(1))

    return types.void(pointer, types.int64), generate


def _with_order(builder: Any, value: Vector, args: Any, arrange: Any) -> Any:
    """`arrange(part, places)`, for the places that a table has for each lane, with zeros where they are negative."""
    kind = ir.VectorType(I32, value.width)
    places = builder.load(place_of(builder, args[1], args[2], 0, kind), align=4, typ=kind)
    result = arrange(*split(builder, args[0]), places)
    return join(
        builder, [builder.select(builder.icmp_signed(">=", places, kind(None)), result, value.part(None))]
    )


@intrinsic
def permuted(typing: Any, value: Vector, orders: Any, at: Any) -> Any:
    """One register whose lane `k` is `value[orders[at + k]]`, or 0 for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def arrange(part: Any, places: Any) -> Any:
            result = value.part(None)
            for k in map(I32, range(value.width)):  # LLVM makes one instruction of this where the CPU has one
                lane = builder.extract_element(part, builder.extract_element(places, k))
                result = builder.insert_element(result, lane, k)
            return result

        return _with_order(builder, value, args, arrange)

    return value(value, orders, types.int64), generate


@intrinsic
def where_present(typing: Any, value: Vector, orders: Any, at: Any) -> Any:
    """One register, with zeros in the lanes where `permuted` has them."""
    return value(value, orders, types.int64), lambda context, builder, signature, args: _with_order(
        builder, value, args, lambda part, _: part
    )


@intrinsic
def add_expanded(typing: Any, sums: Vector, packed: Vector, factor: Vector, mask: Any) -> Any:
    """For one register, on a CPU that `EXPANDS`. The lanes whose bits are set take the first lanes of `packed` in
    turn, and add their product with `factor` to `sums`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (old,), (values,), (other,) = (split(builder, arg) for arg in args[:3])
        bits = builder.trunc(args[3], ir.IntType(sums.width))
        chosen = builder.bitcast(bits, ir.VectorType(ir.IntType(1), sums.width))
        name = f"llvm.x86.avx512.mask.expand.v{sums.width}f{sums.dtype.bitwidth}"
        term = builder.fmul(call(builder, name, sums.part, values, values, chosen), other, flags=_FAST)
        return join(builder, [builder.select(chosen, builder.fadd(old, term, flags=_FAST), old)])

    return sums(sums, packed, factor, types.int64), generate


@intrinsic
def count_bits(typing: Any, number: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])
