"""Everything that a saved graph may mention. Files hold these names for good.

So none may be removed or change its meaning, and a field or an attribute that is added must have a
default, for the files that lack it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.graph import Graph, Measured, Node, Op, Region
from tensorkiln.graph.procedures import Block, Procedure, Step, Storage
from tensorkiln.ops import Encoding
from tensorkiln.signature import Interface, Port, Slot
from tensorkiln.symbolic import Condition, Expr

RECORDS: dict[type, tuple[str, ...]] = {
    Graph: ("inputs", "definitions", "outputs", "requirements", "metadata", "interface"),
    Region: ("parameters", "result"),
    Encoding: ("element", "axis", "block", "zero", "table"),
    Procedure: (
        *("name", "parameters", "arrays", "body", "group", "wave"),
        *("local_ids", "group_ids", "group_counts"),
    ),
    Storage: ("name", "space", "handle", "shape", "line"),
    Block: ("steps", "results"),
    Step: ("action", "operands", "results", "blocks", "line"),
    Port: ("name", "dtype", "shape"),
    Condition: ("left", "relation", "right", "reason"),
    Interface: ("inputs", "outputs"),
    Slot: (
        *("name", "encoding", "ports", "dtype", "shape"),
        *("presence", "key_dtype", "keys", "default"),
    ),
}

_SCALAR_NAMES = """
    add sub mul div mod rem power neg absolute maximum minimum floor ceil rint sqrt
    exp expm1 log log1p sin cos atan tanh erf equal less less_equal
    bit_and bit_or bit_xor bit_not shift_left shift_right where cast bitcast
"""
_OTHERS = (
    *(ops.INPUT, ops.PARAMETER, ops.CONSTANT, ops.DIMS, ops.IOTA),
    *(ops.RESHAPE, ops.TRANSPOSE, ops.BROADCAST, ops.SLICE, ops.PAD, ops.CONCAT),
    *(ops.GATHER, ops.SCATTER, ops.REDUCE, ops.SCAN, ops.ARGSORT, ops.SOFTMAX),
    *(ops.MATMUL, ops.CONV, ops.POOL, ops.ATTENTION, ops.PAGED_ATTENTION),
    *(ops.MEASURE, ops.IF, ops.LOOP, ops.RESULT, ops.HOST_CALL, ops.REQUIRE, ops.ROWWISE),
    *(ops.DETACH, ops.LAUNCH, ops.DECODE, ops.MAY_ALIAS, ops.ROUND_BLOCKS, ops.FIND_LEAVES),
)
OPERATORS: dict[str, Op] = {name: ops.SCALAR_OPS[name] for name in _SCALAR_NAMES.split()}
OPERATORS |= {op.name: op for op in _OTHERS}

Test = Callable[[Any], bool]


def _a(*kinds: type) -> Test:
    return lambda value: isinstance(value, kinds)


def _many(test: Test) -> Test:
    return lambda value: isinstance(value, tuple) and all(map(test, value))


def _is_size(value: Any) -> bool:
    return type(value) is int or isinstance(value, Expr)


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


_NONE = type(None)
_is_shape = _many(_is_size)
_are_nodes = _many(_a(Node))

# The type rules take for granted that attributes and fields are of the right kind.
ATTRIBUTES: dict[str, Test] = {
    **dict.fromkeys(("shape", "starts", "values", "grid"), _is_shape),
    **dict.fromkeys(("shapes", "pads"), _many(_is_shape)),
    **dict.fromkeys(("axis", "position", "carried", "block", "trees", "column_bits"), _is_count),
    **dict.fromkeys(("axes", "order", "sizes", "strides", "dilations"), _many(_is_count)),
    **dict.fromkeys(("then", "otherwise", "body"), _a(Graph)),
    **dict.fromkeys(("score", "weight"), _a(Region)),
    **dict.fromkeys(("name", "function"), _a(str)),
    **dict.fromkeys(("descending", "conditional", "causal"), _a(int)),
    **dict.fromkeys(("scale", "softcap"), _a(float)),
    "procedure": _a(Procedure),
    "encoding": _a(Encoding),
    "accumulator": _a(_NONE),  # only a back end sets it
    "dtype": _a(np.dtype),
    "signature": _many(_a(np.dtype)),
    "window": lambda window: _many(_a(int))(window) and len(window) == 2,
    "steps": _many(_a(int)),
    "count": _is_size,
    "limit": _a(int, Expr, _NONE),
    "combine": lambda value: value in ("add", "mul", "maximum", "minimum", None),
    "defines": _many(_a(Measured)),
    "options": _many(_a(tuple)),
    "value": _a(np.ndarray, np.generic, int, float, str),
}

FIELDS: dict[type, dict[str, Test]] = {
    Graph: {
        "inputs": _many(_a(Port)),
        "outputs": lambda outputs: all(map(_a(str), outputs.keys())),
        "requirements": _many(_a(Condition)),
        "metadata": lambda pairs: all(map(_many(_a(str)), pairs.items())),
        "interface": _a(Interface, _NONE),
    },
    Procedure: {
        **dict.fromkeys(("parameters", "local_ids", "group_ids", "group_counts"), _are_nodes),
        "name": lambda name: isinstance(name, str) and name.isascii() and name.isidentifier(),
        "arrays": _many(_a(Storage)),
        "body": _a(Block),
        "group": _many(_is_count),
        "wave": _is_count,
    },
    Encoding: {
        **dict.fromkeys(("axis", "block", "zero"), _is_count),
        "element": _a(str),
        "table": _many(_a(float)),
    },
    Storage: {"name": _a(str), "handle": _a(Node), "shape": _are_nodes, "line": _a(str)},
    Block: {"steps": _many(_a(Step)), "results": _are_nodes},
    Step: {
        **dict.fromkeys(("operands", "results"), _are_nodes),
        **dict.fromkeys(("action", "line"), _a(str)),
        "blocks": _many(_a(Block)),
    },
    Port: {"name": _a(str), "dtype": _a(np.dtype), "shape": _is_shape},
    Condition: {
        "left": _is_size,
        "relation": lambda relation: relation in ("==", "<=", "broadcasts to"),
        "right": _is_size,
    },
    Interface: {"inputs": _many(_a(Slot)), "outputs": _many(_a(Slot))},
    Slot: {"name": _a(str), "ports": _many(_a(str)), "dtype": _a(np.dtype)},
}
