"""`jit`: trace a function once for each signature, and from then on replay it.

`Arguments` takes a call apart, into its signature and its tensors. A `Replay` is a finished trace:
one compiled graph, and how to connect it with the tensors of a call.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.graph import Measured, Node, Type, map_dims, symbols_in
from tensorkiln.runtime.gpu.arguments import layouts
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.symbolic import Atom, Dim, substitute, symbols_of
from tensorkiln.tensor import modes, sizes
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.creation import KEYS
from tensorkiln.tensor.errors import UsageError
from tensorkiln.tensor.lazy_values import (
    History,
    LazyValue,
    RecipeCall,
    behind,
    copy_of,
    is_pending,
)
from tensorkiln.tensor.lowering import Compiled, expand
from tensorkiln.tensor.placement import placed
from tensorkiln.tensor.places import Place, Storage, View
from tensorkiln.tensor.realization import realize
from tensorkiln.tensor.recipes import (
    BoundRecipe,
    Renaming,
    renamed,
    renamed_conditions,
    write_recipe,
)
from tensorkiln.tensor.sizes import KnownSize
from tensorkiln.tensor.tensor import Tensor
from tensorkiln.tensor.tracer import Trace
from tensorkiln.tensor.variables import Variable, as_size, public
from tensorkiln.tensor.views import ViewOp

P = ParamSpec("P")
R = TypeVar("R")

MAX_SIGNATURES = 256


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """Run a function of tensors as one compiled graph.

    It is traced once for each signature: the tensors' shapes and dtypes, the variables' names and
    bounds, and the values of all other arguments. Its Python only runs then. Each call reads and
    writes the tensors that it is given and those that it captures, and draws new random numbers.
    """
    return Jitted(function)


class Jitted(Generic[P, R]):
    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._replays: dict[Hashable, list[Replay]] = {}

    def __get__(self, instance: object, _: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if modes.tracing.get():
            return self._function(*args, **kwargs)
        arguments = Arguments((args, dict(sorted(kwargs.items()))))
        signature = arguments.signature, modes.recording.get()
        replays = self._replays.pop(signature, [])
        self._replays[signature] = replays
        if len(self._replays) > MAX_SIGNATURES:
            self._replays.pop(next(iter(self._replays)), None)
        replay = next((replay for replay in replays if replay.suits(arguments)), None)
        if replay is None:
            replays.append(replay := self._traced(arguments))
        result: R = replay(arguments)
        arguments.update_arrays()
        return result

    def _traced(self, arguments: Arguments) -> Replay:
        trace = Trace()
        with modes.setting(modes.tracing, trace):
            args, kwargs = arguments.stand_ins(trace)
            replay = Replay(trace, arguments, self._function(*args, **kwargs))
        trace.grads.clear()
        trace.refuse_new_state()
        return replay


class Replay:
    def __init__(self, trace: Trace, arguments: Arguments, returned: Any) -> None:
        self._formals = list(arguments.known)
        numbers = {trace.stand_ins[place]: n for place, n in arguments.places.items()}

        def outside(place: Place) -> Outside:
            return numbers.get(place, place)

        trace.drop_spare_grads()
        grads = trace.grads
        leaving: list[Any] = []
        map_leaves([returned, *grads.values()], leaving.append)
        places = list(dict.fromkeys(x._place for x in leaving if isinstance(x, Core)))
        results, fresh = describe_results(trace, places, numbers)

        def exported(thing: Any) -> Any:
            if isinstance(thing, Variable):
                return public(as_size(thing))
            return results[thing._place] if isinstance(thing, Core) else thing

        self._returned = map_leaves(returned, exported)
        self._grads = [(outside(place), exported(grad)) for place, grad in grads.items()]
        self._had_grad = [(outside(place), had) for place, had in trace.had_grad.items()]
        self._aliases = {arguments.places[storage]: storage for storage in trace.aliases}
        self._captured = {storage: storage.gpu for storage in trace.contents}
        owners = {storage: place for place, storage in trace.earlier_grads.items()}
        self._sources = [(outside(owners.get(x, x)), x in owners) for x in trace.inputs]
        self._types = [value.type for value in fresh]

        written = trace.written()
        positions = {storage: n for n, storage in enumerate(trace.inputs)}
        self._written = [positions[storage] for storage in written]
        outputs = [*written.values(), *fresh]
        pending, given = trace.values_behind(outputs)
        self._arrays = [x.data for x in given if x.data is not None and x.data.size != 1]
        self._draws = len(trace.keys)
        self._tracked = [n for n, value in enumerate(fresh) if value.history]
        self._history, self._operands = _history(trace, [fresh[n] for n in self._tracked], outside)
        # Only a parameter's latest version gets a gradient, so an update of one loses nothing.
        parameters = {x.storage for x in (*trace.inputs, *grads) if x.requires_grad}
        lost = {n: x for n, (at, x) in enumerate(written.items()) if at not in parameters}
        lost |= {} if self._history else dict(enumerate(fresh, len(written)))
        self._lost = LostHistory(trace.inputs.values(), lost)
        self._requirements = trace.requirements
        inputs = [
            *trace.inputs.values(),
            *trace.keys,
            *(x for x in given if x.data is not None and x.data.size != 1),
        ]
        self._fixed = [x for x in trace.known_sizes(inputs, pending) if x not in self._formals]
        self._compiled = outputs and Compiled(
            inputs,
            [*self._formals, *self._fixed],
            pending,
            outputs,
            dict(enumerate(self._written)),
            constants=[x for x in given if x.data is not None and x.data.size == 1],
            requirements=trace.requirements,
        )

    def suits(self, arguments: Arguments) -> bool:
        """Whether the aliases, devices and gradients, which no signature shows, are as traced."""
        places = list(arguments.places)
        return (
            all(places[n] is storage for n, storage in self._aliases.items())
            and (not self._written or self._captured.keys().isdisjoint(places))
            and all(storage.value.gpu == gpu for storage, gpu in self._captured.items())
            and all((find(x, places).grad is not None) == had for x, had in self._had_grad)
        )

    def __call__(self, arguments: Arguments) -> Any:
        places = list(arguments.places)
        storages = [
            self._grad_storage(find(source, places)) if is_grad else find(source, places).storage
            for source, is_grad in self._sources
        ]
        keys = [KEYS.take() for _ in range(self._draws)]
        pairs = zip(self._formals, arguments.known, strict=True)
        renaming: dict[Atom, Dim] = {old: new for old, new in pairs if old is not new}
        lost = self._lost.positions(storage.value for storage in storages)
        try:
            with modes.lock:
                outputs = self._run(storages, keys, [*arguments.known, *self._fixed])
        except InputError:
            # If a variable is to blame, this says so in the user's terms.
            sizes.check(renamed_conditions(self._requirements, renaming))
            raise

        fresh = [
            LazyValue(actual_type(type, array, renaming), array)
            for type, array in zip(self._types, outputs, strict=True)
        ]
        if lost:
            values = [*(storages[n].value for n in self._written), *fresh]
            for n in lost:
                values[n].history = History.UNTIL_BACKWARD
        if self._history and any(
            _is_flagged(find(x, places)) for x, is_key in self._operands if not is_key
        ):
            operands = [
                LazyValue.of(keys[source]) if is_key else find(source, places).read()
                for source, is_key in self._operands
            ]
            self._history.attach([fresh[n] for n in self._tracked], operands, renaming)
        storages += map(Storage, fresh)
        tensors: dict[Result, Core] = {}

        def imported(thing: Any) -> Any:
            if isinstance(thing, Variable):
                return public(renamed(thing._size, renaming))
            if isinstance(thing, Result) and thing not in tensors:
                place = thing.rebuilt(places, storages, renaming)
                tensor = place.tensor() if place.tensor else None
                tensors[thing] = Tensor._at(place) if tensor is None else tensor
            return tensors[thing] if isinstance(thing, Result) else thing

        for owner, grad in self._grads:
            find(owner, places).grad = imported(grad)
        return map_leaves(self._returned, imported)

    def _run(
        self, storages: Sequence[Storage], keys: list[Array], known: Sequence[KnownSize]
    ) -> list[Array]:
        """Writes the storages, and gives the other outputs."""
        if pending := [x.value for x in storages if x.value.data is None]:
            realize(pending)
            del pending
        arrays: list[Any] = [storage.value.data for storage in storages]
        for n in self._written:
            arrays[n] = storages[n].own_memory()
            if storages[n].is_shared:
                _refuse_overlap(n, arrays)
        outputs = self._compiled(arrays + keys + self._arrays, known) if self._compiled else []
        for n, array in zip(self._written, outputs, strict=False):
            storages[n].replace(LazyValue(storages[n].type, array))
        return outputs[len(self._written) :]

    @staticmethod
    def _grad_storage(place: Place) -> Storage:
        if place.grad is None:
            zeros = np.zeros(sizes.actual_shape(place.type.shape), place.type.dtype)
            return Storage(LazyValue(place.type, placed(zeros, place.gpu)))
        grad = place.grad._place
        return Storage(copy_of(grad.read())) if grad.parent else grad.storage


def _is_flagged(place: Place) -> bool:
    """A replay's results are realized, so only history that a flag asked for goes on."""
    return bool(place.requires_grad) or place.storage.value.history is History.UNTIL_BACKWARD


