"""Works out at compile time what doesn't depend on the inputs' data.

Besides constants, that covers small integer tensors of symbolic sizes. The chains of Shape, Gather
and Concat that exporters write before each Reshape therefore cost no code.
"""

from collections.abc import Callable

import numpy as np

from tensorkiln import dtypes, symbolic
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, ModelError
from tensorkiln.graph import Node, map_dims
from tensorkiln.ops.attention import ATTENTION
from tensorkiln.ops.contractions import MATMUL
from tensorkiln.ops.convolution import CONV, POOL
from tensorkiln.ops.elementwise import CAST
from tensorkiln.ops.encodings import DECODE, keep_encoded
from tensorkiln.ops.evaluation import evaluate_node
from tensorkiln.ops.gather_scatter import GATHER
from tensorkiln.ops.markers import REQUIRE
from tensorkiln.ops.movement import BROADCAST, CONCAT, PAD
from tensorkiln.ops.reductions import REDUCE
from tensorkiln.ops.sources import CONSTANT, DIMS, IOTA, constant, dims
from tensorkiln.ops.user_kernels import LAUNCH
from tensorkiln.symbolic import Dim, Expr, bounds, prove_at_most

# Folding never makes a constant larger than both this and its operands together, so one node
# can't ask for a huge array.
MAX_NEW_ELEMENTS = 1 << 16
MAX_SYMBOLIC_ELEMENTS = 64
# The exception is a pad. A transposed convolution pads its kernel to a multiple of its stride, and
# fills the gaps of its dilation, and the result must still be a constant to get packed.
MAX_GROWTH_BY_PADDING = 16


# A chain of folds that each double a constant would let a tiny file exhaust memory.
FOLDING_ALLOWANCE = 1 << 25  # bytes
ALLOWANCE_PER_STORED_BYTE = 32  # a byte can hold four weights, and each becomes a float32
ALWAYS_FOLDED = 1024  # bytes, enough for any shape


class FoldingBudget:
    """The bytes that a series of folds may make. What doesn't fit is left for run time."""

    def __init__(self) -> None:
        self._left = FOLDING_ALLOWANCE

    def earn(self, stored_bytes: int) -> None:
        self._left += ALLOWANCE_PER_STORED_BYTE * stored_bytes

    def refund(self, folded: Node) -> None:
        self._left += bytes_of(folded)

    def fold(self, node: Node) -> Node:
        is_constant = all(map(_may_be_known, node.inputs))
        if not is_constant or bytes_of(node) > max(self._left, ALWAYS_FOLDED):
            return node
        folded = fold(node)
        self._left -= 0 if folded is node or folded.op is DECODE else bytes_of(node)
        return folded


def bytes_of(node: Node) -> int:
    return symbolic.hint(node.size) * node.dtype.itemsize


def known(node: Node) -> Array | None:
    """The node's value if no input's data is needed. It has dtype object if any of it is symbolic.

    Operands must have been folded already.
    """
    if node.op is CONSTANT:
        value: Array = node.attrs["value"]
        return value
    if node.op is DECODE:
        return evaluate_node(node, [x.attrs["value"] for x in node.inputs], {})
    if node.op is REQUIRE:
        return known(node.inputs[0])
    shape = tuple(size for size in node.shape if isinstance(size, int))
    if shape != node.shape:
        return None
    if node.op is DIMS:
        return np.array(node.attrs["values"], object).reshape(shape)
    if node.op is IOTA and shape[0] <= MAX_NEW_ELEMENTS:
        return np.arange(shape[0], dtype=node.dtype)
    if node.op is BROADCAST and (source := known(node.inputs[0])) is not None:
        return np.broadcast_to(source, shape)
    return None


def uniform_value(node: Node) -> float | None:
    """The number in every element, if the node is a constant that has just one."""
    while node.op.kind == "view":
        node = node.inputs[0]
    return node.attrs["value"].item() if node.op is CONSTANT and node.size == 1 else None


