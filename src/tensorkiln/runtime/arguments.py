"""Checks what a caller gives to a run, and turns it into arrays that native code can use."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, OutOfMemoryError
from tensorkiln.signature import Port, TensorSpec


def input_arrays(
    ports: Sequence[Port], given: Mapping[str, Any], in_place: Container[str] = ()
) -> list[Array]:
    """An array of the right dtype for each port, which is contiguous unless it is used `in_place`.

    Shapes are checked later.
    """
    try:
        values = [given[port.name] for port in ports]
        are_all_there = len(given) == len(ports)
    except (KeyError, TypeError, IndexError):
        are_all_there = False
    if not are_all_there:
        raise wrong_names([port.spec for port in ports], [port.name for port in ports], given)
    return [
        value
        if type(value) is np.ndarray
        and value.dtype == port.dtype != dtypes.string  # an unpickled array has its own dtype
        and (value.flags.c_contiguous or port.name in in_place)
        else converted(port, value)
        for port, value in zip(ports, values, strict=True)
    ]


def callers_arrays(
    ports: Sequence[Port], given: Mapping[str, Any], arrays: Sequence[Array]
) -> dict[str, Array]:
    """The memory that the caller's inputs are in, even where `input_arrays` made a copy."""
    pairs = (
        (port.name, given[port.name], array) for port, array in zip(ports, arrays, strict=True)
    )
    return {name: x if isinstance(x, np.ndarray) else array for name, x, array in pairs}


def wrong_names(specs: Sequence[TensorSpec], required: Sequence[str], given: object) -> InputError:
    expected = "".join(f"\n    {spec}" for spec in specs) or " no inputs."
    if not isinstance(given, Mapping):
        fault = f"Inputs must be a dict from names to arrays, not a {type(given).__name__}."
    else:
        names = [spec.name for spec in specs]
        unused = [name for name in names if name not in given]
        missing = [name for name in required if name not in given]
        faults = [unknown_name("input", name, unused) for name in given if name not in names]
        fault = " ".join([*faults, *(f"The input '{name}' is missing." for name in missing)])
    return InputError(f"{fault}\n  The model takes{expected}")


def unknown_name(kind: str, name: object, candidates: Sequence[str]) -> str:
    import difflib

    close = difflib.get_close_matches(str(name), candidates, n=1)
    guess = f" (did you mean '{close[0]}'?)" if close else ""
    return f"There is no {kind} {name!r}{guess}."


def converted(port: Port, value: object) -> Array:
    """The value as a contiguous array of the port's dtype."""
    if port.dtype == dtypes.string:
        return _texts(port.name, value)
    fixed = [size for size in port.shape if isinstance(size, int)]
    array = _as_array(port, value, fixed if len(fixed) == len(port.shape) else None)
    if not _has_dtype_of(port, array):
        raise InputError(
            f"'{port.name}' has dtype {array.dtype}, but the model takes {port.dtype}.\n"
            f"  Convert it with .astype('{port.dtype}')."
        )
    try:
        return np.asarray(array, port.dtype, order="C")
    except MemoryError as error:
        raise OutOfMemoryError(f"can't make a contiguous copy of '{port.name}': {error}") from None


def _texts(name: str, value: object) -> Array:
    """An array of `str`. Bytes are read as UTF-8."""
    try:
        array = np.array(value, object, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"'{name}' can't be an array of strings: {error}") from None
    flat = array.reshape(-1)
    for position, item in enumerate(flat.tolist()):
        if type(item) is str:
            continue
        if not isinstance(item, str | bytes):
            kind = type(item).__name__
            raise InputError(f"'{name}' must hold text, but its element {position} is a {kind}.")
        try:
            flat[position] = item.decode() if isinstance(item, bytes) else str(item)
        except UnicodeDecodeError:
            raise InputError(f"Element {position} of '{name}' is not valid UTF-8.") from None
    return array


def _has_dtype_of(port: Port, array: Array) -> bool:
    return array.dtype in (port.dtype, port.dtype.newbyteorder())


def _as_array(
    port: Port, value: Any, shape: Sequence[int] | None, *, may_copy: bool = True
) -> Array:
    """A view of the value's memory where it has any. Raw bytes are read as having `shape`."""
    try:
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        if isinstance(value, list | tuple | int | float):
            return _from_python(port, value)
        if hasattr(value, "__dlpack__"):
            from tensorkiln.runtime.dlpack import from_dlpack
            from tensorkiln.runtime.gpu.exchange import device_name

            if gpu := device_name(value):
                raise BufferError(f"it is on {gpu}, and the host's memory is needed here")
            return from_dlpack(value)
        if hasattr(value, "__array__"):
            return np.asarray(value, copy=None if may_copy else False)
        array = np.asarray(memoryview(value))
    except (TypeError, ValueError, BufferError, RuntimeError, OverflowError) as error:
        kind = type(value).__name__
        raise InputError(f"'{port.name}' is a {kind} that can't be an array: {error}") from None
    if array.ndim != 1 or array.dtype not in ("uint8", "S1"):
        return array
    if port.dtype == np.uint8 and len(port.shape) == 1:
        return array.view(np.uint8)
    if shape is None:
        raise InputError(f"'{port.name}' is raw bytes, which can't tell its shape: {port.spec}.")
    needed = math.prod(shape) * port.dtype.itemsize
    if array.nbytes != needed or not array.flags.c_contiguous:
        raise InputError(f"'{port.name}' has {array.nbytes} bytes, but needs {needed} in a row.")
    return array.view(port.dtype).reshape(shape)


def _from_python(port: Port, value: object) -> Array:
    """Python's numbers have no width, so they take the port's if they are of its kind."""
    array = np.asarray(value)
    is_float = "float" in port.dtype.name  # NumPy gives the narrow dtypes no kind
    fitting_kinds = "fiu" if is_float else "b" if port.dtype == dtypes.bool_ else "iu"
    if array.size and array.dtype.kind not in fitting_kinds:
        return array
    narrowed = array.astype(port.dtype)
    if not is_float and (lost := array[narrowed != array]).size:
        raise OverflowError(f"{lost[0]} is out of range for {port.dtype}")
    return narrowed


def output_arrays(
    ports: Sequence[Port], shapes: Sequence[tuple[int, ...] | None], given: Mapping[str, Any]
) -> dict[str, Array]:
    """The caller's buffers as arrays, once it is sure that each can be written."""
    if not isinstance(given, Mapping):
        raise InputError(
            f"`out` must be a dict from names to arrays, not a {type(given).__name__}."
        )
    expected = {port.name: (port, shape) for port, shape in zip(ports, shapes, strict=True)}
    arrays: dict[str, Array] = {}
    for name, value in given.items():
        if name not in expected:
            raise InputError(unknown_name("output", name, list(expected)))
        port, shape = expected[name]
        if isinstance(value, list | tuple | int | float | np.generic):
            raise InputError(f"out['{name}'] is a {type(value).__name__}, not a buffer.")
        array = _as_array(port, value, shape, may_copy=False)
        if not _has_dtype_of(port, array):
            raise InputError(f"out['{name}'] is {array.dtype}, but the output is {port.dtype}.")
        if shape is not None:
            check_output_shape(name, array, shape)
        if not array.flags.writeable:
            raise InputError(f"out['{name}'] is read-only.")
        arrays[name] = array
    return arrays


def check_output_shape(name: str, array: Any, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise InputError(f"out['{name}'] has shape {array.shape}, but the output has {shape}.")