def _history(
    trace: Trace, results: Sequence[LazyValue], outside: Callable[[Place], Outside]
) -> tuple[ReplayHistory | None, list[tuple[Any, bool]]]:
    """The results' history, and where a replay finds each operand: in a place or a random key.

    Results that come from a written tensor get none, or else a cache could never be overwritten.
    """

    def is_source(value: LazyValue) -> bool:
        owner = value.owner
        is_flagged_view = owner and owner.parent and owner.requires_grad and trace.is_outside(owner)
        return bool(is_flagged_view) or (value.call is None and value.data is None)

    if not results or trace.measures:
        return None, []
    history = ReplayHistory(results, is_source)
    unusable = {*trace.written(), *trace.earlier_grads.values()}
    if any(x.owner and x.owner.storage in unusable for x in history.sources):
        return None, []
    return history, [
        (outside(x.owner), False) if x.owner else (trace.keys.index(x), True)
        for x in history.sources
    ]


def _refuse_overlap(written: int, arrays: Sequence[Array]) -> None:
    arrays = layouts(arrays)
    others = (array for n, array in enumerate(arrays) if n != written)
    if any(np.shares_memory(arrays[written], other) for other in others):
        raise UsageError(
            "a jitted function writes to a tensor whose memory another one has through DLPack.\n"
            "  Take that memory once, and pass views of that tensor."
        )


