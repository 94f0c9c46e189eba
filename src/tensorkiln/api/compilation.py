"""Reading a model and compiling it."""

from __future__ import annotations

import gc
import operator
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorkiln.abi import MAX_POOL_THREADS
from tensorkiln.api.executable import Executable
from tensorkiln.api.program import Program
from tensorkiln.api.progress import progress_bar
from tensorkiln.errors import ModelError

if TYPE_CHECKING:
    import onnx

    from tensorkiln.api.model_cache import CachedModel
    from tensorkiln.runtime.image import Image

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"
Shapes: TypeAlias = Mapping[str, Sequence[int | str]]


def parse_onnx(
    model: ModelSource,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
) -> Program:
    """Read an ONNX model from a path, an `hf://` name, bytes or a `ModelProto`.

    `dims` pins named dimensions, and `shapes` gives inputs' shapes in numbers and names. Sizes that
    are left symbolic may differ from run to run. `outputs` keeps only those values, of any node.
    """
    from tensorkiln.frontend.onnx import import_model
    from tensorkiln.passes import unify_sizes

    source = _on_disk(model)
    _refuse_saved(source)
    with progress_bar("Reading the model"), _without_collections():
        return Program(unify_sizes(import_model(source, dims=dims, shapes=shapes, outputs=outputs)))


def compile(
    model: Program | ModelSource,
    *,
    target: str = "cpu",
    threads: int | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
) -> Executable:
    """Compile a program, or anything that `parse_onnx` takes along with its options.

    By default a run uses as many `threads` as this process has cores. The result for a file or for
    bytes is cached.
    """
    from tensorkiln.api.model_cache import CachedModel

    threads = thread_count(threads)
    if isinstance(model, Program):
        if (dims, shapes, outputs) != (None, None, None):
            raise TypeError(
                "a Program is already read: give dims, shapes and outputs to parse_onnx"
            )
        return Executable(_compiled(model, target), threads)
    if target != "cpu":
        from tensorkiln.compiler import find_target

        find_target(target)  # a mistyped target should cost no download
    source = _on_disk(model)
    cached = CachedModel.of(source, target, dims, shapes, outputs)
    read = partial(parse_onnx, source, dims=dims, shapes=shapes, outputs=outputs)
    return find_or_compile(cached, read, target, threads)


def compile_on(gpu: str | None, model: Program | ModelSource, **options: Any) -> Executable:
    """Compile for the GPU with that name, and run there. Without one, this is `compile`."""
    if gpu is None:
        return compile(model, **options)
    from tensorkiln.runtime.gpu.discovery import open_device, target_for

    device = open_device(gpu)
    options["target"] = target_for(device)
    executable = compile(model, **options)
    executable._engine = executable._loaded().on_device(device)  # type: ignore[attr-defined]
    return executable


def find_or_compile(
    cached: CachedModel | None,
    read: Callable[[], Program],
    target: str,
    threads: int,
    overwrites: Mapping[str, str] = {},
) -> Executable:
    """`cached` must have been made before the model is read, in case the file changes."""
    if cached and (image := cached.find()):
        return Executable(image, threads)
    executable = Executable(_compiled(read(), target, overwrites), threads)
    if cached:
        cached.keep(executable._image, owner=executable)
    return executable


def _on_disk(model: ModelSource) -> ModelSource:
    from tensorkiln.api.hub import local_path

    return local_path(model) if isinstance(model, str) else model


def _refuse_saved(source: ModelSource) -> None:
    """A saved file may hold code, and only `load` is known to run that."""
    from tensorkiln.formats.files import is_saved_file

    if isinstance(source, os.PathLike) and is_saved_file(Path(source)):
        raise ModelError(f"'{source}' is not an ONNX model. Open a saved file with kiln.load")


def _compiled(program: Program, target: str, overwrites: Mapping[str, str] = {}) -> Image:
    from tensorkiln.compiler import compile_graph, find_target

    description = find_target(target)
    with progress_bar("Compiling") as progress, _without_collections():
        return compile_graph(program._graph, description, progress=progress, overwrites=overwrites)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Nearly all that a compile makes stays alive, so looking for garbage would only slow it."""
    if gc.isenabled():
        _pausing.add(threading.get_ident())
        gc.disable()
        try:
            yield
        finally:
            gc.enable()
            _pausing.discard(threading.get_ident())
    else:
        yield


def _resume_collections() -> None:
    """A forked child lacks the threads that paused the collector, so it resumes it itself."""
    if _pausing:
        _pausing.clear()
        gc.enable()


_pausing: set[int] = set()
os.register_at_fork(after_in_child=_resume_collections)


def thread_count(threads: int | None) -> int:
    from tensorkiln.runtime.system import usable_cores

    if threads is None:
        return min(usable_cores(), MAX_POOL_THREADS)
    if not 1 <= operator.index(threads) <= MAX_POOL_THREADS:
        raise ValueError(f"threads must be from 1 to {MAX_POOL_THREADS}, not {threads}")
    return int(threads)
