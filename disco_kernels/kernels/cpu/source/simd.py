"""Vector registers and raw memory as Numba operations. LLVM picks the instructions for the processor at hand.

A *buffer* is a tensor's address, with its lowest bit set if the elements are of the narrower kind: bfloat16 rather
than float32, or int32 rather than int64. So one compiled kernel serves both, and 0 stands for no tensor.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typeconv import Conversion

from ..processor import FEATURES

_FEATURES = FEATURES.split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
REGISTERS = 32 if "+avx512f" in _FEATURES or binding.get_process_triple().startswith(("aarch64", "arm64")) else 16
HAS_BFLOAT16_DOT = "+avx512bf16" in _FEATURES

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS, HALVES = (ir.VectorType(element, LANES) for element in (F32, I32, I16))


class _VectorType(types.Type):
    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number) else None


Vector: Any = _VectorType("Vector")  # LANES float32 values; a number stands for a vector of copies
TYPES = {int: types.int64, float: types.float32, bool: types.boolean, None: types.void, Vector: Vector}


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


@extending.lower_cast(types.Number, _VectorType)
def _from_number(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return splat(builder, context.cast(builder, value, source, types.float32))


def _define_operator(function: Any, name: str) -> None:
    @extending.type_callable(function)
    def typed(context: Any) -> Any:
        return lambda a, b: Vector(Vector, Vector) if Vector in (a, b) else None

    extending.lower_builtin(function, Vector, Vector)(lambda _, builder, __, pair: getattr(builder, name)(*pair))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


def signature(function: Callable[..., Any], skip: int = 0) -> Any:
    *parameters, result = (TYPES[kind] for kind in list(function.__annotations__.values())[skip:])
    return result(*parameters)


def instruction(build: Callable[..., Any]) -> Any:
    """Makes a function that writes LLVM code callable from kernels, which leave out its first argument."""

    @functools.wraps(build)
    def typed(*_: Any) -> Any:
        return signature(build, skip=1), lambda context, builder, _, values: build(builder, *values)

    return extending.intrinsic(typed)


def function(body: Callable[..., Any]) -> Any:
    """Compiles a function for other kernel code to call, with the types that it is annotated with."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(signature(body), **options)(body)


def splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, WORDS(None))


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def pointer(builder: Any, address: Any, index: Any, element: Any, kind: Any = None) -> Any:
    """To the ``kind`` at ``index`` in an array of ``element``."""
    at = builder.gep(builder.inttoptr(address, element.as_pointer()), [index])
    return builder.bitcast(at, (kind or element).as_pointer())


def _words(value: int) -> Any:
    return WORDS([value] * LANES)


def _either(builder: Any, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    outcomes = []
    with builder.if_else(condition) as branches:
        for branch, build in zip(branches, (then, otherwise), strict=True):
            with branch:
                outcomes.append((build(), builder.block))
    if outcomes[0][0] is None or isinstance(outcomes[0][0].type, ir.VoidType):
        return None
    result = builder.phi(outcomes[0][0].type)
    for outcome in outcomes:
        result.add_incoming(*outcome)
    return result


def _by_width(builder: Any, buffer: Any, narrow: Callable[[Any], Any], wide: Callable[[Any], Any]) -> Any:
    """Branches on a buffer's lowest bit. LLVM lifts the branch out of loops."""
    address = builder.and_(buffer, I64(-2))
    return _either(builder, builder.trunc(buffer, ir.IntType(1)), lambda: narrow(address), lambda: wide(address))


def _widened(builder: Any, halves: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(halves, WORDS), _words(16)), FLOATS)


def _narrowed(builder: Any, x: Any) -> Any:
    """Rounds to the nearest bfloat16, and a tie to the even one."""
    bits = builder.bitcast(x, WORDS)
    nudge = builder.add(builder.and_(builder.lshr(bits, _words(16)), _words(1)), _words(0x7FFF))
    rounded = builder.lshr(builder.add(bits, nudge), _words(16))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", x, x), _words(0x7FC0), rounded), HALVES)


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), splat(builder, builder.trunc(count, I32)))


@instruction
def load(builder: Any, buffer: int, index: int, end: int) -> Vector:
    """Lanes from ``end`` on are zeros, and their memory is not touched."""
    count = builder.sub(end, index)

    def read(at: Any, kind: Any, name: str) -> Any:
        place = pointer(builder, at, index, kind.element, kind)
        return _either(
            builder,
            builder.icmp_signed(">=", count, I64(LANES)),
            lambda: builder.load(place, align=2),
            lambda: call(builder, name, kind, place, I32(2), _first_lanes(builder, count), kind(None)),
        )

    return _by_width(
        builder,
        buffer,
        lambda at: _widened(builder, read(at, HALVES, f"llvm.masked.load.v{LANES}i16.p0")),
        lambda at: read(at, FLOATS, f"llvm.masked.load.v{LANES}f32.p0"),
    )


@instruction
def store(builder: Any, buffer: int, index: int, end: int, x: Vector) -> None:
    count = builder.sub(end, index)

    def write(at: Any, value: Any, name: str) -> None:
        place = pointer(builder, at, index, value.type.element, value.type)
        _either(
            builder,
            builder.icmp_signed(">=", count, I64(LANES)),
            lambda: builder.store(value, place, align=2),
            lambda: call(builder, name, ir.VoidType(), value, place, I32(2), _first_lanes(builder, count)),
        )

    _by_width(
        builder,
        buffer,
        lambda at: write(at, _narrowed(builder, x), f"llvm.masked.store.v{LANES}i16.p0"),
        lambda at: write(at, x, f"llvm.masked.store.v{LANES}f32.p0"),
    )


