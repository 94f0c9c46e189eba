"""What a back end decides. The pipeline asks it, and knows nothing of the machine itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tensorkiln.backends.driver.driver import Driver
from tensorkiln.backends.kernels.context import Kernel
from tensorkiln.backends.kernels.kernel_cache import Launch
from tensorkiln.backends.parallel_codegen import ParallelCodegen
from tensorkiln.backends.scheduling.layout_assignment import LaidOut
from tensorkiln.graph import FusedGraph, Graph, Group, Layout, Node, Op
from tensorkiln.runtime.image import DeviceCode
from tensorkiln.targets import Target

Pass = Callable[[Graph], Graph]


class Linked(NamedTuple):
    """What an image holds besides the driver's objects."""

    llvm: str
    worker_code: bytes = b""
    device_code: DeviceCode | None = None


class Backend(ABC):
    """Serves one compile. Its methods are in the order in which they are called."""

    host: Target  # what runs the driver
    composites: Sequence[Op] = ()  # those that it has kernels for, which aren't spelled out
    has_capacities: bool  # whether its templates skip what a layout's capacity says is filled

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def passes(self) -> Sequence[Pass]:
        """Its own rewrites, which follow the portable ones."""

    @abstractmethod
    def operand_layouts(self, anchor: Node) -> Sequence[Layout | None]:
        """How an anchor's first few operands must lie in memory. Any without one may be fused."""

    def after_layouts(self, laid_out: LaidOut) -> LaidOut:
        """The rewrites that need to know the layouts."""
        return laid_out

    def merge_launches(self, fused: FusedGraph) -> FusedGraph:
        """Brings together the groups that its driver can launch as one."""
        return fused

    def refuse_unsupported(self, program: Graph, fused: FusedGraph) -> None:  # noqa: B027
        """Raise `UnsupportedError` for whatever the machine can't do."""

    @abstractmethod
    def write_kernel(self, number: int, group: Group, layouts: Mapping[Node, Layout]) -> Kernel: ...

    def kernel_written(self, kernel: Kernel, host_code: ParallelCodegen) -> None:  # noqa: B027
        """Hand the kernel to LLVM at once, if it runs on the host."""

    @abstractmethod
    def driver(self, model: FusedGraph, launches: Mapping[Group, Launch]) -> Driver: ...

    @abstractmethod
    def link(self, driver: Driver, host_code: ParallelCodegen) -> Linked: ...
