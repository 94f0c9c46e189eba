"""Writes the driver's way through a graph: kernels, sizes, branches, loops and host calls.

A body writes its outputs into growable slots of their own, and the results stay there.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from tensorkiln import dtypes, ops
from tensorkiln.backends.driver.driver import Driver, Placer
from tensorkiln.backends.driver.memory_plan import bytes_of
from tensorkiln.backends.driver.overflow_checks import shapes_to_count
from tensorkiln.graph import FusedGraph, Node, Op
from tensorkiln.loops import Builder, Value, Variable
from tensorkiln.ops.control import is_joined
from tensorkiln.runtime.image import Delivery, HostCall
from tensorkiln.symbolic import Condition, Dim, Shape, Symbol, symbols_of


def write_driver(driver: Driver, model: FusedGraph) -> None:
    """An output whose shape depends on data is made in a slot, and handed over at the end."""
    graph, given = model.graph, set(driver.symbols)
    late = {n: x for n, x in enumerate(graph.outputs.values()) if not symbols_of(*x.shape) <= given}

    b, names = driver.b, list(graph.outputs)
    # One that is updated in the caller's buffer needs no handing over, but must fit the view.
    in_place = {names.index(x.output): x for x in model.output_aliases if x.is_late and x.is_native}

    def placer(number: int) -> Placer:
        theirs = partial(driver.callers_tensor, len(graph.inputs) + number)
        alias = in_place.get(number)
        if number not in late:
            return lambda _: theirs()
        ours = driver.growable_placer(driver.plan.new_growables())
        if alias is None or alias.axis is None:
            return ours
        length, reason = late[number].shape[alias.axis], f"the length of out['{alias.output}']"

        def place(size: Dim) -> Value:
            is_apart, address = b.below(alias.capacity, 1), b.variable(theirs())
            driver.services.require(Condition(length, "==", alias.length, reason), unless=is_apart)
            with b.when(is_apart):
                address.set(ours(size))
            return address.get()

        return place

    placers = list(map(placer, range(len(graph.outputs))))
    addresses = _run_graph(driver, model, driver.callers_tensor, placers, is_body=False)
    for number, output in late.items():
        with b.when(b.below(in_place[number].capacity, 1) if number in in_place else True):
            driver.services.ask(Delivery(number), (addresses[number], *output.shape))
    driver.finish()


def _run_graph(
    driver: Driver,
    fused: FusedGraph,
    input_address: Callable[[int], Value],
    placers: Sequence[Placer],
    *,
    is_body: bool = True,
) -> list[Value]:
    """Emit a model or a body. Gives its outputs' addresses."""
    run = GraphRun(driver, fused, input_address, placers)
    if is_body:  # the runtime has checked a model's own
        run.check_sizes()
    natives = (alias for alias in fused.output_aliases if alias.is_native)
    callers = {fused.owner_of(fused.outputs[alias.output]) for alias in natives}
    for groups in fused.by_launch():
        root = groups[0].root
        if groups[0].is_kernel:
            for group in groups:
                run.place(group.root)
            if fused.owner_of(root) in callers:
                driver.stop_at_faults()
            driver.launch_merged({x: [*map(run.address, (*x.inputs, x.root))] for x in groups})
        else:
            _EMITTERS[root.op](run, root)
            if root.defines:
                run.check_sizes(root)
    return [run.address(node) for node in fused.outputs.values()]


class GraphRun:
    """What the driver knows on its way through a graph: where tensors are, and what is checked."""

    def __init__(
        self,
        driver: Driver,
        fused: FusedGraph,
        input_address: Callable[[int], Value],
        placers: Sequence[Placer],
    ) -> None:
        self.driver, self.fused = driver, fused
        self.addresses: dict[Node, Value] = {}
        self.results: dict[Node, list[Value]] = {}
        self._input_address = input_address
        self._input_numbers = {port.name: n for n, port in enumerate(fused.graph.inputs)}
        self._placers = dict(zip(map(fused.owner_of, fused.outputs.values()), placers, strict=True))
        # Each check is made as soon as the last of its symbols is set, or else at the start.
        setters = [group.root for group in fused.groups if group.root.defines]
        turns = {symbol: turn for turn, node in enumerate(setters) for symbol in node.defines}
        self._checks: dict[Node | None, list[Callable[[], None]]] = defaultdict(list)

        def add(symbols: Iterable[Symbol], check: Callable[[], None]) -> None:
            last = max((turns[symbol] for symbol in symbols if symbol in turns), default=None)
            self._checks[None if last is None else setters[last]].append(check)

        for shape, origin in shapes_to_count(fused.graph).items():
            add(symbols_of(*shape), partial(driver.services.require_countable, shape, origin))
        for condition in fused.graph.requirements:
            add(condition.symbols, partial(driver.services.require, condition))

    def address(self, node: Node) -> Value:
        node = self.fused.owner_of(self.fused.buffer_of(node))
        if node.op is ops.CONSTANT:
            return self.driver.weight_address(node)
        if node.op is ops.INPUT:
            return self._input_address(self._input_numbers[node.attrs["name"]])
        return self.addresses[node]

    def place(self, node: Node) -> None:
        """Find memory for a tensor that is about to be computed."""
        if node in self.fused.aliases:
            return
        size = bytes_of(node, self.fused.layouts[node])
        placer = self._placers.get(node)
        self.addresses[node] = placer(size) if placer else self.driver.slot_address(node, size)

    def check_sizes(self, setter: Node | None = None) -> None:
        """Check what a node's symbols decide, or what is decided before any node runs."""
        for check in self._checks[setter]:
            check()


