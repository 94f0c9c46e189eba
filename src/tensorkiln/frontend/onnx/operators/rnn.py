"""RNN, GRU and LSTM.

What the gates take from the input is one product for all the steps. A loop then adds what they take
from the hidden state. The weights' names are the standard's: `w` for the input, and `r` for the
state, each with the gates' rows one after another.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators import activations as functions
from tensorkiln.frontend.onnx.operators.common import check_float
from tensorkiln.frontend.onnx.operators.expectations import shaped
from tensorkiln.frontend.onnx.operators.registry import Floats, converts
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, Symbol, require_equal

Direction = Literal["forward", "reverse", "bidirectional"]
Names = tuple[str, ...]
Activation = Callable[[Node], Node]
Cell = Callable[[Node, list[Node]], list[Node]]  # a step's projected input and state, to the next

_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _affine(x: Node, *, alpha: float = 1.0, beta: float = 0.0) -> Node:
    return alpha * x + beta


def _scaled_tanh(x: Node, *, alpha: float = 1.0, beta: float = 1.0) -> Node:
    return alpha * ops.tanh(beta * x)


# Each function, and which of the parameters it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Node], Names]] = {
    "affine": (_affine, ("alpha", "beta")),
    "elu": (functions.elu, ("alpha",)),
    "hardsigmoid": (functions.hard_sigmoid, ("alpha", "beta")),
    "leakyrelu": (functions.leaky_relu, ("alpha",)),
    "relu": (functions.relu, ()),
    "scaledtanh": (_scaled_tanh, ("alpha", "beta")),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (functions.softplus, ()),
    "softsign": (functions.softsign, ()),
    "tanh": (ops.tanh, ()),
    "thresholdedrelu": (functions.thresholded_relu, ("alpha",)),
}


def _activations(
    names: Names, defaults: Names, direction: Direction, alphas: Floats, betas: Floats
) -> list[list[Activation]]:
    """Each direction's functions. Those that have parameters use up the lists in order."""
    each, passes = len(defaults), len(_IS_REVERSED[direction])
    names = names or defaults * passes
    check(len(names) in (each * passes, each * 2), f"it needs {each * passes} activations")
    unused = {"alpha": list(alphas), "beta": list(betas)}
    found: list[Activation] = []
    for name in names:
        check(name.lower() in _ACTIVATIONS, f"there is no activation '{name}'")
        function, parameters = _ACTIVATIONS[name.lower()]
        found.append(partial(function, **{p: unused[p].pop(0) for p in parameters if unused[p]}))
    return [found[k * each : (k + 1) * each] for k in range(passes)]


def _clipped(x: Node, limit: float | None) -> Node:
    return x if limit is None else ops.clip(x, -limit, limit)


def _gates(x: Node, width: Dim, first: int, count: int = 1) -> Node:
    """Some gates' part of the last axis. A weight stays a constant, so that a loop packs it."""
    return ops.fold(ops.narrow(x, -1, first * width, count * width))


def _of_pass(x: Node, number: int) -> Node:
    return ops.fold(ops.squeeze(ops.fold(ops.narrow(x, 0, number, 1)), [0]))


@dataclass(frozen=True)
class _Weights:
    """One direction's, with the gates along the last axis."""

    w: Node
    r: Node
    w_bias: Node
    r_bias: Node

    def project(self, x: Node) -> Node:
        return ops.matmul(x, self.w) + (self.w_bias + self.r_bias)


def _weights(
    w: Node, r: Node, bias: Node | None, gates: int, direction: Direction, width: int | None
) -> list[_Weights]:
    check(w.rank == r.rank == 3, "its weights must have 3 dimensions")
    passes, hidden = len(_IS_REVERSED[direction]), r.shape[2] if width is None else width
    w = shaped(w, (passes, gates * hidden, w.shape[2]), "W")
    r = shaped(r, (passes, gates * hidden, hidden), "R")
    bias_shape = (passes, 2 * gates * hidden)
    bias = ops.full(bias_shape, 0, w.dtype) if bias is None else shaped(bias, bias_shape, "B")
    return [
        _Weights(
            ops.fold(ops.transpose(_of_pass(w, k), (1, 0))),
            ops.fold(ops.transpose(_of_pass(r, k), (1, 0))),
            _gates(_of_pass(bias, k), hidden, 0, gates),
            _gates(_of_pass(bias, k), hidden, gates, gates),
        )
        for k in range(passes)
    ]


def _time_first(x: Node, layout: int) -> Node:
    check_float(x)
    check(x.rank == 3, "its input and its states must have 3 dimensions")
    return ops.transpose(x, (1, 0, 2)) if layout else x


def _unrolled(
    passes: Sequence[tuple[Node, Cell]],
    initial: Sequence[Node | None],
    lengths: Node | None,
    *,
    hidden: Dim,
    direction: Direction,
    layout: int,
) -> list[Node]:
    """The hidden state of every step, then each last state. A pass is its projections and cell."""
    steps, batch, _ = passes[0][0].shape
    shape, dtype = (len(passes), batch, hidden), passes[0][0].dtype
    states = [
        ops.full(shape, 0, dtype) if x is None else shaped(_time_first(x, layout), shape, "a state")
        for x in initial
    ]
    if lengths is not None:
        lengths = _checked_lengths(shaped(lengths, (batch,), "sequence_lens"), steps)
    outcomes = [
        _run(*passes[k], [_of_pass(x, k) for x in states], lengths, is_reversed)
        for k, is_reversed in enumerate(_IS_REVERSED[direction])
    ]
    history, *last = (
        ops.concat([ops.unsqueeze(x, [-3]) for x in by_pass], -3)
        for by_pass in zip(*outcomes, strict=True)
    )
    if layout:
        return [ops.transpose(history, (2, 0, 1, 3)), *(ops.transpose(x, (1, 0, 2)) for x in last)]
    return [history, *last]


