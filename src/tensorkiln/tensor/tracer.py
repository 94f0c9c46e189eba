"""Runs a function on placeholders and records what it does to tensors, for `jit` and `trace`."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

from tensorkiln import dtypes, ops
from tensorkiln.api.program import Program
from tensorkiln.dtypes import Array
from tensorkiln.graph import Graph, Node, Type, symbols_in
from tensorkiln.passes import unify_sizes
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.signature import Port
from tensorkiln.symbolic import Atom, Condition, Dim, Symbol, bounds, require_at_most
from tensorkiln.tensor import modes
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.errors import ArgumentError, UsageError
from tensorkiln.tensor.lazy_values import LazyValue, apply, behind, is_pending
from tensorkiln.tensor.lowering import expand
from tensorkiln.tensor.placement import Gpu, placed
from tensorkiln.tensor.places import Place, Storage
from tensorkiln.tensor.realization import realize
from tensorkiln.tensor.recipes import renamed_conditions
from tensorkiln.tensor.sizes import KnownSize
from tensorkiln.tensor.tensor import Tensor
from tensorkiln.tensor.variables import Variable, public


class Backward(NamedTuple):
    """A walk back that stopped at these inputs. `for_all` means for any flagged tensor too."""

    inputs: list[Storage]
    targets: list[Place]
    for_all: bool


class Trace:
    """Tensors from outside are left as they are. What becomes of them is noted here instead."""

    def __init__(self) -> None:
        self.inputs: dict[Storage, LazyValue] = {}  # each storage's first placeholder
        self.contents: dict[Storage, LazyValue] = {}  # each captured storage's latest value
        self.locals: WeakSet[Storage] = WeakSet()
        self.stand_ins: dict[Place, Place] = {}  # the placeholders for the arguments' places
        self.flagged: list[Core] = []  # keeps the flagged bases of arguments live
        self.aliases: set[Storage] = set()  # arguments that the function also captured
        self.variables: dict[tuple[str, tuple[float, float]], KnownSize] = {}
        self.requirements: list[Condition] = []
        self.measures: list[LazyValue] = []  # they set sizes, so they count even if unread
        self.keys: list[LazyValue] = []
        self.seeded: Callable[[], Array] | None = None
        self.grads: dict[Place, Core | None] = {}
        self.earlier_grads: dict[Place, Storage] = {}
        self.had_grad: dict[Place, bool] = {}  # for each `grad` that the function read
        self.spare_grads: set[Place] = set()  # gradients that only `backward` has touched
        self.backwards: list[Backward] = []

    def placeholder(self, type: Type, gpu: Gpu = None) -> Storage:
        storage = Storage(LazyValue(type, gpu=gpu), is_result=False)
        self.inputs[storage] = storage.value
        return storage

    def capture(self, storage: Storage) -> LazyValue:
        storage.is_captured = True
        if storage in self.stand_ins:
            return self._stand_in(storage).storage.value
        if storage not in self.inputs:
            realize([storage.value], keep_history=True)
            self.inputs[storage] = LazyValue(storage.type, gpu=storage.gpu)
            storage.replace(self.inputs[storage])
        return self.contents[storage]

    def _stand_in(self, place: Place) -> Place:
        """An argument is one tensor, however the function gets at it."""
        place.storage.is_captured = True
        if place in self.stand_ins:
            self.aliases.add(place.storage)
        return self.stand_ins.get(place, place)

    def replace(self, storage: Storage, value: LazyValue) -> None:
        if stand_in := self.stand_ins.get(storage):
            stand_in.storage.replace(value)
        else:
            self.contents[storage] = value

    def draw_key(self) -> LazyValue:
        if self.seeded:
            return LazyValue.of(self.seeded())
        self.keys.append(LazyValue(Type(dtypes.uint64, ())))
        return self.keys[-1]

    def is_outside(self, place: Place) -> bool:
        return place.storage.trace is not self or place in self.stand_ins.values()

    def write_grad(self, place: Place, grad: Core | None) -> None:
        if self.is_outside(place):
            place = self._stand_in(place)
            self.grads[place] = grad
            self.spare_grads.discard(place)
        else:
            place.grad = grad

    def read_grad(self, place: Place) -> Core | None:
        place = self._stand_in(place)
        if not self.is_outside(place):
            return place.grad
        self.spare_grads.discard(place)
        if place not in self.grads:
            original = next((x for x, y in self.stand_ins.items() if y is place), place)
            self.had_grad[place] = original.grad is not None
            self.grads[place] = self._earlier_grad(place) if self.had_grad[place] else None
        return self.grads[place]

    def grad_to_add_to(self, place: Place, is_spare: bool) -> Core | None:
        """A replay gives zeros for a gradient that isn't there, so one trace serves either way."""
        place = self._stand_in(place)
        if not self.is_outside(place):
            return place.grad
        if place not in self.grads:
            self.grads[place] = self._earlier_grad(place)
            if is_spare:
                self.spare_grads.add(place)
        return self.grads[place]

    def note_backward(
        self, values: Iterable[LazyValue], targets: Iterable[Place], *, for_all: bool
    ) -> None:
        reached = set(values)
        inputs = [storage for storage, value in self.inputs.items() if value in reached]
        outside = [self._stand_in(place) for place in targets if self.is_outside(place)]
        self.backwards.append(Backward(inputs, outside, for_all))

    def drop_spare_grads(self) -> None:
        """A step that updates its parameters needn't pay for the gradient of its batch."""
        updated = self.written().keys()
        flagged = (place for place in self.grads if place.requires_grad)
        if any(place.storage in updated for place in flagged):
            for place in self.spare_grads:
                del self.grads[place], self.inputs[self.earlier_grads.pop(place)]

    def _earlier_grad(self, place: Place) -> Core:
        self.earlier_grads[place] = self.placeholder(place.type, place.gpu)
        return Tensor._at(self.earlier_grads[place]).requires_grad_(False)

    def written(self) -> dict[Storage, LazyValue]:
        """The last value of each storage from outside that the function wrote."""
        last = {storage: self.contents.get(storage, storage.value) for storage in self.inputs}
        return {storage: x for storage, x in last.items() if x is not self.inputs[storage]}

    def values_behind(
        self, outputs: Iterable[LazyValue]
    ) -> tuple[list[LazyValue], list[LazyValue]]:
        """The pending values that the outputs need, and the constants."""
        values = behind([*self.measures, *outputs], is_pending)
        return list(filter(is_pending, values)), [x for x in values if x.data is not None]

    def known_sizes(
        self, inputs: Sequence[LazyValue], pending: Sequence[LazyValue]
    ) -> list[KnownSize]:
        symbols = symbols_in(tuple(value.type.shape for value in inputs))
        symbols += [size for value in pending if value.call for size in value.call.sizes]
        symbols += [size for need in self.requirements for size in need.symbols]
        return [symbol for symbol in dict.fromkeys(symbols) if isinstance(symbol, KnownSize)]

    def refuse_new_state(self) -> None:
        """State that the function made for later calls would start afresh in every replay."""

        def is_left() -> bool:
            made = (x for x in self.locals if x not in self.inputs and x.result is None)
            return any(x.is_live and x.value.replaces for x in made)

        if is_left():
            gc.collect()
        if is_left():
            raise UsageError(
                "the function made a tensor, wrote to it and kept it, but a replay can't see what"
                " an earlier call left there.\n  Make that tensor before the function is traced."
            )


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
        raise ArgumentError("trace takes a dict from the inputs' names to examples")
    for name in set(shapes or ()) - set(inputs):
        raise ArgumentError(f"shapes has {name!r}, but the inputs are {', '.join(inputs)}")
    with modes.setting(modes.tracing, None):
        types = {name: _type(name, x, (shapes or {}).get(name)) for name, x in inputs.items()}
    record = Trace()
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
        raise ArgumentError(
            f"the example for '{name}' has shape {tensor.shape}, not {tuple(shape)}"
        )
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


def _outputs(record: Trace, returned: Any, storages: Mapping[str, Storage]) -> dict[str, LazyValue]:
    if isinstance(returned, Mapping | Outputs):
        named: dict[Any, Any] = dict(returned.items())
    elif isinstance(returned, Sequence):
        named = {f"output_{n}": x for n, x in enumerate(returned)}
    else:
        named = {} if returned is None else {"output": returned}
    for name, thing in named.items():
        if not isinstance(name, str) or not isinstance(thing, Core):
            raise ArgumentError(f"outputs must be tensors with names, not {name!r}: {thing!r}")
    outputs = {name: tensor._read() for name, tensor in named.items()}
    written = record.written()
    for name, storage in storages.items():
        if storage in written and outputs.setdefault(name, storage.value) is not storage.value:
            raise ArgumentError(f"'{name}' names both an output and an argument that is written")
    if not record.contents.keys().isdisjoint(written):
        raise UsageError("a program has no state: pass the tensor that it writes as an input")
    if not outputs:
        raise ArgumentError("the function neither returns a tensor nor writes an argument")
    return outputs


def _graph(
    record: Trace, storages: Mapping[str, Storage], outputs: Mapping[str, LazyValue]
) -> Graph:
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
