"""The driver's side of its dealings with the runtime: asking for memory, and giving up."""

from collections.abc import Iterable, Sequence
from functools import cache

from tensorkiln import dtypes
from tensorkiln.abi import GROW, RAISED, Growable, WorkspaceHeader
from tensorkiln.backends.kernels.polling import burn_fuel, call_runtime, is_aborted
from tensorkiln.loops import WORDS, Builder, Function, Value
from tensorkiln.runtime.image import Request, TooLarge, Unmet
from tensorkiln.symbolic import Condition, Dim, Shape, maximum

# No machine holds this many elements, and sizes up to it leave room for arithmetic in 64 bits.
MAX_ELEMENTS = 2.0**52
# What a loop's trip costs besides its kernels, in the units of `Schedule.cost`.
TRIP_COST = 256


class RuntimeCalls:
    """Each of these makes the run return if the runtime answers with an error."""

    def __init__(self, b: Builder, head: Value) -> None:
        self.b, self._head = b, head
        self.requests: dict[Request, int] = {}

    def ask(self, request: Request, words: Iterable[Value | Dim]) -> None:
        self.call(self.requests.setdefault(request, len(self.requests)), words)

    def call(self, number: int, words: Iterable[Value | Dim]) -> None:
        words = list(words)
        self._unless_refused(self.b.call(_call_function(len(words)), self._head, number, *words))

    def _unless_refused(self, answer: Value) -> Value:
        with self.b.when(answer.equals(0)):
            self.b.return_(RAISED)
        return answer

    def reserve(self, slot: Dim, size: Dim, keep: Dim = 0) -> Value:
        """The address of a growable slot that holds `size` bytes, with its first `keep` intact."""
        return self._unless_refused(self.b.call(_reserve_function(), self._head, slot, size, keep))

    def poll(self) -> None:
        burn_fuel(self.b, self._head, TRIP_COST)
        with self.b.when(is_aborted(self.b, self._head)):
            self.b.return_(RAISED)

    def require(self, condition: Condition, unless: Value | None = None) -> None:
        holds = self.b.holds(condition)
        with self.b.when(~(holds if unless is None else holds | unless)):
            unmet = Unmet(condition.reason, condition.relation, condition.is_index)
            self._give_up(unmet, (condition.left, condition.right))

    def require_countable(self, shape: Shape, origin: str) -> None:
        """The product is taken in floating point, which can't wrap around."""
        elements = self.b.constant(1, dtypes.float64)
        for size in shape:
            elements *= self.b.convert(self.b.index(maximum(size, 1)), dtypes.float64)
        with self.b.when(elements > MAX_ELEMENTS):
            self._give_up(TooLarge(origin, len(shape)), shape)

    def _give_up(self, request: Request, words: Sequence[Value | Dim]) -> None:
        number = self.requests.setdefault(request, len(self.requests))
        self.b.call(_call_function(len(words)), self._head, number, *words)
        self.b.return_(RAISED)


@cache
def _call_function(count: int) -> Function:
    """It has the message on its own stack, or the driver's would grow with the model."""
    b = Builder(f"call_runtime_{count}")
    head, number = b.parameter("head", WORDS), b.parameter("number")
    b.return_(call_runtime(b, head, number, [b.parameter("word") for _ in range(count)]))
    return b.function


@cache
def _reserve_function() -> Function:
    b = Builder("reserve")
    head, slot = b.parameter("head", WORDS), b.size_parameter("slot")
    size, keep = b.parameter("size"), b.parameter("keep")
    table = b.pointer(b.load(head, WorkspaceHeader.GROWABLES), dtypes.int64)
    record = b.offset(table, slot * len(Growable))
    with b.when(size < b.load(record, Growable.CAPACITY)):
        b.return_(b.load(record, Growable.ADDRESS))
    b.return_(call_runtime(b, head, GROW, (slot, size, keep)))
    return b.function
