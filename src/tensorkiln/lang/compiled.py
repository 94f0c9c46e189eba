"""A kernel's code for one target, one size of group, and one type for each argument."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import codegen, dtypes, loops
from tensorkiln.abi import FAULT_BYTES
from tensorkiln.backends import code_cache
from tensorkiln.backends.gpu import simulation
from tensorkiln.backends.kernels.procedure_writer import Checks, ProcedureWriter
from tensorkiln.codegen.gpu import device_binary, device_module
from tensorkiln.codegen.gpu.limits import check_limits, entry_name
from tensorkiln.dtypes import DType
from tensorkiln.errors import DeviceError
from tensorkiln.graph.procedures import Procedure, Step
from tensorkiln.lang.specialization import symbol_for
from tensorkiln.loops import Builder, Function, ValueType, pointer_to
from tensorkiln.runtime.gpu.device import DEFAULT_STREAM, Device
from tensorkiln.runtime.gpu.memory import on_release
from tensorkiln.targets import Target


class Argument(NamedTuple):
    """Where one value lies in the block of bytes that a launch passes."""

    name: str
    dtype: DType
    is_pointer: bool
    offset: int
    size: int


class CompiledKernel:
    """What `Kernel.compile` gives. It needs none of the target's hardware."""

    def __init__(self, procedure: Procedure, names: Sequence[str], target: Target) -> None:
        self._procedure, self._target = procedure, target
        self._written = [x in procedure.written for x in procedure.parameters]
        self._arguments = _layout(procedure, names)
        self._checks: list[tuple[Step, int]] = []
        self._handles: dict[Device, int] = {}
        self._function = self._write()
        check_limits(self._function, target)
        write_module = {"cpu": simulation.native_module, "sim": simulation.simulated_module}
        self._module = write_module.get(target.kind, device_module)([self._function], target)

    @property
    def name(self) -> str:
        """The kernel's symbol in the binary."""
        return entry_name(self._procedure.name, self._target)

    @property
    def target(self) -> str:
        return self._target.name

    @property
    def group(self) -> tuple[int, int, int]:
        """The only size of group that it can be launched with."""
        return self._procedure.group

    @property
    def arguments(self) -> tuple[Argument, ...]:
        """The parameters, then each array's sizes, then the grid's three counts of groups."""
        return self._arguments

    def llvm_ir(self) -> str:
        return self._module

    def assembly(self) -> str:
        return codegen.assembly(self._module, self._target)

    def binary(self) -> bytes:
        """A linked HSA code object for AMD, PTX for NVIDIA, and an ELF object for the others."""
        return self._binary

    def __repr__(self) -> str:
        return f"<tensorkiln.lang.CompiledKernel {self.name} for {self.target}>"

    @cached_property
    def _binary(self) -> bytes:
        is_host = self._target.kind in ("cpu", "sim")
        generate = codegen.object_code if is_host else device_binary
        return code_cache.object_code(self._module, self._target, generate)

    def _write(self) -> Function:
        procedure, b = self._procedure, Builder(self.name, self.group)
        given = {node: b.group_id(axis) for axis, node in enumerate(procedure.group_ids)}
        for node, argument in zip(procedure.arguments, self._arguments, strict=True):
            type = pointer_to(node.dtype) if argument.is_pointer else ValueType(node.dtype)
            given[node] = b.parameter(symbol_for(argument.name), type)
        for array in (x for x in procedure.arrays if x.space == "global"):
            b.extent(given[array.handle], math.prod(b.let("size", given[x]) for x in array.shape))
        checks = None
        if self._target.kind == "sim":
            checks = Checks(b.parameter("fault", pointer_to(dtypes.int64)), self._check)
        ProcedureWriter(b, procedure, given, procedure.wave, checks).write()
        loops.verify(b.function)
        return b.function

    def _check(self, access: Step, axis: int) -> int | None:
        """The simulator itself sees what leaves an array, but not what strays into another row."""
        if axis == 0:
            return None
        self._checks.append((access, axis))
        return len(self._checks) - 1

    def _launch(self, device: Device, grid: Sequence[int], values: Sequence[Any]) -> None:
        """`values` has a number or an address for each argument. It waits for the work."""
        if device not in self._handles:
            module = device.load(self.binary(), [self.name])
            on_release(self, device.unload, module)
            self._handles[device] = module.kernels[0]
        words = [kind(value) for kind, value in zip(self._ctypes, values, strict=True)]
        if self._target.kind != "sim":
            device.launch(self._handles[device], grid, self.group, words)
            return device.wait(DEFAULT_STREAM)
        fault = np.zeros(FAULT_BYTES // 8, np.int64)
        words.append(np.ctypeslib.as_ctypes_type(np.uint64)(fault.ctypes.data))
        try:
            return device.launch(self._handles[device], grid, self.group, words)
        finally:
            if fault[0]:  # any other fault came later, perhaps from this one
                raise self._stray(*fault.tolist()) from None

    @cached_property
    def _ctypes(self) -> list[Any]:
        kinds = (dtypes.uint64 if x.is_pointer else x.dtype for x in self._arguments)
        return list(map(np.ctypeslib.as_ctypes_type, kinds))

    def _stray(self, check: int, index: int, size: int) -> DeviceError:
        access, axis = self._checks[check - 1]
        name = self._procedure.storage[access.operands[0]].name
        return DeviceError(
            f"Kernel {self.name!r} has an access out of bounds at {access.line}.\n"
            f"  It uses index {index} along axis {axis} of '{name}', whose size is {size}."
        )


def _layout(procedure: Procedure, names: Sequence[str]) -> tuple[Argument, ...]:
    """The arguments' offsets. As in a C struct, each is aligned to its own size."""
    storage = procedure.storage
    arrays = [storage[x] for x in procedure.parameters if x in storage]
    sizes = [f"{x.name}.shape[{axis}]" for x in arrays for axis in range(len(x.shape))]
    labels = [*names, *sizes, *(f"group_count({axis})" for axis in range(3))]
    arguments, end = [], 0
    for node, label in zip(procedure.arguments, labels, strict=True):
        size = 8 if node in storage else node.dtype.itemsize
        arguments.append(Argument(label, node.dtype, node in storage, end + -end % size, size))
        end = arguments[-1].offset + size
    return tuple(arguments)