def _checked_lengths(lengths: Node, steps: Dim) -> Node:
    """As a column."""
    check(dtypes.is_integer(lengths.dtype), f"sequence_lens can't be {lengths.dtype}")
    lengths = ops.unsqueeze(ops.cast(lengths, dtypes.int64), [1])
    is_wrong = ops.bit_or(ops.less(lengths, 0), ops.less(ops.dims(steps), lengths))
    (wrong,) = ops.measure(ops.reduce(ops.cast(is_wrong, dtypes.int64), "add", [0]), low=0)
    reason = "none of sequence_lens may be negative, or more than the number of steps"
    return ops.requiring(lengths, require_equal(wrong, 0, reason))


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
def rnn(
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial_h: Node | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Names = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> Sequence[Node]:
    weights = _weights(w, r, bias, 1, direction, hidden_size)
    chosen = _activations(activations, ("Tanh",), direction, activation_alpha, activation_beta)
    hidden = weights[0].r.shape[0]

    def cell(k: int, row: Node, state: list[Node]) -> list[Node]:
        (activate,) = chosen[k]
        return [activate(_clipped(ops.matmul(state[0], weights[k].r) + row, clip))]

    x = _time_first(x, layout)
    passes = [(each.project(x), partial(cell, k)) for k, each in enumerate(weights)]
    return _unrolled(
        passes, [initial_h], lengths, hidden=hidden, direction=direction, layout=layout
    )


@converts("GRU")
def gru(
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial_h: Node | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Names = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> Sequence[Node]:
    """The gates are update, reset and candidate."""
    weights = _weights(w, r, bias, 3, direction, hidden_size)
    defaults = ("Sigmoid", "Tanh")
    chosen = _activations(activations, defaults, direction, activation_alpha, activation_beta)
    hidden = weights[0].r.shape[0]

    def cell(k: int, row: Node, state: list[Node]) -> list[Node]:
        (h,), (gate, activate), own = state, chosen[k], weights[k]
        if linear_before_reset:
            recurrent = ops.matmul(h, own.r) + own.r_bias
            update, reset = (
                gate(_clipped(_gates(recurrent, hidden, n) + _gates(row, hidden, n), clip))
                for n in range(2)
            )
            remembered = reset * _gates(recurrent, hidden, 2)
        else:
            sums = ops.matmul(h, _gates(own.r, hidden, 0, 2)) + _gates(row, hidden, 0, 2)
            update, reset = (gate(_clipped(_gates(sums, hidden, n), clip)) for n in range(2))
            remembered = ops.matmul(reset * h, _gates(own.r, hidden, 2))
        candidate = activate(_clipped(remembered + _gates(row, hidden, 2), clip))
        return [(1 - update) * candidate + update * h]

    def project(own: _Weights) -> Node:
        """If the reset gate scales the state's bias, that bias has to wait for the step."""
        return ops.matmul(x, own.w) + own.w_bias if linear_before_reset else own.project(x)

    x = _time_first(x, layout)
    passes = [(project(each), partial(cell, k)) for k, each in enumerate(weights)]
    return _unrolled(
        passes, [initial_h], lengths, hidden=hidden, direction=direction, layout=layout
    )


@converts("LSTM")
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
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Names = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
) -> Sequence[Node]:
    """The gates are input, output, forget and candidate. The first three may peep at the cell."""
    weights = _weights(w, r, bias, 4, direction, hidden_size)
    defaults = ("Sigmoid", "Tanh", "Tanh")
    chosen = _activations(activations, defaults, direction, activation_alpha, activation_beta)
    hidden = weights[0].r.shape[0]
    if peepholes is not None:
        peepholes = shaped(peepholes, (len(weights), 3 * hidden), "P")

    def cell(k: int, row: Node, state: list[Node]) -> list[Node]:
        (h, c), (squash, activate, emit) = state, chosen[k]
        sums = ops.matmul(h, weights[k].r) + row

        def gate(number: int, c: Node) -> Node:
            total = _gates(sums, hidden, number)
            if peepholes is not None:
                total += _gates(_of_pass(peepholes, k), hidden, number) * c
            return squash(_clipped(total, clip))

        admitted = gate(0, c)
        retained = 1 - admitted if input_forget else gate(2, c)
        c = retained * c + admitted * activate(_clipped(_gates(sums, hidden, 3), clip))
        return [gate(1, c) * emit(c), c]

    x = _time_first(x, layout)
    passes = [(each.project(x), partial(cell, k)) for k, each in enumerate(weights)]
    initial = [initial_h, initial_c]
    return _unrolled(passes, initial, lengths, hidden=hidden, direction=direction, layout=layout)
