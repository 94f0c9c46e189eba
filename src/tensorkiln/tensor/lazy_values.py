"""A value is one version of a tensor's contents. It never changes, so laziness can't be seen.

It is either *pending*, with a call that would compute it, or has its data. One that has data keeps
its call only as history, for gradients. History without a call was lost in a replay.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet, ref

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Type, next_serial
from tensorkiln.tensor import modes
from tensorkiln.tensor.placement import Gpu, gpu_of, joint
from tensorkiln.tensor.recipes import BoundRecipe, Pattern, Recipe, recall_recipe, write_recipe
from tensorkiln.tensor.sizes import KnownSize

if TYPE_CHECKING:
    from tensorkiln.tensor.places import Place


class History(IntEnum):
    """For how long gradients can pass back through a value."""

    NONE = 0
    UNTIL_REALIZED = 1
    UNTIL_BACKWARD = 2


class RecipeCall(NamedTuple):
    recipe: Recipe
    operands: tuple[LazyValue, ...]
    sizes: tuple[KnownSize, ...]


class LazyValue:
    """`place` is the tensor that has or had it. A write also knows the value that it `replaces`.

    A value that `is_free`, like a view or a range, costs less to work out again than to store.
    A value that `may_fail` depends on indices that haven't been checked.
    A value that has a `gpu` is computed there, and its data is then a `DeviceArray`.
    """

    __slots__ = (
        "__weakref__",
        "call",
        "data",
        "gpu",
        "history",
        "is_free",
        "may_fail",
        "place",
        "position",
        "readers",
        "replaces",
        "serial",
        "type",
        "version",
    )

    def __init__(self, type: Type, data: Array | None = None, gpu: Gpu = None) -> None:
        self.type, self.data, self.gpu = type, data, gpu or gpu_of(data)
        self.serial = self.version = next_serial()
        self.call: RecipeCall | None = None
        self.position = 0  # among the call's results
        self.readers: WeakSet[LazyValue] | None = None
        self.history = History.NONE
        self.is_free = self.may_fail = False
        self.place: ref[Place] | None = None
        self.replaces: ref[LazyValue] | None = None

    @staticmethod
    def of(data: Array) -> LazyValue:
        """A value that owns the array, without a copy."""
        return LazyValue(Type(data.dtype, data.shape), data)

    @property
    def operands(self) -> tuple[LazyValue, ...]:
        return self.call.operands if self.call else ()

    @property
    def owner(self) -> Place | None:
        return self.place() if self.place else None

    @property
    def is_current(self) -> bool:
        """Whether a live storage holds this value."""
        return (owner := self.owner) is not None and owner.storage.value is self

    @property
    def passed_history(self) -> History:
        """The history that a result inherits from this value."""
        owner = self.owner
        if owner is None or owner.requires_grad is False or not dtypes.is_float(self.type.dtype):
            return self.history
        own = History.UNTIL_BACKWARD if owner.requires_grad else History.UNTIL_REALIZED
        return max(own, self.history)

    def link(self, call: RecipeCall, position: int = 0) -> None:
        with modes.lock:
            self.unlink()
            self.call, self.position = call, position
            for operand in call.operands:
                if operand.readers is None:
                    operand.readers = WeakSet()
                operand.readers.add(self)

    def unlink(self) -> None:
        for operand in self.operands:
            assert operand.readers is not None
            operand.readers.discard(self)
        self.call = None

    def end_history(self) -> None:
        self.history = History.NONE
        if self.data is not None and self.call:
            with modes.lock:
                self.unlink()


def apply_many(function: Callable[..., Sequence[Node]], *operands: LazyValue) -> list[LazyValue]:
    """The values that a function of nodes gives. The function runs at once, on placeholders."""
    return follow_recipe(write_recipe(function, [x.type for x in operands]), operands)


def follow_recipe(written: BoundRecipe, operands: Sequence[LazyValue]) -> list[LazyValue]:
    call = RecipeCall(written.recipe, tuple([operands[n] for n in written.used]), written.sizes)
    histories = [x.passed_history for x in call.operands] if modes.recording.get() else []
    gpu = joint([x.gpu for x in operands])
    results = [LazyValue(type, gpu=gpu) for type in written.types]
    for position, result in enumerate(results):
        result.link(call, position)
        result.may_fail = any(x.may_fail for x in call.operands)
        if histories and dtypes.is_float(result.type.dtype):
            result.history = max(histories)
    if written.defines_sizes and (trace := modes.tracing.get()):
        trace.measures += results
    return results


def apply(
    function: Callable[..., Node],
    *operands: LazyValue,
    pattern: Pattern | None = None,
    keep_first: bool = False,
) -> LazyValue:
    """With `keep_first`, the first operand is realized before the result, even if it is unused."""
    types = [operand.type for operand in operands]

    def write() -> BoundRecipe:
        return write_recipe(lambda *nodes: [function(*nodes)], types, keep_first=keep_first)

    return follow_recipe(recall_recipe(pattern, types, write) if pattern else write(), operands)[0]


def copy_of(value: LazyValue) -> LazyValue:
    return apply(lambda x: x, value, pattern=Pattern(copy_of))


def moved(value: LazyValue, gpu: Gpu) -> LazyValue:
    if value.gpu == gpu:
        return value
    result = copy_of(value)
    result.gpu = gpu
    return result


def detached(value: LazyValue) -> LazyValue:
    result = copy_of(value)
    result.history, result.is_free = History.NONE, True
    return result


def behind(roots: Iterable[LazyValue], goes_on: Callable[[LazyValue], object]) -> list[LazyValue]:
    """The roots and what they come from, oldest first. The walk stops where `goes_on` is false."""
    seen = dict.fromkeys(roots)
    stack = list(seen)
    while stack:
        if goes_on(value := stack.pop()):
            for operand in value.operands:
                if operand not in seen:
                    seen[operand] = None
                    stack.append(operand)
    return sorted(seen, key=lambda value: value.serial)


def is_pending(value: LazyValue) -> bool:
    return value.data is None and value.call is not None