Outside = Place | int  # a captured place, or the number of an argument's


@dataclass(frozen=True, eq=False)
class Result:
    """A tensor that leaves the call: a view of one of the inputs, followed by the new outputs."""

    storage: int
    path: Sequence[ViewOp]
    requires_grad: bool | None
    original: Outside | None = None  # if the tensor was an argument or was captured

    def rebuilt(self, places: list[Place], storages: list[Storage], renaming: Renaming) -> Place:
        if self.original is not None:
            place = find(self.original, places)
        else:
            place = storages[self.storage]
            if self.path:
                place = place.view(*(ViewOp(op, renamed(x, renaming)) for op, x in self.path))
            place.requires_grad = self.requires_grad
        return place


def find(outside: Outside, places: Sequence[Place]) -> Place:
    return places[outside] if isinstance(outside, int) else outside


def describe_results(
    trace: Trace, places: Sequence[Place], arguments: dict[Place, int]
) -> tuple[dict[Place, Result], list[LazyValue]]:
    """How to make each place again, and the new values that this takes."""
    for place in places:
        place.storage.current()
    numbers: dict[Place, int] = {storage: n for n, storage in enumerate(trace.inputs)}
    numbers |= {x: numbers[trace.stand_ins[x]] for x in trace.aliases}
    sharers = Counter(place.storage for place in places)
    results, fresh = {}, list[LazyValue]()
    for place in places:
        base: Place = place.storage
        is_measured = any(
            isinstance(x, Measured) for step in place.path for x in symbols_in(step.attrs)
        )
        if is_measured or (base not in numbers and sharers[place.storage] == 1):
            base = place
        if base not in numbers:
            numbers[base] = len(trace.inputs) + len(fresh)
            fresh.append(base.read())
        original = arguments.get(place, place if place in trace.contents else None)
        path = [] if base is place else place.path
        flag = place.requires_grad
        results[place] = Result(numbers[base], path, flag, original)
    return results, fresh


