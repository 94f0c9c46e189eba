"""Generates the driver, the one function that a run calls: it places buffers and runs kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial

from tensorkiln import dtypes, ops
from tensorkiln.abi import HEAD_BYTES, RUN, THREADS, Frame, Head, Tally, symbols_in_frame
from tensorkiln.compiler import control
from tensorkiln.compiler.counting import shapes_to_count
from tensorkiln.compiler.memory import SCRATCH_GAP, MemoryPlan, bytes_of
from tensorkiln.compiler.services import Services
from tensorkiln.compiler.threading import launch_function
from tensorkiln.graph import FusedGraph, Group, Node
from tensorkiln.kernels.lowering import Launch
from tensorkiln.kernels.polling import FUEL, WORDS, nanoseconds
from tensorkiln.loops import Builder, Function, Value, reachable
from tensorkiln.runtime.image import Delivery
from tensorkiln.symbolic import Condition, Dim, Symbol, symbols_of

# Work that is over in a couple of microseconds isn't worth handing to another core.
LEAST_COST_FOR_THREADS = 16384

Placer = Callable[[Dim], Value]  # gives an address for an output of that many bytes


class Driver:
    """Building one writes `function`. A launch's number is its position in `launches`."""

    def __init__(
        self,
        model: FusedGraph,
        launches: Mapping[Group, Launch],
        plan: MemoryPlan,
        is_checked: bool = False,
    ) -> None:
        self.b = b = Builder("infer")
        self.plan, self._launches, self._is_checked = plan, launches, is_checked
        self._numbers = {group: number for number, group in enumerate(launches)}
        self._frame = b.parameter("frame", WORDS)
        self._symbols = symbols_in_frame(model.graph.inputs, model.appends)
        for number, symbol in enumerate(self._symbols, len(Frame)):
            b.bind(symbol, b.load(self._frame, number))
        self._workspace = b.load(self._frame, Frame.WORKSPACE)
        self._head = b.pointer(self._workspace, dtypes.int64)
        self.services = Services(b, self._head)
        self.kernels: dict[Function, int] = {}  # those that are launched by handle
        self._slots = [self._memory() + plan.slots_start]
        for size in plan.slot_bytes[:-1]:
            self._slots.append(self._slots[-1] + size)
        self._growable_scratch = plan.new_growables(bool(plan.needs_growable_scratch))
        most = max((len(x.group.inputs) + len(x.symbols) for x in launches.values()), default=0)
        self._arguments = b.local(dtypes.int64, 2 + most)
        b.store(self._arguments, 0, self._workspace)
        for field, word in {Head.CHECK: 0, Head.FUEL: FUEL, Head.NEXT_POLL: 0}.items():
            b.store(self._head, field, word)
        self._run_model(model)
        self.function = _in_ieee_mode(b.function)

    @property
    def functions(self) -> list[Function]:
        """Itself, and everything that it runs."""
        return reachable([self.function, *self.kernels])

    def _memory(self) -> Value:
        """Where the memory plan's workspace is."""
        return self._workspace

    def readable(self, address: Value, size: int) -> Value:
        """An address at which the driver itself can read a few of a tensor's bytes."""
        return address

    def copy(self, destination: Value, source: Value, size: Dim) -> None:
        self.b.call(_copy_function(), destination, source, size)

    def _stop_at_faults(self) -> None:
        """A run that has met a bad index leaves its inputs alone. This one has returned already."""

    def _callers_tensor(self, number: int) -> Value:
        b = self.b
        handle = b.load(self._frame, len(Frame) + len(self._symbols) + number)
        return b.load(b.pointer(handle + b.load(self._frame, Frame.DATA_OFFSET), dtypes.int64))

    def _run_model(self, model: FusedGraph) -> None:
        """An output whose shape depends on data is made in a slot, and handed over at the end."""
        graph, given = model.graph, set(self._symbols)
        late = {
            n: x for n, x in enumerate(graph.outputs.values()) if not symbols_of(*x.shape) <= given
        }

        def placer(number: int) -> Placer:
            if number in late:
                return self.growable_placer(self.plan.new_growables())
            return lambda _: self._callers_tensor(len(graph.inputs) + number)

        placers = list(map(placer, range(len(graph.outputs))))
        addresses = self.run_graph(model, self._callers_tensor, placers, is_body=False)
        for number, output in late.items():
            self.services.ask(Delivery(number), (addresses[number], *output.shape))

    def growable_placer(self, slot: Dim) -> Placer:
        return lambda size: self.services.reserve(slot, size)

    def run_graph(
        self,
        fused: FusedGraph,
        input_address: Callable[[int], Value],
        placers: Sequence[Placer],
        *,
        is_body: bool = True,
    ) -> list[Value]:
        """Emit a model or a body. Gives its outputs' addresses."""
        run = GraphRun(self, fused, input_address, placers)
        if is_body:  # the runtime has checked a model's own
            run.check_sizes()
        for group in fused.groups:
            if group.is_kernel:
                run.place(group.root)
                if fused.owner_of(group.root).op is ops.INPUT:
                    self._stop_at_faults()
                self._launch(group, [run.address(x) for x in (*group.inputs, group.root)])
            else:
                control.EMITTERS[group.root.op](run, group.root)
                if group.root.defines:
                    run.check_sizes(group.root)
        return [run.address(node) for node in fused.outputs.values()]

    def weight_address(self, node: Node) -> Value:
        return self.b.load(self._frame, Frame.WEIGHTS) + self.plan.weight_offsets[node]

    def slot_address(self, node: Node, size: Dim) -> Value:
        number, is_growable = self.plan.slot_of[node]
        if is_growable:
            return self.services.reserve(number, size)
        if self._is_checked:
            self.services.require(Condition(size, "<=", self.plan.slot_bytes[number], "its slot"))
        return self._slots[number]

    def _launch(self, group: Group, addresses: list[Value]) -> None:
        b, launch, number = self.b, self._launches[group], self._numbers[group]
        kernel, schedule = launch.kernel, launch.kernel.schedule
        for position, word in enumerate([*addresses, *map(b.index, launch.symbols)], 1):
            b.store(self._arguments, position, word)
        scratch, stride = self._workspace + HEAD_BYTES, self.plan.scratch_bytes
        if group in self.plan.needs_growable_scratch:
            stride = launch.scratch_bytes + SCRATCH_GAP
            scratch = self.services.reserve(self._growable_scratch, THREADS * stride)
        elif self._is_checked:
            self.services.require(Condition(launch.scratch_bytes, "<=", stride, "its scratch"))
        tasks, cost, flops = map(launch.size, (schedule.tasks, schedule.cost, schedule.flops))
        job = b.address_of(kernel.function), b.address(self._arguments), scratch, stride, tasks
        status = b.call(_step_function(), self._frame, number, flops, cost, THREADS, *job)
        with b.when(status.differs(0)):
            b.return_(status)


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
        if node in self.fused.takes_over:
            return
        size = bytes_of(node, self.fused.layouts[node])
        placer = self._placers.get(node)
        self.addresses[node] = placer(size) if placer else self.driver.slot_address(node, size)

    def check_sizes(self, setter: Node | None = None) -> None:
        """Check what a node's symbols decide, or what is decided before any node runs."""
        for check in self._checks[setter]:
            check()


