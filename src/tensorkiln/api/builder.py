"""Building a model in Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorkiln.api.program import Program

if TYPE_CHECKING:
    import onnx

    from tensorkiln.frontend.builder import Operators, Value


class Builder:
    """Builds a model from ONNX operators. A call that is wrong raises at once, and adds nothing.

    b = kiln.Builder()
    x = b.input("x", "float32", ("batch", 3))
    program = b.finish({"y": b.op.Relu(b.op.Add(x, 1))})
    """

    def __init__(self, opset: int = 21) -> None:
        from tensorkiln.frontend.builder import ModelBuilder

        self._builder = ModelBuilder(opset)

    @property
    def op(self) -> Operators:
        """Every ONNX operator, as a function: operands by position, attributes by keyword.

        An operand is a value, an array, Python's numbers, or None if it is omitted. A subgraph is a
        function or a `GraphProto`. `outputs=N` asks for a tuple of that many results.
        """
        return self._builder.operators("")

    def domain(self, name: str, version: int | None = None) -> Operators:
        """Like `op`, for the operators of another domain, such as "com.microsoft"."""
        return self._builder.operators(name, version)

    def input(self, name: str, dtype: Any, shape: Sequence[int | str | None]) -> Value:
        """A size that is a string may differ from run to run, and so may one that is None."""
        return self._builder.input(name, dtype, shape)

    def constant(self, value: Any, dtype: Any = None) -> Value:
        """A copy of an array. Python's floats are float32 by default, and its integers int64."""
        return self._builder.constant(value, dtype)

    def finish(
        self, outputs: Mapping[str, Value], *, metadata: Mapping[str, str] | None = None
    ) -> Program:
        """The program that computes these outputs. The builder can go on being used."""
        from tensorkiln.passes import unify_sizes

        return Program(unify_sizes(self._builder.finish(outputs, metadata or {})))

    def to_onnx(
        self, outputs: Mapping[str, Value], *, metadata: Mapping[str, str] | None = None
    ) -> onnx.ModelProto:
        """The same model as `finish` gives, for any other engine."""
        return self._builder.to_onnx(outputs, metadata or {})
