"""Calling a Program on tensors. In a trace its nodes join the graph."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from tensorkiln import dtypes, ops
from tensorkiln.api import Executable, Program
from tensorkiln.api.compilation import compile_on
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.graph import Graph, Measured, Node, Type
from tensorkiln.passes import unify_sizes
from tensorkiln.runtime.arguments import wrong_names
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.signature import Port, input_slots
from tensorkiln.symbolic import Atom, Dim, Symbol, format_shape, require_equal
from tensorkiln.tensor import modes
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.cuts import Cause, cut_behind
from tensorkiln.tensor.errors import ArgumentError, from_run
from tensorkiln.tensor.lazy_values import LazyValue, apply_many, follow_recipe
from tensorkiln.tensor.placement import Gpu, joint, placed
from tensorkiln.tensor.realization import realize
from tensorkiln.tensor.recipes import (
    BoundRecipe,
    pattern_of,
    renamed,
    renamed_conditions,
    splice,
    write_recipe,
)

MAX_SHAPES_KEPT = 64

_executables: WeakKeyDictionary[Graph, dict[Gpu, Executable]] = WeakKeyDictionary()
_recipes: WeakKeyDictionary[Graph, dict[tuple[Type, ...], BoundRecipe]] = WeakKeyDictionary()
_programs: dict[Hashable, Program] = {}

T = TypeVar("T", bound=Core)


def call(program: Program, given: Mapping[str, Any], kind: type[Core]) -> Outputs:
    graph = program._graph
    slots = input_slots(graph.inputs, graph.interface)
    for slot in (*slots, *(graph.interface.outputs if graph.interface else ())):
        if not slot.is_tensor:
            raise UnsupportedError(f"'{slot.name}' is not a plain tensor: compile and run instead")
    defaults = {slot.name: slot.default for slot in slots if slot.default is not None}
    things = {**defaults, **given}
    if things.keys() != {slot.name for slot in slots}:
        raise wrong_names(program.inputs, [spec.name for spec in program.inputs], given)
    tensors = [
        x if isinstance(x := things[port.name], Core) else kind(x, port.dtype)
        for port in graph.inputs
    ]
    for port, tensor in zip(graph.inputs, tensors, strict=True):
        if tensor.dtype != port.dtype or tensor.ndim != len(port.shape):
            raise ArgumentError(f"the program takes {port.spec}, not {tensor!r}")
    if modes.tracing.get():
        values = apply_many(partial(_inlined, graph), *[x._read() for x in tensors])
    else:
        values = _computed(program, tensors)
    results: list[Any] = [kind._of(value) for value in values]
    return Outputs(results, {name: number for number, name in enumerate(graph.outputs)})


def measured(function: Callable[..., Sequence[Node]], *tensors: T) -> list[T]:
    """The results of a pure function whose shapes depend on data. They have no gradients.

    Outside a trace they are computed at once, by code that serves operands of any size.
    """
    kind = type(tensors[0])
    if modes.tracing.get():
        return kind._apply_many(function, *tensors)
    key = pattern_of(function) or function, *((x.dtype, x.ndim) for x in tensors)
    if key not in _programs:
        ports = [
            Port(f"in{n}", x.dtype, tuple(Symbol(f"in{n}.{axis}") for axis in range(x.ndim)))
            for n, x in enumerate(tensors)
        ]
        try:
            results = function(*(ops.graph_input(x.name, x.dtype, x.shape) for x in ports))
        except ModelError as error:
            raise ArgumentError(str(error)) from None
        graph = Graph.of(ports, {f"out{n}": x for n, x in enumerate(results)})
        _programs[key] = Program(unify_sizes(graph))
    with modes.no_grad():
        return [kind._of(value) for value in _computed(_programs[key], tensors)]


def _computed(program: Program, tensors: Sequence[Core]) -> list[LazyValue]:
    """One executable serves every shape. The nodes are only joined in to serve as history."""
    graph, gpu = program._graph, joint(x._place.gpu for x in tensors)
    executables = _executables.setdefault(graph, {})
    if gpu not in executables:
        executables[gpu] = compile_on(gpu, program)
    with modes.lock:
        realize([x._place.storage.current() for x in tensors], keep_history=True)
        given = {
            port.name: x._place.memory() for port, x in zip(graph.inputs, tensors, strict=True)
        }
        try:
            arrays = [placed(y, gpu) for y in executables[gpu].run(given)]
        except InputError as error:
            raise from_run(error) from None
    operands = [x._read() for x in tensors]
    if not modes.recording.get() or not any(x.passed_history for x in operands):
        return [LazyValue.of(array) for array in arrays]
    recipes, types = _recipes.setdefault(graph, {}), tuple(x.type for x in operands)
    if len(recipes) >= MAX_SHAPES_KEPT:
        recipes.clear()
    if graph.definitions:
        values, cut = list(map(LazyValue.of, arrays)), cut_behind(operands, Cause.MEASURED)
        for value in values:
            value.cut = cut if dtypes.is_float(value.type.dtype) else None
        return values
    if types not in recipes:
        recipes[types] = write_recipe(partial(_inlined, graph), types)
    values = follow_recipe(recipes[types], operands)
    for value, array in zip(values, arrays, strict=True):
        value.data = array
        if not value.history:
            value.end_history()
    return values


def _inlined(graph: Graph, *operands: Node) -> list[Node]:
    defined = (symbol for node in graph.all_nodes() for symbol in node.defines)
    renaming: dict[Atom, Dim] = {symbol: Measured.fresh(symbol.bounds[0]) for symbol in defined}
    needs = []
    for port, operand in zip(graph.inputs, operands, strict=True):
        reason = f"'{port.name}' must have shape {format_shape(port.shape)}"
        for declared, size in zip(port.shape, operand.shape, strict=True):
            wanted = (
                renaming.setdefault(declared, size) if isinstance(declared, Symbol) else declared
            )
            needs += require_equal(size, wanted, reason)
    named = {port.name: x for port, x in zip(graph.inputs, operands, strict=True)}
    new = {
        node: ops.reshape(named[node.attrs["name"]], renamed(node.shape, renaming))
        for node in graph.nodes
        if node.op is ops.INPUT
    }
    splice(graph.nodes, new, renaming)
    needs += renamed_conditions(graph.requirements, renaming)
    return [ops.requiring(new[node], needs) for node in graph.outputs.values()]
