"""Reads inputs from NumPy's files, and writes results to them."""

import os
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, KilnError

_MAGIC = (b"\x93NUMPY", b"PK")
_DAMAGE = (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def read_inputs(arguments: Iterable[str], names: Collection[str]) -> dict[str, Array]:
    """The arrays that `--input` gives to a model whose inputs have these `names`."""
    given: dict[str, Array] = {}
    for argument in arguments:
        for name, array in _read_argument(argument, names).items():
            if name not in names:
                known = ", ".join(f"'{other}'" for other in names) or "none"
                raise InputError(f"There is no input '{name}'. The model takes: {known}.")
            if name in given:
                raise InputError(f"The input '{name}' is given twice.")
            given[name] = _native(array)
    return given


def _read_argument(argument: str, names: Collection[str]) -> dict[str, Array]:
    """It is `NAME=FILE`, or a bare `FILE` where that leaves no doubt. Either may hold an `=`."""
    name = max((n for n in names if argument.startswith(f"{n}=")), key=len, default=None)
    if name is None and "=" in argument and not os.path.exists(argument):
        name = argument.partition("=")[0]
    file = argument if name is None else argument[len(name) + 1 :]
    content = _load(file)
    if not isinstance(content, dict):
        if name is None and len(names) != 1:
            raise InputError(f"Say which input '{file}' is for: --input NAME={file}")
        return {next(iter(names)) if name is None else name: content}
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
        raise InputError(f"'{file}' can't be read: {_cause(error)}") from None


def _native(array: Array) -> Array:
    """As every engine takes it: contiguous, in this machine's byte order, strings as objects."""
    dtype = object if array.dtype.kind == "U" else array.dtype.newbyteorder("=")
    return np.asarray(array, dtype, order="C")


def tensors_in(values: Iterable[tuple[str, Any]]) -> dict[str, Array]:
    """The items of a sequence `x` become `x[0]`, `x[1]`, and an empty optional is left out."""
    tensors: dict[str, Array] = {}
    for name, value in values:
        if isinstance(value, list):
            tensors |= tensors_in((f"{name}[{index}]", item) for index, item in enumerate(value))
        elif value is not None:
            tensors[name] = np.asarray(value)
    return tensors


def write_npz(path: Path, arrays: dict[str, Array]) -> None:
    """Unlike `numpy.savez`, this takes any name, such as "file", and adds no suffix to the path."""
    try:
        with _replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
            for name, array in arrays.items():
                unpickled = array.astype(str) if array.dtype == object else array
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, unpickled, allow_pickle=False)
    except OSError as error:
        raise KilnError(f"'{path}' can't be written: {_cause(error)}") from None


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


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
