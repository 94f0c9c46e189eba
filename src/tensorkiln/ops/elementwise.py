"""The scalar functions, in one table. Each applies to operands of one shape, element by element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Node, Op, Type
from tensorkiln.ops.movement import broadcast_shapes, broadcast_to
from tensorkiln.ops.sources import constant
from tensorkiln.ops.type_rules import Inferred, check, check_same_dtype, require_same_shape
from tensorkiln.strings import StringTable
from tensorkiln.symbolic import Condition

Operand = Node | float

# Which of NumPy's kinds of dtype a function takes.
FLOATS, INTEGERS, NUMBERS, BITS, ANY = "f", "iu", "fiu", "iub", "fiub"

SCALAR_OPS: dict[str, Op] = {}


def _require_one_shape(*operands: Node) -> list[Condition]:
    reason = "operands must have one shape"
    return [n for x in operands[1:] for n in require_same_shape(operands[0].shape, x.shape, reason)]


def _as_nodes(*operands: Operand) -> list[Node]:
    """A plain number takes the dtype of the tensor beside it."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Node))
    return [x if isinstance(x, Node) else constant(x, dtype) for x in operands]


def _broadcast_together(*operands: Node) -> list[Node]:
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    return [broadcast_to(operand, shape) for operand in operands]


def _scalar(
    name: str, kinds: str, meaning: Callable[..., Any], result: DType | None = None
) -> Callable[..., Node]:
    """Define an operator, and return the function that applies it with broadcasting."""

    def infer(*operands: Node) -> Inferred:
        check_same_dtype(*operands)
        dtype = operands[0].dtype
        check(
            dtype.kind in kinds and dtype in (*dtypes.NATIVE, dtypes.string),
            f"{name} is not defined for {dtype}",
        )
        return Type(result or dtype, operands[0].shape), _require_one_shape(*operands)

    def evaluate(*operands: Array) -> Array:
        return np.asarray(meaning(*operands), result or operands[0].dtype)

    op = SCALAR_OPS[name] = Op(name, "elementwise", infer, evaluate)
    return lambda *operands: op(*_broadcast_together(*_as_nodes(*operands)))


def _divide(a: Array, b: Array) -> Any:
    """Integers round toward zero. As in NumPy, `n / 0` is 0 and `INT_MIN / -1` wraps."""
    return a / b if dtypes.is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _power(base: Array, exponent: Array) -> Any:
    """An integer to a negative power is the true result rounded toward zero."""
    if dtypes.is_float(base.dtype):
        return np.power(base.astype(np.float64), exponent)
    negative = exponent < 0
    whole = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, whole)


