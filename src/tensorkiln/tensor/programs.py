"""From a function of tensors to a Program."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkiln import dtypes, ops
from tensorkiln.api.program import Program
from tensorkiln.errors import InputError
from tensorkiln.graph import Graph, Node, Type
from tensorkiln.passes import unify_sizes
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.signature import Port
from tensorkiln.symbolic import Atom, Dim, Symbol, bounds, require_at_most
from tensorkiln.tensor import modes
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.devices import placed
from tensorkiln.tensor.errors import UsageError
from tensorkiln.tensor.lowering import expand
from tensorkiln.tensor.places import Storage
from tensorkiln.tensor.recipes import renamed_conditions
from tensorkiln.tensor.tensor import Tensor
from tensorkiln.tensor.tracing import Trace
from tensorkiln.tensor.values import Value, apply
from tensorkiln.tensor.variables import Variable, public


def trace(
    function: Callable[..., Any],
    inputs: Mapping[str, Any],
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
) -> Program:
    """The program that a function of tensors runs, with the tensors that it captures as weights.

    `inputs` has an example of each argument, and `shapes` names the sizes that may vary. A returned
    dict names the outputs. An argument that is written is an output too, under its own name.
    """
    if not isinstance(inputs, Mapping):
        raise InputError("trace takes a dict from the inputs' names to examples")
    for name in set(shapes or ()) - set(inputs):
        raise InputError(f"shapes has {name!r}, but the inputs are {', '.join(inputs)}")
    with modes.setting(modes.tracing, None):
        types = {name: _type(name, x, (shapes or {}).get(name)) for name, x in inputs.items()}
    record = Trace(Tensor._at)
    with modes.setting(modes.tracing, record):
        storages = {name: record.placeholder(type) for name, type in types.items()}
        arguments = {name: _argument(record, inputs[name], x) for name, x in storages.items()}
        outputs = _outputs(record, _call(function, arguments), storages)
    return Program(unify_sizes(_graph(record, storages, outputs)))


def _type(name: str, example: Any, shape: Sequence[int | str] | None) -> Type:
    if isinstance(example, Variable):
        return Type(dtypes.int64, ())
    tensor = example if isinstance(example, Core) else Tensor(example)
    shape = tensor.shape if shape is None else shape
    pairs = zip(shape, tensor.shape, strict=False)
    if len(shape) != tensor.ndim or any(not isinstance(a, str) and a != b for a, b in pairs):
        raise InputError(f"the example for '{name}' has shape {tensor.shape}, not {tuple(shape)}")
    return Type(tensor.dtype, tuple(Symbol(n) if isinstance(n, str) else int(n) for n in shape))


def _argument(record: Trace, example: Any, storage: Storage) -> Any:
    """A variable becomes an input that holds its value."""
    if not isinstance(example, Variable):
        return Tensor._at(storage)
    low, high = bounds(example._size)
    measured: list[Dim] = []

    def measure(x: Node) -> Node:
        measured.extend(ops.measure(x, low=low))
        return ops.dims(measured[0])

    apply(measure, storage.value)
    record.requirements += require_at_most(measured[0], int(high), "a variable's bounds")
    return public(measured[0])


def _call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """By name if the function has such parameters, and otherwise in order."""
    try:
        inspect.signature(function).bind(**arguments)
    except (TypeError, ValueError):
        return function(*arguments.values())
    return function(**arguments)


def _outputs(record: Trace, returned: Any, storages: Mapping[str, Storage]) -> dict[str, Value]:
    if isinstance(returned, Mapping | Outputs):
        named: dict[Any, Any] = dict(returned.items())
    elif isinstance(returned, Sequence):
        named = {f"output_{n}": x for n, x in enumerate(returned)}
    else:
        named = {} if returned is None else {"output": returned}
    for name, thing in named.items():
        if not isinstance(name, str) or not isinstance(thing, Core):
            raise InputError(f"outputs must be tensors with names, not {name!r}: {thing!r}")
    outputs = {name: tensor._read() for name, tensor in named.items()}
    written = record.written()
    for name, storage in storages.items():
        if storage in written and outputs.setdefault(name, storage.value) is not storage.value:
            raise InputError(f"'{name}' names both an output and an argument that is written")
    if not record.contents.keys().isdisjoint(written):
        raise UsageError("a program has no state: pass the tensor that it writes as an input")
    if not outputs:
        raise InputError("the function neither returns a tensor nor writes an argument")
    return outputs


def _graph(record: Trace, storages: Mapping[str, Storage], outputs: Mapping[str, Value]) -> Graph:
    ports = [Port(name, *storage.type) for name, storage in storages.items()]
    pending, given = record.values_behind(outputs.values())
    nodes = {value: ops.constant(placed(value.data, None)) for value in given}
    nodes |= {key: ops.random_key() for key in record.keys}
    for name, storage in storages.items():
        nodes[record.inputs[storage]] = ops.graph_input(name, *storage.type)
    for storage in record.contents:
        nodes[record.inputs[storage]] = ops.constant(storage.array().copy())
    fixed: dict[Atom, Dim] = {x: x.value for x in record.known_sizes([], pending)}
    expand(pending, nodes, fixed)
    results = {name: nodes[value] for name, value in outputs.items()}
    return Graph.of(ports, results, renamed_conditions(record.requirements, fixed))
