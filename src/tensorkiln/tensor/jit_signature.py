"""Takes a call's arguments apart: into what selects a trace, and what a replay is given."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph import Type, map_dims
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.symbolic import Dim, substitute, symbols_of
from tensorkiln.tensor import sizes
from tensorkiln.tensor.core import Core
from tensorkiln.tensor.lazy_values import LazyValue
from tensorkiln.tensor.places import Place, View
from tensorkiln.tensor.sizes import KnownSize
from tensorkiln.tensor.tracer import Trace
from tensorkiln.tensor.variables import Variable, as_size
from tensorkiln.tensor.views import ViewOp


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

    def __init__(self, given: Any, convert: Callable[[Any], Core]) -> None:
        self.places: dict[Place, int] = {}
        self.known: dict[KnownSize, Dim] = {}
        self._parts: list[Any] = []
        self._convert = convert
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
            tensor = self._convert(thing)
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
                tensors[place] = trace.wrap(new)
        trace.flagged = list(tensors.values())

        def stand_in(thing: Any) -> Any:
            if isinstance(thing, Core) and thing._place not in tensors:
                tensors[thing._place] = trace.wrap(trace.stand_ins[thing._place])
            return tensors[thing._place] if isinstance(thing, Core) else thing

        return map_leaves(self.given, stand_in)


def _is_hashable(thing: object) -> bool:
    try:
        hash(thing)
    except TypeError:
        return False
    return True
