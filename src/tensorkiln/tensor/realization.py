"""Computes pending values: in pieces that recur, and in place where nothing reads the old data."""

from collections import OrderedDict, deque
from collections.abc import Collection, Container, Hashable, Iterable, Sequence
from itertools import chain
from math import prod
from operator import attrgetter
from typing import Any

from tensorkiln.errors import InputError
from tensorkiln.tensor import modes
from tensorkiln.tensor.lazy_values import (
    UNTIL_BACKWARD,
    History,
    LazyValue,
    behind,
    copy_of,
    is_pending,
)
from tensorkiln.tensor.lowering import Compiled
from tensorkiln.tensor.sizes import KnownSize, actual_shape

# A longer computation is cut up, so that a loop of any length compiles only a few graphs.
MAX_VALUES_PER_RUN = 360
MAX_GRAPHS_KEPT = 1024

_compiled: OrderedDict[Hashable, Compiled] = OrderedDict()


def realize(targets: Sequence[LazyValue], *, keep_history: bool = False) -> None:
    """Give the values their data. `keep_history` is for when the user didn't ask for that."""
    with modes.lock:
        if len(targets) == 1 and not keep_history and _realize_alone(targets[0]):
            return
        if not keep_history:
            _end_leftover_history(targets)
        if any(map(is_pending, targets)):
            with modes.setting(modes.tracing, None):
                _run_pieces(*_plan(targets, keep_history), set(targets))
        for target in () if keep_history else targets:
            if target.history is History.UNTIL_REALIZED:
                target.end_history()


def _realize_alone(target: LazyValue) -> bool:
    """The short way, for the last of a chain of values that nothing else reads, writes or keeps.

    It gives False, having done nothing, for any other.
    """
    call = target.call
    if call is None or target.data is not None:
        return call is None and not target.history
    if target.history is UNTIL_BACKWARD or target.replaces or modes.tracing.get():
        return False
    inputs: Collection[LazyValue] = call.operands
    arrays: list[Any] = [x.data for x in inputs if x.call is None]
    if len(arrays) == len({*inputs}) == len(inputs) and not call.sizes:
        signature: Hashable = call.recipe, target.position, target.gpu
        pending = [target]
        known: list[KnownSize] = []
    elif pending := _chain_behind(target):
        key, _, inputs, known = _described(pending)
        signature, arrays = (*key, None, len(pending) - 1), [x.data for x in inputs]
    else:
        return False
    compiled = _compiled.get(signature)
    if compiled is None or len(_compiled) == MAX_GRAPHS_KEPT:
        compiled = _compiled_for(signature, inputs, known, pending, [target], {})
    [target.data] = compiled.direct(arrays) if compiled.direct else compiled(arrays, known)
    target.may_fail = False
    target.end_history()
    return True


def _chain_behind(target: LazyValue) -> list[LazyValue]:
    """The pending values, oldest first, or none unless all but the target are temporaries."""
    pending = {target: None}
    stack = [target]
    while stack:
        for value in stack.pop().operands:
            if value.call is None or value in pending:
                continue
            is_kept = value.history is UNTIL_BACKWARD or value.is_current or value.replaces
            if is_kept or value.data is not None or len(value.readers) > 1:
                return []
            pending[value] = None
            stack.append(value)
    return sorted(pending, key=attrgetter("serial")) if len(pending) < MAX_VALUES_PER_RUN else []


def _end_leftover_history(targets: Sequence[LazyValue]) -> None:
    """A value that was computed without being asked for keeps its history while a tensor has it.

    After that, in a loop such as `x = f(x); x.sum().item()`, its history could only pile up.
    """
    nearest = [value for value in behind(targets, is_pending) if value.data is not None]
    further = behind((x for value in nearest for x in value.operands), is_pending)
    for value in (*nearest, *further):
        is_left_over = value.data is not None and not value.is_free and not value.is_current
        if is_left_over and value.history is History.UNTIL_REALIZED:
            value.end_history()


def _plan(
    targets: Sequence[LazyValue], keep_history: bool
) -> tuple[deque[list[LazyValue]], set[int]]:
    """The pending values in pieces, and the serial numbers of those that keep their history.

    A piece writes each storage once at most, so any run of writes is made of the same few pieces.
    """
    pending = dict.fromkeys(filter(is_pending, behind(targets, is_pending)))
    remembered: set[int] = set()
    asked = set(targets)
    for value in reversed(pending):
        readers = (x not in pending or x.serial in remembered for x in value.readers)
        is_incidental = value not in asked and not value.replaces
        is_wanted = keep_history or (is_incidental and (value.is_current or any(readers)))
        if value.history is History.UNTIL_BACKWARD or (value.history and is_wanted):
            remembered.add(value.serial)

    rewritten = {value.replaces() for value in pending if value.replaces}
    pieces: deque[list[LazyValue]] = deque([[]])
    for value in pending:
        pieces[-1].append(value)
        if (value.replaces and value in rewritten) or len(pieces[-1]) >= MAX_VALUES_PER_RUN:
            pieces.append([])
    return pieces, remembered


