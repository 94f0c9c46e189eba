"""The loop IR: typed values in nested blocks, with a builder, a printer and a verifier."""

from tensorkiln.loops.builder import Builder, Variable
from tensorkiln.loops.ir import (
    WORDS,
    Block,
    For,
    Function,
    If,
    Operand,
    Repeat,
    Statement,
    Value,
    ValueType,
    pointer_to,
    reachable,
)
from tensorkiln.loops.printer import format_function
from tensorkiln.loops.verifier import verify