def fold(node: Node) -> Node:
    """A constant, encoded weights or a tensor of sizes with the node's value, or else the node."""
    if (
        not node.inputs
        or node.op.kind == "control"
        or node.op in (BROADCAST, DECODE, MATMUL, CONV, ATTENTION, LAUNCH)
    ):
        return node
    symbolic_attrs: list[Expr] = []
    map_dims(node.attrs, symbolic_attrs.append)
    if symbolic_attrs or not all(map(_may_be_known, node.inputs)):
        return node
    if encoded := keep_encoded(node):
        return encoded
    operands = [value for x in node.inputs if (value := known(x)) is not None]
    if len(operands) < len(node.inputs):
        return node
    work = max(symbolic.hint(x.size) for x in (node, *node.inputs))
    if node.op is POOL:
        work = max(work, symbolic.hint(node.size * symbolic.product(node.attrs["sizes"])) // 64)
    try:
        if any(operand.dtype == object for operand in operands):
            return _fold_sizes(node, operands) if work <= MAX_SYMBOLIC_ELEMENTS else node
        growth = MAX_GROWTH_BY_PADDING if node.op is PAD else 1
        if work > max(MAX_NEW_ELEMENTS, growth * sum(map(_stored_elements, operands))):
            return node
        return constant(evaluate_node(node, operands, {}))
    except InputError as error:
        raise ModelError(str(error)) from None


def _may_be_known(node: Node) -> bool:
    """Asked first, since `known` decodes weights."""
    while node.op in (REQUIRE, BROADCAST):
        node = node.inputs[0]
    return node.op in (CONSTANT, DECODE, DIMS, IOTA)


def _stored_elements(array: Array) -> int:
    return int(np.prod([n for n, step in zip(array.shape, array.strides, strict=True) if step]))


def _fold_sizes(node: Node, operands: list[Array]) -> Node:
    if not all(_holds_sizes(x) for x in (node, *node.inputs)):
        return node
    sizes = [x if x.dtype == object else x.astype(np.int64).astype(object) for x in operands]
    if node.op is GATHER:
        if any(index.dtype == object for index in operands[1:]):
            return node
        return dims(node.op.evaluate(sizes[0], *operands[1:], **node.attrs), node.dtype)
    result: object
    if node.op.kind == "view" or node.op is CONCAT:
        result = node.op.evaluate(*sizes, **node.attrs)
    elif node.op is CAST:
        is_bool = node.dtype == dtypes.bool_
        result = np.frompyfunc(_is_nonzero, 1, 1)(sizes[0]) if is_bool else sizes[0]
    elif node.op is REDUCE and sizes[0].size:
        combine = np.frompyfunc(_ON_SIZES[node.attrs["combine"]], 2, 1)
        for axis in node.attrs["axes"]:
            sizes[0] = combine.reduce(sizes[0], axis, keepdims=True)
        result = sizes[0]
    elif node.op.name in _ON_SIZES and (node.dtype == dtypes.bool_ or "bit" not in node.op.name):
        result = np.frompyfunc(_ON_SIZES[node.op.name], len(sizes), 1)(*sizes)
    else:
        return node
    values = np.array(result, object)
    return dims(values, node.dtype) if all(map(_is_moderate, values.flat)) else node


def _holds_sizes(node: Node) -> bool:
    """Sizes don't wrap, so only dtypes wide enough for them take part. A bool is 0 or 1."""
    return node.dtype in (dtypes.int64, dtypes.int32, dtypes.bool_)


def _is_moderate(size: Dim | None) -> bool:
    """Repeated squaring would otherwise build formulas of any length."""
    if isinstance(size, int):
        return -(1 << 63) <= size < 1 << 63
    return size is not None and len(str(size)) < 2000


def _less(a: Dim, b: Dim) -> Dim:
    return symbolic.clamp(b - a, 0, 1)


def _is_nonzero(a: Dim) -> Dim:
    return _less(0, a) + _less(a, 0)


def _naturals_only(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    """Every way to round a quotient agrees when nothing is negative."""
    return lambda a, b: function(a, b) if prove_at_most(0, a) and bounds(b)[0] >= 0 else None


def _remainder(a: Dim, b: Dim) -> Dim:
    """Spelled with a quotient, a size that is padded to a multiple of 7 comes out as `7*(…)`."""
    if isinstance(b, int) and b > 0:
        return a - b * (a // b)
    return 0 if b == 0 else a % b


def _truncated_div(a: Dim, b: Dim) -> Dim | None:
    """So that `n * m / n` can be `m`, a divisor that proves to be 0 gives no defined result."""
    if bounds(b)[0] < 0:
        return None
    return symbolic.maximum(a, 0) // b - symbolic.maximum(-a, 0) // b


_ON_SIZES: dict[str, Callable[..., Dim | None]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: 0 if b == 0 else _truncated_div(a, b),
    "mod": _remainder,
    "rem": _naturals_only(_remainder),
    "neg": lambda a: -a,
    "absolute": lambda a: symbolic.maximum(a, -a),
    "maximum": symbolic.maximum,
    "minimum": symbolic.minimum,
    "equal": lambda a, b: 1 - _is_nonzero(a - b),
    "less": _less,
    "less_equal": lambda a, b: 1 - _less(b, a),
    "bit_and": symbolic.minimum,
    "bit_or": symbolic.maximum,
    "bit_not": lambda a: 1 - a,
    "where": lambda condition, a, b: condition * a + (1 - condition) * b,
}
