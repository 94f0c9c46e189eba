"""RNN, GRU and LSTM.

What the gates take from the input is one product for all the steps. A loop then adds what they take
from the hidden state. The weights' names are the standard's: `w` for the input, and `r` for the
state, each with the gates' rows one after another.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators import dynamic
from tensorkiln.frontend.onnx.operators.activations import BY_NAME
from tensorkiln.frontend.onnx.operators.common import check_float, shaped
from tensorkiln.frontend.onnx.operators.registry import (
    Floats,
    Strings,
    converts,
    forwards_attributes,
)
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, Symbol

Direction = Literal["forward", "reverse", "bidirectional"]

Activation = Callable[[Node], Node]
Cell = Callable[[Node, list[Node]], list[Node]]  # a step's projected input and state, to the next

_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


_ACTIVATIONS = {x.lower(): BY_NAME[x] for x in BY_NAME.keys() - {"Clip", "HardSwish", "Selu"}}


def _activations(
    names: Strings, defaults: Strings, passes: int, alphas: Floats, betas: Floats
) -> list[list[Activation]]:
    """Each direction's functions. Those that have parameters use up the lists in order."""
    each = len(defaults)
    names = names or defaults * passes
    check(len(names) in (each * passes, each * 2), f"it needs {each * passes} activations")
    unused = {"alpha": list(alphas), "beta": list(betas)}
    found: list[Activation] = []
    for name in names:
        check(name.lower() in _ACTIVATIONS, f"there is no activation '{name}'")
        function, parameters = _ACTIVATIONS[name.lower()]
        found.append(partial(function, **{p: unused[p].pop(0) for p in parameters if unused[p]}))
    return [found[k * each : (k + 1) * each] for k in range(passes)]


def _gates(x: Node, width: Dim, first: int, count: int = 1) -> Node:
    """Some gates' part of the last axis. A weight stays a constant, so that a loop packs it."""
    return ops.fold(ops.narrow(x, -1, first * width, count * width))


def _of_pass(x: Node, number: int) -> Node:
    return ops.fold(ops.squeeze(ops.fold(ops.narrow(x, 0, number, 1)), [0]))


@dataclass(frozen=True)
class _Weights:
    """One direction's weights, with the gates along the last axis."""

    w: Node
    r: Node
    w_bias: Node
    r_bias: Node

    def project(self, x: Node) -> Node:
        return ops.matmul(x, self.w) + (self.w_bias + self.r_bias)


def _time_first(x: Node, layout: int) -> Node:
    check_float(x)
    check(x.rank == 3, "its input and its states must have 3 dimensions")
    return ops.transpose(x, (1, 0, 2)) if layout else x


class _Layer:
    """What the three operators share: weights and activations for each direction, and the loop."""

    def __init__(
        self,
        w: Node,
        r: Node,
        bias: Node | None,
        gates: int,
        defaults: Strings,
        *,
        activation_alpha: Floats = (),
        activation_beta: Floats = (),
        activations: Strings = (),
        clip: float | None = None,
        direction: Direction = "forward",
        hidden_size: int | None = None,
        layout: Literal[0, 1] = 0,
    ) -> None:
        check(w.rank == r.rank == 3, "its weights must have 3 dimensions")
        self._clip, self._is_reversed, self._layout = clip, _IS_REVERSED[direction], layout
        self.hidden = hidden = r.shape[2] if hidden_size is None else hidden_size
        passes = len(self._is_reversed)
        w = shaped(w, (passes, gates * hidden, w.shape[2]), "W")
        r = shaped(r, (passes, gates * hidden, hidden), "R")
        bias_shape = (passes, 2 * gates * hidden)
        bias = ops.full(bias_shape, 0, w.dtype) if bias is None else shaped(bias, bias_shape, "B")
        self.weights = [
            _Weights(
                ops.fold(ops.transpose(_of_pass(w, k), (1, 0))),
                ops.fold(ops.transpose(_of_pass(r, k), (1, 0))),
                _gates(_of_pass(bias, k), hidden, 0, gates),
                _gates(_of_pass(bias, k), hidden, gates, gates),
            )
            for k in range(passes)
        ]
        self.chosen = _activations(activations, defaults, passes, activation_alpha, activation_beta)

    def clipped(self, x: Node) -> Node:
        return x if self._clip is None else ops.clip(x, -self._clip, self._clip)

    def run(
        self,
        cell: Callable[[int, Node, list[Node]], list[Node]],
        x: Node,
        initial: Sequence[Node | None],
        lengths: Node | None,
        project: Callable[[_Weights, Node], Node] = _Weights.project,
    ) -> list[Node]:
        """The hidden state of every step, then each last state. `cell` is told which pass it is."""
        layout = self._layout
        x = _time_first(x, layout)
        projected = [project(each, x) for each in self.weights]
        steps, batch, _ = projected[0].shape
        shape, dtype = (len(projected), batch, self.hidden), projected[0].dtype
        states = [
            ops.full(shape, 0, dtype)
            if h is None
            else shaped(_time_first(h, layout), shape, "a state")
            for h in initial
        ]
        if lengths is not None:
            lengths = _checked_lengths(shaped(lengths, (batch,), "sequence_lens"), steps)
        outcomes = [
            _run(projected[k], partial(cell, k), [_of_pass(h, k) for h in states], lengths, back)
            for k, back in enumerate(self._is_reversed)
        ]
        history, *last = (
            ops.concat([ops.unsqueeze(h, [-3]) for h in by_pass], -3)
            for by_pass in zip(*outcomes, strict=True)
        )
        history = ops.transpose(history, (2, 0, 1, 3)) if layout else history
        return [history, *(_time_first(h, layout) for h in last)]