def _measure(run: GraphRun, node: Node) -> None:
    b = run.driver.b
    values = b.pointer(
        run.driver.readable(run.address(node.inputs[0]), 8 * len(node.defines)), dtypes.int64
    )
    for number, symbol in enumerate(node.defines):
        b.bind(symbol, b.load(values, number))
    for condition in node.bounds_checks:
        run.driver.services.require(condition)


def _result(run: GraphRun, node: Node) -> None:
    run.addresses[node] = run.results[node.inputs[0]][node.attrs["position"]]


def _host_call(run: GraphRun, node: Node) -> None:
    run.place(node)
    tensors, attrs = (*node.inputs, node), node.attrs
    ranks = tuple(tensor.rank for tensor in tensors)
    request = HostCall(attrs["function"], attrs["options"], attrs["signature"], ranks, node.origin)
    run.driver.services.ask(request, [w for x in tensors for w in (run.address(x), *x.shape)])


def _is_set(driver: Driver, flag: Value) -> Value:
    return driver.b.load(driver.b.pointer(driver.readable(flag, 1), dtypes.bool_))


class _Sizes:
    """The symbols that a branch or a loop defines, while they are still changing."""

    def __init__(self, b: Builder, node: Node) -> None:
        self._b, self._shapes = b, node.attrs["shapes"]
        self.variables = {symbol: b.variable(b.index(0)) for symbol in node.defines}

    def given_by(self, shapes: Sequence[Shape]) -> Iterator[tuple[Symbol, Dim]]:
        for declared, shape in zip(self._shapes, shapes, strict=False):
            yield from ((a, b) for a, b in zip(declared, shape, strict=True) if a in self.variables)

    def set(self, shapes: Sequence[Shape]) -> None:
        """Take them from the shapes of the first few results."""
        for symbol, size in self.given_by(shapes):
            self.variables[symbol].set(self._b.index(size))

    def bind(self) -> None:
        for symbol, variable in self.variables.items():
            self._b.bind(symbol, variable.get())


def _branch(run: GraphRun, node: Node) -> None:
    driver, b = run.driver, run.driver.b
    condition, *operands = map(run.address, node.inputs)
    sizes = _Sizes(b, node)
    results = [b.variable(b.index(0)) for _ in node.attrs["shapes"]]
    placers = [driver.growable_placer(driver.plan.new_growables()) for _ in results]

    def emit(name: str) -> None:
        body = run.fused.bodies[node.attrs[name]]
        _assign(results, _run_graph(driver, body, operands.__getitem__, placers))
        sizes.set([output.shape for output in body.graph.outputs.values()])

    with b.when(_is_set(driver, condition)):
        emit("then")
    with b.otherwise():
        emit("otherwise")
    sizes.bind()
    run.results[node] = [result.get() for result in results]


def _loop(run: GraphRun, node: Node) -> None:
    """A part of the state that isn't updated in place has two slots, which trips take in turn."""
    driver, b, services = run.driver, run.driver.b, run.driver.services
    body, carried = run.fused.bodies[node.attrs["body"]], node.attrs["carried"]
    trip, limit, outputs = node.defines[0], node.attrs["limit"], list(body.graph.outputs.values())
    pairs = [driver.plan.new_growables(2) for _ in range(carried)]
    stacks = [driver.plan.new_growables() for _ in outputs[carried:]]
    captured = list(map(run.address, node.inputs[carried:]))

    state = []
    for pair, initial in zip(pairs, node.inputs, strict=False):
        size = initial.size * initial.dtype.itemsize
        state.append(b.variable(services.reserve(pair, size)))
        driver.copy(state[-1].get(), run.address(initial), size)
    sizes = _Sizes(b, node)
    sizes.set([initial.shape for initial in node.inputs[:carried]])

    # The length so far of each result that is joined.
    lengths = {n: node.attrs["shapes"][n][0] for n in range(len(outputs)) if is_joined(node, n)}

    def on_top_of(stack: int, position: int) -> Placer:
        def place(size: Dim) -> Value:
            is_stacked, itemsize = position not in lengths, outputs[position].dtype.itemsize
            filled = trip * size if is_stacked else lengths[position] * itemsize
            return services.reserve(stack, filled + size, filled) + filled

        return place

    def shape_after_trip(position: int, output: Node) -> Shape:
        if position in lengths:
            return (lengths[position] + output.size,)
        return output.shape if position < carried else (trip + 1, *output.shape)

    with b.repeat():
        sizes.bind()
        if limit is not None:
            b.break_if(b.index(trip) >= limit)
        if node.attrs["conditional"]:
            b.break_if(~_is_set(driver, state[0].get()))
        services.poll()
        inputs = [*(part.get() for part in state), *captured]
        placers = [driver.growable_placer(pair + (trip + 1) % 2) for pair in pairs]
        placers += map(on_top_of, stacks, range(carried, len(outputs)))
        addresses = _run_graph(driver, body, inputs.__getitem__, placers)
        _assign(state, addresses[:carried])
        shapes = [shape_after_trip(n, x) for n, x in enumerate(outputs)]
        changing = {trip, *lengths.values(), *dict(sizes.given_by(shapes[:carried]))}
        reason = f"{node.origin or 'a loop'}: the values that it stacks must all have one shape"
        for symbol, size in sizes.given_by(shapes):
            if symbol not in changing:
                services.require(Condition(size, "==", symbol, reason), b.index(trip).equals(0))
        sizes.set(shapes)
        sizes.variables[trip].set(b.index(trip + 1))
    sizes.bind()
    run.results[node] = [*(part.get() for part in state), *(services.reserve(s, 0) for s in stacks)]


def _assign(variables: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)


_EMITTERS: dict[Op, Callable[[GraphRun, Node], None]] = {
    ops.MEASURE: _measure,
    ops.RESULT: _result,
    ops.HOST_CALL: _host_call,
    ops.IF: _branch,
    ops.LOOP: _loop,
}
