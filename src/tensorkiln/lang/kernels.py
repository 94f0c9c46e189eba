"""The decorators for kernels and for the functions that they call, and a kernel's launch."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial, update_wrapper
from typing import Any, TypeVar

import numpy as np

from tensorkiln.backends.gpu.simulation import host_device
from tensorkiln.compiler import find_target
from tensorkiln.dtypes import Array
from tensorkiln.errors import DeviceError, InputError
from tensorkiln.graph.procedures import Procedure
from tensorkiln.lang import custom_ops
from tensorkiln.lang.compiled import CompiledKernel
from tensorkiln.lang.scalars import Known
from tensorkiln.lang.source import FunctionSource
from tensorkiln.lang.specialization import (
    ArgumentType,
    Constant,
    Triple,
    group_sizes,
    is_constant,
    specialize,
    three_sizes,
    type_of,
)
from tensorkiln.lang.translator import translate
from tensorkiln.ops.procedure_rules import WAVE
from tensorkiln.runtime.dlpack import from_dlpack
from tensorkiln.runtime.gpu.arguments import common_device
from tensorkiln.runtime.gpu.arrays import DeviceArray
from tensorkiln.runtime.gpu.device import DEFAULT_STREAM, HARDWARE, Device
from tensorkiln.runtime.gpu.discovery import open_device, target_for, unable_to_run
from tensorkiln.targets import Target
from tensorkiln.tensor.variables import Variable

Function = TypeVar("Function", bound=Callable[..., Any])


class Kernel:
    """A function that every thread of a grid runs: `kernel[grid, group](*arguments)`.

    It is compiled for each new target, size of group, and dtype or rank of an argument.
    """

    def __init__(self, function: Any) -> None:
        self._source = FunctionSource(function)
        self._source.refuse_variadics("A kernel must name each of its parameters")
        self._procedures: dict[Hashable, Procedure] = {}
        self._compiled: dict[Hashable, CompiledKernel] = {}
        update_wrapper(self, function)

    def __getitem__(self, sizes: tuple[Any, Any]) -> Callable[..., None]:
        """A launch of a grid of groups. Each size is a count, or a tuple of up to three."""
        if not (isinstance(sizes, tuple) and len(sizes) == 2):
            raise self._usage()
        return partial(self._launch, sizes[0], group_sizes(sizes[1]))

    def __call__(self, *_: Any, **__: Any) -> None:
        raise self._usage()

    def compile(
        self, *arguments: Any, group: int | tuple[int, ...], target: str = "cpu", **keywords: Any
    ) -> CompiledKernel:
        """The code for arguments like these. Of an array, only its dtype and its rank count."""
        given = {n: as_argument(n, x) for n, x in self._bind(arguments, keywords).items()}
        types = {name: type_of(name, value) for name, value in given.items()}
        return self._code(types, group_sizes(group), target_named(target))

    def __repr__(self) -> str:
        return f"<tensorkiln.lang.Kernel {self._source.name}{self._source.signature}>"

    def _usage(self) -> TypeError:
        return TypeError(f"Launch a kernel as {self._source.name}[groups, threads_in_each](...).")

    def _bind(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._source.bind(arguments, keywords)
        except TypeError as error:
            raise TypeError(f"{self._source.name}{self._source.signature}: {error}") from None

    def _procedure(self, types: Mapping[str, ArgumentType], group: Triple, wave: int) -> Procedure:
        if (key := (*types.values(), group, wave)) not in self._procedures:
            write = partial(translate, self._source)
            self._procedures[key] = specialize(self._source.name, types, group, wave, write)
        return self._procedures[key]

    def _code(
        self, types: Mapping[str, ArgumentType], group: Triple, target: Target
    ) -> CompiledKernel:
        if (key := (*types.values(), group, target)) not in self._compiled:
            procedure = self._procedure(types, group, target.wave or WAVE)
            names = [name for name, type in types.items() if not isinstance(type, Constant)]
            self._compiled[key] = CompiledKernel(procedure, names, target)
        return self._compiled[key]

    def _launch(
        self, grid: Any, group: Triple, /, *arguments: Any, target: str | None = None, **named: Any
    ) -> None:
        given = self._bind(arguments, named)
        if custom_ops.is_traced(given.values()):
            if target is not None:
                raise InputError("Inside a graph, a kernel runs on that graph's target.")
            return custom_ops.launch(partial(self._procedure, group=group, wave=WAVE), grid, given)
        given = {name: as_argument(name, value) for name, value in given.items()}
        types = {name: type_of(name, value) for name, value in given.items()}
        described, device = find_place(target, given)
        passed = {name: x for name, x in given.items() if not isinstance(types[name], Constant)}
        compiled = self._code(types, group, described)
        return launch(compiled, device, three_sizes(grid, "grid"), passed)


def kernel(function: Callable[..., None]) -> Kernel:
    """Make a kernel of a function that is written for one thread."""
    return Kernel(function)


def device(function: Function) -> Function:
    """Mark a function for kernels to call. Python can still call it too.

    The mark is optional. It only reads the source now, in case the file changes later.
    """
    function._inlined = FunctionSource(function)  # type: ignore[attr-defined, arg-type]
    return function


MAX_GROUPS = (2**31 - 1, 65535, 65535)  # along each axis, on every GPU

target_named = cache(find_target)


def as_argument(name: str, value: Any) -> Any:
    """A number, a constant, or a view of an array's own memory."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(value, Variable):
        return int(value)
    if isinstance(value, Known) or is_constant(value):
        return value
    try:
        if hasattr(value, "__dlpack__"):
            return DeviceArray._of(value) or from_dlpack(value)
        return np.asarray(memoryview(value))
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        kind = type(value).__name__
        raise InputError(f"'{name}' is a {kind}, which a kernel can't take: {error}") from None


