"""The functions that a rewritten kernel calls. Out of line, they keep it quick to compile."""

import math
from enum import IntEnum
from functools import cache

from tensorkiln import dtypes
from tensorkiln.abi import Fault, Grid
from tensorkiln.loops import Builder, Function, Value, pointer_to
from tensorkiln.simulator.regions import RUNNING
from tensorkiln.symbolic import ceil_div

WORDS, MARKS = pointer_to(dtypes.int64), pointer_to(dtypes.int16)
ARRAY_ALIGNMENT = 16  # and no access needs more
CHUNK = 32  # marks in a vector. It divides every wave
BLOCK = 64  # bytes, to which all parts of the scratch memory are rounded


class Head(IntEnum):
    """The start of the scratch memory. Shared memory follows it, and then its two shadows."""

    GRID = 0
    GROUP = 1
    THREAD = 2
    SHARED_BYTES = 3
    DECOY = 8  # a bad access goes here instead
    SIZE = 32


class Use(IntEnum):
    """Two threads race if the bits of their uses add up to `WRITE`."""

    READ = 1
    ATOMIC = 2
    WRITE = 3


# A shadow has an int32 for each grain of shared memory: 0, or a use, a site and a thread.
SITE_SHIFT, USE_SHIFT = 10, 29
THREAD_BITS, USE_BITS = (1 << SITE_SHIFT) - 1, Use.WRITE << USE_SHIFT


@cache
def report() -> Function:
    """Records a fault of the thread in the head, unless one came before. Gives the decoy."""
    b = Builder("simulator.report")
    head, site = b.parameter("head", WORDS), b.size_parameter("site")
    fields = {x: b.parameter(x.name) for x in (Grid.FAULT, Grid.PLACE, Grid.OTHER, Grid.OTHER_SITE)}
    fields |= {Grid.GROUP: b.load(head, Head.GROUP), Grid.THREAD: b.load(head, Head.THREAD)}
    grid = b.pointer(b.load(head, Head.GRID), dtypes.int64)
    with b.when(b.compare_swap(grid, Grid.SITE, 0, site + 1)):
        for field, value in fields.items():
            b.store(grid, field, value)
    b.return_(b.address(b.offset(head, Head.DECOY)))
    return b.function


def outside(b: Builder, place: Value, size: int, limit: Value) -> Value:
    """Whether `size` bytes from `place` aren't all within the first `limit`."""
    starts = b.apply("max", limit - (size - 1), 0)
    return b.bitcast(place, dtypes.uint64) >= b.bitcast(starts, dtypes.uint64)


@cache
def access(size: int, use: Use | None = None, grain: int = 0) -> Function:
    """Gives the address to use for `size` bytes. With a `use`, it looks for races too."""
    b = Builder(f"simulator.access.{size}.{use or 0}.{grain}")
    head = b.parameter("head", WORDS)
    site, address, start, limit = map(b.parameter, ("site", "address", "start", "limit"))
    place = address - start
    is_outside = outside(b, place, size, limit)
    with b.when(is_outside | (address & math.gcd(size, ARRAY_ALIGNMENT) - 1).differs(0)):
        fault = b.select(is_outside, Fault.BOUNDS, Fault.ALIGNMENT)
        b.return_(b.call(report(), head, site, fault, place, limit, 0))
    if use:
        shared, room = b.address(b.offset(head, Head.SIZE)), b.load(head, Head.SHARED_BYTES)
        with b.when(~outside(b, address - shared, 1, room)):
            shadow = b.pointer(shared + room, dtypes.int32)
            first, second = (
                b.let("grain", x >> grain.bit_length() - 1)
                for x in (address - shared, address - shared + room)
            )
            shadows = b.offset(shadow, first), b.offset(shadow, second)
            _note_use(b, head, site, place, shadows, size // grain, use)
    b.return_(address)
    return b.function


def _note_use(
    b: Builder,
    head: Value,
    site: Value,
    place: Value,
    shadows: tuple[Value, Value],
    grains: int,
    use: Use,
) -> None:
    """The shadows hold the first thread that came since the last barrier, and one of the others.

    That is enough, because until there is a race, many threads can only all have the same use.
    """
    thread = b.convert(b.load(head, Head.THREAD), dtypes.int32)
    mine = thread | b.convert(site, dtypes.int32) << SITE_SHIFT | use << USE_SHIFT

    def is_foreign(record: Value) -> Value:
        return record.differs(0) & (record & THREAD_BITS).differs(thread)

    def clashes(record: Value) -> Value:
        return is_foreign(record) & ((record | mine) & USE_BITS).equals(USE_BITS)

    lanes = b.lanes(0, grains)
    first, second = (b.load(shadow, lanes) for shadow in shadows)
    with b.when(b.any(clashes(first) | clashes(second))):
        rivals = b.select(clashes(first), first, b.select(clashes(second), second, 0))
        rival = b.extract(rivals, 0)
        for lane in range(1, grains):
            rival = b.apply("max", rival, b.extract(rivals, lane))
        rival = b.convert(rival & ~USE_BITS, dtypes.int64)
        details = place, rival & THREAD_BITS, rival >> SITE_SHIFT
        b.return_(b.call(report(), head, site, Fault.RACE, *details))
    is_stronger = ~is_foreign(first) & (mine & ~first & USE_BITS).differs(0)
    b.store(shadows[0], lanes, b.select(is_stronger, first & USE_BITS | mine, first))
    b.store(shadows[1], lanes, b.select(is_foreign(first), mine, second))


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
    """Changes one mark to another. Gives 1 if any thread had it."""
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
def meet() -> Function:
    """In each run of `width` threads, all or none must be running. Gives 1 after a fault."""
    b = Builder("simulator.meet")
    head, site, marks = b.parameter("head", WORDS), b.parameter("site"), b.parameter("marks", MARKS)
    count, width = b.size_parameter("count"), b.let("width", b.parameter("width"), low=1)
    with b.range(ceil_div(count, width), name="run") as run:
        leader = run * width
        leads = b.load(marks, leader).equals(RUNNING)
        with b.range(leader + width, start=leader, step=CHUNK) as first:
            runs = b.load(marks, b.lanes(first, CHUNK)).equals(RUNNING)
            is_parted = b.any((runs ^ leads) & b.lanes_below(first, CHUNK, count))
            with b.when(is_parted), b.range(first + CHUNK, start=first) as thread:
                with b.when(b.load(marks, thread).equals(RUNNING) ^ leads):
                    b.store(head, Head.THREAD, b.select(leads, leader, thread))
                    absent = b.select(leads, thread, leader)
                    b.call(report(), head, site, Fault.DIVERGENCE, 0, absent, 0)
                    b.return_(1)
    return b.function
