"""The functions through which a checked kernel makes its accesses.

Two shadows have an int32 for each grain of shared memory: 0, or a use, a site and a thread. They
tell of the first thread that came since the last barrier, and of one other. That is enough,
because until there is a race, many threads can only all have the same use.
"""

import math
from enum import IntEnum
from functools import cache

from tensorkiln import dtypes
from tensorkiln.abi import Fault
from tensorkiln.loops import Builder, Function, Value
from tensorkiln.simulator.checks import ARRAY_ALIGNMENT, WORDS, GroupHeader, outside, report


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
