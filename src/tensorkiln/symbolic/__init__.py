"""Integer expressions, shared by tensor dimensions and loop indices."""

from tensorkiln.symbolic.conditions import (
    Condition,
    hint,
    require_at_most,
    require_broadcastable,
    require_equal,
)
from tensorkiln.symbolic.expr import (
    Atom,
    Call,
    Dim,
    Expr,
    Shape,
    Symbol,
    bounds,
    format_shape,
    product,
    symbols_of,
)
from tensorkiln.symbolic.functions import (
    broadcast,
    ceil_div,
    clamp,
    maximum,
    may_stretch,
    minimum,
    prove_at_most,
    prove_below,
    round_up,
)
from tensorkiln.symbolic.substitution import (
    cancel_remainders,
    coefficient,
    evaluate,
    substitute,
)

__all__ = [
    "Atom",
    "Call",
    "Condition",
    "Dim",
    "Expr",
    "Shape",
    "Symbol",
    "bounds",
    "broadcast",
    "cancel_remainders",
    "ceil_div",
    "clamp",
    "coefficient",
    "evaluate",
    "format_shape",
    "hint",
    "maximum",
    "may_stretch",
    "minimum",
    "product",
    "prove_at_most",
    "prove_below",
    "require_at_most",
    "require_broadcastable",
    "require_equal",
    "round_up",
    "substitute",
    "symbols_of",
]
