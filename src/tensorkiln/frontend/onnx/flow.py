"""`ops.branch` and `ops.loop`, for values of every kind.

Branches and loops carry only tensors of fixed ranks. A `Form` says how those make up a value.
Where values meet, they are given the least form that can hold all of them: a list of two tensors
and a list of three are both packed, for example.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

from tensorkiln import ops
from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx import packed_sequences
from tensorkiln.frontend.onnx.packed_sequences import joined, pack, settled
from tensorkiln.frontend.onnx.unsupported import BlockedError
from tensorkiln.frontend.onnx.values import (
    Listed,
    Map,
    Maybe,
    Outlines,
    Packed,
    Rows,
    Tensor,
    Tensors,
    Unranked,
    Value,
    describe_type,
    merged,
    nodes_in,
    outlines_of,
)
from tensorkiln.graph import Measured, Node, next_serial
from tensorkiln.ops.type_rules import check
from tensorkiln.signature import MAX_PACKED_AXES, RANK
from tensorkiln.symbolic import Dim, Symbol, symbols_of


@dataclass(frozen=True)
class Form:
    dtype: DType
    is_sequence: bool
    ranks: tuple[int, ...] | None  # of its tensors, or None if it must be packed
    outlines: Outlines
    is_optional: bool = False

    @staticmethod
    def of(value: Value, since: int) -> "Form":
        """Sizes that were measured since that serial number mean nothing outside their body."""
        if isinstance(value, Map | Rows):
            raise UnsupportedError("maps that come out of a branch or a loop")
        if isinstance(value, Maybe):
            return replace(Form.of(value.content, since), is_optional=True)
        ranks = tuple(x.rank for x in nodes_in([value]))
        outlines = outlines_of(value)
        return Form(
            value.dtype,
            isinstance(value, Tensors),
            ranks if isinstance(value, Node | Listed) else None,
            outlines and tuple(tuple(_lasting(n, since) for n in sizes) for sizes in outlines),
        )

    def join(self, other: "Form") -> "Form":
        check(
            (self.dtype, self.is_sequence) == (other.dtype, other.is_sequence),
            f"a value can't be both {self} and {other}",
        )
        return replace(
            self,
            ranks=self.ranks if self.ranks == other.ranks else None,
            outlines=merged(self.outlines, other.outlines),
            is_optional=self.is_optional or other.is_optional,
        )

    def holds(self, other: "Form") -> bool:
        """Tensors that aren't packed carry their own sizes, so their outlines don't matter."""
        both = self.join(other)
        return self == (both if both.ranks is None else replace(both, outlines=self.outlines))

    def __str__(self) -> str:
        return f"a sequence of {self.dtype}" if self.is_sequence else str(self.dtype)


def _lasting(size: Dim | None, since: int) -> Dim | None:
    symbols = () if size is None else symbols_of(size)
    return None if any(isinstance(s, Measured) and s.serial >= since for s in symbols) else size


def flatten(values: Sequence[Value], forms: Sequence[Form]) -> list[Node]:
    nodes = []
    for value, form in zip(values, forms, strict=True):
        content = value.content if isinstance(value, Maybe) else value
        assert isinstance(content, Tensor | Tensors)
        if form.is_optional:
            nodes.append(value.present if isinstance(value, Maybe) else ops.constant(True))
        nodes += nodes_in([pack(content) if form.ranks is None else content])
    return nodes


def rebuild(nodes: Iterable[Node], forms: Sequence[Form]) -> list[Value]:
    """If `nodes` is an iterator, what the forms don't need is left in it."""
    remaining = iter(nodes)
    values: list[Value] = []
    for form in forms:
        if form.is_optional:
            values.append(Maybe(next(remaining), _content(remaining, form)))
        else:
            content = _content(remaining, form)
            values.append(settled(content) if isinstance(content, Unranked) else content)
    return values


def _content(nodes: Iterator[Node], form: Form) -> Tensor | Tensors:
    if form.ranks is None:
        packed = Packed(next(nodes), next(nodes), form.outlines)
        return packed if form.is_sequence else Unranked(packed)
    items = tuple(next(nodes) for _ in form.ranks)
    return Listed(form.dtype, items) if form.is_sequence else items[0]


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

    def read() -> list[Value]:
        content = optional.content
        return [settled(content) if isinstance(content, Unranked) else content]

    def fail() -> NoReturn:
        raise ModelError("an optional that is read must not be empty")

    if (is_present := known_flag(optional.present)) is None:
        return choose(optional.present, read, fail)[0]
    return read()[0] if is_present else fail()


