"""Vectors of `isa.block` channels for Numba code, in LLVM's own operations.

Addresses are plain integers. Nothing here checks them: kernels' checks and `plan` make them safe.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
Emitter = Callable[..., Any]
vector = ir.VectorType


class Vector(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, vector(element, kind.count))


def emitted(result: Any, arguments: tuple[Any, ...], emit: Emitter) -> tuple[Any, Emitter]:
    """Type an intrinsic whose code is `emit(builder, LLVM type of the result, *arguments)`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = emit(builder, context.get_value_type(result), *values)
        return context.get_dummy_value() if result == types.void else value

    return result(*arguments), generate


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def read(builder: Any, kind: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


def pick(builder: Any, source: Any, lanes: Any) -> Any:
    indices = list(lanes)
    return builder.shuffle_vector(source, source, vector(I32, len(indices))(indices))


def spread(builder: Any, value: Any, count: int) -> Any:
    one = builder.insert_element(vector(value.type, 1)(None), value, I32(0))
    return pick(builder, one, [0] * count)


def filled(kind: Any, number: int) -> Any:
    return kind([number] * kind.count)


def _extreme(builder: Any, sign: str, a: Any, b: Any, signed: bool = True) -> Any:
    integer = builder.icmp_signed if signed else builder.icmp_unsigned
    compare = integer if isinstance(a.type.element, ir.IntType) else builder.fcmp_ordered
    return builder.select(compare(sign, a, b), a, b)


@intrinsic
def load(_: Any, isa: Any, address: Any, dtype: Any) -> Any:
    result = Vector(dtype.dtype, isa.set.block)
    return emitted(result, (isa, types.int64, dtype), lambda b, kind, _, at, __: read(b, kind, at))


@intrinsic
def peek(_: Any, address: Any, dtype: Any) -> Any:
    """Load one number."""
    return emitted(dtype.dtype, (types.int64, dtype), lambda b, t, a, _: read(b, t, a))


@intrinsic
def store(_: Any, address: Any, value: Any) -> Any:
    """Store a vector or one number."""
    return emitted(types.void, (types.int64, value), lambda b, _, a, x: write(b, a, x))


@intrinsic
def splat(_: Any, isa: Any, value: Any) -> Any:
    result = Vector(value, isa.set.block)
    return emitted(result, (isa, value), lambda b, kind, _, x: spread(b, x, kind.count))


@intrinsic
def widen(_: Any, unsigned: Any, dtype: Any) -> Any:
    result = Vector(dtype.dtype, unsigned.count)
    return emitted(result, (unsigned, dtype), lambda b, kind, x, _: b.zext(x, kind))


@intrinsic
def as_float(_: Any, whole: Any) -> Any:
    def emit(builder: Any, kind: Any, x: Any) -> Any:
        return (builder.sitofp if whole.dtype.signed else builder.uitofp)(x, kind)

    return emitted(Vector(types.float32, whole.count), (whole,), emit)


@intrinsic
def nearest(_: Any, values: Any) -> Any:
    """Round to int32, ties to even. The values must fit."""
    result = Vector(types.int32, values.count)
    name = f"llvm.lrint.v{result.count}i32.v{result.count}f32"
    return emitted(result, (values,), lambda b, kind, x: call(b, name, kind, x))


@intrinsic
def narrow(_: Any, whole: Any) -> Any:
    """Saturate int32 to uint8."""

    def emit(builder: Any, kind: Any, x: Any) -> Any:
        x = _extreme(builder, ">", x, filled(x.type, 0))
        return builder.trunc(_extreme(builder, "<", x, filled(x.type, 255)), kind)

    return emitted(Vector(types.uint8, whole.count), (whole,), emit)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """Where `a` is NaN, the result is `b`."""
    signed = getattr(a.dtype, "signed", True)
    return emitted(a, (a, a), lambda builder, _, x, y: _extreme(builder, ">", x, y, signed))


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    signed = getattr(a.dtype, "signed", True)
    return emitted(a, (a, a), lambda builder, _, x, y: _extreme(builder, "<", x, y, signed))


def _overload(symbol: Any, on_integers: str, on_floats: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        name = on_floats if a.dtype == types.float32 else on_integers
        return emitted(a, (a, a), lambda builder, _, x, y: getattr(builder, name)(x, y))

    @overload(symbol, jit_options={"forceinline": True})
    def _(a: Any, b: Any) -> Any:
        def implementation(a: Any, b: Any) -> Any:
            return apply(a, b)

        return implementation if isinstance(a, Vector) and a == b else None


# Integer arithmetic wraps around.
_overload(operator.add, "add", "fadd")
_overload(operator.sub, "sub", "fsub")
_overload(operator.mul, "mul", "fmul")
_overload(operator.truediv, "sdiv", "fdiv")
_overload(operator.lshift, "shl", "")
_overload(operator.rshift, "ashr", "")


@intrinsic
def count_up(_: Any, address: Any, amount: Any) -> Any:
    """Add to an int64 atomically, and return what it was."""

    def emit(builder: Any, kind: Any, at: Any, x: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(at, kind.as_pointer()), x, "acq_rel")

    return emitted(types.int64, (types.int64, types.int64), emit)


@intrinsic
def counted(_: Any, address: Any) -> Any:
    """Read an int64 that other threads count up."""

    def emit(builder: Any, kind: Any, at: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(at, kind.as_pointer()), "acquire", 8)

    return emitted(types.int64, (types.int64,), emit)
