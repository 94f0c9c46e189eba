"""A finished trace: one compiled graph, and how to connect it with the tensors of a call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime.gpu.arguments import layouts
from tensorkiln.symbolic import Atom, Dim
from tensorkiln.tensor import modes, sizes
from tensorkiln.tensor.arguments import Arguments, map_leaves
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.devices import placed
from tensorkiln.tensor.errors import UsageError
from tensorkiln.tensor.histories import LostHistory, ReplayHistory
from tensorkiln.tensor.lowering import Compiled
from tensorkiln.tensor.places import Place, Storage
from tensorkiln.tensor.randomness import KEYS
from tensorkiln.tensor.realizing import realize
from tensorkiln.tensor.recipes import renamed, renamed_conditions
from tensorkiln.tensor.results import Outside, Result, actual_type, describe_results, find
from tensorkiln.tensor.sizes import Known
from tensorkiln.tensor.tracing import Trace
from tensorkiln.tensor.values import History, Value, copy_of
from tensorkiln.tensor.variables import Variable, as_size, public


class Replay:
    def __init__(self, trace: Trace, arguments: Arguments, returned: Any) -> None:
        self._wrap, self._formals = trace.wrap, list(arguments.known)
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
        """Whether all is as it was in the trace, of what a signature doesn't show."""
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
            Value(actual_type(type, array, renaming), array)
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
                Value.of(keys[source]) if is_key else find(source, places).read()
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
                tensors[thing] = self._wrap(place) if tensor is None else tensor
            return tensors[thing] if isinstance(thing, Result) else thing

        for owner, grad in self._grads:
            find(owner, places).grad = imported(grad)
        return map_leaves(self._returned, imported)

    def _run(
        self, storages: Sequence[Storage], keys: list[Array], known: Sequence[Known]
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
            storages[n].replace(Value(storages[n].type, array))
        return outputs[len(self._written) :]

    @staticmethod
    def _grad_storage(place: Place) -> Storage:
        if place.grad is None:
            zeros = np.zeros(sizes.actual_shape(place.type.shape), place.type.dtype)
            return Storage(Value(place.type, placed(zeros, place.gpu)))
        grad = place.grad._place
        return Storage(copy_of(grad.read())) if grad.parent else grad.storage


def _is_flagged(place: Place) -> bool:
    """A replay's results are realized, so only history that a flag asked for goes on."""
    return bool(place.requires_grad) or place.storage.value.history is History.UNTIL_BACKWARD


def _history(
    trace: Trace, results: Sequence[Value], outside: Callable[[Place], Outside]
) -> tuple[ReplayHistory | None, list[tuple[Any, bool]]]:
    """Also where a replay finds each operand: in a place, or else among its random keys.

    Results that come from a written tensor get none, or else a cache could never be overwritten.
    """

    def is_source(value: Value) -> bool:
        owner = value.owner
        is_flagged_view = owner and owner.parent and owner.requires_grad and trace.is_outside(owner)
        return bool(is_flagged_view) or (value.call is None and value.data is None)

    if not results or trace.measures:
        return None, []
    history, unusable = (
        ReplayHistory(results, is_source),
        {*trace.written(), *trace.earlier_grads.values()},
    )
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