def actual_type(type: Type, array: Array, renaming: Renaming) -> Type:
    """A size that came from data is now a number."""
    if type.shape == array.shape:
        return type
    pairs = zip(renamed(type.shape, renaming), array.shape, strict=True)
    return Type(type.dtype, tuple(n if sizes.peek(size) is None else size for size, n in pairs))


class ReplayHistory:
    """Lets gradients pass back through a replay, as if it had been one operation.

    `sources` are the trace's values that a replay has counterparts for.
    """

    def __init__(
        self, results: Sequence[LazyValue], is_source: Callable[[LazyValue], bool]
    ) -> None:
        self._results = list(results)
        values = behind(results, lambda value: is_pending(value) and not is_source(value))
        self.sources = list(filter(is_source, values))
        self._others = [value for value in values if not is_source(value)]

    @cached_property
    def _written(self) -> BoundRecipe:
        def whole(*operands: Node) -> list[Node]:
            nodes = dict(zip(self.sources, operands, strict=True))
            for value in self._others:
                if value.call is None:
                    nodes[value] = ops.constant(placed(value.data, None))
                else:
                    expand([value], nodes, {size: size for size in value.call.sizes})
                    if not value.history and dtypes.is_float(value.type.dtype):
                        nodes[value] = ops.detach(nodes[value])
            return [nodes[result] for result in self._results]

        return write_recipe(whole, [value.type for value in self.sources])

    def attach(
        self, results: Sequence[LazyValue], operands: Sequence[LazyValue], sizes: Renaming
    ) -> None:
        used = tuple(operands[n] for n in self._written.used)
        call = RecipeCall(self._written.recipe, used, renamed(self._written.sizes, sizes))
        for position, result in enumerate(results):
            result.link(call, position)
            result.history = History.UNTIL_BACKWARD


class LostHistory:
    """Marks the outputs that should have history but can't, so that `backward` fails there."""

    def __init__(self, inputs: Iterable[LazyValue], outputs: dict[int, LazyValue]) -> None:
        reach = {value: 1 << n for n, value in enumerate(inputs)}  # a bit for each input
        for value in behind(outputs.values(), lambda value: value.history):
            for operand in value.operands if value.history else ():
                reach[value] = reach.get(value, 0) | reach.get(operand, 0)
        self._outputs = [
            (n, value.history is History.UNTIL_BACKWARD, reach.get(value, 0))
            for n, value in outputs.items()
            if value.history
        ]

    def positions(self, inputs: Iterable[LazyValue]) -> list[int]:
        """The positions of the outputs to mark, in a replay with these inputs."""
        if not self._outputs:
            return []
        lasting = sum(1 << n for n, x in enumerate(inputs) if x.history is History.UNTIL_BACKWARD)
        return [n for n, is_flagged, reach in self._outputs if is_flagged or reach & lasting]


def map_leaves(thing: Any, function: Callable[[Any], Any]) -> Any:
    """The same lists, tuples and dicts, with the function applied to all else that is in them."""
    if isinstance(thing, dict):
        return {name: map_leaves(item, function) for name, item in thing.items()}
    if isinstance(thing, list | tuple | Outputs):
        return _refilled(thing, [map_leaves(item, function) for item in thing])
    return function(thing)


def _refilled(sequence: Any, items: list[Any]) -> Any:
    if isinstance(sequence, Outputs):
        return Outputs(items, sequence._positions)
    return getattr(type(sequence), "_make", type(sequence))(items)


class _Identity:
    """Stands in a key for something that can't be hashed."""

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.thing is self.thing


