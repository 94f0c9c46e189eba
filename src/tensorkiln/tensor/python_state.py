"""The Python variables that a jitted function reaches: what a replay depends on, and must change.

They are found before the trace, from the function and its arguments: closures, globals and
attributes, the functions and objects in those, and so on. Bytecode says which names are read.
"""

import builtins
import dis
import operator
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, lru_cache, partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.tensor.core import Core
from tensorkiln.tensor.nests import SEQUENCES, Container, items_of, restock
from tensorkiln.tensor.places import Storage
from tensorkiln.tensor.variables import Variable

# Every call checks what was found, so these bound its cost.
MAX_VARIABLES = 20_000
MAX_ITEMS = 4096  # of one container
MAX_ARRAY_BYTES = 1 << 16

UNSET: Any = object()
PINNED = "a default or bound argument"  # the name of a slot that nothing can be put in

_NUMBERS = (int, float, str, bytes, type(None), np.generic, np.dtype)
_TALLIES = (*_NUMBERS, list, dict, set, deque, Core)
_ADDING = ("append", "extend", "add", "update")
_NEVER_TRACED = {f"__{x}__" for x in ("init", "post_init", "new", "repr", "str", "eq", "hash")}


class Names(NamedTuple):
    """What some code mentions. A tally, as in `calls += 1` or `log.append(x)`, is not a read."""

    variables: set[str]  # the globals and cells that it uses at all
    read_variables: set[str]
    read: set[str]  # these four are attributes
    tallied: set[str]
    called: set[str]
    stored: set[str]

    @classmethod
    def none(cls) -> "Names":
        return cls(*(set() for _ in cls._fields))


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> Names:
    names = Names.none()
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    stores = {(x.argval, x.positions) for x in steps if x.opname.startswith("STORE_")}
    for at, step in enumerate(steps):
        action, _, kind = step.opname.partition("_")
        ahead = steps[at + 1 : at + 3]
        is_read = action == "LOAD" and not (
            (step.argval, step.positions) in stores
            or any(
                x.opname in ("LOAD_METHOD", "LOAD_ATTR") and x.argval in _ADDING for x in ahead[:1]
            )
            or any((x.opname, x.arg) == ("COPY", 2) for x in ahead[1:])
        )
        if kind in ("GLOBAL", "DEREF", "NAME"):
            names.variables.add(step.argval)
            names.read_variables.update([step.argval] * is_read)
        elif kind in ("ATTR", "METHOD", "SUPER_ATTR"):
            is_call = kind != "ATTR" or "NULL" in step.argrepr
            if action != "LOAD":
                names.stored.add(step.argval)
            elif is_read:
                (names.called if is_call else names.read).add(step.argval)
            else:
                names.tallied.add(step.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for mine, inner in zip(names, _names_in(constant), strict=True):
                mine.update(inner)
        elif isinstance(constant, str) and {"getattr", "hasattr"} & names.variables:
            names.read.add(constant)
    return names


@cache
def _is_opaque(module: str) -> bool:
    """Whether a module's objects can't hold a user's tensors."""
    package = module.partition(".")[0]
    is_ours = package == "tensorkiln" and not module.startswith("tensorkiln.nn")
    return is_ours or package in ("numpy", "torch") or package in sys.stdlib_module_names


def _is_installed(namespace: dict[str, Any]) -> bool:
    return "-packages" in str(namespace.get("__file__"))


class Slot:
    """An attribute, a global or a closure's cell, and what was in it before the trace."""

    def __init__(self, holder: Any, name: str, parent: "Slot | None") -> None:
        self.holder, self.name, self.parent = holder, name, parent
        self._attribute = "cell_contents" if isinstance(holder, CellType) else name
        self.get: Callable[[], Any] = (
            partial(holder.get, name, UNSET)
            if type(holder) is dict
            else partial(getattr, holder, self._attribute, UNSET)
        )
        self.value, self.is_read = self.get(), False
        self.contents: list[tuple[Container, list[Any]]] = []
        self.leaves: list[Any] = []
        self._unpack(self.value, set())

    def _unpack(self, thing: Any, seen: set[int]) -> None:
        if not isinstance(thing, (dict, deque, *SEQUENCES)):
            self.leaves.append(thing)
        elif id(thing) not in seen and len(thing) <= MAX_ITEMS:
            seen.add(id(thing))
            items = items_of(thing)  # type: ignore[arg-type]
            if isinstance(thing, dict | list | deque):
                self.contents.append((thing, items))
            for item in items:
                self._unpack(item, seen)

    @property
    def key(self) -> tuple[int, str]:
        return id(self.holder), self.name

    def bare(self) -> "Slot":
        """The same slot, which doesn't keep alive what it had."""
        slot = Slot(self.holder, self.name, None)
        slot.value, slot.contents, slot.leaves = UNSET, [], []
        return slot

    def set(self, value: Any) -> None:
        if type(self.holder) is not dict:
            if value is UNSET:
                delattr(self.holder, self._attribute)
            elif isinstance(self.holder, type):
                setattr(self.holder, self._attribute, value)
            else:
                object.__setattr__(self.holder, self._attribute, value)  # it may be frozen
        elif value is UNSET:
            del self.holder[self.name]
        else:
            self.holder[self.name] = value

    def is_unchanged(self) -> bool:
        return _is_same(self.get(), self.value) and all(_holds(*x) for x in self.contents)

    def can_be_passed(self) -> bool:
        """Whether it now has tensors or variables, which a replay could take as arguments."""
        now = Slot(self.holder, self.name, None)
        return (
            self.name != PINNED
            and any(isinstance(x, Core | Variable) for x in now.leaves)
            and not any(isinstance(x, np.ndarray) for x in now.leaves)
            and not any(isinstance(x, deque) for x, _ in now.contents)
        )


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return isinstance(a, _NUMBERS) and repr(a) == repr(b)


def _holds(container: Container, items: Sequence[Any]) -> bool:
    now = items_of(container)
    return len(now) == len(items) and (
        all(map(operator.is_, now, items)) or all(map(_is_same, now, items))
    )


def _has_tensors(thing: Any) -> bool:
    leaves = Slot({"": thing}, "", None).leaves
    return any(isinstance(leaf, Core | Variable) for leaf in leaves)


class Change(NamedTuple):
    """What a function put in a slot, or all that it left in a container."""

    target: Slot | Container
    value: Any

    def make(self) -> None:
        if isinstance(self.target, Slot):
            self.target.set(self.value)
        else:
            restock(self.target, self.value)


class Guard:
    """Tells whether some slots still have what a trace saw in them."""

    def __init__(self, slots: Sequence[Slot], arrays: Iterable[tuple[Any, bytes]]) -> None:
        self.slots, self._arrays = slots, list(arrays)
        self._getters, self._values = [x.get for x in slots], [x.value for x in slots]
        self._contents = [each for slot in slots for each in slot.contents]

    def holds(self) -> bool:
        for array, data in self._arrays:
            if array.tobytes() != data:
                return False
        if not all(map(operator.is_, map(operator.call, self._getters), self._values)):
            return all(slot.is_unchanged() for slot in self.slots)
        return not self._contents or all(_holds(*each) for each in self._contents)


class PythonState:
    """Every slot that some objects lead to."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._slots: dict[tuple[int, str], Slot] = {}
        self._seen: dict[int, Any] = {}
        self._names = Names.none()
        self._objects: list[tuple[Any, Slot | None]] = []
        self._methods: list[tuple[str, Any]] = []  # of their classes
        self._waiting: list[Slot] = []
        self._reads_code = True
        for root in roots:
            self._visit(root, None)
        while self._follow_mentioned():
            pass
        for holder, parent in self._objects:
            for name in self._names.stored:
                if not hasattr(type(holder), name):
                    self._slot(holder, name, parent)
        # The rest may be reached in ways that name nothing, as through `vars`. Only tensors count.
        self._reads_code = False
        for slot in self._waiting:
            for leaf in slot.leaves:
                self._visit(leaf, slot)
        self._arrays = [
            (x, x.tobytes())
            for slot in self._slots.values()
            for x in (slot.leaves if slot.is_read else ())
            if isinstance(x, np.ndarray) and x.nbytes <= MAX_ARRAY_BYTES
        ]

    def _follow_mentioned(self) -> bool:
        names, count = self._names, len(self._seen) + sum(map(len, self._names))
        waiting, self._waiting = self._waiting, []
        for slot in waiting:
            is_attribute = not isinstance(slot.holder, dict | CellType)
            is_called = slot.name in names.called and callable(slot.value)
            # What looks like a tally may be a call of the user's own `add` or `update`.
            is_used = slot.name in names.tallied or not is_attribute
            slot.is_read |= is_used and not isinstance(slot.value, _TALLIES)
            slot.is_read |= is_attribute and (slot.name in names.read or is_called)
            for leaf in slot.leaves if slot.is_read else ():
                self._visit(leaf, slot)
            self._waiting += [] if slot.is_read else [slot]
        for name, method in list(self._methods):
            is_special = name.startswith("__") and name not in _NEVER_TRACED
            if is_special or name in names.called or name in names.read:
                self._visit(method, None)
        return len(self._seen) + sum(map(len, names)) > count

    def _slot(self, holder: Any, name: str, parent: Slot | None, is_read: bool = False) -> None:
        if (slot := self._slots.get((id(holder), name))) is None:
            if len(self._slots) >= MAX_VARIABLES:
                return
            slot = self._slots[id(holder), name] = Slot(holder, name, parent)
            self._waiting.append(slot)
        slot.is_read |= is_read

    def _visit(self, thing: Any, parent: Slot | None) -> None:
        if isinstance(thing, (*_NUMBERS, Core)) or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        inner: Iterable[Any] = ()
        if isinstance(thing, FunctionType):
            self._visit_function(thing, parent)
        elif isinstance(thing, MethodType):
            inner = thing.__func__, thing.__self__
        elif isinstance(thing, partial):
            inner = [thing.func]
            self._pin((thing.args, thing.keywords), parent)
        elif isinstance(thing, property):
            inner = thing.fget, thing.fset
        elif isinstance(thing, staticmethod | classmethod):
            inner = [thing.__func__]
        elif isinstance(thing, ModuleType):
            if not _is_opaque(thing.__name__) and not _is_installed(vars(thing)):
                self._visit_object(thing, (), parent)
        elif isinstance(thing, type):
            if not _is_opaque(str(thing.__module__)):
                self._visit_object(thing, thing.__mro__, parent)
        elif isinstance(thing, SimpleNamespace | Namespace) or not _is_opaque(
            str(type(thing).__module__)
        ):
            self._visit_object(thing, type(thing).__mro__, parent)
        else:  # it may be a decorator's, as a jitted function is
            inner = [getattr(thing, "__dict__", {}).get("__wrapped__")]
        for each in inner:
            self._visit(each, parent)

    def _visit_function(self, function: FunctionType, parent: Slot | None) -> None:
        self._visit(vars(function).get("__wrapped__"), parent)
        if not self._reads_code or _is_opaque(str(function.__globals__.get("__name__"))):
            return
        code, names = function.__code__, _names_in(function.__code__)
        for mine, its in zip(self._names, names, strict=True):
            mine.update(its)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if _is_filled(cell):
                self._slot(cell, name, parent, name in names.read_variables)
        for name in names.variables.difference(code.co_freevars, code.co_cellvars):
            value = function.__globals__.get(name, vars(builtins).get(name))
            if isinstance(value, ModuleType | type):
                self._visit(value, parent)
            elif name in function.__globals__ or name not in vars(builtins):
                self._slot(function.__globals__, name, parent, name in names.read_variables)
        self._pin((function.__defaults__, function.__kwdefaults__), parent)

    def _pin(self, values: tuple[Any, Any], parent: Slot | None) -> None:
        """For arguments that are bound for good, and may still be lists and dicts that change."""
        if any(values):
            self._slot({PINNED: values}, PINNED, parent, is_read=self._reads_code)

    def _visit_object(self, thing: Any, classes: Iterable[type], parent: Slot | None) -> None:
        names = [] if isinstance(thing, type) else list(getattr(thing, "__dict__", ()))
        for kind in classes:
            for name, member in () if _is_opaque(str(kind.__module__)) else vars(kind).items():
                if not hasattr(type(member), "__get__") or isinstance(member, MemberDescriptorType):
                    names.append(name)
                elif self._reads_code:
                    self._methods.append((name, member))
        for name in names:
            if not name.startswith("__"):
                self._slot(thing, name, parent)
        if self._reads_code and not hasattr(type(thing), "__getattr__"):
            self._objects.append((thing, parent))

    def take_changes(self) -> list[Change]:
        """What the function changed that a replay must too. Tensors of the trace are taken out."""
        changes, done = [], set()
        for slot in self._slots.values():
            found: list[tuple[Slot | Container, Any, Any]] = []
            if not _is_same(now := slot.get(), slot.value):
                found.append((slot, slot.value, now))
            for container, items in slot.contents:
                if id(container) not in done and not _holds(container, items):
                    found.append((container, items, items_of(container)))
            for target, old, new in found:
                if slot.is_read or _has_tensors(new):
                    done.add(id(target))
                    changes.append(Change(target, new))
                    Change(target, old).make()
                    slot.is_read |= target is not slot  # the new items include the old ones
        return changes

    def guard(self, used: Collection[Storage], passed: Iterable[Slot]) -> Guard:
        """For the slots that are read, and those that lead to tensors that the trace used."""
        kept: dict[Slot, None] = {}
        for slot in self._slots.values():
            is_used = any(isinstance(x, Core) and x._place.storage in used for x in slot.leaves)
            link = slot if slot.is_read or is_used else None
            while link and link not in kept:
                kept[link] = None
                link = link.parent
        skipped = {slot.key for slot in passed}
        return Guard([slot for slot in kept if slot.key not in skipped], self._arrays)

    @property
    def has_tensors(self) -> bool:
        return any(isinstance(x, Core) for slot in self._slots.values() for x in slot.leaves)


def _is_filled(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
