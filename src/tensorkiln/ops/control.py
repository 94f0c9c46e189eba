"""Branches and loops. Their bodies are graphs, and their results are picked out by `result`.

A result's size that the bodies don't agree on, or that changes from trip to trip, is a symbol that
the node defines.
"""

from collections.abc import Callable, Sequence

from tensorkiln import dtypes
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph import Graph, Measured, Node, Op, Type, next_serial
from tensorkiln.ops.closures import Trace
from tensorkiln.ops.composites import full
from tensorkiln.ops.dynamic_dims import NOTHING, by_the_interpreter
from tensorkiln.ops.sources import graph_input
from tensorkiln.ops.type_rules import Inferred, check, require_same_shape
from tensorkiln.symbolic import Condition, Dim, Shape, Symbol, maximum, symbols_of


class RanksDifferError(UnsupportedError):
    """A result would have a rank that is only known at run time."""


def _infer_result(source: Node, *, position: int, dtype: dtypes.DType) -> Inferred:
    return Type(dtype, source.attrs["shapes"][position]), ()


RESULT = Op("result", "control", _infer_result, by_the_interpreter)


def _results_of(node: Node, like: Sequence[Node]) -> list[Node]:
    Measured.define(node)
    return [RESULT(node, position=n, dtype=result.dtype) for n, result in enumerate(like)]


def _require_inputs(
    body: Graph, operands: Sequence[Node], varying: Sequence[Symbol]
) -> list[Condition]:
    needs = []
    for port, operand in zip(body.inputs, operands, strict=True):
        check(port.dtype.itemsize == operand.dtype.itemsize, f"a body can't take {operand.type}")
        sizes = zip(port.shape, operand.shape, strict=True)
        expected = tuple(given if size in varying else size for size, given in sizes)
        needs += require_same_shape(expected, operand.shape, "a body's inputs must fit")
    return needs


def _check_flag(flag: Node) -> None:
    check(flag.dtype == dtypes.bool_ and flag.size == 1, f"a condition can't be {flag.type}")


def _infer_if(
    condition: Node,
    *operands: Node,
    then: Graph,
    otherwise: Graph,
    shapes: tuple[Shape, ...],
    defines: tuple[Symbol, ...],
) -> Inferred:
    _check_flag(condition)
    return NOTHING, _require_inputs(then, operands, ())


IF = Op("if", "control", _infer_if, by_the_interpreter)


def branch(
    condition: Node,
    then: Callable[[], Sequence[Node]],
    otherwise: Callable[[], Sequence[Node]],
    *,
    since: int | None = None,
) -> list[Node]:
    """The results of whichever function the condition picks when the model runs.

    A side that raises `ModelError` can't be right for any input, so it fails the runs that take it.
    Nodes that were made earlier, but `since` that serial number, belong to the side that uses them.
    """
    sides = _trace_sides(next_serial() if since is None else since, then, otherwise)
    check(len(sides[0].results) == len(sides[1].results), "branches must give as many results")
    own = _defined_in(*sides)
    shapes = []
    for a, b in zip(sides[0].results, sides[1].results, strict=True):
        check(a.dtype == b.dtype, f"one branch gives {a.dtype} and the other {b.dtype}")
        if a.rank != b.rank:
            raise RanksDifferError(f"branches that give {a.rank} and {b.rank} dimensions")
        sizes = zip(a.shape, b.shape, strict=True)
        shapes.append(
            tuple(x if x == y and not symbols_of(x) & own else Measured.fresh() for x, y in sizes)
        )
    captured = list(dict.fromkeys(sides[0].captured + sides[1].captured))
    node = IF(
        condition,
        *captured,
        then=sides[0].as_graph(captured),
        otherwise=sides[1].as_graph(captured),
        shapes=tuple(shapes),
        defines=_undefined(shapes, since=sides[0].start),
    )
    return _results_of(node, sides[0].results)


def _trace_sides(start: int, *functions: Callable[[], Sequence[Node]]) -> list[Trace]:
    outcomes: list[Trace | ModelError] = []
    for function in functions:
        try:
            outcomes.append(Trace(start, list(function())))
        except ModelError as error:
            outcomes.append(error)
    valid = [outcome for outcome in outcomes if isinstance(outcome, Trace)]
    if not valid:
        raise next(outcome for outcome in outcomes if isinstance(outcome, ModelError))

    def failing(error: ModelError) -> Trace:
        own = _defined_in(valid[0])
        stand_ins = [
            full(
                tuple(0 if symbols_of(n) & own else n for n in x.shape),
                dtypes.blank(x.dtype),
                x.dtype,
            )
            for x in valid[0].results
        ]
        return Trace(start, stand_ins, (Condition(0, "==", 1, f"the branch taken: {error}"),))

    return [outcome if isinstance(outcome, Trace) else failing(outcome) for outcome in outcomes]


