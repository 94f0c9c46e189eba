"""Keeps formulas small, so that the work of a proof has a bound, however a model made its sizes."""

import math

from tensorkiln.symbolic.expr import Atom, Dim, Expr, Shape, weight_of
from tensorkiln.symbolic.substitution import derived

MAX_WEIGHT = 24  # atoms in one size
# A tensor's offsets and its count of elements multiply its sizes out, into this many terms.
MAX_PRODUCT_TERMS = 64


def within_budget(shape: Shape) -> Shape:
    """The same shape, with a derived symbol for each size that is too intricate."""
    if all(
        isinstance(size, int) or (isinstance(size, Atom) and size.weight == 1) for size in shape
    ):
        return shape
    shape = tuple(map(size_within_budget, shape))
    sums = [size for size in shape if isinstance(size, Expr) and len(size.terms) > 1]
    if math.prod(len(size.terms) for size in sums) <= MAX_PRODUCT_TERMS:
        return shape
    return tuple(derived(size) if size in sums else size for size in shape)


def size_within_budget(size: Dim) -> Dim:
    return derived(size) if weight_of(size) > MAX_WEIGHT else size