def find_place(name: str | None, arguments: Mapping[str, Any]) -> tuple[Target, Device]:
    """Where a launch runs. The name is a target's or a device's, or else the arrays decide."""
    resident = common_device(arguments.items())
    name = name or (resident.properties.name if resident else "cpu")
    kind, _, number = name.partition(":")
    if kind in HARDWARE and (number or "0").isdecimal():
        device = open_device(name)
        target = target_named(target_for(device))
    else:
        target = target_named(name)
        if target.kind == "cpu":
            device = host_device()
        elif resident and resident.properties.kind == target.kind:
            device = resident
        else:
            device = open_device(target)
    if resident and resident is not device:
        where = resident.properties.name
        raise InputError(f"A kernel for {name} can't use arrays that are on {where}.")
    if target.kind == "cpu" and target != target_named("cpu"):
        raise DeviceError(f"A kernel can be compiled for {name}, but is launched on 'cpu'.")
    if not device.can_run(target):
        raise unable_to_run(target, device)
    return target, device


def launch(
    compiled: CompiledKernel, device: Device, grid: Sequence[int], arguments: Mapping[str, Any]
) -> None:
    """Run a kernel and wait for it. `arguments` are those that aren't compiled in."""
    if any(count > limit for count, limit in zip(grid, MAX_GROUPS, strict=True)):
        raise InputError(f"A grid can't be {grid}. The most groups along each axis: {MAX_GROUPS}.")
    written = set(itertools.compress(arguments, compiled._written))
    arrays = {name: x for name, x in arguments.items() if not isinstance(x, Known)}
    for name, array in arrays.items():
        _check_array(name, array, name in written)
    if 0 in grid:
        return
    copies = _copies(
        {n: x for n, x in arrays.items() if isinstance(x, np.ndarray)}, written, device
    )
    addresses = {name: _address(copies.get(name, array)) for name, array in arrays.items()}
    sizes = [size for array in arrays.values() for size in array.shape]
    values = [addresses.get(name, x) for name, x in arguments.items()]
    compiled._launch(device, grid, [*values, *sizes, *grid])
    for name in written & copies.keys():
        _copy_back(copies[name], arrays[name])


def _check_array(name: str, array: Array | DeviceArray, is_written: bool) -> None:
    is_writable = array._is_writable if isinstance(array, DeviceArray) else array.flags.writeable
    if is_written and not is_writable:
        raise InputError(f"'{name}' is read-only, but the kernel writes it.")
    if isinstance(array, DeviceArray) and array._strides is not None:
        raise InputError(f"'{name}' is on {array.device}, so it must be contiguous.")


def _address(array: Array | DeviceArray) -> int:
    return array._address if isinstance(array, DeviceArray) else array.ctypes.data


def _copies(
    arrays: Mapping[str, Array], written: set[str], device: Device
) -> dict[str, Array | DeviceArray]:
    """A stand-in for each array that a kernel can't use where it is. One given twice has one."""
    is_host = device.properties.kind in ("cpu", "sim")
    places = {
        name: (x.ctypes.data, x.shape, x.strides, x.dtype)
        for name, x in arrays.items()
        if not (is_host and x.flags.c_contiguous and x.flags.aligned and x.dtype.isnative)
    }
    made: dict[object, Array | DeviceArray] = {}
    for name, place in places.items():
        for other in arrays if name in written else written & arrays.keys():
            if places.get(other) != place and np.shares_memory(arrays[name], arrays[other]):
                raise InputError(
                    f"'{name}' must be copied for this launch, but it overlaps '{other}'.\n"
                    "  Pass the whole array, and slice it in the kernel."
                )
        if place not in made:
            native = arrays[name].dtype.newbyteorder("=")
            made[place] = (
                np.array(arrays[name], native, order="C")
                if is_host
                else DeviceArray(arrays[name], device.properties.name)
            )
    return {name: made[place] for name, place in places.items()}


def _copy_back(copy: Array | DeviceArray, array: Array) -> None:
    if isinstance(copy, DeviceArray) and array.flags.c_contiguous and array.dtype.isnative:
        copy._download(array, DEFAULT_STREAM)
    else:
        array[...] = np.asarray(copy)