def _in_double(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    return lambda x: function(x.astype(np.float64))


add = _scalar("add", NUMBERS, np.add)
sub = _scalar("sub", NUMBERS, np.subtract)
mul = _scalar("mul", NUMBERS, np.multiply)
div = _scalar("div", NUMBERS, _divide)
mod = _scalar("mod", NUMBERS, np.mod)  # has the sign of the divisor
rem = _scalar("rem", NUMBERS, np.fmod)  # has the sign of the dividend
power = _scalar("power", NUMBERS, _power)
neg = _scalar("neg", NUMBERS, np.negative)
absolute = _scalar("absolute", NUMBERS, np.abs)
maximum = _scalar("maximum", ANY, np.maximum)  # NaN if either is
minimum = _scalar("minimum", ANY, np.minimum)

floor = _scalar("floor", FLOATS, np.floor)
ceil = _scalar("ceil", FLOATS, np.ceil)
rint = _scalar("rint", FLOATS, np.rint)  # ties go to even
sqrt = _scalar("sqrt", FLOATS, np.sqrt)
exp = _scalar("exp", FLOATS, _in_double(np.exp))
expm1 = _scalar("expm1", FLOATS, _in_double(np.expm1))
log = _scalar("log", FLOATS, _in_double(np.log))
log1p = _scalar("log1p", FLOATS, _in_double(np.log1p))
sin = _scalar("sin", FLOATS, _in_double(np.sin))
cos = _scalar("cos", FLOATS, _in_double(np.cos))
atan = _scalar("atan", FLOATS, _in_double(np.arctan))
tanh = _scalar("tanh", FLOATS, _in_double(np.tanh))
erf = _scalar("erf", FLOATS, _in_double(np.frompyfunc(math.erf, 1, 1)))

equal = _scalar("equal", ANY + dtypes.string.kind, np.equal, dtypes.bool_)
less = _scalar("less", ANY, np.less, dtypes.bool_)
less_equal = _scalar("less_equal", ANY, np.less_equal, dtypes.bool_)

bit_and = _scalar("bit_and", BITS, np.bitwise_and)
bit_or = _scalar("bit_or", BITS, np.bitwise_or)
bit_xor = _scalar("bit_xor", BITS, np.bitwise_xor)
bit_not = _scalar("bit_not", BITS, np.invert)
shift_left = _scalar("shift_left", INTEGERS, np.left_shift)  # past the width, all bits go
shift_right = _scalar("shift_right", INTEGERS, np.right_shift)

Node.operators.update(add=add, sub=sub, mul=mul, div=div, neg=neg)


def _infer_where(condition: Node, a: Node, b: Node) -> Inferred:
    check(condition.dtype == dtypes.bool_, f"a condition must be bool, not {condition.dtype}")
    check_same_dtype(a, b)
    return Type(a.dtype, condition.shape), _require_one_shape(condition, a, b)


WHERE = SCALAR_OPS["where"] = Op("where", "elementwise", _infer_where, np.where)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    return WHERE(*_broadcast_together(condition, *_as_nodes(a, b)))


def _infer_cast(x: Node, *, dtype: DType, implied: bool = False) -> Inferred:
    """A cast to a narrow float is `implied` if nobody asked for its rounding."""
    if dtype not in dtypes.SUPPORTED:
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    check(dtypes.string not in (x.dtype, dtype), "converting strings takes a host call")
    return Type(dtype, x.shape), ()


def _evaluate_cast(x: Array, *, dtype: DType, implied: bool = False) -> Array:
    """A float becomes the nearest integer toward zero that the dtype has, and NaN becomes 0.

    As in ml_dtypes, a float that a narrow integer has no room for becomes 0 too.
    """
    x = x.astype(dtypes.widened(x.dtype), copy=False)
    if not (dtypes.is_float(x.dtype) and dtypes.is_integer(dtype)):
        return x.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    result = np.where(np.isnan(x), 0, x).astype(dtype)
    result[x <= float(limits.min)] = limits.min
    result[x >= float(limits.max)] = limits.max
    return result


CAST = SCALAR_OPS["cast"] = Op("cast", "elementwise", _infer_cast, _evaluate_cast)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else CAST(x, dtype=dtype)


def _infer_bitcast(x: Node, *, dtype: DType) -> Inferred:
    if (x.dtype, dtype) == (dtypes.string, dtypes.int64):
        return Type(dtype, x.shape), ()
    are_numbers = {x.dtype, dtype}.isdisjoint((dtypes.bool_, dtypes.string))
    fits = are_numbers and dtypes.bit_width(x.dtype) == dtypes.bit_width(dtype)
    check(fits, f"{x.dtype} can't be read as {dtype}")
    return _infer_cast(x, dtype=dtype)


def _evaluate_bitcast(x: Array, *, dtype: DType) -> Array:
    return StringTable().handles(x) if x.dtype == dtypes.string else x.view(dtype)


BITCAST = SCALAR_OPS["bitcast"] = Op("bitcast", "elementwise", _infer_bitcast, _evaluate_bitcast)


def bitcast(x: Node, dtype: DType) -> Node:
    """The same bits, as another dtype of the same width. A string's are its int64 handle."""
    return x if x.dtype == dtype else BITCAST(x, dtype=dtype)
