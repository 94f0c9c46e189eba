"""Generates the driver, the one function that a run calls: it places buffers and runs kernels."""

from collections.abc import Sequence
from functools import cache

from tensorkiln import dtypes, ops
from tensorkiln.abi import RUN, THREADS, Fault, Frame, Pool, symbols_in_frame
from tensorkiln.compiler.memory import FAULT_RECORD_BYTES, MemoryPlan
from tensorkiln.compiler.threading import WORDS, launch_function
from tensorkiln.graph import FusedGraph, Node
from tensorkiln.kernels.lowering import Launch
from tensorkiln.loops import Builder, Function, Value

# Work that is over in a couple of microseconds isn't worth handing to another core.
LEAST_COST_FOR_THREADS = 16384
CLOCK_MONOTONIC = 1


def driver_function(fused: FusedGraph, launches: Sequence[Launch], plan: MemoryPlan) -> Function:
    b = Builder(RUN)
    frame = b.parameter("frame", WORDS)
    symbols = symbols_in_frame(fused.graph.inputs)
    for number, symbol in enumerate(symbols, len(Frame)):
        b.bind(symbol, b.load(frame, number))
    workspace = b.load(frame, Frame.WORKSPACE)
    fault = b.pointer(workspace, dtypes.int64)

    slots = [workspace + plan.slots_start]
    for size in plan.slot_bytes[:-1]:
        slots.append(slots[-1] + size)
    inputs = {port.name: number for number, port in enumerate(fused.graph.inputs)}
    outputs = {node: number for number, node in enumerate(fused.outputs.values(), len(inputs))}

    def address_of(node: Node) -> Value:
        if node in plan.slot_of:
            return slots[plan.slot_of[node]]
        if node.op is ops.CONSTANT:
            return b.load(frame, Frame.WEIGHTS) + plan.weight_offsets[node]
        number = inputs[node.attrs["name"]] if node.op is ops.INPUT else outputs[node]
        handle = b.load(frame, len(Frame) + len(symbols) + number)
        return b.load(b.pointer(handle + b.load(frame, Frame.DATA_OFFSET), dtypes.int64))

    most = max((len(x.group.inputs) + len(x.symbols) for x in launches), default=0)
    arguments = b.local(dtypes.int64, 2 + most)
    b.store(arguments, 0, workspace)
    b.store(fault, Fault.CHECK, 0)
    callers_mode = b.swap_float_mode()
    b.call(_clock_function(), frame, 0)
    for number, launch in enumerate(launches, 1):
        group, kernel = launch.group, launch.kernel
        words = [*map(address_of, (*group.inputs, group.root)), *map(b.index, launch.symbols)]
        for position, word in enumerate(words, 1):
            b.store(arguments, position, word)
        tasks, cost = map(launch.size, (kernel.schedule.tasks, kernel.schedule.cost))
        threads = b.select(b.below(cost, LEAST_COST_FOR_THREADS), 1, THREADS)
        function = b.address_of(kernel.function)
        b.call(
            _step_function(), frame, number, function, arguments, plan.scratch_bytes, tasks, threads
        )
        if kernel.checks:
            with b.when(b.load(fault, Fault.CHECK).differs(0)):
                b.swap_float_mode(callers_mode)
                b.return_(number)
    b.swap_float_mode(callers_mode)
    return b.function


@cache
def _step_function() -> Function:
    b = Builder("step")
    frame, number, kernel = (
        b.parameter("frame", WORDS),
        b.parameter("number"),
        b.parameter("kernel"),
    )
    arguments = b.address(b.parameter("arguments", WORDS))
    scratch = b.load(frame, Frame.WORKSPACE) + FAULT_RECORD_BYTES
    pool = b.pointer(b.load(frame, Frame.POOL), dtypes.int64)
    rest = map(b.parameter, ("scratch_bytes", "tasks", "threads"))
    b.call(launch_function(), pool, kernel, arguments, scratch, *rest)
    b.call(_clock_function(), frame, number)
    return b.function


@cache
def _clock_function() -> Function:
    """Notes the time, if the run is being profiled."""
    b = Builder("clock")
    frame, number = b.parameter("frame", WORDS), b.size_parameter("number")
    times = b.load(frame, Frame.TIMES)
    with b.when(times.differs(0)):
        pool = b.pointer(b.load(frame, Frame.POOL), dtypes.int64)
        timespec = b.offset(b.pointer(times, dtypes.int64), 2 * number)
        b.call(b.load(pool, Pool.CLOCK), CLOCK_MONOTONIC, timespec)
    return b.function
