"""Reading a model and compiling it."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from tensorkiln.abi import MAX_POOL_THREADS
from tensorkiln.api.executable import Executable
from tensorkiln.api.program import Program
from tensorkiln.api.progress import progress_bar
from tensorkiln.collector import without_collections
from tensorkiln.errors import ModelError
from tensorkiln.snapshots import Snapshot

if TYPE_CHECKING:
    import onnx

    from tensorkiln.api.model_cache import CachedModel
    from tensorkiln.graph import Graph
    from tensorkiln.runtime.image import Image

ModelSource: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | Snapshot"
)
Shapes: TypeAlias = Mapping[str, Sequence[int | str]]


class ReadOptions(NamedTuple):
    """The keywords of `parse_onnx`, which are part of a cache entry's key."""

    dims: Mapping[str, int] | None = None
    shapes: Shapes | None = None
    outputs: Sequence[str] | None = None
    share_dim_names: bool = True


def parse_onnx(
    model: ModelSource,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    share_dim_names: bool = True,
) -> Program:
    """Read an ONNX model from a path, an `hf://` name, bytes or a `ModelProto`.

    PyTorch's `ExportedProgram` and its `.pt2` file are read too.

    `dims` pins named dimensions, and `shapes` gives inputs' shapes in numbers and names. Sizes that
    are left symbolic may differ from run to run. `outputs` keeps only those values, of any node.
    Without `share_dim_names`, two inputs may give one name two sizes, as a merged decoder's do.
    """
    return read_model(_opened(model), ReadOptions(dims, shapes, outputs, share_dim_names))


def from_torch(
    module: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Program:
    """Read a `torch.nn.Module`, by tracing it on example arguments as `torch.export.export` does.

    The sizes that `dynamic_shapes` names stay symbolic. The weights are copied.
    """
    from tensorkiln.frontend.pytorch import export

    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    exported = export(module, args, kwargs=kwargs and dict(kwargs), dynamic_shapes=dynamic_shapes)
    return read_model(exported.model_proto, ReadOptions())


def as_onnx(source: Snapshot | onnx.ModelProto) -> Snapshot | onnx.ModelProto:
    """An `ExportedProgram`, or a `.pt2` file of one, goes through PyTorch's exporter."""
    is_file = isinstance(source, Snapshot) and source.path and source.path.suffix == ".pt2"
    if not is_file and not hasattr(source, "graph_signature"):
        return source
    from tensorkiln.frontend.pytorch import export, load_exported

    program = load_exported(source) if isinstance(source, Snapshot) else source
    model: onnx.ModelProto = export(program).model_proto
    return model


def read_model(source: Snapshot | onnx.ModelProto, options: ReadOptions) -> Program:
    from tensorkiln.frontend.onnx import import_model
    from tensorkiln.passes import unify_sizes

    source = as_onnx(source)
    with progress_bar("Reading the model"), without_collections():
        graph = unify_sizes(import_model(source, **options._asdict()))
    if isinstance(source, Snapshot):
        _sources[graph] = source, options
    return Program(graph)


# The weights view these files anyway.
_sources: WeakKeyDictionary[Graph, tuple[Snapshot, ReadOptions]] = WeakKeyDictionary()


def with_weights_as_inputs(
    model: Program | ModelSource, choose: Callable[[Mapping[str, list[str]]], list[str]]
) -> tuple[Graph, list[str]] | None:
    """The model read afresh, since reading folds weights, and the names that were chosen.

    `choose` is given each weight's readers. A program that has no ONNX file gives None.
    """
    from tensorkiln.frontend.onnx import import_model
    from tensorkiln.frontend.onnx.files import open_model
    from tensorkiln.frontend.onnx.trainable import trainable_weights
    from tensorkiln.passes import unify_sizes

    if not isinstance(model, Program):
        source, options = as_onnx(_opened(model)), ReadOptions()
    elif model._graph in _sources:
        source, options = _sources[model._graph]
    else:
        return None
    file = open_model(source)
    names = choose(trainable_weights(file.model.graph))
    with without_collections():
        return unify_sizes(import_model(file, **options._asdict(), as_inputs=names)), names


def compile(
    model: Program | ModelSource,
    *,
    target: str = "cpu",
    threads: int | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    share_dim_names: bool = True,
) -> Executable:
    """Compile a program, or anything that `parse_onnx` takes along with its options.

    By default a run uses as many `threads` as this process has cores. The result for a file or for
    bytes is cached.
    """
    from tensorkiln.api.model_cache import CachedModel

    threads = thread_count(threads)
    options = ReadOptions(dims, shapes, outputs, share_dim_names)
    if isinstance(model, Program):
        if options != ReadOptions():
            raise TypeError(
                "a Program is already read: give dims, shapes, outputs and share_dim_names to "
                "parse_onnx"
            )
        return Executable(_compiled(model, target), threads)
    if target != "cpu":
        from tensorkiln.compiler import find_target

        find_target(target)  # a mistyped target should cost no download
    source = _opened(model)
    cached = CachedModel.of(source, target, *options)
    return find_or_compile(cached, partial(read_model, source, options), target, threads)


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
    """`read` must read the very bytes that `cached` was made from."""
    if cached and (image := cached.find()):
        return Executable(image, threads)
    executable = Executable(_compiled(read(), target, overwrites), threads)
    if cached:
        cached.keep(executable._image, owner=executable)
    return executable


def _opened(model: ModelSource) -> Snapshot | onnx.ModelProto:
    from tensorkiln.api.hub import local_path
    from tensorkiln.formats.files import is_saved_file

    if isinstance(model, bytes | bytearray | memoryview):
        return Snapshot(model)
    if not isinstance(model, str | os.PathLike):
        return model
    path = local_path(model) if isinstance(model, str) else Path(model)
    if is_saved_file(path):  # it may hold code, and only `load` is known to run that
        raise ModelError(f"'{path}' is not an ONNX model. Open a saved file with kiln.load")
    return Snapshot(path)


def _compiled(program: Program, target: str, overwrites: Mapping[str, str] = {}) -> Image:
    from tensorkiln.compiler import compile_graph, find_target

    description = find_target(target)
    with progress_bar("Compiling") as progress, without_collections():
        return compile_graph(program._graph, description, progress=progress, overwrites=overwrites)


def thread_count(threads: int | None) -> int:
    from tensorkiln.platforms import system

    if threads is None:
        return min(system.usable_cores(), MAX_POOL_THREADS)
    if not 1 <= operator.index(threads) <= MAX_POOL_THREADS:
        raise ValueError(f"threads must be from 1 to {MAX_POOL_THREADS}, not {threads}")
    return int(threads)
