"""Proves that each row of a model's outputs comes from the same row of its inputs, and no other.

Requests can then be joined along axis 0 without changing their answers. The proof follows the batch
through the graph. It errs only one way: whatever it can't follow counts as mixing the rows.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from tensorkiln import dtypes, ops, symbolic
from tensorkiln.graph import Graph, Node, map_dims
from tensorkiln.graph.program import symbols_used_by
from tensorkiln.ops.control import is_joined
from tensorkiln.passes.axis_maps import carried_axes, formula, leading
from tensorkiln.signature import with_rows
from tensorkiln.symbolic import Atom, Dim, Shape, Substitution, Symbol, symbols_of

# With a fixed batch, folding spells out what is broadcast along it, in constants up to this size.
MAX_INSPECTED_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Rows:
    """Each element belongs to one row. `axis` splits into (`outer`, the batch, the rest)."""

    axis: int
    outer: Dim = 1


@dataclass(frozen=True)
class Common:
    """The same whatever the rows hold, and however many there are.

    It is constant along every axis but those that it `varies` along. If it `counts` along an axis,
    each element is its own position there.
    """

    varies: frozenset[int] = frozenset()
    counts: int | None = None


@dataclass(frozen=True)
class Mixed:
    reason: str


State = Rows | Common | Mixed


def find_row_mixing(graph: Graph, axes: Mapping[str, int] | None = None) -> str | None:
    """Why the rows of a batch may affect each other, or None if they can't.

    `axes` names the inputs and outputs that have the rows along another axis than 0.
    """
    axes = defaultdict(int, axes or {})
    batched = with_rows(graph.inputs)
    sizes = [port.shape[axes[port.name]] for port in batched]
    if not sizes:
        return "no input has an axis for the batch"
    if all(size == 1 for size in sizes):
        return None
    batch = sizes[0]
    # Exporters may name the batch anew for each input. Only requests that agree on it are joined.
    analysis = _Analysis(batch, {size: batch for size in sizes if isinstance(size, Symbol)})
    inputs: dict[str, State] = {
        x.name: Common(frozenset(range(len(x.shape)))) for x in graph.inputs
    }
    states = analysis.run(graph, inputs | {x.name: Rows(axes[x.name]) for x in batched})
    for (name, node), state in zip(graph.outputs.items(), states, strict=True):
        if isinstance(state, Mixed):
            return state.reason
        rows = Rows(axis := axes[name])
        if analysis.shape_of(node)[axis:][:1] != (batch,) or _join(state, rows, node) != rows:
            output = f"the output '{name}', from {_name(node)},"
            return f"{output} doesn't have the rows along axis {axis}"
    return None


class _Analysis:
    def __init__(self, batch: Dim, names: Mapping[Atom, Dim]) -> None:
        self._batch = batch
        rename = Substitution(names)
        self._renamed = cache(lambda shape: tuple(map(rename, shape)))
        self._growing = cache(self._axes_that_grow)
        self._fits = cache(self._holds_rows)
        self._states: dict[Node, State] = {}
        self._results: dict[Node, list[State]] = {}  # of each branch and loop
        self._mixed_sizes: dict[Symbol, Mixed] = {}

    def shape_of(self, node: Node) -> Shape:
        return self._renamed(node.shape)

    def run(self, graph: Graph, inputs: Mapping[str, State]) -> list[State]:
        """The state of each output."""
        for node in graph.nodes:
            state: State
            if self._mixed_sizes and (used := symbols_used_by(node) & self._mixed_sizes.keys()):
                state = self._mixed_sizes[min(used, key=str)]
            else:
                state = inputs[node.attrs["name"]] if node.op is ops.INPUT else self._visit(node)
            if isinstance(state, Rows) and not self._fits(self.shape_of(node), state):
                state = Mixed(f"{_name(node)} has a shape that doesn't keep the rows apart")
            if isinstance(state, Mixed):
                self._mixed_sizes.update(dict.fromkeys(node.defines, state))
            self._states[node] = state
        return [self._states[node] for node in graph.outputs.values()]

    def _axes_that_grow(self, shape: Shape) -> frozenset[int]:
        return frozenset(axis for axis, size in enumerate(shape) if self._has_batch(size))

    def _has_batch(self, *sizes: Dim) -> bool:
        return self._batch in symbols_of(*self._renamed(sizes))

    def _holds_rows(self, shape: Shape, rows: Rows) -> bool:
        inner = _quotient(shape[rows.axis], rows.outer * self._batch)
        others = (*shape[: rows.axis], *shape[rows.axis + 1 :], rows.outer)
        return inner is not None and not self._has_batch(inner, *others)

    def _visit(self, node: Node) -> State:
        if node.op is ops.CONSTANT:
            return self._constant(node)
        if node.op is ops.IOTA:
            return Common(frozenset([0]), counts=0)
        if piece := _sliced_piece(node):
            return self._states[piece]
        states = [self._states[operand] for operand in node.inputs]
        if node.op is ops.ROWWISE:
            states[0] = Common()
        for state in states:
            if isinstance(state, Mixed):
                return state
        if node.op is ops.RESULT:
            return self._results[node.inputs[0]][int(node.attrs["position"])]
        if node.op in (ops.IF, ops.LOOP):
            return self._control(node, states)
        if node.op.kind != "elementwise" and node.op not in (ops.REQUIRE, ops.DETACH):
            numbers = {name: value for name, value in node.attrs.items() if name != "shape"}
            if self._has_batch(*_sizes_in(numbers)):
                return _uses_batch_size(node)
        if node.op is ops.RESHAPE:
            return self._reshape(node, states[0])
        if node.op is ops.GATHER and (rows := self._within_own_rows(node, states)):
            return rows
        return self._carry(node, states)

    def _within_own_rows(self, gather: Node, states: Sequence[State]) -> Rows | None:
        """Exporters write `x[row, j]` as `x.flatten()[row * length + j]`."""
        data, index, *others = gather.inputs
        if others or states[0] != Rows(first := gather.attrs["axis"]):
            return None
        shape, length = self.shape_of(index), self.shape_of(data)[first] // self._batch
        position = tuple(Symbol(f"\0axis {n}", limit=size) for n, size in enumerate(shape))
        if self._batch not in shape or (at := formula(index, position, self.shape_of)) is None:
            return None
        row = position[axis := shape.index(self._batch)]
        [within] = self._renamed((at - row * length,))
        is_alike = row not in symbols_of(within) and not self._has_batch(within)
        is_inside = symbolic.prove_at_most(0, within) and symbolic.prove_below(within, length)
        return Rows(first + axis) if is_alike and is_inside else None

    def _constant(self, node: Node) -> Common:
        value = node.attrs["value"]
        varies = {axis for axis, size in enumerate(value.shape) if size > 1}
        if not isinstance(self._batch, int) or not 1 < value.size <= MAX_INSPECTED_ELEMENTS:
            return Common(frozenset(varies))
        varies = {axis for axis in varies if (value != value.take([0], axis)).any()}
        if len(varies) == 1 and dtypes.is_integer(node.dtype):
            [axis] = varies
            if (np.moveaxis(value, axis, -1) == np.arange(value.shape[axis])).all():
                return Common(frozenset(varies), counts=axis)
        return Common(frozenset(varies))

    def _counts_along(self, node: Node) -> int | None:
        state = self._states[node]
        return state.counts if isinstance(state, Common) else None

    def _carry(self, node: Node, states: Sequence[State]) -> State:
        """The rule for most operators: the rows must lie along an axis that is carried."""
        shape = self.shape_of(node)
        made = {axis for axis, size in enumerate(shape) if size != 1}  # along axes not carried
        varies: set[int] = set()
        places: set[Rows] = set()
        counts, uses_size, is_uniform = None, False, True
        maps = carried_axes(node, self.shape_of, self._counts_along)
        for operand, state, axes in zip(node.inputs, states, maps, strict=True):
            if axes is None:
                continue
            made.difference_update(axes.values())
            if isinstance(state, Rows):
                if state.axis not in axes:
                    return _combines_rows(node)
                places.add(Rows(axes[state.axis], state.outer))
            elif isinstance(state, Common):
                varies.update(axes[axis] for axis in state.varies if axis in axes)
                is_uniform &= state.varies <= axes.keys()
                uses_size |= not self._growing(self.shape_of(operand)) <= axes.keys()
                counts = None if state.counts is None else axes.get(state.counts)
        if node.op.kind == "view" and is_uniform:  # it only repeats or drops equal elements
            made, uses_size = set(), False
        elif node.op is ops.BROADCAST and isinstance(states[0], Common):
            made &= states[0].varies
        if uses_size or made & self._growing(shape):
            return _uses_batch_size(node)
        if len(places) > 1:
            return _combines_rows(node)
        keeps_values = node.op.kind == "view" or (node.op is ops.CAST and node.dtype == np.int64)
        common = Common(frozenset(varies | made), counts if keeps_values else None)
        return _join(places.pop(), common, node) if places else common

    def _reshape(self, node: Node, state: State) -> State:
        old, new = self.shape_of(node.inputs[0]), self.shape_of(node)
        if isinstance(state, Common):
            carried = self._carry(node, [state])
            if not isinstance(carried, Mixed) or self._batch not in old:
                return carried
            # It joins the batch with an axis that varies, so from here on it is laid out in rows.
            state = _join(Rows(old.index(self._batch)), state, node)
            if isinstance(state, Rows) and not self._fits(old, state):
                return carried
        if not isinstance(state, Rows):
            return state
        before = leading(old)[state.axis] * state.outer
        for axis, product in enumerate(leading(new)):
            outer = _quotient(before, product)
            if outer is not None and self._fits(new, Rows(axis, outer)):
                return Rows(axis, outer)
        return Mixed(f"{_name(node)} cuts across the rows")

    def _control(self, node: Node, states: list[State]) -> State:
        """Its results are kept for the `result` nodes. Its own state is that of its sizes."""
        if node.op is ops.IF:
            bodies = node.attrs["then"], node.attrs["otherwise"]
            sides = (self._body(node, body, states[1:]) for body in bodies)
            results = [_join(a, b, node) for a, b in zip(*sides, strict=True)]
        else:
            results = self._loop(node, states)
        self._results[node] = results
        return next((state for state in results if isinstance(state, Mixed)), Common())

    def _loop(self, node: Node, states: list[State]) -> list[State]:
        body, carried, limit = node.attrs["body"], node.attrs["carried"], node.attrs["limit"]
        if limit is not None and self._has_batch(limit):
            return [_uses_batch_size(node)] * len(body.outputs)
        while True:
            results = self._body(node, body, states)
            joined = [_join(*pair, node) for pair in zip(states[:carried], results, strict=False)]
            if mixed := [state for state in joined if isinstance(state, Mixed)]:
                return [mixed[0]] * len(results)
            if joined == states[:carried]:
                return joined + [
                    _concatenated(state, node) if is_joined(node, n) else _stacked(state)
                    for n, state in enumerate(results[carried:], carried)
                ]
            states = joined + states[carried:]

    def _body(self, node: Node, body: Graph, states: Sequence[State]) -> list[State]:
        """A size that changes from side to side or trip to trip must not hide the batch."""
        operands = node.inputs[1:] if node.op is ops.IF else node.inputs
        pairs = [(x.shape, port.shape) for x, port in zip(operands, body.inputs, strict=True)]
        pairs += zip((x.shape for x in body.outputs.values()), node.attrs["shapes"], strict=True)
        for shapes in pairs:
            ends = zip(*(reversed(self._renamed(shape)) for shape in shapes), strict=False)
            if any(a != b and self._has_batch(a, b) for a, b in ends):
                return [_uses_batch_size(node)] * len(body.outputs)
        return self.run(body, {x.name: state for x, state in zip(body.inputs, states, strict=True)})


def _join(a: State, b: State, node: Node) -> State:
    """What is true of both."""
    if a == b or isinstance(a, Mixed):
        return a
    match a, b:
        case _, Mixed():
            return b
        case Common(varies), Common(others):
            return Common(varies | others)
        case (Rows() as rows, Common(varies)) | (Common(varies), Rows() as rows):
            if rows.axis not in varies:
                return rows
            return Mixed(f"{_name(node)} treats a row according to its place in the batch")
    return _combines_rows(node)


def _stacked(state: State) -> State:
    if isinstance(state, Common):
        return Common(frozenset([0, *(axis + 1 for axis in state.varies)]))
    return replace(state, axis=state.axis + 1) if isinstance(state, Rows) else state


def _concatenated(state: State, loop: Node) -> State:
    if isinstance(state, Common):
        return Common(frozenset([0]))
    return _uses_batch_size(loop) if isinstance(state, Rows) else state


def _sliced_piece(node: Node) -> Node | None:
    """What a slice takes back out of a concat. GatherND's indices are joined and parted so."""
    if node.op is not ops.SLICE or (joined := node.inputs[0]).op is not ops.CONCAT:
        return None
    starts: list[Dim] = [0] * node.rank
    for piece in joined.inputs:
        is_dense = set(node.attrs["steps"]) == {1}
        if is_dense and (node.attrs["starts"], node.shape) == (tuple(starts), piece.shape):
            return piece
        starts[joined.attrs["axis"]] += piece.shape[joined.attrs["axis"]]
    return None


def _sizes_in(attrs: Mapping[str, object]) -> list[Dim]:
    sizes: list[Dim] = []
    map_dims(attrs, sizes.append)
    return sizes


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, if that is sure to be whole."""
    return a // b if b != 0 and a // b * b == a else None


def _name(node: Node) -> str:
    return node.origin or f"a {node.op.name} node"


def _combines_rows(node: Node) -> Mixed:
    return Mixed(f"{_name(node)} works across the rows")


def _uses_batch_size(node: Node) -> Mixed:
    return Mixed(f"{_name(node)} depends on the number of rows")
