"""Saving programs, executables and arrays, and loading them again."""

from __future__ import annotations

import copyreg
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from tensorkiln.api.compilation import compile, thread_count
from tensorkiln.api.executable import Executable
from tensorkiln.api.program import Program
from tensorkiln.collector import without_collections
from tensorkiln.dtypes import Array
from tensorkiln.errors import FormatError
from tensorkiln.snapshots import Snapshot
from tensorkiln.targets import TARGETS

if TYPE_CHECKING:
    from tensorkiln.formats.document import Document

Saveable: TypeAlias = Program | Executable | Array

_BUFFER = "the buffer"


def save(thing: Saveable, path: str | os.PathLike[str], format: str = "msgpack") -> None:
    """Save a program, an executable or an array, as "msgpack" or as "json".

    The file is replaced all at once, and a process that has the old one loaded isn't disturbed.
    """
    from tensorkiln.formats import files

    files.write_file(Path(path), files.encode(_document(thing), format))


def save_buffer(thing: Saveable, format: str = "msgpack") -> bytes:
    """The bytes that `save` would write."""
    from tensorkiln.formats import files

    return b"".join(files.encode(_document(thing), format))


def load(
    path: str | os.PathLike[str], *, threads: int | None = None, recompile: bool = False
) -> Any:
    """The program, executable or array that was saved, in either format.

    An executable is machine code, and needs the same trust as any program. With `recompile`, or
    from an `hf://` name, that code is never run: the graph in the file is compiled instead. The
    same happens, with a warning, if the code doesn't suit this processor or this release.
    """
    from tensorkiln.formats import files

    threads = thread_count(threads)
    if isinstance(path, str) and path.startswith("hf://"):
        from tensorkiln.api.hub import local_path

        path, recompile = local_path(path), True
    with without_collections():
        return _decode(files.read_file(Path(path)), f"'{path}'", threads, recompile)


def load_buffer(
    buffer: bytes | bytearray | memoryview, *, threads: int | None = None, recompile: bool = False
) -> Any:
    """As `load`, from the bytes of a file."""
    from tensorkiln.formats import files

    return _decode(files.read_buffer(buffer, _BUFFER), _BUFFER, thread_count(threads), recompile)


def load_model(snapshot: Snapshot, threads: int | None, *, recompile: bool) -> Executable:
    """A saved program or executable, ready to run. It keeps no view of the file."""
    from tensorkiln.formats import files

    document = files.read_buffer(snapshot.data, snapshot.name)
    if document.kind == "executable" and not recompile:
        return cast(Executable, _decode(document, snapshot.name, thread_count(threads), False))
    return compile(_program_in(document, snapshot.name), threads=threads)


def load_array(path: str | os.PathLike[str]) -> Array:
    """A saved array, whose axes keep the order in memory that they had."""
    from tensorkiln.formats import files

    return _array_in(files.read_file(Path(path)), f"'{path}'").copy("K")


def load_program(path: Path) -> Program:
    """Of an executable, the program that it was compiled from. Its code is never looked at."""
    from tensorkiln.formats import files

    return _program_in(files.read_file(path), f"'{path}'")


def unpickle(buffer: bytes, threads: int) -> Any:
    return load_buffer(buffer, threads=threads)


# A pickle holds a saved file. Loading that may compile, so the classes can't do it themselves.
copyreg.pickle(Program, lambda program: (load_buffer, (save_buffer(program),)))
copyreg.pickle(Executable, lambda compiled: (unpickle, (save_buffer(compiled), compiled.threads)))


def _document(thing: Saveable) -> Document:
    from tensorkiln.formats import images, plain_data
    from tensorkiln.formats.document import Document

    if isinstance(thing, Executable):
        return images.encode_image(thing._image)
    if isinstance(thing, Program):
        from tensorkiln.formats.graphs import encode_graph

        return Document("program", *encode_graph(thing._graph))
    if isinstance(thing, np.ndarray | np.generic):
        return Document("array", *plain_data.Writer({}).encode(np.asarray(thing)))
    raise TypeError(f"expected a Program, an Executable or an array, not {type(thing).__name__}")


def _decode(document: Document, name: str, threads: int, recompile: bool) -> Saveable:
    from tensorkiln.formats import images
    from tensorkiln.formats.document import decoding

    if document.kind == "array":
        return _array_in(document, name).copy("C")
    if document.kind != "executable":
        return _program_in(document, name)
    with decoding(name):
        target = str(document.content["stamp"]["target"])
        obstacle = None if recompile else images.why_not_suited(document)
        image = None if recompile or obstacle else images.decode_image(document)
    if image is not None:
        return Executable(image, threads)
    program = _program_in(document, name)
    if obstacle:
        warnings.warn(
            f"Recompiling {name}, whose code for {target} can't be used: {obstacle}. "
            "Save the result to load it at once next time.",
            stacklevel=3,
        )
    return compile(program, target=_nearest_target(target), threads=threads)


def _array_in(document: Document, name: str) -> Array:
    from tensorkiln.formats import plain_data
    from tensorkiln.formats.document import decoding
    from tensorkiln.runtime.image import Encoded

    if document.kind != "array":
        raise FormatError(f"{name} holds no array: it is of the kind {document.kind!r}")
    with decoding(name):
        array = plain_data.Reader({}, Encoded(document.content, document.blobs)).decode()
        if not isinstance(array, np.ndarray):
            raise ValueError("it holds no array")
        return array


def _program_in(document: Document, name: str) -> Program:
    from tensorkiln.formats import graphs, images
    from tensorkiln.formats.document import decoding
    from tensorkiln.runtime.image import Encoded

    if document.kind not in ("program", "executable"):
        raise FormatError(f"{name} holds no model: it is of the kind {document.kind!r}")
    with decoding(name):
        is_compiled = document.kind == "executable"
        encoded = images.decode_portable_part(document) if is_compiled else Encoded(*document[1:])
    return Program(graphs.decode_graph(encoded, name))


def _nearest_target(name: str) -> str:
    """A target that was asked for by name is kept, if this machine can run it. A GPU always is."""
    from tensorkiln.runtime.host_target import why_not_runnable

    if name.partition(":")[0] != "cpu":
        return name
    return name if name in TARGETS and not why_not_runnable(TARGETS[name]) else "cpu"
