"""Turns users' lists, dicts and Nones into the tensors that compiled code takes, and back."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln import dtypes, signature
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime.arguments import converted, unknown_name, wrong_names
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.signature import Interface, Port, Slot, specs_of
from tensorkiln.symbolic import Symbol, format_shape

_ANY_LENGTH = Symbol("n")


def encode_inputs(
    interface: Interface | None, ports: Sequence[Port], given: Mapping[str, Any]
) -> Mapping[str, Any]:
    """A value for each port. An optional input that is left out is None."""
    if interface is None:
        return given
    slots = interface.inputs
    required = [slot.name for slot in slots if slot.default is None and slot.presence is None]
    if not isinstance(given, Mapping) or not (
        {*required} <= given.keys() <= {slot.name for slot in slots}
    ):
        raise wrong_names(specs_of(slots, ports), required, given)
    by_name = {port.name: port for port in ports}
    encoded: dict[str, Any] = {}
    for slot in slots:
        value = given.get(slot.name)
        if slot.presence is not None:
            encoded[slot.presence] = np.array(value is not None)
        if value is None and slot.presence is not None:
            encoded.update((name, _blank(by_name[name])) for name in slot.ports)
        else:
            value = slot.default if value is None else value
            encoded.update(zip(slot.ports, _encode(slot, value), strict=True))
    return encoded


def _blank(port: Port) -> Array:
    shape = [size if isinstance(size, int) else 0 for size in port.shape]
    return np.full(shape, dtypes.blank(port.dtype), port.dtype)


def _encode(slot: Slot, value: Any) -> Sequence[Any]:
    if slot.encoding == "tensor":
        return [value]
    if slot.encoding == "unranked":
        return _pack(slot, {slot.name: value})
    if slot.encoding == "packed":
        if not isinstance(value, list | tuple):
            raise InputError(f"'{slot.name}' must be a list of arrays, not a {_kind(value)}.")
        return _pack(slot, {f"{slot.name}[{n}]": item for n, item in enumerate(value)})
    if not isinstance(value, Mapping):
        raise InputError(f"'{slot.name}' must be a dict, not a {_kind(value)}.")
    assert slot.key_dtype is not None
    return [
        converted(Port(f"{slot.name}.keys()", slot.key_dtype, (_ANY_LENGTH,)), [*value]),
        converted(Port(f"{slot.name}.values()", slot.dtype, (_ANY_LENGTH,)), [*value.values()]),
    ]


def _kind(value: object) -> str:
    return type(value).__name__


def _pack(slot: Slot, items: Mapping[str, Any]) -> tuple[Array, Array]:
    shape = tuple(size if isinstance(size, int) else Symbol(size) for size in slot.shape)
    table = np.ones((len(items), signature.ROW_LENGTH), np.int64)
    pieces, start = [np.empty(0, slot.dtype)], 0
    for row, (name, item) in zip(table, items.items(), strict=True):
        array = converted(Port(name, slot.dtype, shape), item)
        _check_shape(slot, name, array.shape)
        row[: signature.SIZES + array.ndim] = start, array.ndim, *array.shape
        pieces.append(array.ravel())
        start += array.size
    return np.concatenate(pieces), table


def _check_shape(slot: Slot, name: str, shape: tuple[int, ...]) -> None:
    """A named size may differ from one tensor of a sequence to the next."""
    if len(shape) > signature.MAX_PACKED_AXES:
        raise InputError(
            f"'{name}' has {len(shape)} dimensions. The most is {signature.MAX_PACKED_AXES}."
        )
    fits = len(shape) == len(slot.shape) and all(
        isinstance(declared, str) or declared == size
        for declared, size in zip(slot.shape, shape, strict=True)
    )
    if not fits and slot.shape != signature.ANY_RANK:
        raise InputError(f"'{name}' has shape {shape}.\n  Expected {format_shape(slot.shape)}.")


def check_out(interface: Interface, out: Mapping[str, Any] | None) -> None:
    """Only a plain tensor can be written into the caller's buffer."""
    slots = {slot.name: slot for slot in interface.outputs}
    for name in out if isinstance(out, Mapping) else ():
        if name not in slots:
            raise InputError(unknown_name("output", name, list(slots)))
        if not slots[name].is_tensor:
            raise InputError(f"out['{name}'] can't be given: it is not a tensor of a fixed rank.")


def decode_outputs(interface: Interface, arrays: Outputs | Mapping[str, Array]) -> Outputs:
    slots = interface.outputs
    values = [
        _decode(slot, [arrays[name] for name in slot.ports])
        if slot.presence is None or arrays[slot.presence]
        else None
        for slot in slots
    ]
    return Outputs(values, {slot.name: number for number, slot in enumerate(slots)})


def _decode(slot: Slot, arrays: list[Array]) -> Any:
    match slot.encoding:
        case "tensor":
            return arrays[0]
        case "listed":
            return arrays
        case "packed":
            return _unpack(*arrays)
        case "unranked":
            return _unpack(*arrays)[0]
        case "map":
            return dict(zip(arrays[0].tolist(), arrays[1].tolist(), strict=True))
        case "rows":
            return [dict(zip(slot.keys, row, strict=True)) for row in arrays[0].tolist()]


def _unpack(elements: Array, table: Array) -> list[Array]:
    places = (
        (row[signature.START], row[signature.SIZES : signature.SIZES + row[signature.RANK]])
        for row in table.tolist()
    )
    return [elements[start : start + math.prod(shape)].reshape(shape) for start, shape in places]
