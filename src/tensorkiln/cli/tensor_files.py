"""Reads inputs from NumPy's files, and writes results in the format that a suffix names."""

import io
import json
import math
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import typer

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError, KilnError
from tensorkiln.formats.files import write_file
from tensorkiln.signature import Slot

_MAGIC = (b"\x93NUMPY", b"PK")
_DAMAGE = (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)

# These promise a format that isn't written here. Any other suffix, or none, gets an .npz archive.
OTHER_FORMATS = re.compile(
    r"\.(arrow|bmp|bz2|csv|feather|gguf|gz|h5|hdf5|html|jpe?g|jsonl|kiln|mat|msgpack|onnx|parquet"
    r"|pb|pbtxt|pickle|pkl|png|pth?|tar|tiff?|toml|tsv|txt|wav|xlsx|xml|xz|ya?ml|zst)"
)


def read_inputs(arguments: Iterable[str], slots: Sequence[Slot]) -> dict[str, Any]:
    """The values that `--input` gives. They are named as `tensors_in` names their parts."""
    by_name = {slot.name: slot for slot in slots}
    required = [slot.name for slot in slots if slot.default is None]
    arrays: dict[str, Array] = {}
    for argument in arguments:
        for name, array in _read_argument(argument, by_name, required).items():
            slot = by_name.get(name) or by_name.get(re.sub(r"\[\w+\]$", "", name))
            if slot is None:
                known = ", ".join(f"'{other}'" for other in by_name) or "none"
                raise InputError(f"There is no input '{name}'. The model takes: {known}.")
            if name in arrays:
                raise InputError(f"The input '{name}' is given twice.")
            arrays[name] = _native(array, slot.dtype)
    given = {slot.name: value for slot in slots if (value := _take(arrays, slot)) is not None}
    for name in arrays:
        raise InputError(
            f"'{name}' is no whole input or part of one. Give a sequence as NAME[0], NAME[1] and "
            "so on, and a map as NAME[keys] and NAME[values], of one length."
        )
    return given


def _take(arrays: dict[str, Array], slot: Slot) -> Any:
    """Remove the slot's parts from the arrays, and put them together. None if there are none."""
    if slot.encoding == "packed":
        items: list[Array] = []
        while (part := f"{slot.name}[{len(items)}]") in arrays:
            items.append(arrays.pop(part))
        return items or None
    if slot.encoding != "map":
        return arrays.pop(slot.name, None)
    parts = [f"{slot.name}[keys]", f"{slot.name}[values]"]
    if not all(part in arrays for part in parts) or arrays[parts[0]].size != arrays[parts[1]].size:
        return None
    return dict(zip(*(arrays.pop(part).ravel().tolist() for part in parts), strict=True))


def _read_argument(
    argument: str, names: Collection[str], required: Sequence[str]
) -> dict[str, Array]:
    """Reads `NAME=FILE`, or a bare `FILE` where that leaves no doubt. Either may hold an `=`."""
    name = max((n for n in names if argument.startswith(f"{n}=")), key=len, default=None)
    if name is None and "=" in argument and not os.path.exists(argument):
        name = argument.partition("=")[0]
    file = argument if name is None else argument[len(name) + 1 :]
    content = _load(file)
    if not isinstance(content, dict):
        if name is None and len(required) != 1:
            raise InputError(f"Say which input '{file}' is for: --input NAME={file}")
        return {required[0] if name is None else name: content}
    if name is not None and name not in content:
        raise InputError(f"'{file}' has no array '{name}', only: {', '.join(content)}.")
    return content if name is None else {name: content[name]}


