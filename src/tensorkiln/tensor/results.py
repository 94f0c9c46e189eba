"""How the tensors that leave a trace are made again after each replay."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.dtypes import Array
from tensorkiln.graph import Measured, Type, symbols_in
from tensorkiln.tensor import sizes
from tensorkiln.tensor.places import Place, Storage
from tensorkiln.tensor.recipes import Renaming, renamed
from tensorkiln.tensor.tracing import Trace
from tensorkiln.tensor.values import Value
from tensorkiln.tensor.views import Step

Outside = Place | int  # a captured place, or the number of an argument's


@dataclass(frozen=True, eq=False)
class Result:
    """A tensor that leaves the call: a view of one of the inputs, followed by the new outputs."""

    storage: int
    path: Sequence[Step]
    requires_grad: bool | None
    original: Outside | None = None  # if it is one that came in

    def rebuilt(self, places: list[Place], storages: list[Storage], renaming: Renaming) -> Place:
        if self.original is not None:
            place = find(self.original, places)
        else:
            place = storages[self.storage]
            if self.path:
                place = place.view(*(Step(op, renamed(x, renaming)) for op, x in self.path))
            place.requires_grad = self.requires_grad
        return place


def find(outside: Outside, places: Sequence[Place]) -> Place:
    return places[outside] if isinstance(outside, int) else outside


def describe_results(
    trace: Trace, places: Sequence[Place], arguments: dict[Place, int]
) -> tuple[dict[Place, Result], list[Value]]:
    """How to make each place again, and the new values that this takes."""
    for place in places:
        place.storage.current()
    numbers: dict[Place, int] = {storage: n for n, storage in enumerate(trace.inputs)}
    numbers |= {x: numbers[trace.stand_ins[x]] for x in trace.aliases}
    sharers = Counter(place.storage for place in places)
    results, fresh = {}, list[Value]()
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
