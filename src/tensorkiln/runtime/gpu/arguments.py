"""Checks what a caller gives to a run on a GPU. Each tensor may be on the host or a device."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.abi import Alias
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime.aliasing import is_shared, refuse_overlaps
from tensorkiln.runtime.arguments import callers_arrays, input_arrays, output_arrays
from tensorkiln.runtime.gpu.arrays import DeviceArray
from tensorkiln.runtime.gpu.device import Device
from tensorkiln.signature import Port

Tensor: TypeAlias = Array | DeviceArray


def device_arrays(given: object) -> dict[str, DeviceArray]:
    """A view of each of the values that is on a GPU."""
    arrays = {}
    for name, value in given.items() if isinstance(given, Mapping) else ():
        try:
            if array := DeviceArray._of(value):
                arrays[name] = array
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            kind = type(value).__name__
            raise InputError(f"'{name}' is a {kind} that can't be an array: {error}") from None
    return arrays


def input_tensors(ports: Sequence[Port], given: Mapping[str, Any]) -> list[Tensor]:
    resident = device_arrays(given)
    arrays = input_arrays(ports, _with_stand_ins(given, resident), in_place=resident)
    return [resident.get(port.name, array) for port, array in zip(ports, arrays, strict=True)]


def output_tensors(
    ports: Sequence[Port], shapes: Sequence[tuple[int, ...] | None], given: Mapping[str, Any]
) -> dict[str, Tensor]:
    resident = device_arrays(given)
    arrays = output_arrays(ports, shapes, _with_stand_ins(given, resident))
    for name, array in resident.items():
        check_writable(f"out['{name}']", array)
    return {**arrays, **resident}


def check_writable(name: str, array: DeviceArray) -> None:
    if not array._is_writable:
        raise InputError(f"{name} is read-only.")
    if array._strides is not None:
        raise InputError(f"{name} is on {array.device}, so it must be contiguous.")


def _with_stand_ins(given: Mapping[str, Any], resident: Mapping[str, DeviceArray]) -> Any:
    """A stand-in has a GPU array's shape and dtype in one element, for the host's checks."""
    stand_ins = {
        name: np.ndarray(x.shape, x.dtype, bytearray(x.dtype.itemsize), 0, [0] * len(x.shape))
        for name, x in resident.items()
    }
    return {**given, **stand_ins} if resident else given


def refuse_shared_memory(
    outputs: Mapping[str, Tensor],
    ports: Sequence[Port],
    given: Mapping[str, Any],
    inputs: Sequence[Tensor],
    aliases: Sequence[Alias],
) -> set[str]:
    """Gives the outputs that share an input's memory as they may, but not as kernels can use it.

    The host and its devices have one space of addresses, so all can be compared together.
    """
    theirs = dict(zip(outputs, layouts(outputs.values()), strict=True))
    refuse_overlaps(theirs, callers := callers_arrays(ports, given, layouts(inputs)), aliases)
    others = (alias for alias in aliases if not alias.is_native)
    return {x.output for x in others if is_shared(theirs.get(x.output), callers[x.input], x.axis)}


def layouts(tensors: Iterable[Tensor]) -> list[Array]:
    """Arrays that tell which memory each one has. They must never be read."""
    return [x._layout() if isinstance(x, DeviceArray) else x for x in tensors]


def common_device(tensors: Iterable[tuple[str, Tensor]]) -> Device | None:
    """The device that the named tensors are on, apart from those on the host."""
    places = {x._device: name for name, x in tensors if isinstance(x, DeviceArray)}
    if len(places) > 1:
        first, second, *_ = (f"'{name}' is on {x.properties.name}" for x, name in places.items())
        raise InputError(f"A run uses one GPU, but {first} and {second}.")
    return next(iter(places), None)
