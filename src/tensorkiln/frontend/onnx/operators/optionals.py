"""Operators on values that may be absent."""

from tensorkiln import ops
from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx import flow
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.frontend.onnx.values import Maybe, Tensor, Tensors, Value
from tensorkiln.graph import Node


@converts("Optional")
def optional(content: Tensor | Tensors | None = None, *, type: Maybe | None = None) -> Maybe:
    """The attribute comes as an empty optional of its type."""
    if content is not None:
        return Maybe(ops.constant(True), content)
    if type is None:
        raise ModelError("it needs an input or a type")
    return type


@converts("OptionalHasElement")
def has_element(x: Value | None = None) -> Node:
    return x.present if isinstance(x, Maybe) else ops.constant(x is not None)


@converts("OptionalGetElement")
def get_element(x: Value) -> Value:
    return flow.unwrap(x) if isinstance(x, Maybe) else x
