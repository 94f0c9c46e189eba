"""The driver's frame, its slots and its launches, apart from what each kind of machine does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from tensorkiln import dtypes
from tensorkiln.abi import RUN, Frame, WorkspaceHeader, symbols_in_frame
from tensorkiln.backends.driver.memory_plan import plan_memory
from tensorkiln.backends.driver.runtime_calls import RuntimeCalls
from tensorkiln.backends.kernels.kernel_cache import Launch
from tensorkiln.backends.kernels.polling import FUEL
from tensorkiln.graph import FusedGraph, Group, Node
from tensorkiln.loops import WORDS, Builder, Function, Value, reachable
from tensorkiln.symbolic import Dim

Placer = Callable[[Dim], Value]  # gives an address for an output of that many bytes


class Driver(ABC):
    """What the driver's code is written with. A launch's number is its position in `launches`."""

    function: Function  # once it is finished

    def __init__(self, model: FusedGraph, launches: Mapping[Group, Launch]) -> None:
        self.b = b = Builder("infer")
        self.plan = plan = plan_memory(model, launches)
        self._launches = launches
        self._numbers = {group: number for number, group in enumerate(launches)}
        self._frame = b.parameter("frame", WORDS)
        self.symbols = symbols_in_frame(model.graph.inputs, model.output_aliases)
        for number, symbol in enumerate(self.symbols, len(Frame)):
            b.bind(symbol, b.load(self._frame, number))
        self._workspace = b.load(self._frame, Frame.WORKSPACE)
        self._head = b.pointer(self._workspace, dtypes.int64)
        self.services = RuntimeCalls(b, self._head)
        self.kernels: dict[Function, int] = {}  # those that are launched by handle
        self._slots = [self._memory() + plan.slots_start]
        for size in plan.slot_bytes[:-1]:
            self._slots.append(self._slots[-1] + size)
        self._growable_scratch = plan.new_growables(bool(plan.needs_growable_scratch))
        b.store(self._head, WorkspaceHeader.CHECK, 0)
        b.store(self._head, WorkspaceHeader.FUEL, FUEL)
        b.store(self._head, WorkspaceHeader.NEXT_POLL, 0)

    def finish(self) -> None:
        self.function = _in_ieee_mode(self.b.function)

    @property
    def functions(self) -> list[Function]:
        """Itself, and everything that it runs."""
        return reachable([self.function, *self.kernels])

    @abstractmethod
    def _memory(self) -> Value:
        """Where the memory plan's workspace is."""

    @abstractmethod
    def readable(self, address: Value, size: int) -> Value:
        """An address at which the driver itself can read a few of a tensor's bytes."""

    @abstractmethod
    def copy(self, destination: Value, source: Value, size: Dim) -> None: ...

    @abstractmethod
    def launch(self, group: Group, addresses: list[Value]) -> None: ...

    def launch_merged(self, addresses: Mapping[Group, list[Value]]) -> None:
        """Groups that may share a launch. It is always right to launch them in turn."""
        for group, its_addresses in addresses.items():
            self.launch(group, its_addresses)

    @abstractmethod
    def stop_at_faults(self) -> None:
        """Comes before an input is written: a run that has met a bad index leaves those alone."""

    def callers_tensor(self, number: int) -> Value:
        b = self.b
        handle = b.load(self._frame, len(Frame) + len(self.symbols) + number)
        return b.load(b.pointer(handle + b.load(self._frame, Frame.DATA_OFFSET), dtypes.int64))

    def growable_placer(self, slot: Dim) -> Placer:
        return lambda size: self.services.reserve(slot, size)

    def weight_address(self, node: Node) -> Value:
        return self.b.load(self._frame, Frame.WEIGHTS) + self.plan.weight_offsets[node]

    def slot_address(self, node: Node, size: Dim) -> Value:
        number, is_growable = self.plan.slot_of[node]
        return self.services.reserve(number, size) if is_growable else self._slots[number]


def _in_ieee_mode(function: Function) -> Function:
    """Results mustn't depend on the floating-point mode that some other library left behind."""
    b = Builder(RUN)
    frame = b.parameter("frame", WORDS)
    callers_mode = b.swap_float_mode()
    status = b.call(function, frame)
    b.swap_float_mode(callers_mode)
    b.return_(status)
    return b.function