@instruction
def get(builder: Any, scratch: int, index: int) -> Vector:
    """A whole vector of 32-bit words, as they are."""
    return builder.load(pointer(builder, scratch, index, F32, FLOATS), align=2)


@instruction
def put(builder: Any, scratch: int, index: int, x: Vector) -> None:
    builder.store(x, pointer(builder, scratch, index, F32, FLOATS), align=4)


@instruction
def get_one(builder: Any, scratch: int, index: int) -> float:
    return builder.load(pointer(builder, scratch, index, F32))


@instruction
def put_one(builder: Any, scratch: int, index: int, x: float) -> None:
    builder.store(x, pointer(builder, scratch, index, F32))


@instruction
def load_index(builder: Any, buffer: int, index: int) -> int:
    return _by_width(
        builder,
        buffer,
        lambda at: builder.sext(builder.load(pointer(builder, at, index, I32)), I64),
        lambda at: builder.load(pointer(builder, at, index, I64)),
    )


@instruction
def store_index(builder: Any, scratch: int, index: int, value: int) -> None:
    builder.store(value, pointer(builder, scratch, index, I64))


@instruction
def load_flag(builder: Any, address: int, index: int) -> bool:
    return builder.icmp_unsigned("!=", builder.load(pointer(builder, address, index, I8)), I8(0))


@instruction
def advance(builder: Any, buffer: int, elements: int) -> int:
    """The buffer that starts that many floats later."""
    return builder.add(buffer, builder.shl(elements, builder.sub(I64(2), builder.and_(buffer, I64(1)))))


def fetch_ahead(builder: Any, address: Any) -> None:
    """A hint, which never faults, that a cache line is about to be read."""
    at = builder.inttoptr(address, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), at, I32(0), I32(3), I32(1))


@instruction
def prefetch(builder: Any, address: int) -> None:
    fetch_ahead(builder, address)


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


@instruction
def fma(builder: Any, a: Vector, b: Vector, c: Vector) -> Vector:
    return multiply_add(builder, a, b, c)


@instruction
def vector(builder: Any, x: Vector) -> Vector:
    """Gives a number the type of a vector."""
    return x


@instruction
def where_less(builder: Any, a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@instruction
def total(builder: Any, x: Vector) -> float:
    """The sum of the lanes."""
    for width in (LANES >> step for step in range(1, LANES.bit_length())):
        x = builder.fadd(x, builder.shuffle_vector(x, x, WORDS([lane ^ width for lane in range(LANES)])))
    return builder.extract_element(x, I32(0))


@instruction
def sqrt(builder: Any, x: float) -> float:
    return call(builder, "llvm.sqrt.f32", F32, x)


@instruction
def pair(builder: Any, first: Vector, second: Vector) -> Vector:
    """Two vectors rounded to bfloat16, side by side in each 32-bit lane. A tie goes away from zero."""
    low, high = (builder.add(builder.bitcast(x, WORDS), _words(0x8000)) for x in (first, second))
    return builder.bitcast(builder.or_(builder.lshr(low, _words(16)), builder.and_(high, _words(-0x10000))), FLOATS)


@instruction
def transpose(builder: Any, source: int, source_pitch: int, target: int, target_pitch: int) -> None:
    """Copies a square of ``LANES`` by ``LANES`` words. Pitches are in words."""

    def row(address: Any, pitch: Any, number: int) -> Any:
        return pointer(builder, address, builder.mul(pitch, I64(number)), F32, FLOATS)

    rows, half = [builder.load(row(source, source_pitch, i), align=4) for i in range(LANES)], LANES // 2
    zips = [WORDS([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [builder.shuffle_vector(rows[i], rows[i + half], mask) for i in range(half) for mask in zips]
    for number, value in enumerate(rows):
        builder.store(value, row(target, target_pitch, number), align=4)


@instruction
def exp(builder: Any, x: Vector) -> Vector:
    """Good to about one unit in the last place. It is 0 below -88, and stops growing at 88."""

    def constant(value: float) -> Any:
        return FLOATS([value] * LANES)

    for comparison, limit in ("<", -88.0), (">", 88.0):
        x = builder.select(builder.fcmp_ordered(comparison, x, constant(limit)), constant(limit), x)
    # exp(x) = 2^n exp(r). Adding 1.5 * 2^23 rounds to a whole number, and leaves n's exponent in the low bits.
    magic = constant(1.5 * 2**23 + 127)
    biased = multiply_add(builder, x, constant(1.4426950408889634), magic)
    n = builder.fsub(biased, magic)
    for part_of_ln2 in 0.693359375, -2.1219444005469057e-4:  # the first times n is exact
        x = multiply_add(builder, n, constant(-part_of_ln2), x)
    series = constant(1 / 5040)
    for factorial in 720, 120, 24, 6, 2, 1, 1:
        series = multiply_add(builder, series, x, constant(1 / factorial))
    return builder.fmul(series, builder.bitcast(builder.shl(builder.bitcast(biased, WORDS), _words(23)), FLOATS))


@function
def tanh(x: Vector) -> Vector:
    square = x * x
    series = fma(fma(fma(fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3) * square, x, x)
    return where_less(square, 0.09, series, 1 - 2 / (exp(x + x) + 1))  # near 0 the quotient would cancel
