"""The functions that a rewritten kernel calls. Out of line, they keep it quick to compile.

To find races, two shadows have an int32 for each grain of shared memory: 0, or a use, a site and a
thread. They tell of the first thread that came since the last barrier, and of one other. That is
enough, because until there is a race, many threads can only all have the same use.
"""

import math
from enum import IntEnum
from functools import cache

from tensorkiln import dtypes
from tensorkiln.abi import Fault, Grid
from tensorkiln.loops import Builder, Function, Value, ValueType, pointer_to
from tensorkiln.simulator.regions import RETURNED, RUNNING
from tensorkiln.symbolic import ceil_div, minimum

WORDS, MARKS = pointer_to(dtypes.int64), pointer_to(dtypes.int16)
ARRAY_ALIGNMENT = 16  # and no access needs more
CHUNK = 32  # marks in a vector. It divides every wave
BLOCK = 64  # bytes, to which all parts of the scratch memory are rounded


class GroupHeader(IntEnum):
    """The start of the scratch memory. Shared memory follows it."""

    GRID = 0
    GROUP = 1
    THREAD = 2
    SHARED_BYTES = 3
    SHADOWS = 4  # two addresses
    DECOY = 8  # a bad access goes here instead
    SIZE = 32


@cache
def report() -> Function:
    """Records a fault of the thread in the head, unless one came before. Gives the decoy."""
    b = Builder("simulator.report")
    head, site = b.parameter("head", WORDS), b.size_parameter("site")
    fields = {x: b.parameter(x.name) for x in (Grid.FAULT, Grid.PLACE, Grid.OTHER, Grid.OTHER_SITE)}
    fields |= {
        Grid.GROUP: b.load(head, GroupHeader.GROUP),
        Grid.THREAD: b.load(head, GroupHeader.THREAD),
    }
    grid = b.pointer(b.load(head, GroupHeader.GRID), dtypes.int64)
    with b.when(b.atomic_replace(grid, Grid.SITE, 0, site + 1).equals(0)):
        for field, value in fields.items():
            b.store(grid, field, value)
    b.return_(b.address(b.offset(head, GroupHeader.DECOY)))
    return b.function


@cache
def report_lane(lanes: int) -> Function:
    """Reports the first of some accesses out of bounds. The head has the first lane's thread."""
    b = Builder(f"simulator.report_lane.{lanes}")
    head, site = b.parameter("head", WORDS), b.parameter("site")
    strays = b.parameter("strays", ValueType(dtypes.bool_, lanes))
    places, limit = b.parameter("places", ValueType(dtypes.int64, lanes)), b.parameter("limit")
    flags, numbers = b.local(dtypes.bool_, lanes), b.local(dtypes.int64, lanes)
    b.store(flags, b.lanes(0, lanes), strays)
    b.store(numbers, b.lanes(0, lanes), places)
    with b.range(lanes, name="lane") as lane, b.when(b.load(flags, lane)):
        b.store(head, GroupHeader.THREAD, b.load(head, GroupHeader.THREAD) + lane)
        b.return_(b.call(report(), head, site, Fault.BOUNDS, b.load(numbers, lane), limit, 0))
    return b.function


def outside(b: Builder, place: Value, size: int, limit: Value) -> Value:
    """Whether `size` bytes from `place` aren't all within the first `limit`."""
    starts = b.apply("max", limit - (size - 1), 0)
    return b.bitcast(place, dtypes.uint64) >= b.bitcast(starts, dtypes.uint64)


@cache
def fill() -> Function:
    b = Builder("simulator.fill")
    start = b.pointer(b.parameter("start"), dtypes.uint8)
    size, byte = b.size_parameter("size"), b.convert(b.parameter("byte"), dtypes.uint8)
    with b.range(size, step=BLOCK) as first:
        b.store(start, b.lanes(first, BLOCK), byte)
    return b.function


@cache
def move() -> Function:
    """Changes one mark to another in every thread. Gives 1 if any had the old mark."""
    b = Builder("simulator.move")
    marks, count = b.parameter("marks", MARKS), b.size_parameter("count")
    old, new = (b.convert(b.parameter(name), dtypes.int16) for name in ("old", "new"))
    found = b.variable(b.constant(False, dtypes.bool_))
    with b.range(count, step=CHUNK) as first:
        lanes = b.lanes(first, CHUNK)
        chunk = b.load(marks, lanes)
        b.store(marks, lanes, b.select(chunk.equals(old), new, chunk))
        found.set(found.get() | b.any(chunk.equals(old) & b.lanes_below(first, CHUNK, count)))
    b.return_(b.convert(found.get(), dtypes.int64))
    return b.function