def _run_pieces(
    pieces: deque[list[LazyValue]], remembered: Container[int], targets: Container[LazyValue]
) -> None:
    """Each piece is let go once it has run, so that what only it has read can be overwritten."""
    while pieces:
        try:
            _run(_worth_storing(pieces[0], targets, remembered), remembered)
        except InputError:
            _cancel_bad_writes(chain(*pieces), remembered)
            raise
        pieces.popleft()


def _worth_storing(
    piece: list[LazyValue], targets: Container[LazyValue], remembered: Container[int]
) -> list[LazyValue]:
    """The values that can be asked for later, and that an eager run would have stored."""
    inside = set(piece)
    replaced = {value.replaces() for value in piece if value.replaces}
    return [
        value
        for value in piece
        if value in targets
        or (not value.is_free and (value.is_current or _is_awaited(value, inside)))
        or (value.serial in remembered and _is_small_part(value, replaced))
    ]


def _is_small_part(view: LazyValue, wholes: Container[LazyValue | None]) -> bool:
    """In `row = t[0] * 2; t[1] = row`, the history of `row` needs a copy of `t[0]`, not of `t`."""
    whole = view
    while whole.is_free and whole.data is None and len(whole.operands) == 1:
        whole = whole.operands[0]
    if whole not in wholes:
        return False
    part, total = (prod(actual_shape(x.type.shape)) for x in (view, whole))
    return 2 * part < total


def _is_awaited(value: LazyValue, inside: Container[LazyValue]) -> bool:
    return any(
        reader.data is None
        and (reader not in inside or (reader.is_free and _is_awaited(reader, inside)))
        for reader in value.readers
    )


def _cancel_bad_writes(values: Iterable[LazyValue], remembered: Container[int]) -> None:
    """A write with a bad index leaves its target as it was. Running each alone tells which."""
    for write in values:
        if write.replaces and (old := write.replaces()):
            try:
                _run([write], remembered)
            except InputError:
                unchanged = copy_of(old)
                assert unchanged.call is not None
                write.unlink()
                write.link(unchanged.call)
                write.history, write.may_fail = old.history, old.may_fail


def _run(outputs: Sequence[LazyValue], remembered: Container[int]) -> None:
    if not outputs:
        return
    pending = list(filter(is_pending, behind(outputs, is_pending)))
    key, numbers, inputs, known = _described(pending)
    forgotten = {value for value in outputs if value.serial not in remembered}
    released = forgotten | {value for value in outputs if value.is_free}
    passing = numbers.keys() - outputs
    overwrites = {
        position: inputs[old]
        for position, value in enumerate(outputs)
        if value.replaces and (old := value.replaces()) in inputs
        if _is_shared(value) or _is_spent(old, released, passing)
    }
    signature = *key, None, *map(numbers.get, outputs), *overwrites.items()
    compiled = _compiled_for(signature, inputs, known, pending, outputs, overwrites)
    arrays = compiled([x.data for x in inputs if x.data is not None], known)
    for value, array in zip(outputs, arrays, strict=True):
        value.data, value.may_fail = array, False
        if value in forgotten:
            value.end_history()


def _described(
    pending: Sequence[LazyValue],
) -> tuple[list[Hashable], dict[LazyValue, int], dict[LazyValue, int], list[KnownSize]]:
    """A key for the computation, the numbers of its values and of its inputs, and its sizes."""
    numbers: dict[LazyValue, int] = {}
    inputs: dict[LazyValue, int] = {}
    known: dict[KnownSize, int] = {}
    key: list[Hashable] = []
    for value in pending:
        assert value.call is not None
        key += value.call.recipe, value.position, value.gpu
        for x in value.call.operands:
            key.append(numbers[x] if x in numbers else ~inputs.setdefault(x, len(inputs)))
        for size in value.call.sizes:
            key.append(known.setdefault(size, len(known)))
        numbers[value] = len(numbers)
    return key, numbers, inputs, list(known)


def _compiled_for(signature: Hashable, inputs: Iterable[LazyValue], *rest: Any) -> Compiled:
    if compiled := _compiled.get(signature):
        _compiled.move_to_end(signature)
        return compiled
    compiled = _compiled[signature] = Compiled(list(inputs), *rest)
    if len(_compiled) > MAX_GRAPHS_KEPT:
        _compiled.popitem(last=False)
    return compiled


def _is_shared(value: LazyValue) -> bool:
    """Whether DLPack shares its memory. If so, each reader has taken a copy already."""
    return (owner := value.owner) is not None and owner.storage.is_shared


def _is_spent(
    old: LazyValue, released: Container[LazyValue], passing: Container[LazyValue]
) -> bool:
    """Whether nothing needs `old` once a run has computed `passing` and stored `released`."""
    seen, stack = {old}, [old]
    while stack:
        for reader in stack.pop().readers:
            is_snapshot = reader.is_free and reader.data is not None
            if reader in released or reader in seen or is_snapshot:
                continue
            if reader not in passing and (reader.is_current or not reader.is_free):
                return False
            seen.add(reader)
            stack.append(reader)
    return True


def has_readers(value: LazyValue) -> bool:
    return bool(value.readers) and not _is_spent(value, (), ())
