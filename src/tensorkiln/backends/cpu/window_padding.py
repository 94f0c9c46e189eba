"""Windows read through addresses, so padding costs a select for each tap, outside the hot loop."""

from collections.abc import Sequence

from tensorkiln.backends.cpu.context import CpuContext
from tensorkiln.backends.cpu.simd import sweep
from tensorkiln.backends.kernels.index_maps import is_inside
from tensorkiln.graph import Node
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, Shape, round_up


def filled_run(k: CpuContext, length: Dim, value: float) -> Value:
    """The address of `length` copies of what padding holds."""
    dtype = k.anchor.dtype
    lanes = k.target.lanes(dtype)
    run = k.scratch(dtype, round_up(length, lanes))
    for step in sweep(k.b, round_up(length, lanes), lanes):
        k.b.store(run, step.position, value)
    return k.b.address(run)


def tap_address(
    k: CpuContext, x: Node, index: Shape, padded: Sequence[bool], filler: Value | None
) -> Value:
    """The address of an element of `x`, or of the filler if the index is outside a padded axis."""
    return or_filler(k.b.address(k.locate(x, index)), index[2:], x.shape[2:], padded, filler)


def or_filler(
    address: Value, position: Shape, sizes: Shape, padded: Sequence[bool], filler: Value | None
) -> Value:
    if filler is None:
        return address
    b = address.builder
    return b.select(is_inside(b, position, sizes, padded), address, filler)
