"""Reads the operands that decide a result's shape, and so must be known at compile time.

`what` names the operand in messages, as in "Reshape's shape".
"""

from typing import Any

from tensorkiln import dtypes, ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.onnx.operators.registry import Floats, Ints
from tensorkiln.graph import Node
from tensorkiln.ops.rules import check
from tensorkiln.symbolic import Expr, Shape

LONGEST_OPERAND = 1 << 16


def elements(node: Node, what: str, *, symbolic: bool = False) -> tuple[Any, ...]:
    """Every operand that is read at compile time is read here."""
    value = ops.known(node)
    if value is not None:
        check(value.size <= LONGEST_OPERAND, f"{what} can't have {value.size} elements")
        flat = tuple(value.ravel().tolist())
        if symbolic or not any(isinstance(element, Expr) for element in flat):
            return flat
    raise UnsupportedError(f"{what} not being known until the model runs")


def sizes(node: Node, what: str) -> Shape:
    """Integers that may depend on the inputs' sizes."""
    check(dtypes.is_integer(node.dtype), f"{what} must be integers, not {node.dtype}")
    return elements(node, what, symbolic=True)


def integers(node: Node, what: str) -> Ints:
    check(dtypes.is_integer(node.dtype), f"{what} must be integers, not {node.dtype}")
    return elements(node, what)


def floats(node: Node, what: str) -> Floats:
    return tuple(map(float, elements(node, what)))


def scalar(node: Node, what: str, *, symbolic: bool = False) -> Any:
    values = elements(node, what, symbolic=symbolic)
    check(len(values) == 1, f"{what} must be one number, not {len(values)}")
    return values[0]


def integer(node: Node, what: str) -> int:
    check(dtypes.is_integer(node.dtype), f"{what} must be an integer, not {node.dtype}")
    return int(scalar(node, what))
