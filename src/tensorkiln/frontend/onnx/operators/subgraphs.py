"""If, Loop and Scan."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx import flow
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.operators.common import as_scalar, check_rank
from tensorkiln.frontend.onnx.operators.registry import Ints, Subgraph, converts
from tensorkiln.frontend.onnx.values import Value, describe_type
from tensorkiln.graph import Node
from tensorkiln.graph.node import MAX_MEASURED
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, Symbol


@converts("If")
def if_(condition: Node, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Value]:
    """A branch that can't be taken is never converted: it is often invalid for these shapes."""
    condition = _flag(condition)
    if (known := flow.known_flag(condition)) is not None:
        return (then_branch if known else else_branch).inline([])
    then, otherwise = then_branch.trace, else_branch.trace
    return flow.choose(condition, lambda: then([]), lambda: otherwise([]))


def _flag(value: Value) -> Node:
    if not isinstance(value, Node):
        raise UnsupportedError(f"a condition that is {describe_type(value)}")
    check(value.dtype == dtypes.bool_, f"a condition can't be {value.type}")
    return value if value.size == 1 else as_scalar(value)


class _MayStopError(Exception):
    """The body of a loop that was taken to be counted has a condition of its own."""


@converts("Loop")
def loop(
    count: Node | None = None, condition: Node | None = None, *initial: Value, body: Subgraph
) -> Sequence[Value]:
    """As in ONNX Runtime, the body's condition counts even if the loop is given none."""
    check(len(body.input_ranks) >= 2, "its body must take the trip's number and the condition")
    check(len(body.output_types) >= 1, "its body must give a condition")
    limit = None if count is None else _trip_limit(count)
    go = ops.constant(True) if condition is None else _flag(condition)
    trip_shape, flag_shape = ((1,) * min(rank, 1) for rank in body.input_ranks[:2])

    def step(trip: Symbol, state: Sequence[Value]) -> tuple[Node, list[Value]]:
        number = ops.dims([trip] if trip_shape else trip)
        go_on, *results = body.trace([number, ops.full(flag_shape, True, dtypes.bool_), *state])
        return _flag(go_on), results

    def counted_step(trip: Symbol, state: list[Value]) -> list[Value]:
        go_on, results = step(trip, state)
        if not flow.known_flag(go_on):
            raise _MayStopError
        return results

    def conditional_step(trip: Symbol, state: list[Value]) -> list[Value]:
        go_on, results = step(trip, state[1:])
        return [as_scalar(go_on), *results]

    # Before the state, the body takes two values and gives one.
    appended = [n for n in range(len(initial)) if body.appends.get(n + 2) == n + 1]
    try:
        if limit is not None and flow.known_flag(go):
            with suppress(_MayStopError):
                return flow.repeat(counted_step, initial, limit=limit, appended=appended)
        state, shifted = [as_scalar(go), *initial], [n + 1 for n in appended]
        _, *results = flow.repeat(
            conditional_step, state, limit=limit, conditional=True, appended=shifted
        )
    except ModelError:
        if flow.known_flag(go) is not False and not (isinstance(limit, int) and limit <= 0):
            raise
        return _without_trips(initial, body)
    return results


def _without_trips(initial: Sequence[Value], body: Subgraph) -> list[Value]:
    """A body that never runs may be invalid, as one that reads the rows of an empty tensor is."""
    stacked = list(zip(body.output_types, body.output_shapes, strict=True))[1 + len(initial) :]
    empty = (np.empty((0, *shape), dtype_of(code)) for code, shape in stacked)
    return [*initial, *map(ops.constant, empty)]


def _trip_limit(count: Node) -> Dim | None:
    """Exporters write "no limit" as the largest int64."""
    check(dtypes.is_integer(count.dtype), f"a trip count can't be {count.type}")
    if ops.known(count) is None or count.size != 1:
        count = ops.clip(ops.cast(as_scalar(count), dtypes.int64), 0, MAX_MEASURED)
    [limit] = ops.measure(count, low=0)
    return None if isinstance(limit, int) and limit >= MAX_MEASURED else limit


