"""Follows sizes through floats, as in `int(floor(float(height) * 1.5))`, to keep them symbolic.

A float that holds `whole / 2**k` is exact while the whole number fits in its significand, and the
graph requires that. A quotient is not exact, but below the same limit its rounding never carries
it past a whole number. Whatever else is done in floats is left to be computed and measured.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.graph import Node, symbols_in
from tensorkiln.ops.folding import MAX_SYMBOLIC_ELEMENTS
from tensorkiln.symbolic import Condition, Dim, bounds, maximum, require_at_most

MAX_CHAIN_DEPTH = 12
# 1.5 and 0.125 are fractions of small numbers. The float nearest to 0.7 isn't, and a size
# multiplied by its numerator would be past the limit at once.
MAX_FRACTION_PART = 16


@dataclass(frozen=True)
class _Ratio:
    """A fraction. Unless it `is_exact`, a float only approximates it, and may only be rounded."""

    top: Dim
    bottom: int = 1

    @property
    def is_exact(self) -> bool:
        return self.bottom.bit_count() == 1


class _InexactError(Exception):
    pass


def truncated_sizes(x: Node, dtype: DType) -> Node | None:
    """What casting the floats `x` to `dtype` gives, if that is a tensor of sizes."""
    if dtype not in (dtypes.int32, dtypes.int64) or ops.known(x) is not None:
        return None
    chain = _Chain()
    try:
        ratios = chain.ratios(x, MAX_CHAIN_DEPTH)
    except (_InexactError, ModelError):  # the latter if a fixed size is past the limit
        return None
    sizes = [maximum(r.top, 0) // r.bottom - maximum(-r.top, 0) // r.bottom for r in ratios.flat]
    return ops.requiring(
        ops.dims(np.array(sizes, object).reshape(ratios.shape), dtype), chain.needs
    )


class _Chain:
    def __init__(self) -> None:
        self.needs: list[Condition] = []
        self._seen: dict[Node, Array] = {}

    def ratios(self, node: Node, depth: int) -> Array:
        is_small = isinstance(node.size, int) and node.size <= MAX_SYMBOLIC_ELEMENTS
        if not (depth and is_small and node.dtype in (dtypes.float32, dtypes.float64)):
            raise _InexactError
        if node not in self._seen:
            self._seen[node] = np.array(self._compute(node, depth), object)
            for ratio in self._seen[node].flat:
                self._require_exact(ratio, node.dtype)
        return self._seen[node]

    def _compute(self, node: Node, depth: int) -> Any:
        is_from_integers = node.op is ops.CAST and dtypes.is_integer(node.inputs[0].dtype)
        if (values := ops.known(node.inputs[0] if is_from_integers else node)) is not None:
            return np.frompyfunc(_ratio_of, 1, 1)(values.astype(object))
        if node.op is ops.GATHER and not symbols_in(node.shape):
            indices = [ops.known(index) for index in node.inputs[1:]]
            if all(index is not None and index.dtype != object for index in indices):
                return node.op.evaluate(
                    self.ratios(node.inputs[0], depth - 1), *indices, **node.attrs
                )
        moves = (node.op.kind == "view" or node.op is ops.CONCAT) and not symbols_in(node.attrs)
        if not moves and node.op.name not in _ARITHMETIC:
            raise _InexactError
        operands = [self.ratios(operand, depth - 1) for operand in node.inputs]
        if moves:
            return node.op.evaluate(*operands, **node.attrs)
        is_rounding = node.op.name in ("floor", "ceil")
        if not is_rounding and not all(r.is_exact for each in operands for r in each.flat):
            raise _InexactError
        return np.frompyfunc(_ARITHMETIC[node.op.name], len(operands), 1)(*operands)

    def _require_exact(self, ratio: _Ratio, dtype: DType) -> None:
        limit = 1 << (np.finfo(dtype).nmant + 1)
        if ratio.bottom > limit:
            raise _InexactError
        limit -= 0 if ratio.is_exact else ratio.bottom
        reason = f"a size that passes through {dtype} must be small enough to stay exact"
        self.needs += require_at_most(ratio.top, limit, reason)
        if bounds(ratio.top)[0] < -limit:
            self.needs += require_at_most(-limit, ratio.top, reason)


def _ratio_of(value: Any) -> _Ratio:
    if not isinstance(value, float):
        return _Ratio(value)
    if not math.isfinite(value):
        raise _InexactError
    top, bottom = value.as_integer_ratio()
    if min(abs(top), bottom) > MAX_FRACTION_PART:
        raise _InexactError
    return _Ratio(top, bottom)


def _sum(a: _Ratio, b: _Ratio, sign: int) -> _Ratio:
    bottom = max(a.bottom, b.bottom)
    return _Ratio(a.top * (bottom // a.bottom) + sign * b.top * (bottom // b.bottom), bottom)


def _quotient(a: _Ratio, b: _Ratio) -> _Ratio:
    if not isinstance(b.top, int) or b.top <= 0:
        raise _InexactError
    return _Ratio(a.top * b.bottom, a.bottom * b.top)


_ARITHMETIC: dict[str, Any] = {
    "add": lambda a, b: _sum(a, b, 1),
    "sub": lambda a, b: _sum(a, b, -1),
    "mul": lambda a, b: _Ratio(a.top * b.top, a.bottom * b.bottom),
    "div": _quotient,
    "floor": lambda a: _Ratio(a.top // a.bottom),
    "ceil": lambda a: _Ratio(-(-a.top // a.bottom)),
    "cast": lambda a: a,
}
