"""Joins the recipes of pending values into one graph, and compiles and runs that."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.api.compilation import _without_collections, thread_count
from tensorkiln.dtypes import Array, bool_
from tensorkiln.errors import InputError
from tensorkiln.graph import Graph, Node
from tensorkiln.runtime.engine import BaseEngine, Engine
from tensorkiln.runtime.gpu.arrays import DeviceArray
from tensorkiln.runtime.gpu.discovery import open_device, target_for
from tensorkiln.runtime.gpu.engine import GpuEngine
from tensorkiln.signature import Port
from tensorkiln.symbolic import Atom, Condition, Dim, Symbol
from tensorkiln.tensor.errors import from_run
from tensorkiln.tensor.lazy_values import LazyValue
from tensorkiln.tensor.placement import placed
from tensorkiln.tensor.recipes import Renaming, renamed, renamed_conditions
from tensorkiln.tensor.sizes import KnownSize


def expand(pending: Iterable[LazyValue], nodes: dict[LazyValue, Node], renaming: Renaming) -> None:
    """Add a node for each of the values to those of their operands."""
    done: dict[int, list[Node]] = {}
    for value in pending:
        call = value.call
        assert call is not None
        if id(call) not in done:
            operands = [nodes[operand] for operand in call.operands]
            done[id(call)] = call.recipe.expand(operands, [renaming[n] for n in call.sizes])
        nodes[value] = done[id(call)][value.position]


class Compiled:
    """Computes `outputs` from `inputs` and `known` sizes, or from any others of the same types.

    `overwrites` has, for some outputs' positions, that of the input whose memory they go into.
    """

    def __init__(
        self,
        inputs: Sequence[LazyValue],
        known: Sequence[KnownSize],
        pending: Sequence[LazyValue],
        outputs: Sequence[LazyValue],
        overwrites: Mapping[int, int],
        *,
        constants: Iterable[LazyValue] = (),
        requirements: Iterable[Condition] = (),
    ) -> None:
        from tensorkiln.compiler import compile_graph, find_target

        # A size travels as the length of an array without elements, so it can't be negative.
        self._shifts = [min(int(symbol.bounds[0]), 0) for symbol in known]
        renaming: dict[Atom, Dim] = {}
        carriers = []
        for n, (symbol, shift) in enumerate(zip(known, self._shifts, strict=True)):
            name = f"{symbol.label or 'size'}#{n}"
            length = Symbol(name, symbol.bounds[0] - shift, symbol.bounds[1] - shift)
            renaming[symbol] = length + shift
            carriers.append(Port(name, bool_, (length, 0)))

        nodes = {value: ops.constant(placed(value.data, None)) for value in constants}
        ports = []
        for n, value in enumerate(inputs):
            shape = renamed(value.type.shape, renaming)
            plain = [
                size if isinstance(size, int | Symbol) else Symbol(f"in{n}.{axis}")
                for axis, size in enumerate(shape)
            ]
            ports.append(Port(f"in{n}", value.type.dtype, tuple(plain)))
            nodes[value] = ops.reshape(ops.graph_input(f"in{n}", value.type.dtype, plain), shape)
        expand(pending, nodes, renaming)
        results = {f"out{n}": nodes[value] for n, value in enumerate(outputs)}
        for n, at in overwrites.items():
            results[f"out{n}"] = ops.reshape(results[f"out{n}"], ports[at].shape)

        graph = Graph.of(ports + carriers, results, renamed_conditions(requirements, renaming))
        names = {f"out{n}": f"in{at}" for n, at in overwrites.items()}
        # If any of it is for a GPU, all of it runs there. Each output then goes where it belongs.
        self._gpu = next((x.gpu for x in (*outputs, *pending, *inputs) if x.gpu), None)
        self._homes = [value.gpu for value in outputs]
        device = open_device(self._gpu) if self._gpu else None
        with _without_collections():
            machine = find_target(target_for(device) if device else "cpu")
            image = compile_graph(graph, machine, overwrites=names)
        self._engine: BaseEngine = (
            GpuEngine(image).on_device(device, keeps_outputs=True)
            if device
            else Engine(image, thread_count(None))
        )
        self._names = [port.name for port in graph.inputs]
        self._overwrites = dict(overwrites)

    def __call__(self, arrays: list[Array], known: Sequence[KnownSize]) -> list[Array]:
        given = arrays + [
            np.empty((symbol.value - shift, 0), bool_)
            for symbol, shift in zip(known, self._shifts, strict=True)
        ]
        if self._gpu:
            given = [placed(x, self._gpu) if isinstance(x, DeviceArray) else x for x in given]
        # Only memory that came through DLPack can have gaps.
        gapped = [(n, at) for n, at in self._overwrites.items() if _has_gaps(given[at])]
        for _, at in gapped:
            given[at] = given[at].copy()
        try:
            results = list(self._engine.run(dict(zip(self._names, given, strict=True))))
        except InputError as error:
            raise from_run(error) from None
        for n, at in gapped:
            arrays[at][...] = results[n]
            results[n] = arrays[at]
        return list(map(placed, results, self._homes)) if self._gpu else results


def _has_gaps(data: object) -> bool:
    return isinstance(data, np.ndarray) and not data.flags.c_contiguous
