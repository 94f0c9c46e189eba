"""The template that runs a user's kernel on the CPU."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from tensorkiln import dtypes
from tensorkiln.abi import DIVERGED, Grid
from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.kernels.context import Schedule
from tensorkiln.backends.kernels.polling import StopPoints
from tensorkiln.backends.kernels.procedure_writer import Checks, ProcedureWriter, report
from tensorkiln.backends.kernels.user_kernels import (
    check_numbers,
    element_strides,
    kernel_arguments,
)
from tensorkiln.loops import Builder, Value
from tensorkiln.symbolic import ceil_div, maximum, product

if TYPE_CHECKING:
    from tensorkiln.simulator.task_builder import TaskBuilder

# Groups may differ in their work, so there are many tasks for threads to take from each other.
MAX_TASKS = 256
# What a thread's loops cost is unknown, so a launch that has any is taken to be worth sharing out.
COST_OF_A_LOOP = 1 << 12
COST_OF_A_TRIP = 16
# The two words that follow a launch's `Grid`.
HEAD, THREAD_SCRATCH = max(Grid) + 1, max(Grid) + 2


def launch(k: CpuContext) -> Schedule:
    """Each task hands some groups to the function that the simulator makes of the kernel."""
    from tensorkiln import simulator  # few models need it

    b, procedure, grid = k.b, k.anchor.attrs["procedure"], k.anchor.attrs["grid"]
    arguments = kernel_arguments(k)
    inner = Builder(f"{k.name}_{procedure.name}", procedure.group)
    given = {
        x: inner.parameter(f"argument{n}", y.type) for n, (x, y) in enumerate(arguments.items())
    }
    checks = Checks(inner.parameter("fault", k.fault.type), check_numbers(k))
    given.update(zip(procedure.group_ids, map(inner.group_id, range(3)), strict=True))
    ProcedureWriter(inner, procedure, given, procedure.wave, checks, element_strides(k)).write()
    function, info = simulator.native(inner.function, k.target, procedure.wave, _allow_stops)

    share = maximum(ceil_div(product(grid), MAX_TASKS), 1)
    record = b.local(dtypes.int64, THREAD_SCRATCH + 1)
    fields = {**dict(enumerate(grid, Grid.SIZES)), Grid.GROUPS_IN_TASK: share, Grid.SITE: 0}
    for field, value in fields.items():
        b.store(record, field, value)
    b.store(record, HEAD, b.address(k.fault))
    b.store(record, THREAD_SCRATCH, b.address(k.thread_scratch))
    b.store(record, Grid.ARGUMENTS, b.address(_addresses_of(b, [*arguments.values(), k.fault])))
    b.call(function, record, k.task, k.scratch(dtypes.int64, ceil_div(info.scratch_bytes, 8)))
    with b.when(b.load(record, Grid.SITE).differs(0)):
        report(k.fault, k.check(k.anchor), 0, DIVERGED)
    cost = sum(COST_OF_A_LOOP if x.action == "while" else 8 for x in procedure.body.walk())
    return Schedule(
        ceil_div(product(grid), share), product(grid) * math.prod(procedure.group) * cost
    )


def _allow_stops(b: "TaskBuilder") -> None:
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
