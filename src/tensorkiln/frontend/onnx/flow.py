"""`ops.branch` and `ops.loop`, for values of every kind."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from tensorkiln import ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.forms import Form, flatten, rebuild
from tensorkiln.frontend.onnx.packing import as_ranked, column, settled
from tensorkiln.frontend.onnx.report import BlockedError
from tensorkiln.frontend.onnx.values import Maybe, Tensor, Unranked, Value, describe_type
from tensorkiln.graph import Node, next_serial
from tensorkiln.ops.rules import check
from tensorkiln.signature import MOST_PACKED_AXES, RANK
from tensorkiln.symbolic import Dim, Symbol

Side = Callable[[], Sequence[Value]]
Body = Callable[[Symbol, list[Value]], Sequence[Value]]


def known_flag(flag: Node) -> bool | None:
    value = ops.known(flag)
    return None if value is None or value.dtype == object else bool(value.item())


def choose(condition: Node, then: Side, otherwise: Side) -> list[Value]:
    """The values of the side that the condition picks. An invalid side fails only its own runs."""
    start = next_serial()
    outcomes = [_outcome(then), _outcome(otherwise)]
    if any(isinstance(outcome, BlockedError) for outcome in outcomes):
        raise BlockedError
    valid = [outcome for outcome in outcomes if not isinstance(outcome, Exception)]
    check(len({len(values) for values in valid}) < 2, "its branches must give as many results")
    pairs = zip(*valid, strict=True)
    forms = [Form.of(pair[0], start).join(Form.of(pair[-1], start)) for pair in pairs]

    def tensors(outcome: Sequence[Value] | Exception) -> list[Node]:
        if isinstance(outcome, Exception):
            raise outcome
        return flatten(outcome, forms)

    first, second = (partial(tensors, outcome) for outcome in outcomes)
    return rebuild(ops.branch(condition, first, second, since=start), forms)


def _outcome(side: Side) -> Sequence[Value] | Exception:
    try:
        return side()
    except (ModelError, BlockedError) as error:
        return error


def unwrap(optional: Maybe) -> Value:
    """A run that needs the content fails if there is none."""

    def fail() -> NoReturn:
        raise ModelError("an optional that is read must not be empty")

    if (is_present := known_flag(optional.present)) is None:
        return choose(optional.present, lambda: [optional.content], fail)[0]
    content = optional.content if is_present else fail()
    return settled(content) if isinstance(content, Unranked) else content


def for_each_rank(x: Tensor, use: Callable[[Node], Sequence[Value]]) -> Sequence[Value]:
    """A branch for each rank that `x` may have, in which `use` gets it as a plain tensor."""
    if isinstance(x, Node):
        return use(x)
    outlines = x.alone.outlines
    if outlines is None:
        outlines = tuple((None,) * rank for rank in range(MOST_PACKED_AXES + 1))
    check(len(outlines) > 0, "there is no tensor to read")

    def from_number(number: int) -> Sequence[Value]:
        def this() -> Sequence[Value]:
            return use(as_ranked(x, outlines[number]))

        if number == len(outlines) - 1:
            return this()
        is_this = ops.equal(column(x.alone.table, RANK), len(outlines[number]))
        return choose(is_this, this, partial(from_number, number + 1))

    return from_number(0)


class _OutgrownError(Exception):
    """A trip gives something that the forms of its state can't hold."""


def repeat(
    body: Body, initial: Sequence[Value], *, limit: Dim | None, conditional: bool = False
) -> list[Value]:
    """As `ops.loop`. Whenever the state outgrows its forms, it starts again with wider ones."""
    start = next_serial()
    forms = [Form.of(value, start) for value in initial]

    def on_tensors(trip: Symbol, state: list[Node]) -> list[Node]:
        results = body(trip, rebuild(state, forms))
        check(len(results) >= len(forms), "its body must give all of the state back")
        carried, stacked = results[: len(forms)], results[len(forms) :]
        found = [Form.of(value, start) for value in carried]
        if not all(map(Form.holds, forms, found)):
            forms[:] = list(map(Form.join, forms, found))
            raise _OutgrownError
        return [*flatten(carried, forms), *map(_stackable, stacked)]

    while True:
        try:
            state = flatten(initial, forms)
            results = iter(ops.loop(on_tensors, state, limit=limit, conditional=conditional))
        except _OutgrownError:
            continue
        return [*rebuild(results, forms), *results]


def _stackable(value: Value) -> Node:
    if isinstance(value, Node):
        return value
    if isinstance(value, Unranked):
        raise UnsupportedError("stacking tensors whose rank isn't known until the model runs")
    raise ModelError(f"only tensors can be stacked, not {describe_type(value)}")
