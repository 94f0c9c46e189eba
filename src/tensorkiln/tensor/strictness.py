"""Finds the tensors that would make a write copy its target."""

import inspect
from collections.abc import Container, Iterable, Iterator

from tensorkiln.tensor import modes
from tensorkiln.tensor.errors import UsageError
from tensorkiln.tensor.places import Place, Storage
from tensorkiln.tensor.values import History, Value


def check_write(
    target: Place, assigned: Place | None, key: Iterable[object] = (), through: Place | None = None
) -> None:
    """The assigned value doesn't count, nor does an index that is gone after the statement."""
    if not modes.strict.get():
        return
    storage = target.storage
    passing = [x for x in key if isinstance(x, Place) and not _name(x)]
    excused = [place for place in (target, assigned, through, *passing) if place]
    for culprit in _dependents(storage.current(), {place.storage for place in excused}):
        raise UsageError(
            f"writing to {_describe(target)} needs a hidden copy, because {_describe(culprit)} was"
            " computed from it and is not realized.\n  Realize or delete that tensor first."
        )
    if storage.result and (result := storage.result()) and _is_unrealized(result):
        for alias in _live_places(storage):
            if alias not in excused:
                raise UsageError(
                    f"{_describe(target)} is an unrealized result, and {_describe(alias)} is a live"
                    " view or alias of it.\n  Realize it before you write to it."
                )


def _is_unrealized(value: Value) -> bool:
    """One that was only computed on the way to another still holds on to its operands."""
    return value.data is None or (value.history is History.UNTIL_REALIZED and not value.is_free)


def _live_places(storage: Storage) -> list[Place]:
    return [place for place in (storage, *(storage.views or ())) if place.is_live]


def _dependents(value: Value, excused: Container[Storage]) -> Iterator[Place]:
    seen, stack = {value}, [value]
    while stack:
        for reader in list(stack.pop().readers or ()):
            if reader not in seen and _is_unrealized(reader):
                seen.add(reader)
                stack.append(reader)
                if (owner := reader.owner) and reader.is_current and owner.storage not in excused:
                    yield from _live_places(owner.storage)


def _describe(place: Place) -> str:
    name = _name(place)
    return f"'{name}' ({place.type})" if name else f"a tensor of {place.type}"


def _name(place: Place) -> str | None:
    """What the user's code calls the tensor."""
    tensor = place.tensor() if place.tensor else None
    frame = inspect.currentframe()
    while frame and tensor is not None:
        if not frame.f_globals.get("__name__", "").startswith("tensorkiln."):
            for name, thing in (frame.f_globals | dict(frame.f_locals)).items():
                if thing is tensor and name.isidentifier():
                    return name
        frame = frame.f_back
    return None