def _load(file: str) -> Array | dict[str, Array]:
    try:
        with open(os.path.expanduser(file), "rb") as stream:
            if not stream.peek().startswith(_MAGIC):
                raise InputError(f"'{file}' is not a NumPy file. Write one with numpy.save.")
            content: Any = np.load(stream, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            return {name: np.asarray(array) for name, array in content.items()}
    except InputError:
        raise
    except (OSError, *_DAMAGE) as error:
        raise InputError(f"'{file}' can't be read: {cause_of(error)}") from None


def _native(array: Array, wanted: DType) -> Array:
    """As every engine takes it: contiguous, in this machine's byte order, strings as objects."""
    if array.dtype == f"V{wanted.itemsize}":  # NumPy's files don't name dtypes such as bfloat16
        array = array.view(wanted)
    dtype = object if array.dtype.kind == "U" else array.dtype.newbyteorder("=")
    return np.asarray(array, dtype, order="C")


def tensors_in(values: Iterable[tuple[str, Any]]) -> dict[str, Array]:
    """The items of a sequence `x` become `x[0]`, `x[1]`, and an empty optional is left out.

    A map becomes `x[keys]` and `x[values]`. So does a sequence of maps, with a row for each.
    """
    tensors: dict[str, Array] = {}
    for name, value in values:
        if isinstance(value, dict):
            tensors |= _map_parts(name, value, [value[key] for key in sorted(value)])
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            rows = [[row[key] for key in sorted(row)] for row in value]
            tensors |= _map_parts(name, value[0], rows)
        elif isinstance(value, list):
            tensors |= tensors_in((f"{name}[{index}]", item) for index, item in enumerate(value))
        elif value is not None:
            tensors[name] = np.asarray(value)
    return tensors


def _map_parts(name: str, keys: Iterable[Any], values: list[Any]) -> dict[str, Array]:
    parts = {f"{name}[keys]": np.array(sorted(keys)), f"{name}[values]": np.array(values)}
    return {part: _native(array, array.dtype) for part, array in parts.items()}


def cause_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def check_suffix(path: Path) -> None:
    if OTHER_FORMATS.fullmatch(path.suffix.lower()):
        message = f"outputs can't be saved as {path.suffix}. Use one of {', '.join(WRITERS)}."
        raise typer.BadParameter(message, param_hint="--output")


def write_outputs(path: Path, arrays: dict[str, Array]) -> None:
    write = WRITERS.get(path.suffix.lower(), _write_npz)
    try:
        write(stream := io.BytesIO(), arrays)
        write_file(path, [stream.getbuffer()], durable=False)
    except (OSError, ValueError) as error:
        raise KilnError(f"'{path}' can't be written: {cause_of(error)}") from None


def _write_npz(stream: BinaryIO, arrays: dict[str, Array]) -> None:
    """Unlike `numpy.savez`, this takes any name, such as "file"."""
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _save(member, array)


def _write_npy(stream: BinaryIO, arrays: dict[str, Array]) -> None:
    if len(arrays) != 1:
        raise ValueError(f"a .npy file holds one array, and the run gave {len(arrays)}. Use .npz")
    _save(stream, *arrays.values())


def _save(stream: Any, array: Array) -> None:
    np.save(stream, array.astype(str) if array.dtype == object else array, allow_pickle=False)


def _write_json(stream: BinaryIO, arrays: dict[str, Array]) -> None:
    values = {name: _json_values(array) for name, array in arrays.items()}
    stream.write(json.dumps(values, allow_nan=False).encode() + b"\n")


def _json_values(array: Array) -> Any:
    """JSON has no NaN or infinity. They become strings that `float` and NumPy read back."""
    if array.dtype == object or np.isfinite(array).all():
        return array.tolist()
    spelled = [x if math.isfinite(x) else json.dumps(x) for x in array.ravel().tolist()]
    return np.array(spelled, object).reshape(array.shape).tolist()


def _write_safetensors(stream: BinaryIO, arrays: dict[str, Array]) -> None:
    import safetensors.numpy

    for name, array in arrays.items():
        if name == "__metadata__":
            raise ValueError(f"safetensors reserves the name '{name}'. Use .npz")
        try:
            safetensors.numpy.save({name: np.empty(0, array.dtype)})
        except safetensors.SafetensorError:
            kind = "strings" if array.dtype == object else array.dtype
            raise ValueError(f"'{name}' holds {kind}, which safetensors can't. Use .npz") from None
    stream.write(safetensors.numpy.save({n: np.asarray(x, order="C") for n, x in arrays.items()}))


WRITERS: dict[str, Callable[[BinaryIO, dict[str, Array]], None]] = {
    ".npz": _write_npz,
    ".npy": _write_npy,
    ".json": _write_json,
    ".safetensors": _write_safetensors,
}