@converts("Scan", since=9)
def scan(
    *operands: Node,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Node]:
    carried = _state_count(operands, num_scan_inputs)
    scanned = [
        _to_front(x, ops.normalize_axis(axis, x.rank), reverse=bool(direction))
        for x, axis, direction in _each(operands[carried:], scan_input_axes, scan_input_directions)
    ]
    length = scanned[0].shape[0]
    scanned = [_with_length(x, length) for x in scanned]

    def step(trip: Symbol, state: list[Value]) -> list[Value]:
        return body.trace([*state, *(_row(x, trip) for x in scanned)])

    results = _tensors(flow.repeat(step, operands[:carried], limit=length))
    stacks = _each(results[carried:], scan_output_axes, scan_output_directions)
    return results[:carried] + [
        _from_front(x, ops.normalize_axis(axis, x.rank), reverse=bool(direction))
        for x, axis, direction in stacks
    ]


@converts("Scan")
def scan_in_batches(
    lengths: Node | None,
    *operands: Node,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints = (),
) -> list[Node]:
    """Each member of the batch is scanned on its own, and its results are filled up with zeros."""
    carried = _state_count(operands, num_scan_inputs)
    for position, x in enumerate(operands):
        check_rank(x, at_least=1 if position < carried else 2)
    batch, longest = operands[carried].shape[:2]
    batched = [_with_length(x, batch) for x in operands]
    counts = None if lengths is None else ops.reshape(lengths, [batch])

    def member(trip: Symbol, _: list[Node]) -> list[Node]:
        length = longest if counts is None else ops.measure(_row(counts, trip), low=0)[0]
        rows = [_row(x, trip) for x in batched]
        rows[carried:] = [ops.narrow(x, 0, 0, length) for x in rows[carried:]]
        results = scan(
            *rows, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )
        return results[:carried] + [
            ops.pad(x, [(0, longest - length), *[(0, 0)] * (x.rank - 1)], dtypes.blank(x.dtype))
            for x in results[carried:]
        ]

    return ops.loop(member, [], limit=batch)


def _state_count(operands: Sequence[Node], scanned: int) -> int:
    check(0 < scanned <= len(operands), f"it can't scan {scanned} of {len(operands)} inputs")
    return len(operands) - scanned


def _each(tensors: Sequence[Node], axes: Ints, directions: Ints) -> list[tuple[Node, int, int]]:
    zeros = (0,) * len(tensors)
    axes, directions = axes or zeros, directions or zeros
    check(len(axes) == len(directions) == len(zeros), "it needs an axis and a direction for each")
    return list(zip(tensors, axes, directions, strict=True))


def _tensors(values: Sequence[Value]) -> list[Node]:
    nodes = [value for value in values if isinstance(value, Node)]
    check(len(nodes) == len(values), "its state must keep its shape")
    return nodes


def _with_length(x: Node, length: Dim) -> Node:
    return ops.reshape(x, ops.with_size(x.shape, 0, length))


def _row(x: Node, number: Dim) -> Node:
    if x.shape[0] == 0:  # no trip is made, but the body still tells the results' shapes
        return ops.full(x.shape[1:], dtypes.blank(x.dtype), x.dtype)
    return ops.squeeze(ops.narrow(x, 0, number, 1), [0])


def _to_front(x: Node, axis: int, *, reverse: bool) -> Node:
    x = ops.transpose(x, (axis, *range(axis), *range(axis + 1, x.rank)))
    return ops.flip(x, 0) if reverse else x


def _from_front(x: Node, axis: int, *, reverse: bool) -> Node:
    x = ops.flip(x, 0) if reverse else x
    return ops.transpose(x, (*range(1, axis + 1), 0, *range(axis + 1, x.rank)))
