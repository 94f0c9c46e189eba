"""Each elementwise operator of the graph, in the loop IR's raw instructions."""

from collections.abc import Callable

from tensorkiln import dtypes
from tensorkiln.backends.kernels import math
from tensorkiln.backends.kernels.math.floats import times_sign
from tensorkiln.dtypes import DType
from tensorkiln.loops import Value


def _instruction(op: str) -> Callable[..., Value]:
    return lambda *operands: operands[0].builder.apply(op, *operands)


def _extreme(op: str) -> Callable[[Value, Value], Value]:
    def apply(a: Value, b: Value) -> Value:
        """The instruction passes on a NaN in its second operand, so only the first needs care."""
        if b.op == "constant":
            a, b = b, a
        result = a.builder.apply(op, a, b)
        may_be_nan = dtypes.is_float(a.dtype) and not (a.op == "constant" and a.detail == a.detail)
        return a.builder.select(a.differs(a), a, result) if may_be_nan else result

    return apply


def _safe_divisor(divisor: Value) -> Value:
    """Dividing by 0, or the lowest integer by -1, would kill the process."""
    return divisor.builder.select(divisor.equals(0) | _is_minus_one(divisor), 1, divisor)


def _is_minus_one(x: Value) -> Value:
    return x.equals(-1) if x.dtype.kind == "i" else x.builder.constant(False, dtypes.bool_)


def divide(a: Value, b: Value) -> Value:
    if dtypes.is_float(a.dtype):
        return a / b
    select = a.builder.select
    return select(b.equals(0), 0, select(_is_minus_one(b), -a, a / _safe_divisor(b)))


def remainder(a: Value, b: Value) -> Value:
    if dtypes.is_float(a.dtype):
        return math.fmod(a, b)
    return a.builder.apply("rem", a, _safe_divisor(b))


def modulo(a: Value, b: Value) -> Value:
    rest = remainder(a, b)
    rest = a.builder.select(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    # Even a zero takes the divisor's sign.
    return times_sign(abs(rest), b) if dtypes.is_float(a.dtype) else rest


def power(base: Value, exponent: Value) -> Value:
    if dtypes.is_float(base.dtype):
        return math.power(base, exponent)
    b = base.builder
    negative = exponent < 0
    bits = b.variable(b.select(negative, exponent & 1, exponent))
    lanes = max(base.lanes, exponent.lanes)
    square, total = b.variable(base), b.variable(b.constant(1, base.dtype, lanes))
    with b.repeat():
        b.break_if(~b.any(bits.get().differs(0)))
        total.set(total.get() * b.select((bits.get() & 1).equals(1), square.get(), 1))
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    return b.select(negative & abs(base).differs(1), 0, total.get())


def _shift(op: str) -> Callable[[Value, Value], Value]:
    def apply(x: Value, amount: Value) -> Value:
        width = 8 * x.dtype.itemsize
        in_range = (amount >= 0) & (amount < width)
        all_gone = x >> (width - 1) if op == "shr" and x.dtype.kind == "i" else 0
        return x.builder.select(in_range, x.builder.apply(op, x, amount & (width - 1)), all_gone)

    return apply


def cast(x: Value, *, dtype: DType) -> Value:
    b = x.builder
    if not (dtypes.is_float(x.dtype) and dtypes.is_integer(dtype)):
        return b.convert(x, dtype)
    lowest, highest = dtypes.lowest(dtype), dtypes.highest(dtype)
    if dtype.itemsize <= 2:  # its ends are exact as floats, and `max` turns NaN into the lower one
        known = b.select(x.differs(x), 0, x) if lowest else x
        clamped = b.apply("min", b.apply("max", known, lowest), highest)
        return b.convert(b.convert(clamped, dtypes.int32), dtype)
    too_low, too_high = x <= lowest, x >= highest
    whole = b.convert(b.select(too_low | too_high | x.differs(x), 0, x), dtype)
    return b.select(too_low, lowest, b.select(too_high, highest, whole))


SCALARS: dict[str, Callable[..., Value]] = {
    **{op: _instruction(op) for op in ("add", "sub", "mul", "neg")},
    **{op: _instruction(op) for op in ("sqrt", "floor", "ceil", "rint")},
    "div": divide,
    "rem": remainder,
    "mod": modulo,
    "power": power,
    "absolute": _instruction("abs"),
    "maximum": _extreme("max"),
    "minimum": _extreme("min"),
    "exp": math.exp,
    "expm1": math.expm1,
    "log": math.log,
    "log1p": math.log1p,
    "sin": math.sin,
    "cos": math.cos,
    "atan": math.atan,
    "tanh": math.tanh,
    "erf": math.erf,
    "equal": _instruction("eq"),
    "less": _instruction("lt"),
    "less_equal": _instruction("le"),
    "bit_and": _instruction("and"),
    "bit_or": _instruction("or"),
    "bit_xor": _instruction("xor"),
    "bit_not": lambda x: ~x,
    "shift_left": _shift("shl"),
    "shift_right": _shift("shr"),
    "where": lambda condition, a, b: condition.builder.select(condition, a, b),
    "cast": cast,
    "bitcast": lambda x, *, dtype: x.builder.bitcast(x, dtype),
    "copy": lambda x: x,
}
