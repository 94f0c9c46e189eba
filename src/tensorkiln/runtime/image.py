"""Everything that the compiler hands to the runtime. It is plain data.

Each start defines these classes, and a `Struct` takes a twentieth of a dataclass's time for that.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from tensorkiln.abi import Alias
from tensorkiln.dtypes import DType
from tensorkiln.signature import Interface, Port
from tensorkiln.symbolic import Condition, Shape
from tensorkiln.targets import Target


class LaunchInfo(Struct, frozen=True):
    """One launch of a kernel. `checks` names the node behind each of its index checks."""

    kernel: str
    origins: tuple[str, ...]  # of all its nodes, with its anchor's or its root's first
    shape: Shape
    checks: tuple[str, ...]

    @property
    def origin(self) -> str:
        return self.origins[0]


# What the driver may ask of the runtime. Each comes with a message of int64 words.


class Unmet(Struct, frozen=True):
    """Fail, because a requirement doesn't hold. The words are its two sides."""

    reason: str
    relation: str
    is_index: bool = False


class TooLarge(Struct, frozen=True):
    """Fail, because a tensor has too many elements to count. The words are its shape."""

    origin: str
    rank: int


class Delivery(Struct, frozen=True):
    """Take an output whose shape depends on data. The words are its address and its shape."""

    output: int


class HostCall(Struct, frozen=True):
    """The words are the address and the shape of each operand, and then of the result."""

    function: str
    options: tuple[tuple[str, Any], ...]
    signature: tuple[DType, ...]
    ranks: tuple[int, ...]
    origin: str


Request = Unmet | TooLarge | Delivery | HostCall


class Encoded(NamedTuple):
    """Something as `formats` writes it down: plain data, and the blobs that it refers to."""

    tree: Any
    blobs: Sequence[memoryview]


class DeviceCode(Struct, frozen=True):
    """Kernels for a GPU: a code object, PTX, or the simulator's object code."""

    binary: bytes
    kernels: tuple[str, ...]  # in the order of their handles
    host: Target  # what the driver, which launches them, is compiled for


class Image(Struct, frozen=True, weakref=True):
    target: Target
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    requirements: tuple[Condition, ...]
    metadata: Mapping[str, str]
    code: tuple[bytes, ...]
    worker_code: bytes  # apart, because workers outlive the executable that started them
    zipped_llvm: bytes
    weights: memoryview
    program: Encoded | str  # the portable graph, or why it can't be saved
    strings: tuple[str, ...]
    growable_count: int
    steps: tuple[LaunchInfo, ...]
    requests: tuple[Request, ...]
    aliases: tuple[Alias, ...]
    interface: Interface | None = None
    row_mixing: str | None = "its rows haven't been shown to be independent"  # None if they are
    device_code: DeviceCode | None = None
    is_checked: bool = False  # whether it was compiled with `KILN_CHECKED`

    @property
    def host(self) -> Target:
        """What the processor must be able to run. The simulator's kernels run there too."""
        is_apart = self.target.kind != "sim"
        return self.device_code.host if self.device_code and is_apart else self.target