def _in_ieee_mode(function: Function) -> Function:
    """Results mustn't depend on the floating-point mode that some other library left behind."""
    b = Builder(RUN)
    frame = b.parameter("frame", WORDS)
    callers_mode = b.swap_float_mode()
    status = b.call(function, frame)
    b.swap_float_mode(callers_mode)
    b.return_(status)
    return b.function


@cache
def _step_function() -> Function:
    """Launches a kernel, and keeps its tally if the run is being profiled. Gives the status."""
    b = Builder("step")
    frame, number = b.parameter("frame", WORDS), b.size_parameter("number")
    flops, cost, threads = map(b.parameter, ("flops", "cost", "threads"))
    job = [b.parameter(name) for name in ("kernel", "arguments", "scratch", "stride", "tasks")]
    pool, head = (b.pointer(b.load(frame, x), dtypes.int64) for x in (Frame.POOL, Frame.WORKSPACE))
    tallies, start = b.load(frame, Frame.TALLIES), b.variable(b.index(0))
    with b.when(tallies.differs(0)):
        start.set(nanoseconds(b, head))
    threads = b.select(cost < LEAST_COST_FOR_THREADS, 1, threads)
    b.call(launch_function(), pool, head, cost, *job, threads)
    with b.when(tallies.differs(0)):
        tally = b.offset(b.pointer(tallies, dtypes.int64), number * len(Tally))
        amounts = {Tally.NANOSECONDS: nanoseconds(b, head) - start.get(), Tally.FLOPS: flops}
        for field, amount in amounts.items():
            b.store(tally, field, b.load(tally, field) + amount)
    b.return_(b.select(b.load(head, Head.CHECK).differs(0), 1 + number, 0))
    return b.function


@cache
def _copy_function() -> Function:
    b = Builder("copy")
    destination, source = (b.pointer(b.parameter(name), dtypes.uint8) for name in ("to", "from"))
    size, step = b.size_parameter("size"), 32
    with b.range(size // step) as i:
        b.store(destination, b.lanes(step * i, step), b.load(source, b.lanes(step * i, step)))
    with b.range(size, start=size // step * step) as i:
        b.store(destination, i, b.load(source, i))
    return b.function