def _defined_in(*traces: Trace) -> set[Symbol]:
    return {symbol for trace in traces for node in trace.definitions for symbol in node.defines}


def _undefined(shapes: Sequence[Shape], since: int) -> tuple[Symbol, ...]:
    sizes = (size for shape in shapes for size in shape if isinstance(size, Measured))
    return tuple(dict.fromkeys(size for size in sizes if size.serial >= since))


def _infer_loop(
    *operands: Node,
    body: Graph,
    carried: int,
    limit: Dim | None,
    conditional: bool,
    shapes: tuple[Shape, ...],
    defines: tuple[Symbol, ...],
) -> Inferred:
    check(conditional or limit is not None, "a loop needs a trip count or a condition")
    if conditional:
        _check_flag(operands[0])
    return NOTHING, _require_inputs(body, operands, defines)


LOOP = Op("loop", "control", _infer_loop, by_the_interpreter)
"""The first `carried` operands are replaced by the body's first outputs after each trip. The body's
other outputs are stacked, or else joined. The first symbol that it defines counts the trips that
are done.
"""


def is_joined(loop: Node, position: int) -> bool:
    """Whether a result is the trips' vectors end to end. It has one axis, where a stack has two."""
    if loop.op is not LOOP or position < loop.attrs["carried"]:
        return False
    output = list(loop.attrs["body"].outputs.values())[position]
    return bool(output.rank == len(loop.attrs["shapes"][position]) == 1)


Body = Callable[[Symbol, list[Node]], Sequence[Node]]


def loop(
    body: Body,
    initial: Sequence[Node],
    *,
    limit: Dim | None = None,
    conditional: bool = False,
    joined: int = 0,
) -> list[Node]:
    """Repeat `body(trip, state)`, which gives the next state and then any values to stack.

    It stops after `limit` trips, or, if it is `conditional`, when the first of the state is false.
    The results are the last state and the stacks. `body` is called again whenever it turns out to
    change a size of the state. Its last `joined` values are vectors of any length, and are put end
    to end instead of being stacked.
    """
    start, trip = next_serial(), Measured.fresh()
    limit = None if limit is None else maximum(limit, 0)
    shapes = [x.shape for x in initial]
    while True:
        state = [graph_input(f"loop value {n}", x.dtype, shapes[n]) for n, x in enumerate(initial)]
        trace = Trace(state[0].serial if state else next_serial(), list(body(trip, state)))
        check(len(trace.results) >= len(state), "a loop's body must give all of its state back")
        widened = [_next_shape(*pair, start) for pair in zip(state, trace.results, strict=False)]
        if widened == shapes:
            break
        shapes = widened
    changing = {trip, *_undefined(shapes, start), *_defined_in(trace)}
    trips = trip if conditional or limit is None else limit
    stacked = len(trace.results) - joined
    are_vectors = stacked >= len(state) and all(x.rank == 1 for x in trace.results[stacked:])
    check(are_vectors, "a loop can only join vectors")
    for piece in trace.results[len(state) : stacked]:
        sizes = (Measured.fresh() if symbols_of(n) & changing else n for n in piece.shape)
        shapes.append((trips, *sizes))
    shapes += [(Measured.fresh(),) for _ in range(joined)]
    node = LOOP(
        *initial,
        *trace.captured,
        body=trace.as_graph([*state, *trace.captured]),
        carried=len(state),
        limit=limit,
        conditional=conditional,
        shapes=tuple(shapes),
        defines=_undefined([(trip,), *shapes], start),
    )
    return _results_of(node, trace.results)


def _next_shape(before: Node, after: Node, start: int) -> Shape:
    check(before.dtype == after.dtype, f"a loop turns {before.dtype} into {after.dtype}")
    if before.rank != after.rank:
        raise RanksDifferError(f"a loop that turns {before.rank} dimensions into {after.rank}")
    return tuple(
        a if a == b or _undefined([(a,)], start) else Measured.fresh()
        for a, b in zip(before.shape, after.shape, strict=True)
    )