def for_each_rank(x: Tensor, use: Callable[[Node], Sequence[Value]]) -> Sequence[Value]:
    """A branch for each rank that `x` may have, in which `use` gets it as a plain tensor."""
    if isinstance(x, Node):
        return use(x)
    outlines = x.alone.outlines
    if outlines is None:
        outlines = tuple((None,) * rank for rank in range(MAX_PACKED_AXES + 1))
    check(len(outlines) > 0, "there is no tensor to read")

    def from_number(number: int) -> Sequence[Value]:
        def this() -> Sequence[Value]:
            return use(packed_sequences.as_ranked(x, outlines[number]))

        if number == len(outlines) - 1:
            return this()
        is_this = ops.equal(packed_sequences.column(x.alone.table, RANK), len(outlines[number]))
        return choose(is_this, this, partial(from_number, number + 1))

    return from_number(0)


def for_each_length(x: Node, use: Callable[[Node], Sequence[Value]]) -> Sequence[Value]:
    """A branch for each last size that `x` may have, where that size decides a rank."""
    rule = f"a rank that comes from data must be at most {MAX_PACKED_AXES}"

    def from_length(length: int) -> Sequence[Value]:
        def this() -> Sequence[Value]:
            results = use(ops.reshape(x, (*x.shape[:-1], length)))
            check(all(y.rank <= MAX_PACKED_AXES for y in nodes_in(results)), rule)
            return results

        check(length <= MAX_PACKED_AXES, rule)
        is_this = ops.equal(ops.dims(x.shape[-1]), length)
        return choose(is_this, this, partial(from_length, length + 1))

    return from_length(0)


class _OutgrownError(Exception):
    """A trip gives something that the forms of its state can't hold."""


class _RaggedError(Exception):
    """What a loop appends to a sequence may change its shape or its count from trip to trip."""


def repeat(
    body: Body,
    initial: Sequence[Value],
    *,
    limit: Dim | None,
    conditional: bool = False,
    appended: Iterable[int] = (),
) -> list[Value]:
    """As `ops.loop`. `appended` numbers the sequences that a trip only adds tensors to.

    Each trip copies all of the state, so those are kept out of it. A trip starts with empty ones,
    and what it adds to them is collected: stacked if it is one tensor of one shape, or else joined.
    """
    growing = {n: x for n in appended if n < len(initial) and isinstance(x := initial[n], Tensors)}
    if not growing:
        return _repeat(body, initial, limit, conditional)
    start, count = next_serial(), len(growing)
    kept = [n for n in range(len(initial)) if n not in growing]
    outlines: dict[int, Outlines] = {}

    def in_order(state: Sequence[Value], sequences: Iterable[Value]) -> list[Value]:
        by_number = dict(zip([*kept, *growing], [*state, *sequences], strict=True))
        return [by_number[n] for n in range(len(initial))]

    def step(trip: Symbol, state: list[Value], *, stacks: bool) -> list[Value]:
        results = body(trip, in_order(state, (Listed(x.dtype, ()) for x in growing.values())))
        check(len(results) >= len(initial), "its body must give all of the state back")
        collected: list[Node] = []
        for n in growing:
            added = results[n]
            assert isinstance(added, Tensors)
            outlines[n] = Form.of(added, start).outlines
            collected += (
                [_added_tensor(added, start)]
                if stacks
                else packed_sequences.as_vectors(pack(added))
            )
        return [*(results[n] for n in kept), *results[len(initial) :], *collected]

    state = [initial[n] for n in kept]
    try:
        results = _repeat(partial(step, stacks=True), state, limit, conditional)
        additions = [packed_sequences.slices(_stackable(stack)) for stack in results[-count:]]
    except _RaggedError:
        count *= 2
        results = _repeat(partial(step, stacks=False), state, limit, conditional, count)
        vectors = map(_stackable, results[-count:])
        additions = [
            packed_sequences.from_vectors(next(vectors), next(vectors), outlines[n])
            for n in growing
        ]
    grown = (joined(pack(x), y) for x, y in zip(growing.values(), additions, strict=True))
    return in_order(results[: len(kept)], grown) + results[len(kept) : -count]


def _added_tensor(sequence: Value, start: int) -> Node:
    if not isinstance(sequence, Listed) or len(sequence.items) != 1:
        raise _RaggedError
    [item] = sequence.items
    if Form.of(item, start).outlines != (item.shape,):
        raise _RaggedError
    return item


def _repeat(
    body: Body, initial: Sequence[Value], limit: Dim | None, conditional: bool, vectors: int = 0
) -> list[Value]:
    """Whenever the state outgrows its forms, this starts again with wider ones."""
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
            results = iter(
                ops.loop(on_tensors, state, limit=limit, conditional=conditional, joined=vectors)
            )
        except _OutgrownError:
            continue
        return [*rebuild(results, forms), *results]


def _stackable(value: Value) -> Node:
    if isinstance(value, Node):
        return value
    if isinstance(value, Unranked):
        raise UnsupportedError("stacking tensors whose rank isn't known until the model runs")
    raise ModelError(f"only tensors can be stacked, not {describe_type(value)}")
