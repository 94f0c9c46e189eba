"""A value is one version of a tensor's contents. It never changes, so laziness can't be seen.

It is either *pending*, with a call that would compute it, or has its data. One that has data keeps
its call only as history, for gradients. History without a call was lost in a replay.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from operator import attrgetter
from typing import TYPE_CHECKING
from weakref import ref

from tensorkiln.dtypes import Array
from tensorkiln.graph import Node, Type, next_serial
from tensorkiln.tensor import modes
from tensorkiln.tensor.cuts import Cause, Cut, cut_behind
from tensorkiln.tensor.placement import Gpu, gpu_of, joint
from tensorkiln.tensor.promotion import FLOATS
from tensorkiln.tensor.recipes import (
    BoundRecipe,
    Pattern,
    Recipe,
    recall_recipe,
    write_recipe,
    written_recipes,
)
from tensorkiln.tensor.sizes import KnownSize

if TYPE_CHECKING:
    from tensorkiln.tensor.places import Place


class History(IntEnum):
    """For how long gradients can pass back through a value."""

    NONE = 0
    UNTIL_REALIZED = 1
    UNTIL_BACKWARD = 2


NONE, UNTIL_REALIZED, UNTIL_BACKWARD = History  # an enum's members are slow to look up


@dataclass(slots=True)
class RecipeCall:
    recipe: Recipe
    operands: tuple[LazyValue, ...]
    sizes: tuple[KnownSize, ...]


class LazyValue:
    """`place` is the tensor that has or had it. A write also knows the value that it `replaces`.

    A value that `is_free`, like a view or a range, costs less to work out again than to store.
    A value that `may_fail` depends on indices that haven't been checked.
    A value has a `cut` if some of its history has ended.
    A value that has a `gpu` is computed there, and its data is then a `DeviceArray`.
    """

    __slots__ = (
        "__weakref__",
        "_readers",
        "call",
        "cut",
        "data",
        "gpu",
        "history",
        "is_free",
        "may_fail",
        "place",
        "position",
        "replaces",
        "serial",
        "type",
        "version",
    )

    def __init__(self, type: Type, data: Array | None = None, gpu: Gpu = None) -> None:
        self.type, self.data, self.gpu = type, data, gpu or (None if data is None else gpu_of(data))
        self.serial = self.version = next_serial()
        self.call: RecipeCall | None = None
        self.position = 0  # among the call's results
        self._readers: set[ref[LazyValue]] = set()
        self.cut: Cut | None = None
        self.history = NONE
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
    def readers(self) -> list[LazyValue]:
        """The live values whose calls have this one as an operand."""
        return [reader for weak in tuple(self._readers) if (reader := weak()) is not None]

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
        owner = self.place() if self.place else None
        flag = False if owner is None else owner.requires_grad
        if flag:
            return UNTIL_BACKWARD
        if self.history:
            return self.history
        is_source = flag is None and self.type.dtype in FLOATS
        return UNTIL_REALIZED if is_source or self.cut else NONE

    def link(self, call: RecipeCall, position: int = 0) -> None:
        """The value must have no call."""
        self.call, self.position = call, position
        for operand in call.operands:
            readers = operand._readers
            readers.add(ref(self, readers.discard))

    def unlink(self) -> None:
        if call := self.call:
            self.call, weak = None, ref(self)
            for operand in call.operands:
                operand._readers.discard(weak)

    def cut_for(self, cause: Cause) -> Cut | None:
        """The cut that it would have if its history ended now."""
        if self.history and self.call:
            return cut_behind(self.call.operands, cause, self.cut)
        return self.cut

    def end_history(self, cause: Cause = Cause.READ) -> None:
        self.cut, self.history = self.cut_for(cause), NONE
        if self.data is not None:
            self.unlink()

    def with_data(self, data: Array, type: Type | None = None) -> LazyValue:
        """The same version of the contents in other memory. Its history doesn't come along."""
        value = LazyValue(type or self.type, data)
        value.version = self.version
        value.cut = self.cut_for(Cause.READ)
        return value


def apply_many(function: Callable[..., Sequence[Node]], *operands: LazyValue) -> list[LazyValue]:
    """The values that a function of nodes gives. The function runs at once, on placeholders."""
    return follow_recipe(write_recipe(function, [x.type for x in operands]), operands)


def follow_recipe(written: BoundRecipe, operands: Sequence[LazyValue]) -> list[LazyValue]:
    recipe, numbers, sizes, types, defines_sizes = written
    call = RecipeCall(recipe, tuple(map(operands.__getitem__, numbers)), sizes)
    history, may_fail, gpu = NONE, False, None
    for operand in operands:
        if operand.gpu:
            gpu = joint((gpu, operand.gpu))
    for operand in call.operands:
        may_fail = may_fail or operand.may_fail
        if (passed := operand.passed_history) > history:
            history = passed
    if not modes.recording.get():
        history = NONE
    results: list[LazyValue] = []
    for type in types:
        result = LazyValue(type, None, gpu)
        result.link(call, len(results))
        result.may_fail = may_fail
        if type.dtype in FLOATS:
            result.history = history
        results.append(result)
    if defines_sizes and (trace := modes.tracing.get()):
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


def apply_again(key: Hashable, operands: Sequence[LazyValue]) -> LazyValue | None:
    """The result, if a pattern with this key and no offsets has met such operands before."""
    found = written_recipes.get((key, *map(_type_of, operands)))
    return found and follow_recipe(found[0], operands)[0]


_type_of = attrgetter("type")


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
