"""Everything that the compiler hands to the runtime. It is plain data."""

import mmap
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.signature import Port
from tensorkiln.symbolic import Condition, Dim, Shape
from tensorkiln.targets import Target


@dataclass(frozen=True)
class Step:
    """One launch of a kernel. `checks` names the node behind each of its index checks."""

    kernel: str
    origin: str
    shape: Shape
    flops: Dim
    checks: tuple[str, ...]


@dataclass(frozen=True)
class Image:
    target: Target
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    requirements: tuple[Condition, ...]
    metadata: Mapping[str, str]
    code: bytes
    worker_code: bytes  # apart, because workers outlive the executable that started them
    zipped_llvm: bytes
    weights: mmap.mmap
    workspace_bytes: Dim
    steps: tuple[Step, ...]
