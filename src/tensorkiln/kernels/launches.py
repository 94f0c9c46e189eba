"""The templates that run a user's kernel inside a model. Every index is checked."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from tensorkiln import dtypes, ops
from tensorkiln.abi import DIVERGED, Grid
from tensorkiln.graph import Node, unflatten
from tensorkiln.graph.procedures import Procedure, Step
from tensorkiln.kernels.context import Context
from tensorkiln.kernels.kernel import Schedule
from tensorkiln.kernels.polling import StopPoints
from tensorkiln.kernels.procedures import Checks, ProcedureWriter, report
from tensorkiln.loops import Builder, Value
from tensorkiln.ops.launches import Packed, sources
from tensorkiln.symbolic import ceil_div, maximum, product

if TYPE_CHECKING:
    from tensorkiln.simulator.workbench import Workbench

# Groups may differ in their work, so there are many tasks for threads to take from each other.
MOST_TASKS = 256
# What a thread's loops cost is unknown, so a launch that has any is taken to be worth sharing out.
COST_OF_A_LOOP = 1 << 12
COST_OF_A_TRIP = 16
# The two words that follow a launch's `Grid`.
HEAD, THREAD_SCRATCH = max(Grid) + 1, max(Grid) + 2


def launch_on_gpu(k: Context) -> Schedule:
    b, procedure, grid = k.b, k.anchor.attrs["procedure"], k.anchor.attrs["grid"]
    b.function.group = procedure.group
    given = _arguments(k)
    ids = reversed(unflatten(k.task, grid[::-1]))
    given.update(zip(procedure.group_ids, map(b.index, ids), strict=True))
    checks = Checks(k.fault, _numbering(k))
    ProcedureWriter(b, procedure, given, k.target.wave, checks, _strides(k)).write()
    return Schedule(product(grid))


def launch_on_cpu(k: Context) -> Schedule:
    """Each task hands some groups to the function that the simulator makes of the kernel."""
    from tensorkiln import simulator  # few models need it

    b, procedure, grid = k.b, k.anchor.attrs["procedure"], k.anchor.attrs["grid"]
    arguments = _arguments(k)
    inner = Builder(f"{k.name}_{procedure.name}", procedure.group)
    given = {
        x: inner.parameter(f"argument{n}", y.type) for n, (x, y) in enumerate(arguments.items())
    }
    checks = Checks(inner.parameter("fault", k.fault.type), _numbering(k))
    given.update(zip(procedure.group_ids, map(inner.group_id, range(3)), strict=True))
    ProcedureWriter(inner, procedure, given, procedure.wave, checks, _strides(k)).write()
    function, manual = simulator.native(inner.function, k.target, procedure.wave, _allow_stops)

    share = maximum(ceil_div(product(grid), MOST_TASKS), 1)
    record = b.local(dtypes.int64, THREAD_SCRATCH + 1)
    fields = {**dict(enumerate(grid, Grid.SIZES)), Grid.GROUPS_IN_TASK: share, Grid.SITE: 0}
    for field, value in fields.items():
        b.store(record, field, value)
    b.store(record, HEAD, b.address(k.fault))
    b.store(record, THREAD_SCRATCH, b.address(k.thread_scratch))
    b.store(record, Grid.ARGUMENTS, b.address(_addresses_of(b, [*arguments.values(), k.fault])))
    b.call(function, record, k.task, k.scratch(dtypes.int64, ceil_div(manual.scratch_bytes, 8)))
    with b.when(b.load(record, Grid.SITE).differs(0)):
        report(k.fault, k.check(k.anchor), 0, DIVERGED)
    cost = sum(COST_OF_A_LOOP if x.action == "while" else 8 for x in procedure.body.walk())
    return Schedule(
        ceil_div(product(grid), share), product(grid) * math.prod(procedure.group) * cost
    )


def _allow_stops(b: "Workbench") -> None:
    """A user's loop may never end."""
    head, scratch = b.load(b.grid, HEAD), b.load(b.grid, THREAD_SCRATCH)
    points = StopPoints(b, b.pointer(head, dtypes.int64), b.pointer(scratch, dtypes.uint8))
    b.each_trip = partial(points.after, COST_OF_A_TRIP)


def _addresses_of(b: Builder, values: Sequence[Value]) -> Value:
    """As a GPU's driver takes them: an array with a pointer to each."""
    words, addresses = (b.local(dtypes.int64, len(values)) for _ in range(2))
    for number, value in enumerate(values):
        plain = b.address(value) if value.type.space else value
        b.store(b.pointer(b.offset(words, number), plain.dtype), 0, plain)
        b.store(addresses, number, b.address(b.offset(words, number)))
    return addresses


def _arguments(k: Context) -> dict[Node, Value]:
    b, node = k.b, k.anchor
    procedure: Procedure = node.attrs["procedure"]
    given = dict(zip(procedure.group_counts, map(b.index, node.attrs["grid"]), strict=True))
    storage = procedure.storage
    for parameter, source in sources(procedure, node.attrs["shapes"]).items():
        if isinstance(source, Packed):
            start, shape = b.offset(k.output.pointer, source.start), source.shape
            given[parameter] = (
                start if start.dtype == parameter.dtype else b.pointer(start, parameter.dtype)
            )
        elif parameter in storage:
            shape = node.inputs[source].shape
            given[parameter] = k.locate(node.inputs[source], (0,) * len(shape))
        else:
            given[parameter] = k.load(node.inputs[source], ())
            continue
        given.update(zip(storage[parameter].shape, map(b.index, shape), strict=True))
    return given


def _strides(k: Context) -> Mapping[Node, int]:
    procedure: Procedure = k.anchor.attrs["procedure"]
    return {x: k.anchor.dtype.itemsize // x.dtype.itemsize for x in procedure.written}


def _numbering(k: Context) -> Callable[[Step, int], int | None]:
    storage = k.anchor.attrs["procedure"].storage

    def number(access: Step, axis: int) -> int | None:
        array = storage[access.operands[0]]
        index, size = access.operands[1 + axis], array.shape[axis]
        if index.op is size.op is ops.CONSTANT and 0 <= index.attrs["value"] < size.attrs["value"]:
            return None
        return k.check(k.anchor, f", for '{array.name}' at {access.line}")

    return number
