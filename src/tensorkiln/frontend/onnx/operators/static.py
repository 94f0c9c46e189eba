"""Reads the operands that decide a result's shape, as far as they are known at compile time.

`what` names the operand in messages, as in "Reshape's shape".
"""

import math
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.frontend.onnx.operators.dynamic import check_integers, length_of
from tensorkiln.frontend.onnx.operators.registry import Ints
from tensorkiln.frontend.onnx.unsupported import FreeSizeError
from tensorkiln.graph import Node, symbols_in
from tensorkiln.ops.folding import MAX_SYMBOLIC_ELEMENTS
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Expr, Shape

MAX_OPERAND_LENGTH = 1 << 16
MAX_SEARCH_DEPTH = 12  # nodes, in looking for the known elements of a list


def integers_if_fixed(node: Node, what: str) -> Ints | None:
    """The operand's integers, or None if any depends on the inputs' data or sizes."""
    check_integers(node, what)
    if not isinstance(node.size, int):
        return None
    values = partly_known(node, what)
    return values if all(isinstance(value, int) for value in values) else None


def fixed(shape: Shape, what: str) -> Ints:
    """Sizes that decide a rank, and so can't be symbolic."""
    numbers = tuple(size for size in shape if isinstance(size, int))
    if numbers != shape:
        raise FreeSizeError(f"{what} not being known until the model runs", shape)
    return numbers


def sizes(node: Node, what: str, *, low: float = -math.inf) -> Shape:
    """Integers as sizes. Those that come from data are measured, and must not be below `low`."""
    check_integers(node, what)
    values = partly_known(node, what)
    if None not in values:
        return values
    are_measured = ops.constant(np.reshape([value is None for value in values], node.shape))
    return completed(values, node if low <= -math.inf else ops.where(are_measured, node, low), low)


def completed(values: tuple[Any, ...], actual: Node, low: float) -> Shape:
    """The values, with each None replaced by what is measured in its place."""
    measured = ops.measure(actual, low=low)
    return tuple(m if value is None else value for value, m in zip(values, measured, strict=True))


def partly_known(node: Node, what: str) -> tuple[Any, ...]:
    """Each element as a number or a size, or as None if it comes from data.

    Exporters join one size from data with others that are fixed, such as a count of channels.
    Those must stay fixed, since kernels are chosen by them.
    """
    length = length_of(node, what)
    check(length <= MAX_OPERAND_LENGTH, f"{what} can't have {length} elements")
    found = ops.known(node)
    found = _search(node, MAX_SEARCH_DEPTH, {}) if found is None else found
    return (None,) * length if found is None else tuple(found.ravel().tolist())


def _search(node: Node, depth: int, seen: dict[Node, Array | None]) -> Array | None:
    """The node's elements, with None for the unknown. None if it is too large to list sizes."""
    shape = tuple(size for size in node.shape if isinstance(size, int))
    if shape != node.shape or math.prod(shape) > MAX_SYMBOLIC_ELEMENTS:
        return None
    if (value := ops.known(node)) is not None:
        return value.astype(object)
    if node not in seen:
        seen[node] = np.full(shape, None, object)
        moves = node.op.kind == "view" or node.op is ops.CONCAT
        if depth and (moves or node.op.kind == "elementwise") and not symbols_in(node.attrs):
            operands = [a for x in node.inputs if (a := _search(x, depth - 1, seen)) is not None]
            if len(operands) == len(node.inputs):
                each = np.frompyfunc(lambda *values: _element(node, values), len(operands), 1)
                result = node.op.evaluate(*operands, **node.attrs) if moves else each(*operands)
                seen[node] = np.array(result, object)
    return seen[node]


def _element(node: Node, values: tuple[Any, ...]) -> Any:
    """One element of an elementwise node, given one of each operand."""
    if None in values:
        return None
    scalars = (
        (ops.dims if isinstance(value, Expr) else ops.constant)(value, x.dtype)
        for value, x in zip(values, node.inputs, strict=True)
    )
    result = ops.known(ops.fold(node.op(*scalars, **node.attrs)))
    return None if result is None else result.item()
