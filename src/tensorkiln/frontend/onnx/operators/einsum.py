"""Einsum."""

from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node
from tensorkiln.ops.nn.einsum import contract


@converts("Einsum")
def einsum(*operands: Node, equation: str) -> Node:
    return contract(equation, *operands)
