"""Writes a run's results in the format that a file's suffix names."""

import json
import math
import os
import re
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import typer

from tensorkiln.cli.arrays import cause_of
from tensorkiln.dtypes import Array
from tensorkiln.errors import KilnError

# These promise a format that isn't written here. Any other suffix, or none, gets an .npz archive.
OTHER_FORMATS = re.compile(
    r"\.(arrow|bmp|bz2|csv|feather|gguf|gz|h5|hdf5|html|jpe?g|jsonl|kiln|mat|msgpack|onnx|parquet"
    r"|pb|pbtxt|pickle|pkl|png|pth?|tar|tiff?|toml|tsv|txt|wav|xlsx|xml|xz|ya?ml|zst)"
)


def check_suffix(path: Path) -> None:
    if OTHER_FORMATS.fullmatch(path.suffix.lower()):
        message = f"outputs can't be saved as {path.suffix}. Use one of {', '.join(WRITERS)}."
        raise typer.BadParameter(message, param_hint="--output")


def write_outputs(path: Path, arrays: dict[str, Array]) -> None:
    write = WRITERS.get(path.suffix.lower(), _write_npz)
    try:
        with _replacing(path) as stream:
            write(stream, arrays)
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


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of the file once it is whole."""
    if path.exists() and not path.is_file():  # a pipe or a device must stay what it is
        with path.open("wb") as stream:
            yield stream
        return
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".kiln-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as stream:
            yield stream
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)
