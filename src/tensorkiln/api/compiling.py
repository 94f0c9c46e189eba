"""Reading a model and compiling it."""

from __future__ import annotations

import gc
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from tensorkiln.abi import MOST_THREADS
from tensorkiln.api.executable import Executable
from tensorkiln.api.program import Program
from tensorkiln.api.progress import progress_bar

if TYPE_CHECKING:
    import onnx

    from tensorkiln.runtime.image import Image

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"
Shapes: TypeAlias = Mapping[str, Sequence[int | str]]


def parse_onnx(
    model: Source,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
) -> Program:
    """Read an ONNX model from a path, an `hf://` name, bytes or a `ModelProto`.

    `dims` pins named dimensions, and `shapes` replaces the shapes of inputs. Sizes that are left
    symbolic may differ from run to run. `outputs` keeps only those values, of any node.
    """
    from tensorkiln.frontend.onnx import import_model
    from tensorkiln.passes import unify_sizes

    source = _on_disk(model)
    with progress_bar("Reading the model"), _without_collections():
        return Program(unify_sizes(import_model(source, dims=dims, shapes=shapes, outputs=outputs)))


def compile(
    model: Program | Source,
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
    from tensorkiln.api.caching import CachedModel

    threads = thread_count(threads)
    if isinstance(model, Program):
        if (dims, shapes, outputs) != (None, None, None):
            raise TypeError(
                "a Program is already read: give dims, shapes and outputs to parse_onnx"
            )
        return Executable(_compiled(model, target), threads)
    if target != "cpu":
        from tensorkiln.compiler import find_target

        find_target(target)  # a slip should cost no download
    source = _on_disk(model)
    cached = CachedModel.of(source, target, (dims, shapes, outputs))
    if cached and (image := cached.find()):
        return Executable(image, threads)
    image = _compiled(parse_onnx(source, dims=dims, shapes=shapes, outputs=outputs), target)
    if cached:
        cached.keep(image)
    return Executable(image, threads)


def _on_disk(model: Source) -> Source:
    from tensorkiln.api.hub import local_path

    return local_path(model) if isinstance(model, str) else model


def _compiled(program: Program, target: str) -> Image:
    from tensorkiln.compiler import compile_graph, find_target

    description = find_target(target)
    with progress_bar("Compiling") as progress, _without_collections():
        return compile_graph(program._graph, description, progress=progress)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Nearly all that a compile makes stays alive, so looking for garbage would only slow it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def thread_count(threads: int | None) -> int:
    from tensorkiln.runtime.system import usable_cores

    if threads is None:
        return min(usable_cores(), MOST_THREADS)
    if not 1 <= operator.index(threads) <= MOST_THREADS:
        raise ValueError(f"threads must be from 1 to {MOST_THREADS}, not {threads}")
    return int(threads)
