"""`print` and `assert`. A kernel that has either takes one more array, the log, as its last."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.graph.procedures import Procedure
from tensorkiln.hostcalls import kernel_reports as layout
from tensorkiln.hostcalls.kernel_reports import Message
from tensorkiln.lang import scalars
from tensorkiln.lang.containers import ArrayView
from tensorkiln.lang.scalars import Scalar, as_node
from tensorkiln.lang.source import Refusal
from tensorkiln.lang.ssa_builder import Names, SsaBuilder, current_builder
from tensorkiln.symbolic import Shape


class Log(NamedTuple):
    """What a launch needs to make a procedure's log, and to read it."""

    length: int
    messages: tuple[Message, ...]


LOGS: WeakKeyDictionary[Procedure, Log] = WeakKeyDictionary()


class Formatted(NamedTuple):
    value: Any
    spec: str = ""


class Text(NamedTuple):
    """An f-string that has numbers which are only known at run time."""

    parts: tuple[Formatted, ...]
    description: str = "an f-string"


def print_(*values: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
    builder = current_builder()
    spaced = [x for value in values for x in (sep, value)][1:]
    words, log = _record(builder, [*spaced, end]), _log_of(builder)
    builder.prints = True
    taken = Scalar(log.at(layout.PRINTED).access("add", ops.dims(len(words))))
    start = scalars.add(taken, layout.FIRST_PRINT)
    _write_if(scalars.less(taken, layout.MAX_PRINTED_WORDS - len(words)), log, start, words)


def note_failure(place: str, message: Any) -> None:
    """Only the first thread to fail leaves a record."""
    builder = current_builder()
    reason = [] if message is None else [": ", message]
    words, log = (
        _record(builder, ["An assertion is false", *reason, f".\n{place}"]),
        _log_of(builder),
    )
    earlier = Scalar(log.at(layout.FAILURES).access("add", ops.dims(1)))
    _write_if(scalars.equal(earlier, 0), log, layout.FIRST_FAILURE, words)


def _log_of(builder: SsaBuilder) -> ArrayView:
    return ArrayView.of(builder.log, dtypes.int64)


def _write_if(condition: Scalar, log: ArrayView, start: Any, words: Sequence[Any]) -> None:
    def write() -> Names:
        for offset, word in enumerate(words):
            log.at(scalars.add(start, offset)).write(word)
        return {}

    current_builder().branch(condition, write, dict)


def _record(builder: SsaBuilder, values: Sequence[Any]) -> list[Any]:
    message: list[Any] = []
    numbers = []
    for value, spec in (part for each in values for part in _parts(Formatted(each))):
        if isinstance(value, Scalar):
            dtype = value.node.dtype
            _formatted(dtype.type(0).item(), spec)
            message.append((dtype.name, spec))
            wide = as_node(value, dtypes.float64 if dtype.kind == "f" else dtypes.int64)
            numbers.append(Scalar(ops.bitcast(wide, dtypes.int64)))
        else:
            message.append(_formatted(value, spec))
    if len(numbers) > layout.MAX_NUMBERS:
        raise Refusal(f"a message can have at most {layout.MAX_NUMBERS} run-time numbers")
    number = builder.messages.setdefault(tuple(message), len(builder.messages) + 1)
    group = _flat(builder.group_ids, builder.group_counts)
    return [number, group, _flat(builder.local_ids, builder.group or (1, 1, 1)), *numbers]


def _flat(ids: Sequence[Node], sizes: Sequence[Any]) -> Scalar:
    return Scalar(ids[0] + (ids[1] + ids[2] * sizes[1]) * sizes[0])


def _formatted(value: object, spec: str) -> str:
    try:
        return format(value, spec)
    except ValueError as error:
        raise Refusal(str(error)) from None


def _parts(item: Formatted) -> list[Formatted]:
    value = item.value
    if isinstance(value, ArrayView):
        raise Refusal(f"{value.description} can't be printed whole. Print its elements")
    if isinstance(value, Text):
        return [part for each in value.parts for part in _parts(each)]
    if type(value) is tuple:
        items = [x for each in value for x in (", ", each)][1:]
        whole = ["(", *items, ",)" if len(value) == 1 else ")"]
        return [part for each in whole for part in _parts(Formatted(each))]
    return [item]


def launch_node(procedure: Procedure, grid: Shape, operands: Sequence[Node]) -> list[Node]:
    """`ops.launch`, whose results wait until any log has been reported."""
    if (log := LOGS.get(procedure)) is None:
        return ops.launch(procedure, grid, operands)
    blank = ops.full((log.length,), 0, dtypes.int64)
    *results, filled = ops.launch(procedure, grid, [*operands, blank])
    is_reported = ops.host_call(
        "report_kernel_log", filled, dtype=dtypes.bool_, shape=(), messages=log.messages
    )
    return [ops.where(is_reported, result, 0) for result in results]
