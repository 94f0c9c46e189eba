"""Joins the recipes of pending values into one graph, and compiles and runs that."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import Array, bool_
from tensorkiln.errors import InputError
from tensorkiln.graph import Graph, Node
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.gpu.arrays import DeviceArray
from tensorkiln.signature import Port
from tensorkiln.symbolic import Atom, Condition, Dim, Symbol, hint
from tensorkiln.tensor.dynamic_shapes import Instance, carrier, family_of, input_of
from tensorkiln.tensor.errors import from_run
from tensorkiln.tensor.lazy_values import LazyValue
from tensorkiln.tensor.placement import placed
from tensorkiln.tensor.recipes import Renaming, renamed, renamed_conditions
from tensorkiln.tensor.sizes import KnownSize, actual_shape

# Code for exact sizes is faster. It is compiled once general code has made this many elements for
# those sizes, which takes several times as long as a compile does.
SPECIALIZE_AFTER = 1 << 31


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
            port, nodes[value] = input_of(f"in{n}", value.type.dtype, shape)
            ports.append(port)
        expand(pending, nodes, renaming)
        results = {f"out{n}": nodes[value] for n, value in enumerate(outputs)}
        for n, at in overwrites.items():
            results[f"out{n}"] = ops.reshape(results[f"out{n}"], ports[at].shape)

        needs = renamed_conditions(requirements, renaming)
        graph = Graph.of(ports + carriers, results, needs)
        names = {f"out{n}": f"in{at}" for n, at in overwrites.items()}
        # If any of it is for a GPU, all of it runs there. Each output then goes where it belongs.
        self._gpu = next((x.gpu for x in (*outputs, *pending, *inputs) if x.gpu), None)
        self._homes = [value.gpu for value in outputs]
        self._overwrites = dict(overwrites)
        self._instance = Instance(graph, needs, names, self._gpu)
        self._code = family_of(self._instance).code_for(self._instance)
        work = sum(hint(x.size) for x in graph.nodes if x.inputs and x.op.kind != "view")
        self._runs_left = max(SPECIALIZE_AFTER // max(work, 1), 2)
        # `direct` is a cheaper call, for contiguous arrays.
        self.direct: Callable[[list[Array]], list[Array]] | None = None
        engine, _, is_general = self._code
        is_fixed = not (is_general or known or overwrites or graph.input_symbols)
        if is_fixed and isinstance(engine, Engine) and not _may_fail(graph):
            self.direct = engine.prepared(tuple(actual_shape(x.type.shape) for x in inputs))

    def __call__(self, arrays: list[Array], known: Sequence[KnownSize] = ()) -> list[Array]:
        engine, extras, is_general = self._code
        if is_general:
            self._runs_left -= 1
            if self._runs_left == 0:
                self._code = family_of(self._instance).specialize(self._instance)
        given = [*arrays]
        if known:
            given += [carrier(x.value - n) for x, n in zip(known, self._shifts, strict=True)]
        given += extras
        if self._gpu:
            given = [placed(x, self._gpu) if isinstance(x, DeviceArray) else x for x in given]
        gapped = []  # only memory that came through DLPack can have gaps
        for n, at in self._overwrites.items():
            if _has_gaps(given[at]):
                given[at] = given[at].copy()
                gapped.append((n, at))
        try:
            results = engine.run_in_order(given)
        except InputError as error:
            raise from_run(error) from None
        for n, at in gapped:
            arrays[at][...] = results[n]
            results[n] = arrays[at]
        return list(map(placed, results, self._homes)) if self._gpu else results


def _may_fail(graph: Graph) -> bool:
    checked = (ops.GATHER, ops.SCATTER, ops.LAUNCH)
    return any(x.op in checked or x.op.kind == "control" for x in graph.nodes)


def _has_gaps(data: object) -> bool:
    return isinstance(data, np.ndarray) and not data.flags.c_contiguous
