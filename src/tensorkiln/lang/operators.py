"""Custom ONNX operators."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from tensorkiln.api import caching
from tensorkiln.graph import Node
from tensorkiln.lang.tracing import Operand

Function = TypeVar("Function", bound=Callable[..., Any])

RESERVED_DOMAINS = ("ai.onnx", "com.microsoft")


def operator(name: str) -> Callable[[Function], Function]:
    """Make a function the meaning of an operator, such as "com.example.Scale", in this process.

    It is called for each such node as a model is read, with the inputs by position and the
    attributes by keyword. It launches kernels or calls vectorized functions, and returns outputs.
    """
    domain, _, op_type = str(name).rpartition(".")
    if not (domain and op_type) or f"{domain}.".startswith(
        tuple(f"{x}." for x in RESERVED_DOMAINS)
    ):
        raise ValueError(
            f"Name an operator in your own domain, like 'com.example.Scale', not {name!r}."
        )

    def register(function: Function) -> Function:
        from tensorkiln.frontend.onnx.operators.registry import CONVERTERS, Converter

        CONVERTERS[name] = [Converter(name, 1, _converter(name, function))]
        return function

    return register


def _converter(name: str, function: Callable[..., Any]) -> Callable[..., list[Node]]:
    def convert(*nodes: Node | None, **attributes: Any) -> list[Node]:
        caching.note_python_operator()
        results = function(*(node and Operand(node) for node in nodes), **attributes)
        results = results if isinstance(results, tuple | list) else [results]
        if not all(isinstance(result, Operand) for result in results):
            raise TypeError(f"The function for {name} must return tensors, not {results!r}.")
        return [result._node for result in results]

    parameters = inspect.signature(function).parameters.values()
    convert.__signature__ = inspect.Signature(list(map(_as_schema, parameters)))  # type: ignore[attr-defined]
    return convert


def _as_schema(parameter: inspect.Parameter) -> inspect.Parameter:
    """The importer checks a node against these annotations."""
    if parameter.kind is parameter.VAR_KEYWORD:
        raise TypeError(f"An operator must name each of its attributes, unlike {parameter}.")
    if parameter.kind is parameter.KEYWORD_ONLY:
        return parameter.replace(annotation=object)
    return parameter.replace(annotation=Node | None if parameter.default is None else Node)
