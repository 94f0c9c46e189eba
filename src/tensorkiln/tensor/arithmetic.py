"""Operations on each element, and matrix products."""

import math
from collections.abc import Callable, Hashable
from itertools import combinations
from typing import Any, Self, TypeVar

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.graph import Node
from tensorkiln.ops import math_functions
from tensorkiln.symbolic import Expr, format_shape
from tensorkiln.tensor import promotion, sizes
from tensorkiln.tensor.core import DEVICES, SCALARS, Core, scalar_value
from tensorkiln.tensor.errors import ArgumentError, DTypeError
from tensorkiln.tensor.lazy_values import LazyValue, apply, apply_again
from tensorkiln.tensor.recipes import Pattern
from tensorkiln.tensor.variables import Variable, as_size

T = TypeVar("T", bound="Arithmetic")
Function = Callable[..., Node]
Rule = Callable[[DType], DType]  # from the operands' joint dtype to the one to compute in

_OPERANDS = (Core, *SCALARS, np.ndarray, list, tuple)

POWERS: dict[float, Callable[[Node], Node]] = {
    0.5: ops.sqrt,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def _add(a: Node, b: Node) -> Node:
    return ops.bit_or(a, b) if a.dtype == dtypes.bool_ else a + b


def _multiply(a: Node, b: Node) -> Node:
    return ops.bit_and(a, b) if a.dtype == dtypes.bool_ else a * b


def _sign(x: Node) -> Node:
    """Unlike `math_functions.sign`, it passes no gradient at 0, and gives 0 for -0."""
    signs = ops.cast(ops.less(0, x), x.dtype) - ops.cast(ops.less(x, 0), x.dtype)
    return ops.where(ops.is_nan(x), x, signs)


def _at_least(x: Node, low: Node) -> Node:
    return ops.where(ops.less(x, low), low, x)


def _at_most(x: Node, high: Node) -> Node:
    return ops.where(ops.less(high, x), high, x)


def _matmul(a: Node, b: Node) -> Node:
    if a.dtype != dtypes.bool_:
        return ops.matmul(a, b)
    return ops.cast(ops.matmul(ops.cast(a, dtypes.int32), ops.cast(b, dtypes.int32)), a.dtype)


def _same(dtype: DType) -> DType:
    return dtype


def _numeric(dtype: DType) -> DType:
    if dtype == dtypes.bool_:
        raise DTypeError("this operation is not defined for bool: use ^ or ~, or cast first")
    return dtype


def _bits(dtype: DType) -> DType:
    if dtypes.is_float(dtype):
        raise DTypeError(f"bitwise operations are not defined for {dtype}")
    return dtype


def _unary(function: Function, rule: Rule = promotion.floating) -> Callable[[T], T]:
    def method(self: T) -> T:
        dtype, value = rule(self._place.type.dtype), self._place.read()
        key = function, dtype
        return self._of(
            apply_again(key, [value])
            or apply(promotion.in_dtype(function, dtype), value, pattern=Pattern(key))
        )

    return method


def _rounding(function: Function) -> Callable[[T], T]:
    return _unary(lambda x: function(x) if dtypes.is_float(x.dtype) else x, _same)


def _binary(
    function: Function, rule: Rule = _same
) -> tuple[Callable[[T, Any], T], Callable[[T, Any], T]]:
    """An operator, and its reflection."""
    key = function, dtypes.float32, False

    def forward(self: T, other: Any) -> T:
        if result := _in_float32(key, self, other):
            return self._of(result)
        return self._combine(function, rule, self, other) if _is_operand(other) else NotImplemented

    def reflected(self: T, other: Any) -> T:
        if result := _in_float32(key, other, self):
            return self._of(result)
        return self._combine(function, rule, other, self) if _is_operand(other) else NotImplemented

    return forward, reflected


def _in_float32(key: Hashable, *operands: Any) -> LazyValue | None:
    """A short way to what `_combine` has done before, for float32 tensors and Python's numbers."""
    values = []
    for x in operands:
        if isinstance(x, Core) and x._place.type.dtype is dtypes.float32:
            values.append(x._place.read())
        elif type(x) is float or type(x) is int:
            values.append(scalar_value(float(x), dtypes.float32))
        else:
            return None
    return apply_again(key, values)


def _comparison(function: Function) -> Callable[[T, Any], T]:
    def compare(self: T, other: Any) -> T:
        if not _is_operand(other):
            return NotImplemented  # type: ignore[no-any-return]
        is_whole = type(other) is int and dtypes.is_integer(self.dtype)
        if is_whole and not dtypes.lowest(self.dtype) <= other <= dtypes.highest(self.dtype):
            return self._combine(function, lambda _: dtypes.float64, self, other * math.inf)
        return self._combine(function, _same, self, other, rounds=True)

    return compare


def _is_operand(thing: object) -> bool:
    return isinstance(thing, _OPERANDS)


def joint_values(
    operands: Any, rule: Rule = _same, *, rounds: bool = True
) -> tuple[DType, list[LazyValue]]:
    """The dtype that tensors, arrays and numbers are combined in, and their values.

    Python's numbers go straight to that dtype. Unless it `rounds`, they go to the wider one in
    which a narrow float is computed, so that `half * 1e-9` isn't `half * 0`.
    """
    things = [x if isinstance(x, (Core, *SCALARS)) else Core(x) for x in operands]
    tensors = [x for x in things if isinstance(x, Core)]
    dtype = rule(
        promotion.result_type(
            (x.dtype for x in tensors if x.ndim),
            (x.dtype for x in tensors if not x.ndim),
            (_default_for(x) for x in things if not isinstance(x, Core)),
        )
    )
    wide = dtype if rounds or not dtypes.is_float(dtype) else dtypes.widened(dtype)

    def value_of(given: Any, thing: Any) -> LazyValue:
        if not isinstance(thing, Core):
            return scalar_value(thing, wide)
        is_wide_list = isinstance(given, list | tuple) and wide == dtypes.float64
        return LazyValue.of(promotion.as_array(given, wide)) if is_wide_list else thing._read()

    return dtype, list(map(value_of, operands, things))


def _default_for(number: Any) -> DType:
    is_size = isinstance(number, Variable | Expr)
    return promotion.default_for(sizes.peek(as_size(number)) if is_size else number)


def check_broadcast(*values: LazyValue) -> None:
    shapes = [value.type.shape for value in values]
    for a, b in combinations(shapes, 2):
        for pair in zip(a[::-1], b[::-1], strict=False):
            if not (sizes.may_equal(*pair) or any(sizes.may_equal(size, 1) for size in pair)):
                listed = " ".join(map(format_shape, shapes))
                raise ArgumentError(
                    f"operands could not be broadcast together with shapes {listed}"
                )


class Arithmetic(Core):
    @classmethod
    def _combine(cls, function: Function, rule: Rule, *operands: Any, rounds: bool = False) -> Self:
        dtype, values = joint_values(operands, rule, rounds=rounds)

        def combined(*nodes: Node) -> Node:
            check_broadcast(*values)
            rounded = (ops.cast(x, dtype) if rounds else x for x in nodes)
            return promotion.in_dtype(function, dtype)(*rounded)

        return cls._of(apply(combined, *values, pattern=Pattern((function, dtype, rounds))))

    __add__, __radd__ = _binary(_add)
    __sub__, __rsub__ = _binary(ops.sub, _numeric)
    __mul__, __rmul__ = _binary(_multiply)
    __truediv__, __rtruediv__ = _binary(ops.div, promotion.floating)
    __floordiv__, __rfloordiv__ = _binary(math_functions.floor_divide, _numeric)
    __mod__, __rmod__ = _binary(ops.mod, _numeric)
    __and__, __rand__ = _binary(ops.bit_and, _bits)
    __or__, __ror__ = _binary(ops.bit_or, _bits)
    __xor__, __rxor__ = _binary(ops.bit_xor, _bits)
    __lshift__, __rlshift__ = _binary(ops.shift_left, _bits)
    __rshift__, __rrshift__ = _binary(ops.shift_right, _bits)
    _power, __rpow__ = _binary(ops.power, _numeric)
    maximum, minimum = _binary(ops.maximum)[0], _binary(ops.minimum)[0]
    fmod = _binary(ops.rem, _numeric)[0]
    logical_and = _binary(ops.bit_and, lambda _: dtypes.bool_)[0]
    logical_or = _binary(ops.bit_or, lambda _: dtypes.bool_)[0]

    __eq__ = _comparison(ops.equal)  # type: ignore[assignment]
    __ne__ = _comparison(lambda a, b: ops.bit_not(ops.equal(a, b)))  # type: ignore[assignment]
    __lt__, __le__ = _comparison(ops.less), _comparison(ops.less_equal)
    __gt__ = _comparison(lambda a, b: ops.less(b, a))
    __ge__ = _comparison(lambda a, b: ops.less_equal(b, a))
    __hash__ = object.__hash__

    __neg__, __pos__ = _unary(ops.neg, _numeric), _unary(lambda x: x, _same)
    __abs__, __invert__ = _unary(ops.absolute, _numeric), _unary(ops.bit_not, _bits)
    logical_not = _unary(ops.bit_not, lambda _: dtypes.bool_)
    exp, expm1, exp2 = _unary(ops.exp), _unary(ops.expm1), _unary(lambda x: ops.power(2, x))
    log, log1p = _unary(ops.log), _unary(ops.log1p)
    log2 = _unary(lambda x: ops.log(x) / math.log(2))
    log10 = _unary(lambda x: ops.log(x) / math.log(10))
    sqrt, rsqrt = _unary(ops.sqrt), _unary(lambda x: 1 / ops.sqrt(x))
    square, reciprocal = _unary(lambda x: x * x, _numeric), _unary(lambda x: 1 / x)
    sin, cos, tan = _unary(ops.sin), _unary(ops.cos), _unary(math_functions.tan)
    atan, tanh, erf = _unary(ops.atan), _unary(ops.tanh), _unary(ops.erf)
    floor, ceil, round = _rounding(ops.floor), _rounding(ops.ceil), _rounding(ops.rint)
    trunc, sign = _rounding(math_functions.truncate), _unary(_sign, _numeric)
    isnan = _unary(ops.is_nan)
    isinf, isfinite = _unary(math_functions.is_inf), _unary(math_functions.is_finite)

    def __pow__(self, exponent: Any) -> Self:
        if type(exponent) in (int, float) and (shortcut := POWERS.get(exponent)):
            dtype = promotion.result_type([self.dtype], [promotion.default_for(exponent)])
            return self._apply(promotion.in_dtype(shortcut, dtype), self)
        if type(exponent) is int and exponent < 0 and not dtypes.is_float(self.dtype):
            raise ArgumentError("integers to negative integer powers are not allowed")
        return self._power(exponent)

    def __matmul__(self, other: Any) -> Self:
        return self._product(self, other)

    def __rmatmul__(self, other: Any) -> Self:
        return self._product(other, self)

    @classmethod
    def _product(cls, *operands: Any) -> Self:
        dtype, values = joint_values(operands)
        return cls._of(
            apply(promotion.in_dtype(_matmul, dtype), *values, pattern=Pattern((_matmul, dtype)))
        )

    add, sub, mul, div, mod, pow = __add__, __sub__, __mul__, __truediv__, __mod__, __pow__
    eq, ne, lt, le, gt, ge = __eq__, __ne__, __lt__, __le__, __gt__, __ge__
    neg, abs, matmul, dot = __neg__, __abs__, __matmul__, __matmul__

    def where(self, chosen: Any, otherwise: Any) -> Self:
        """`chosen` where this tensor is true, and `otherwise` elsewhere."""
        dtype, values = joint_values([chosen, otherwise])
        condition = self._read()

        def choose(flags: Node, a: Node, b: Node) -> Node:
            check_broadcast(condition, *values)
            return ops.where(ops.cast(flags, dtypes.bool_), ops.cast(a, dtype), ops.cast(b, dtype))

        return self._of(apply(choose, condition, *values, pattern=Pattern((ops.where, dtype))))

    def masked_fill(self, mask: Self, value: Any) -> Self:
        return mask.where(value if isinstance(value, Core) else self._like(value), self)

    def clamp(self, min: Any = None, max: Any = None) -> Self:
        """At the limits themselves the gradient passes whole, as in PyTorch."""
        if min is None and max is None:
            raise ArgumentError("clamp needs a min or a max")
        low = self if min is None else self._combine(_at_least, _same, self, min)
        return low if max is None else self._combine(_at_most, _same, low, max)

    clip = clamp

    def cast(self, dtype: Any) -> Self:
        """Its values as another dtype. It is the tensor itself if it has that one."""
        dtype = promotion.as_dtype(dtype)
        return self if dtype == self.dtype else self._apply(lambda x: ops.cast(x, dtype), self)

    def to(self, target: Any = None, dtype: Any = None) -> Self:
        """The tensor on a device, or with a dtype."""
        is_device = isinstance(target, str) and (":" in target or target.lower() in DEVICES)
        tensor = self._on(target) if is_device else self
        dtype = dtype if is_device or target is None else target
        return tensor if dtype is None else tensor.cast(dtype)

    def float(self) -> Self:
        return self.cast(dtypes.float32)

    def double(self) -> Self:
        return self.cast(dtypes.float64)

    def half(self) -> Self:
        return self.cast(dtypes.float16)

    def int(self) -> Self:
        return self.cast(dtypes.int32)

    def long(self) -> Self:
        return self.cast(dtypes.int64)

    def bool(self) -> Self:
        return self.cast(dtypes.bool_)
