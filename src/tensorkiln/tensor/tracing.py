"""What a function does to tensors, recorded while it runs on placeholders."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakSet

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Type, symbols_in
from tensorkiln.symbolic import Condition
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.devices import Gpu
from tensorkiln.tensor.errors import UsageError
from tensorkiln.tensor.places import Place, Storage
from tensorkiln.tensor.realizing import realize
from tensorkiln.tensor.sizes import Known
from tensorkiln.tensor.values import Value, behind, is_pending


class Trace:
    """Tensors from outside are left as they are. What becomes of them is noted here instead."""

    def __init__(self, wrap: Callable[[Place], Core]) -> None:
        self.wrap = wrap
        self.inputs: dict[Storage, Value] = {}  # the placeholder that each one began with
        self.contents: dict[Storage, Value] = {}  # of the captured ones
        self.locals: WeakSet[Storage] = WeakSet()
        self.stand_ins: dict[Place, Place] = {}  # for the arguments
        self.flagged: list[Core] = []  # keeps the flagged bases of arguments live
        self.aliases: set[Storage] = set()  # the arguments that it also captured
        self.variables: dict[tuple[str, tuple[float, float]], Known] = {}
        self.requirements: list[Condition] = []
        self.measures: list[Value] = []  # these set sizes, so they count even if nothing reads them
        self.keys: list[Value] = []
        self.seeded: Callable[[], Array] | None = None
        self.grads: dict[Place, Core | None] = {}
        self.earlier_grads: dict[Place, Storage] = {}
        self.had_grad: dict[Place, bool] = {}  # wherever the function looked
        self.spare_grads: set[Place] = set()  # only `backward` has touched these

    def placeholder(self, type: Type, gpu: Gpu = None) -> Storage:
        storage = Storage(Value(type, gpu=gpu), is_result=False)
        self.inputs[storage] = storage.value
        return storage

    def capture(self, storage: Storage) -> Value:
        storage.is_captured = True
        if storage in self.stand_ins:
            return self._stand_in(storage).storage.value
        if storage not in self.inputs:
            realize([storage.value], keep_history=True)
            self.inputs[storage] = Value(storage.type, gpu=storage.gpu)
            storage.replace(self.inputs[storage])
        return self.contents[storage]

    def _stand_in(self, place: Place) -> Place:
        """An argument is one tensor, however the function gets at it."""
        place.storage.is_captured = True
        if place in self.stand_ins:
            self.aliases.add(place.storage)
        return self.stand_ins.get(place, place)

    def replace(self, storage: Storage, value: Value) -> None:
        if stand_in := self.stand_ins.get(storage):
            stand_in.storage.replace(value)
        else:
            self.contents[storage] = value

    def draw_key(self) -> Value:
        if self.seeded:
            return Value.of(self.seeded())
        self.keys.append(Value(Type(dtypes.uint64, ())))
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

    def drop_spare_grads(self) -> None:
        """A step that updates its parameters needn't pay for the gradient of its batch."""
        updated = self.written().keys()
        flagged = (place for place in self.grads if place.requires_grad)
        if any(place.storage in updated for place in flagged):
            for place in self.spare_grads:
                del self.grads[place], self.inputs[self.earlier_grads.pop(place)]

    def _earlier_grad(self, place: Place) -> Core:
        self.earlier_grads[place] = self.placeholder(place.type, place.gpu)
        return self.wrap(self.earlier_grads[place]).requires_grad_(False)

    def written(self) -> dict[Storage, Value]:
        """The last value of each storage from outside that the function wrote."""
        last = {storage: self.contents.get(storage, storage.value) for storage in self.inputs}
        return {storage: x for storage, x in last.items() if x is not self.inputs[storage]}

    def values_behind(self, outputs: Iterable[Value]) -> tuple[list[Value], list[Value]]:
        """Those to compute, and those that were made with their data."""
        values = behind([*self.measures, *outputs], is_pending)
        return list(filter(is_pending, values)), [x for x in values if x.data is not None]

    def known_sizes(self, inputs: Sequence[Value], pending: Sequence[Value]) -> list[Known]:
        symbols = symbols_in(tuple(value.type.shape for value in inputs))
        symbols += [size for value in pending if value.call for size in value.call.sizes]
        symbols += [size for need in self.requirements for size in need.symbols]
        return [symbol for symbol in dict.fromkeys(symbols) if isinstance(symbol, Known)]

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
