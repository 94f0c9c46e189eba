"""Integer expressions, shared by tensor dimensions and loop indices."""

from tensorkiln.symbolic.budget import size_within_budget, within_budget
from tensorkiln.symbolic.conditions import (
    Condition,
    require_at_most,
    require_broadcastable,
    require_equal,
)
from tensorkiln.symbolic.expr import (
    Atom,
    Call,
    Derived,
    Dim,
    Expr,
    Shape,
    Symbol,
    bounds,
    derived_behind,
    format_shape,
    leaves_of,
    product,
    symbols_of,
    total,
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
    Substitution,
    cancel_remainders,
    coefficient,
    derived,
    evaluate,
    hint,
    substitute,
)