def _checked_lengths(lengths: Node, steps: Dim) -> Node:
    """The lengths, as a column."""
    check(dtypes.is_integer(lengths.dtype), f"sequence_lens can't be {lengths.dtype}")
    lengths = ops.unsqueeze(ops.cast(lengths, dtypes.int64), [1])
    fits = ops.bit_and(ops.less_equal(0, lengths), ops.less_equal(lengths, ops.dims(steps)))
    reason = "none of sequence_lens may be negative, or more than the number of steps"
    return dynamic.checked(lengths, fits, reason)


def _run(
    projected: Node, cell: Cell, initial: list[Node], lengths: Node | None, is_reversed: bool
) -> list[Node]:
    """Past the end of its sequence, a row keeps its state and gives zeros."""
    steps = projected.shape[0]

    def step(trip: Symbol, state: list[Node]) -> list[Node]:
        time = steps - 1 - trip if is_reversed else trip
        new = cell(ops.squeeze(ops.narrow(projected, 0, time, 1), [0]), state)
        if lengths is not None:
            is_live = ops.less(ops.dims(time), lengths)
            new = [ops.where(is_live, a, b) for a, b in zip(new, state, strict=True)]
        return [*new, new[0]]

    if steps == 0:  # there is no row from which to build a step
        last, history = initial, ops.full((0, *initial[0].shape), 0, projected.dtype)
    else:
        *last, history = ops.loop(step, initial, limit=steps)
    history = ops.flip(history, 0) if is_reversed else history
    if lengths is None:
        return [history, *last]
    history = ops.where(ops.less(ops.positions(history.shape, 0), lengths), history, 0)
    return [history, *(ops.where(ops.less(0, lengths), x, 0) for x in last)]


@converts("RNN")
@forwards_attributes(_Layer)
def rnn(
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial_h: Node | None = None,
    **attributes: Any,
) -> Sequence[Node]:
    layer = _Layer(w, r, bias, 1, ("Tanh",), **attributes)

    def cell(k: int, row: Node, state: list[Node]) -> list[Node]:
        (activate,) = layer.chosen[k]
        return [activate(layer.clipped(ops.matmul(state[0], layer.weights[k].r) + row))]

    return layer.run(cell, x, [initial_h], lengths)


@converts("GRU")
@forwards_attributes(_Layer)
def gru(
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial_h: Node | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> Sequence[Node]:
    """The gates are update, reset and candidate."""
    layer = _Layer(w, r, bias, 3, ("Sigmoid", "Tanh"), **attributes)
    hidden = layer.hidden

    def cell(k: int, row: Node, state: list[Node]) -> list[Node]:
        (h,), (gate, activate), own = state, layer.chosen[k], layer.weights[k]
        if linear_before_reset:
            recurrent = ops.matmul(h, own.r) + own.r_bias
            update, reset = (
                gate(layer.clipped(_gates(recurrent, hidden, n) + _gates(row, hidden, n)))
                for n in range(2)
            )
            remembered = reset * _gates(recurrent, hidden, 2)
        else:
            sums = ops.matmul(h, _gates(own.r, hidden, 0, 2)) + _gates(row, hidden, 0, 2)
            update, reset = (gate(layer.clipped(_gates(sums, hidden, n))) for n in range(2))
            remembered = ops.matmul(reset * h, _gates(own.r, hidden, 2))
        candidate = activate(layer.clipped(remembered + _gates(row, hidden, 2)))
        return [(1 - update) * candidate + update * h]

    def project(own: _Weights, x: Node) -> Node:
        """If the reset gate scales the state's bias, that bias has to wait for the step."""
        return ops.matmul(x, own.w) + own.w_bias if linear_before_reset else own.project(x)

    return layer.run(cell, x, [initial_h], lengths, project)


@converts("LSTM")
@forwards_attributes(_Layer)
def lstm(
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial_h: Node | None = None,
    initial_c: Node | None = None,
    peepholes: Node | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> Sequence[Node]:
    """The gates are input, output, forget and candidate. The first three may peep at the cell."""
    layer = _Layer(w, r, bias, 4, ("Sigmoid", "Tanh", "Tanh"), **attributes)
    hidden = layer.hidden
    if peepholes is not None:
        peepholes = shaped(peepholes, (len(layer.weights), 3 * hidden), "P")

    def cell(k: int, row: Node, state: list[Node]) -> list[Node]:
        (h, c), (squash, activate, emit) = state, layer.chosen[k]
        sums = ops.matmul(h, layer.weights[k].r) + row

        def gate(number: int, c: Node) -> Node:
            total = _gates(sums, hidden, number)
            if peepholes is not None:
                total += _gates(_of_pass(peepholes, k), hidden, number) * c
            return squash(layer.clipped(total))

        admitted = gate(0, c)
        retained = 1 - admitted if input_forget else gate(2, c)
        c = retained * c + admitted * activate(layer.clipped(_gates(sums, hidden, 3)))
        return [gate(1, c) * emit(c), c]

    return layer.run(cell, x, [initial_h, initial_c], lengths)
