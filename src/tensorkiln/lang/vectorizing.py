"""Turns a function of scalars into nodes of a graph.

Without loops, those are elementwise operators like any other. With them, it is a kernel.
"""

from collections.abc import Mapping
from typing import Any

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import Node, topological
from tensorkiln.graph.procedures import Procedure
from tensorkiln.lang import intrinsics, numbers
from tensorkiln.lang.numbers import Kind, Scalar, as_node, describe, is_number, kind_of
from tensorkiln.lang.source import Source
from tensorkiln.lang.specializing import ArgumentType, ArrayType, Constant, specialize
from tensorkiln.lang.statements import translate
from tensorkiln.lang.writer import Conflict, Names, Writer
from tensorkiln.ops.procedure_rules import WAVE
from tensorkiln.symbolic import ceil_div, product

GROUP = 128


class Formula:
    """The function for some types of arguments. A `Kind` stands for a tensor of any shape."""

    def __init__(self, source: Source, types: Mapping[str, Kind | Constant]) -> None:
        self._source = source
        self._constants = {n: x.value for n, x in types.items() if isinstance(x, Constant)}
        self._kinds = {n: x for n, x in types.items() if isinstance(x, Kind)}
        self._scalars = {
            name: Scalar(ops.parameter(dtypes.widened(kind.dtype)), kind.is_weak)
            for name, kind in self._kinds.items()
        }
        with (writer := Writer()).active():
            result = translate(source, writer, self._scalars | self._constants)
        self.gives_tuple = type(result) is tuple
        results = result if self.gives_tuple else (result,)
        for each in results:
            if not is_number(each):
                what = each.reason if isinstance(each, Conflict) else f"is {describe(each)}"
                raise UnsupportedError(
                    f"A vectorized function must return numbers, but the result {what}.\n"
                    + source.quote(source.body[-1])
                )
        self._dtypes = list(map(self._result_dtype, results))
        self._results = [
            as_node(x, dtypes.widened(t)) for x, t in zip(results, self._dtypes, strict=True)
        ]
        self._procedure = self._as_kernel() if writer.steps else None

    def _result_dtype(self, result: object) -> DType:
        """A Python float is as wide as the tensors are, and so is one computed from halves."""
        dtype, is_weak = kind_of(result)
        floats = {
            x.dtype for x in self._kinds.values() if dtypes.is_float(x.dtype) and not x.is_weak
        }
        if dtype.kind != "f" or not floats or not (is_weak or dtype == dtypes.float32):
            return dtype
        widest = max(floats, key=lambda x: x.itemsize) if is_weak or len(floats) == 1 else dtype
        if widest in dtypes.HALVES and len(floats) > 1:
            return dtypes.float32
        return widest if is_weak or widest in dtypes.HALVES else dtype

    def __call__(self, *operands: Node) -> list[Node]:
        shape = ops.broadcast_shapes(*(x.shape for x in operands))
        wide = [ops.cast(x, dtypes.widened(x.dtype)) for x in operands]
        results = self._launch(wide, shape) if self._procedure else self._substitute(wide)
        pairs = zip(results, self._dtypes, strict=True)
        return [ops.broadcast_to(ops.cast(x, dtype), shape) for x, dtype in pairs]

    def _substitute(self, operands: list[Node]) -> list[Node]:
        new = {x.node: y for x, y in zip(self._scalars.values(), operands, strict=True)}
        for node in topological(self._results, known=new):
            given = [new[x] for x in node.inputs]
            shape = ops.broadcast_shapes(*(x.shape for x in given)) if given else ()
            new[node] = node.op(*(ops.broadcast_to(x, shape) for x in given), **node.attrs)
        return [new[x] for x in self._results]

    def _launch(self, operands: list[Node], shape: Any) -> list[Node]:
        assert self._procedure
        size = product(shape)
        flat = [
            x
            if kind.is_weak and x.dtype != dtypes.bool_
            else ops.reshape(ops.broadcast_to(x, shape), (size,))
            for x, kind in zip(operands, self._kinds.values(), strict=True)
        ]
        blanks = [ops.full((size,), 0, x.dtype) for x in self._results]
        results = ops.launch(self._procedure, (ceil_div(size, GROUP), 1, 1), [*flat, *blanks])
        return [ops.reshape(x, shape) for x in results]

    def _as_kernel(self) -> Procedure:
        types: dict[str, ArgumentType] = {
            name: kind_of(x)
            if x.is_weak and x.node.dtype != dtypes.bool_
            else ArrayType(x.node.dtype, 1)
            for name, x in self._scalars.items()
        }
        outputs = {f"result {n}": ArrayType(x.dtype, 1) for n, x in enumerate(self._results)}

        def write(writer: Writer, names: Names) -> None:
            position, arrays = intrinsics.global_id(), [names.pop(name) for name in outputs]

            def compute() -> Names:
                given = {
                    n: x if isinstance(x, Scalar) else x.read(position) for n, x in names.items()
                }
                result = translate(self._source, writer, given | self._constants, depth=1)
                for array, each in zip(
                    arrays, result if self.gives_tuple else [result], strict=True
                ):
                    array.at(position).write(each)
                return {}

            writer.branch(numbers.less(position, arrays[0].size), compute, dict)

        return specialize(self._source.name, types | outputs, (GROUP, 1, 1), WAVE, write)
