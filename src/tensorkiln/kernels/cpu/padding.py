"""Windows read through addresses, so padding costs a select for each tap, outside the hot loop."""

from collections.abc import Sequence

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.kernels.context import Context
from tensorkiln.kernels.cpu.vectors import sweep
from tensorkiln.loops import Value
from tensorkiln.symbolic import Dim, Shape, round_up


def padded_axes(window: ops.Window) -> list[bool]:
    return [pair != (0, 0) for pair in window.pads]


def filled_run(k: Context, length: Dim, value: float) -> Value:
    """The address of `length` copies of what padding holds."""
    dtype = k.anchor.dtype
    lanes = k.target.lanes(dtype)
    run = k.scratch(dtype, round_up(length, lanes))
    for step in sweep(k.b, round_up(length, lanes), lanes):
        k.b.store(run, step.position, value)
    return k.b.address(run)


def tap_address(
    k: Context, x: Node, index: Shape, padded: Sequence[bool], filler: Value | None
) -> Value:
    """The address of an element of `x`, or of the filler if the index is outside a padded axis."""
    b = k.b
    address = b.address(k.locate(x, index))
    if filler is None:
        return address
    inside = b.constant(True, dtypes.bool_)
    for i, size, is_padded in zip(index[2:], x.shape[2:], padded, strict=True):
        if is_padded:
            position, limit = (b.bitcast(b.index(n), dtypes.uint64) for n in (i, size))
            inside &= position < limit  # a negative position is a huge one now
    return b.select(inside, address, filler)
