"""Determinants, by Gaussian elimination with partial pivoting."""

from tensorkiln import dtypes
from tensorkiln.graph import Node
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.composites import arg_extreme, full, positions
from tensorkiln.ops.control import loop
from tensorkiln.ops.gather_scatter import gather
from tensorkiln.ops.movement import narrow, reshape, squeeze
from tensorkiln.ops.sources import iota
from tensorkiln.symbolic import Symbol, product


def determinant(x: Node) -> Node:
    """Of each square matrix in the last two axes."""
    count, n = product(x.shape[:-2]), x.shape[-1]
    if n == 0:
        return full(x.shape[:-2], 1, x.dtype)
    # Elimination loses digits, and the running product may overflow although the result doesn't.
    wide = ew.cast(x, dtypes.float64)
    start = [reshape(wide, (count, n, n)), full((count, 1, 1), 1, wide.dtype)]
    _, result = loop(_eliminate_column, start, limit=n)
    return reshape(ew.cast(result, x.dtype), x.shape[:-2])


def _eliminate_column(_: Symbol, state: list[Node]) -> list[Node]:
    """Each trip leaves matrices that are one smaller, and multiplies the product by the pivot."""
    matrices, total = state
    count, height, width = matrices.shape
    which = positions((count, 1), 0)
    best = squeeze(arg_extreme(ew.absolute(narrow(matrices, 2, 0, 1)), "maximum", 1), [2])
    later = iota(height - 1) + 1
    top = gather(matrices, [which, best])
    others = gather(matrices, [which, ew.where(ew.equal(later, best), 0, later)])

    pivot = narrow(top, 2, 0, 1)
    factors = ew.where(ew.equal(pivot, 0), 0, narrow(others, 2, 0, 1) / pivot)
    smaller = narrow(others, 2, 1, width - 1) - factors * narrow(top, 2, 1, width - 1)
    signed = ew.where(ew.equal(reshape(best, pivot.shape), 0), pivot, -pivot)
    return [smaller, total * signed]
