"""The table of converters. A converter's signature is its schema.

Operands come by position, and one annotated `Node | None` may be omitted. A converter gets the
other kinds of `Value` only if its annotations name them. Attributes come by keyword, and are
checked against their annotations: a value outside a `Literal` is unsupported, as is an attribute
that the signature lacks. A converter that asks for `output_count` is told how many results the
caller takes, and one that asks for `rank_may_vary` whether the caller can afford an `Unranked`.
"""

import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.flow import unwrap
from tensorkiln.frontend.onnx.operators.widening import call_widened
from tensorkiln.frontend.onnx.values import Maybe, Value, describe_type

FIRST_MODERN_OPSET = 7  # `legacy` adapts the converters to older ones
NEWEST_OPSET = 29

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Strings = tuple[str, ...]

Function = TypeVar("Function", bound=Callable[..., Value | Sequence[Value]])


@dataclass(frozen=True)
class Subgraph:
    """An attribute that is a graph. Either function converts it for some inputs."""

    inline: Callable[[Sequence[Value]], list[Value]]  # as a part of the graph around it
    trace: Callable[[Sequence[Value]], list[Value]]  # as a body, which may never run
    input_ranks: tuple[int, ...]  # as they are declared
    output_types: tuple[int, ...]
    output_shapes: tuple[tuple[int, ...], ...]  # with 0 for each size that is left open
    appends: Mapping[int, int]  # each input that is only appended to, and the output that results


@dataclass(frozen=True)
class Converter:
    op_type: str
    since: int
    function: Callable[..., Value | Sequence[Value]]
    ignored: tuple[str, ...] = ()  # attributes that are accepted, and kept from the function

    def __call__(
        self,
        operands: Sequence[Value | None],
        attributes: Mapping[str, Any],
        output_count: int = 1,
        rank_may_vary: bool = False,
    ) -> Sequence[Any]:
        """The results are nodes, unless the operator is one that gives other values."""
        self.check_attributes(attributes)
        told = {"output_count": output_count, "rank_may_vary": rank_may_vary}
        attributes = {
            name: x for name, x in {**attributes, **told}.items() if name in self._keywords
        }
        for name, keyword in self._keywords.items():
            if keyword.default is keyword.empty and name not in attributes:
                raise ModelError(f"the attribute '{name}' is missing")

        def convert(*given: Value | None) -> Sequence[Value]:
            results = self.function(*given, **attributes)
            return [results] if isinstance(results, Value) else results

        return call_widened(self.op_type, convert, self._checked_operands(operands), attributes)

    def check_attributes(self, attributes: Mapping[str, Any]) -> None:
        unsupported = []
        for name, value in attributes.items():
            if name in self.ignored:
                continue
            if name not in self._keywords or name in ("output_count", "rank_may_vary"):
                unsupported.append(f"the attribute '{name}'")
            elif not _fits(value, annotation := self._keywords[name].annotation):
                if get_origin(annotation) is not Literal or not isinstance(value, int | str):
                    raise ModelError(f"the attribute '{name}' has the wrong type")
                unsupported.append(f"{name}={value!r}")
        if unsupported:
            raise UnsupportedError(f"{self.op_type} with {' and '.join(unsupported)}")

    def takes(self, position: int, operand: Value | None) -> bool:
        slots = self._slots
        return bool(slots) and isinstance(operand, slots[min(position, len(slots) - 1)].annotation)

    def _checked_operands(self, operands: Sequence[Value | None]) -> Sequence[Value | None]:
        slots = self._slots
        operands = list(operands)
        while operands and operands[-1] is None:
            operands.pop()
        if slots and slots[-1].kind is slots[-1].VAR_POSITIONAL:
            slots = slots[:-1] + slots[-1:] * max(len(operands) - len(slots) + 1, len(slots) == 1)
        if len(operands) > len(slots):
            raise ModelError(f"it has {len(operands)} inputs, but takes at most {len(slots)}")
        operands += [None] * (len(slots) - len(operands))
        for position, (slot, operand) in enumerate(zip(slots, operands, strict=True)):
            if isinstance(operand, Maybe) and not self.takes(position, operand):
                operand = operands[position] = unwrap(operand)
            if not self.takes(position, operand):
                fault = "is missing" if operand is None else f"can't be {describe_type(operand)}"
                raise ModelError(f"input {position} ({slot.name}) {fault}")
        return operands

    @cached_property
    def _slots(self) -> list[inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters.values()
        return [each for each in parameters if each.kind is not each.KEYWORD_ONLY]

    @cached_property
    def _keywords(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters.values()
        return {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}


def _fits(value: Any, annotation: Any) -> bool:
    if annotation is float:
        return isinstance(value, int | float)
    if isinstance(annotation, type):
        return isinstance(value, annotation)
    if annotation == Array:
        return isinstance(value, np.ndarray)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return isinstance(value, int | str) and value in arguments
    if origin in (Union, UnionType):
        return any(_fits(value, option) for option in arguments)
    if origin is tuple:
        if isinstance(value, tuple) and isinstance(arguments[0], type):  # one of each type will do
            value = tuple(dict(zip(map(type, value), value, strict=True)).values())
        return isinstance(value, tuple) and all(_fits(item, arguments[0]) for item in value)
    return isinstance(value, origin)


CONVERTERS: dict[str, list[Converter]] = {}  # each operator's, oldest first


def converts(op_type: str, *, since: int = 1) -> Callable[[Function], Function]:
    """Register what the operator means from the opset `since`, until a later converter's.

    Outside the default domain, the name starts with the domain: "com.microsoft.Gelu".
    """

    def register(function: Function) -> Function:
        versions = CONVERTERS.setdefault(op_type, [])
        versions.append(Converter(op_type, since, function))
        versions.sort(key=lambda converter: converter.since)
        return function

    return register


def forwards_attributes(
    target: Callable[..., Any], *, without: Container[str] = ()
) -> Callable[[Function], Function]:
    """For a converter that passes its `**attributes` to `target`, whose keywords they then are."""

    def extend_signature(function: Function) -> Function:
        *own, _ = inspect.signature(function).parameters.values()
        keywords = {
            each.name: each
            for each in (*inspect.signature(target).parameters.values(), *own)
            if each.kind is each.KEYWORD_ONLY and each.name not in without
        }
        operands = (each for each in own if each.kind is not each.KEYWORD_ONLY)
        signature = inspect.Signature([*operands, *map(keywords.__getitem__, sorted(keywords))])
        vars(function).update(__signature__=signature, forwards_to=target)
        return function

    return extend_signature