@cache
def meet(excused: int) -> Function:
    """In each run of `width` threads, all or none must be running, but for those with one mark.

    Gives 1 after a fault.
    """
    b = Builder(f"simulator.meet.{excused & 0xFFFF}")
    head, site, marks = b.parameter("head", WORDS), b.parameter("site"), b.parameter("marks", MARKS)
    count, width = b.size_parameter("count"), b.let("width", b.parameter("width"), low=1)

    def sides(mark: Value) -> tuple[Value, Value]:
        """Whether a thread is here, and whether it is missed."""
        return mark.equals(RUNNING), mark.differs(RUNNING) & mark.differs(excused)

    with b.range(ceil_div(count, width), name="run") as run:
        leader, end = run * width, minimum((run + 1) * width, count)
        found = [b.variable(b.constant(False, dtypes.bool_)) for _ in range(2)]
        with b.range(end, start=leader, step=CHUNK) as first:
            chunk, exists = b.load(marks, b.lanes(first, CHUNK)), b.lanes_below(first, CHUNK, count)
            for flag, side in zip(found, sides(chunk), strict=True):
                flag.set(flag.get() | b.any(side & exists))
        with b.when(found[0].get() & found[1].get()):
            here, missed = firsts = [b.variable(b.index(end)) for _ in range(2)]
            with b.range(end, start=leader) as thread:
                for lowest, side in zip(firsts, sides(b.load(marks, thread)), strict=True):
                    lowest.set(b.select(side & (lowest.get() > thread), thread, lowest.get()))
            has_returned = b.load(marks, b.let("missed", missed.get())).equals(RETURNED)
            b.store(head, GroupHeader.THREAD, here.get())
            details = b.convert(has_returned, dtypes.int64), missed.get(), 0
            b.call(report(), head, site, Fault.DIVERGENCE, *details)
            b.return_(1)
    return b.function


class Use(IntEnum):
    """Two threads race if the bits of their uses add up to `WRITE`."""

    READ = 1
    ATOMIC = 2
    WRITE = 3


SITE_SHIFT, USE_SHIFT = 10, 29
THREAD_BITS, USE_BITS = (1 << SITE_SHIFT) - 1, Use.WRITE << USE_SHIFT


@cache
def access(size: int, use: Use | None = None, grain: int = 0) -> Function:
    """Gives the address to use for `size` bytes. With a `use`, it looks for races too."""
    b = Builder(f"simulator.access.{size}.{use or 0}.{grain}")
    head = b.parameter("head", WORDS)
    site, address, start, limit = map(b.parameter, ("site", "address", "start", "limit"))
    place = address - start
    with b.when(outside(b, place, size, limit)):
        b.return_(b.call(report(), head, site, Fault.BOUNDS, place, limit, 0))
    with b.when((address & math.gcd(size, ARRAY_ALIGNMENT) - 1).differs(0)):
        b.return_(b.call(report(), head, site, Fault.ALIGNMENT, place, limit, 0))
    if use:
        within = address - b.address(b.offset(head, GroupHeader.SIZE))
        room = b.load(head, GroupHeader.SHARED_BYTES)
        with b.when(b.bitcast(within, dtypes.uint64) < b.bitcast(room, dtypes.uint64)):
            first = b.let("grain", within >> grain.bit_length() - 1)
            # Most accesses read what two threads have read already, and so change nothing.
            others = b.load(_shadow(b, head, 1), b.lanes(first, size // grain))
            is_news = b.any((others >> USE_SHIFT).differs(use))
            with b.when(use == Use.WRITE or is_news):
                b.return_(b.call(_note(size // grain, use), head, site, address, place, first))
    b.return_(address)
    return b.function


def _shadow(b: Builder, head: Value, number: int) -> Value:
    return b.pointer(b.load(head, GroupHeader.SHADOWS + number), dtypes.int32)


@cache
def _note(grains: int, use: Use) -> Function:
    b = Builder(f"simulator.note.{grains}.{use}")
    head = b.parameter("head", WORDS)
    site, address, place = map(b.parameter, ("site", "address", "place"))
    lanes = b.lanes(b.size_parameter("grain"), grains)
    thread = b.convert(b.load(head, GroupHeader.THREAD), dtypes.int32)
    mine = thread | b.convert(site, dtypes.int32) << SITE_SHIFT | use << USE_SHIFT

    def is_foreign(record: Value) -> Value:
        return record.differs(0) & (record & THREAD_BITS).differs(thread)

    def clashes(record: Value) -> Value:
        return is_foreign(record) & ((record | mine) & USE_BITS).equals(USE_BITS)

    shadows = _shadow(b, head, 0), _shadow(b, head, 1)
    first, other = (b.load(shadow, lanes) for shadow in shadows)
    with b.when(b.any(clashes(first) | clashes(other))):
        one, two = (b.load(shadow, lanes) for shadow in shadows)  # again, or this would be hoisted
        rivals = b.select(clashes(one), one, b.select(clashes(two), two, 0))
        rival = b.extract(rivals, 0)
        for lane in range(1, grains):
            rival = b.apply("max", rival, b.extract(rivals, lane))
        rival = b.convert(rival & ~USE_BITS, dtypes.int64)
        details = place, rival & THREAD_BITS, rival >> SITE_SHIFT
        b.return_(b.call(report(), head, site, Fault.RACE, *details))
    is_stronger = ~is_foreign(first) & (mine & ~first & USE_BITS).differs(0)
    b.store(shadows[0], lanes, b.select(is_stronger, first & USE_BITS | mine, first))
    b.store(shadows[1], lanes, b.select(is_foreign(first), mine, other))
    b.return_(address)
    return b.function
