"""Proves that a mask only says how far before and after itself a query sees."""

from operator import attrgetter

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.ops.attention import UNLIMITED
from tensorkiln.ops.nn.attention import Visibility
from tensorkiln.passes.axis_maps import formula, operand_index
from tensorkiln.symbolic import Dim, Shape, Symbol, prove_at_most, symbols_of

QUERY, KEY = Symbol("\0query"), Symbol("\0key")
_shape_of = attrgetter("shape")


def recover_visibility(link: Node, scores: Node) -> Visibility | None:
    """What an elementwise node hides of its operand `scores`, if hiding is all that it does."""
    others = [x for x in link.inputs if x is not scores]
    index = (*(Symbol(f"\0head {n}") for n in range(link.rank - 2)), QUERY, KEY)
    if link.op is ops.WHERE and len(others) == 2 and link.inputs[0] is not scores:
        is_hidden = ops.uniform_value(others[1]) == -np.inf
        margins = _margins(others[0], index, link.inputs[1] is scores) if is_hidden else None
    else:
        margins = _margins(others[0], index, True) if link.op.name == "add" and others else None
    if not margins or len(margins) > 2:
        return None
    # A causal mask keeps `query + start - key >= 0`, and a window `key - query - start + back`.
    starts = [x - QUERY + KEY for x in margins if _is_fixed(x - QUERY + KEY, index)]
    backs = [x + QUERY - KEY for x in margins if _is_fixed(x + QUERY - KEY, index)]
    if len(starts) != 1 or len(starts + backs) != len(margins):
        return None
    # Each query must see a key, since the model's softmax of none would be NaN.
    back, (queries, keys) = (backs[0] + starts[0] if backs else UNLIMITED), link.shape[-2:]
    if not isinstance(back, int) or not prove_at_most(0, starts[0]):
        return None
    if backs and not (back >= 0 and prove_at_most(starts[0] + queries, keys + back)):
        return None
    return Visibility(causal=True, window=(back, UNLIMITED), starts=starts[0])


def _is_fixed(size: Dim, index: Shape) -> bool:
    return symbols_of(size).isdisjoint(index)


def _margins(mask: Node, index: Shape, is_kept: bool, depth: int = 12) -> list[Dim] | None:
    """Formulas that are all at least 0 just where the mask is `is_kept`.

    A float mask is true where it is 0, and false where it is -inf.
    """

    def of(operand: Node, wanted: bool = is_kept, at: Shape = index) -> list[Dim] | None:
        return _margins(operand, at, wanted, depth - 1) if depth else None

    if (inner := operand_index(mask, index, _shape_of)) is not None:
        return of(mask.inputs[0], at=inner)
    name, operands = mask.op.name, mask.inputs
    if mask.op is ops.CONSTANT:
        return _margins_of_constant(mask, index, is_kept)
    if name in ("less", "less_equal"):
        a, b = (formula(x, index, _shape_of) for x in operands)
        if a is not None and b is not None:
            margin = b - a - (name == "less")
            return [margin if is_kept else -1 - margin]
    if name == "bit_not" and mask.dtype == dtypes.bool_:
        return of(operands[0], not is_kept)
    if name == ("bit_and" if is_kept else "bit_or") and mask.dtype == dtypes.bool_:
        first, second = map(of, operands)
        return None if first is None or second is None else first + second
    if mask.op is ops.WHERE:
        sides = [_truth(ops.uniform_value(x), mask.dtype) for x in operands[1:]]
        if sides in ([True, False], [False, True]):
            return of(operands[0], sides[0] == is_kept)
    return None


def _truth(value: float | None, dtype: dtypes.DType) -> bool | None:
    if value is None or dtype == dtypes.bool_:
        return None if value is None else bool(value)
    return {0: True, -np.inf: False}.get(value)


def _margins_of_constant(mask: Node, index: Shape, is_kept: bool) -> list[Dim] | None:
    """A model of fixed sizes has its triangle folded."""
    values = mask.attrs["value"]
    if values.size == 1:
        return [] if _truth(values.item(), mask.dtype) == is_kept else None
    if values.ndim < 2 or not values.size or index[-2:] != (QUERY, KEY):
        return None
    kept, hidden = (is_kept, not is_kept) if mask.dtype == dtypes.bool_ else (0, -np.inf)
    start = int((values[(0,) * (values.ndim - 1)] == kept).sum()) - 1
    triangle = np.where(np.tri(values.shape[-2], values.shape[-1], start, bool), kept, hidden)
    return [QUERY + start - KEY] if (values == triangle).all() else None
