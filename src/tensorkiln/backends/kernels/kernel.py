"""What a template gives back, and how it is called."""

from dataclasses import dataclass

from tensorkiln.loops import Function
from tensorkiln.symbolic import Atom, Dim


@dataclass(frozen=True)
class Schedule:
    """How a kernel's work divides into independent tasks.

    `cost` is a rough count of vector instructions, to tell whether threads are worth waking.
    """

    tasks: Dim
    cost: Dim = 0
    flops: Dim = 0


@dataclass(frozen=True)
class Kernel:
    """`checks` gives, for each index check, its node's position in the group, and any more to say.

    Each back end's `Context` says what the function takes.
    """

    function: Function
    symbols: tuple[Atom, ...]
    schedule: Schedule
    scratch_bytes: Dim
    checks: tuple[tuple[int, str], ...]
