"""Compiles a model again for the few inputs that ONNX Runtime takes and one executable can't.

ONNX Runtime treats the names of dimensions as comments, and needs no input to declare its rank.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln import api
from tensorkiln.api.compiling import compile_on
from tensorkiln.compat.onnxruntime.description import NodeArg
from tensorkiln.errors import InputError
from tensorkiln.frontend.onnx import import_model
from tensorkiln.frontend.onnx.inputs import Size
from tensorkiln.passes import unify_sizes
from tensorkiln.runtime.outputs import Outputs


class Variants:
    """`usual` is compiled at once, unless some inputs are `unranked`. The rest wait for a run."""

    def __init__(
        self,
        source: str | bytes,
        inputs: Sequence[NodeArg],
        unranked: Sequence[str],
        threads: int,
        gpu: str | None,
    ) -> None:
        self._source, self._unranked, self._threads = source, unranked, threads or None
        self._gpu = gpu
        self._shapes = {each.name: tuple(each.shape) for each in inputs if each.shape}
        self._compiled: dict[tuple[tuple[int, ...], bool], api.Executable] = {}
        self._lock = threading.Lock()
        self.usual = None if unranked else self._executable((), share_dim_names=True)

    def run(self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None) -> Outputs:
        executable = self.usual or self._executable(self._ranks(feeds), share_dim_names=True)
        try:
            return executable.run(feeds, out=out)
        except InputError:
            if not self._gives_a_name_two_sizes(feeds):
                raise
        return self._executable(self._ranks(feeds), share_dim_names=False).run(feeds, out=out)

    def _ranks(self, feeds: Mapping[str, Any]) -> tuple[int, ...]:
        if missing := [name for name in self._unranked if name not in feeds]:
            raise InputError(f"The input '{missing[0]}' is missing.")
        return tuple(len(_shape_of(feeds[name])) for name in self._unranked)

    def _gives_a_name_two_sizes(self, feeds: Mapping[str, Any]) -> bool:
        sizes: dict[Size, int] = {}
        return any(
            isinstance(declared, str) and sizes.setdefault(declared, size) != size
            for name, shape in self._shapes.items()
            for declared, size in zip(shape, _shape_of(feeds.get(name)), strict=False)
        )

    def _executable(self, ranks: tuple[int, ...], *, share_dim_names: bool) -> api.Executable:
        key = ranks, share_dim_names
        with self._lock:
            if key not in self._compiled:
                # A size that the options have overridden is a number here, and so gets pinned.
                shapes: dict[str, Sequence[Size]] = {
                    name: [size if isinstance(size, int) else None for size in shape]
                    for name, shape in self._shapes.items()
                }
                shapes |= {name: [None] * n for name, n in zip(self._unranked, ranks, strict=True)}
                graph = import_model(self._source, shapes=shapes, share_dim_names=share_dim_names)
                program = api.Program(unify_sizes(graph))
                self._compiled[key] = compile_on(self._gpu, program, threads=self._threads)
            return self._compiled[key]


def _shape_of(value: Any) -> tuple[int, ...]:
    try:
        return tuple(np.shape(value))
    except ValueError:  # a ragged list, which the run itself will explain
        return ()