class Arguments:
    """Calls with equal signatures have places and known sizes that correspond, in order."""

    def __init__(self, given: Any) -> None:
        self.places: dict[Place, int] = {}
        self.known: dict[KnownSize, Dim] = {}
        self._parts: list[Any] = []
        self._copies: list[tuple[Array, Core, LazyValue]] = []
        self.given = self._visit(given)
        self.signature = tuple(self._parts)

    def update_arrays(self) -> None:
        """An array is passed as a copy, so what the call wrote there has to be copied back."""
        for array, tensor, original in self._copies:
            if tensor._read() is not original:
                array[...] = tensor.numpy()

    def _visit(self, thing: Any) -> Any:
        if isinstance(thing, Core):
            # So that `arange(6).reshape(2, 3)` has the signature of any other such tensor.
            if isinstance(thing._place, View) and (storage := thing._place.as_storage()):
                thing._settle(storage)
            self._parts.append((Place, self._number(thing._place)))
        elif isinstance(thing, Variable):
            self._parts.append((Variable, self._anonymous(as_size(thing))))
        elif isinstance(thing, dict):
            self._parts.append((dict, *thing))
            return {name: self._visit(item) for name, item in thing.items()}
        elif isinstance(thing, list | tuple | Outputs):
            names = thing.keys() if isinstance(thing, Outputs) else ()
            self._parts.append((type(thing), len(thing), *names))
            return _refilled(thing, [*map(self._visit, thing)])
        elif isinstance(thing, np.ndarray):
            tensor = Tensor(thing)
            self._copies.append((thing, tensor, tensor._read()))
            return self._visit(tensor)
        elif isinstance(thing, float):
            self._parts.append((type(thing), thing.hex()))
        else:
            self._parts.append((type(thing), thing) if _is_hashable(thing) else _Identity(thing))
        return thing

    def _number(self, last: Place) -> int:
        for place in (last.storage, *last.lineage):
            if place not in self.places:
                self.places[place] = len(self.places)
                if place.parent:
                    steps = [(op, *self._plain(attrs).values()) for op, attrs in place.steps]
                    self._parts += self.places[place.parent], place.is_detached, *steps
                else:
                    place.storage.current()  # which fails for a tensor that was left by a trace
                    self._parts += place.gpu, place.type.dtype, self._plain(place.type.shape)
                    self._parts += place.is_read_only, place.storage.is_shared and place.strides
                self._parts.append(place.requires_grad)
        return self.places[last]

    def _plain(self, thing: Any) -> Any:
        return map_dims(thing, self._anonymous)

    def _anonymous(self, size: Dim) -> Hashable:
        """Variables match by name and bounds."""
        size = sizes.with_fixed_lengths(size)
        symbols = [x for x in sorted(symbols_of(size), key=str) if isinstance(x, KnownSize)]
        for symbol in symbols:
            if symbol not in self.known:
                self.known[symbol] = sizes.numbered(len(self.known), *symbol.bounds)
                self._parts.append((symbol.label, symbol.bounds))
        return self.known[size] if size in self.known else substitute(size, self.known)  # type: ignore

    def stand_ins(self, trace: Trace) -> Any:
        """The arguments for a trace. They are views of each other as the real ones are."""
        trace.variables = {(symbol.label, symbol.bounds): symbol for symbol in self.known}
        tensors: dict[Place, Core] = {}
        for place in self.places:
            new: Place
            if place.parent:
                steps = [ViewOp(op, map_dims(x, sizes.with_fixed_lengths)) for op, x in place.steps]
                new = trace.stand_ins[place.parent].view(*steps, detach=place.is_detached)
            else:
                shape = map_dims(place.type.shape, sizes.with_fixed_lengths)
                new = trace.placeholder(Type(place.type.dtype, shape), place.gpu)
                new.is_read_only = place.is_read_only
                new.strides = map_dims(place.strides, sizes.with_fixed_lengths)
            new.requires_grad, trace.stand_ins[place] = place.requires_grad, new
            if place.requires_grad:
                tensors[place] = Tensor._at(new)
        trace.flagged = list(tensors.values())

        def stand_in(thing: Any) -> Any:
            if isinstance(thing, Core) and thing._place not in tensors:
                tensors[thing._place] = Tensor._at(trace.stand_ins[thing._place])
            return tensors[thing._place] if isinstance(thing, Core) else thing

        return map_leaves(self.given, stand_in)


def _is_hashable(thing: object) -> bool:
    try:
        hash(thing)
    except TypeError:
        return False
    return True
