"""Compiles a model again for the few inputs that ONNX Runtime takes and one executable can't.

ONNX Runtime treats the names of dimensions as comments, and learns every rank and size as it runs.
So an input need not declare its rank, a list of any length may decide one, and a size that turns
out to be 0 gets the meaning that Reshape and Concat give it.
"""

import threading
from collections import OrderedDict
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import api
from tensorkiln.api.compilation import compile_on
from tensorkiln.binding import UnmetSizeError
from tensorkiln.compat.onnxruntime.description import NodeArg
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontend.onnx import import_model
from tensorkiln.frontend.onnx.inputs import Size
from tensorkiln.frontend.onnx.unsupported import UnpinnedError
from tensorkiln.passes import unify_sizes
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.signature import Port
from tensorkiln.symbolic import Atom, Condition, Symbol

# Each variant holds its own packed weights. The one that was used longest ago makes way.
MAX_VARIANTS = 32

Feeds = Mapping[str, Any]
Shapes = Mapping[str, tuple[int | None, ...]]


class _Variant(NamedTuple):
    executable: api.Executable
    ports: Sequence[Port]
    requirements: Sequence[Condition]

    def may_blame_free_sizes(self, error: InputError, feeds: Feeds) -> bool:
        """Whether a run broke something that the operators require of sizes, and some are free."""
        sizes: dict[Atom, int] = {
            declared: size
            for port in self.ports
            for declared, size in zip(port.shape, _shape_of(feeds.get(port.name)), strict=False)
            if isinstance(declared, Symbol)
        }
        if isinstance(error, UnmetSizeError):
            return bool(sizes)
        return any(x.symbols <= sizes.keys() and not x.holds(sizes) for x in self.requirements)


class Variants:
    """`usual` is compiled at once, if the file tells all the ranks. The rest wait for a run."""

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
        self._declared = {each.name: tuple(each.shape) for each in inputs if each.shape}
        # A size that the options have overridden is a number here, and so gets pinned.
        self._shapes = {
            name: tuple(size if isinstance(size, int) else None for size in shape)
            for name, shape in self._declared.items()
        }
        self._pinned: frozenset[tuple[str, int]] = frozenset()  # input axes that decide a rank
        self._compiled: OrderedDict[object, _Variant] = OrderedDict()
        self._lock = threading.RLock()
        self._usual = None
        if not unranked:
            try:
                self._usual = self._variant(self._shapes, share_dim_names=True)
            except UnpinnedError as error:
                self._pinned = error.axes

    @property
    def usual(self) -> api.Executable | None:
        return self._usual.executable if self._usual else None

    def run(self, feeds: Feeds, out: Feeds | None) -> Outputs:
        """Each retry assumes less: first that names tie sizes, and then that no size is special."""
        variant = None
        try:
            variant = self._usual or self._variant_for(feeds, share_dim_names=True)
            return variant.executable.run(feeds, out=out)
        except InputError as error:
            if not self._gives_a_name_two_sizes(feeds):
                return self._run_pinned(variant, error, feeds, out)
        variant = self._variant_for(feeds, share_dim_names=False)
        try:
            return variant.executable.run(feeds, out=out)
        except InputError as error:
            return self._run_pinned(variant, error, feeds, out)

    def _run_pinned(
        self, failed: _Variant | None, error: InputError, feeds: Feeds, out: Feeds | None
    ) -> Outputs:
        """Run with every size a number if that may avoid the error, and otherwise raise it."""
        if not failed or not failed.may_blame_free_sizes(error, feeds):
            raise error
        every_axis = {(x.name, n) for x in failed.ports for n in range(len(x.shape))}
        try:
            variant = self._variant(self._shapes_for(feeds, every_axis), share_dim_names=False)
        except (InputError, ModelError, UnsupportedError):
            # Shapes that are really wrong fail in the importer, before any compiling.
            raise error from None
        return variant.executable.run(feeds, out=out)

    def _gives_a_name_two_sizes(self, feeds: Feeds) -> bool:
        sizes: dict[Size, int] = {}
        return any(
            isinstance(declared, str) and sizes.setdefault(declared, size) != size
            for name, shape in self._declared.items()
            for declared, size in zip(shape, _shape_of(feeds.get(name)), strict=False)
        )

    def _shapes_for(self, feeds: Feeds, pinned: Container[tuple[str, int]]) -> Shapes:
        """The inputs' shapes as the file has them, but with the feeds' ranks and pinned sizes."""
        shapes = {}
        for name in [*self._shapes, *self._unranked]:
            if name not in feeds:
                raise InputError(f"The input '{name}' is missing.")
            actual = _shape_of(feeds[name])
            shape = self._shapes.get(name, (None,) * len(actual))
            if len(actual) != len(shape):
                raise InputError(
                    f"'{name}' has shape {actual}, which has {len(actual)} dimensions "
                    f"instead of {len(shape)}."
                )
            shapes[name] = tuple(
                actual[axis] if size is None and (name, axis) in pinned else size
                for axis, size in enumerate(shape)
            )
        return shapes

    def _variant_for(self, feeds: Feeds, *, share_dim_names: bool) -> _Variant:
        """Pinning one size lets the importer go further, where it may need another."""
        with self._lock:
            while True:
                shapes = self._shapes_for(feeds, self._pinned)
                try:
                    return self._variant(shapes, share_dim_names=share_dim_names)
                except UnpinnedError as error:
                    if error.axes <= self._pinned:
                        raise
                    self._pinned |= error.axes

    def _variant(self, shapes: Shapes, *, share_dim_names: bool) -> _Variant:
        key = *shapes.values(), share_dim_names
        with self._lock:
            if key not in self._compiled:
                graph = import_model(self._source, shapes=shapes, share_dim_names=share_dim_names)
                program = api.Program(unify_sizes(graph))
                executable = compile_on(self._gpu, program, threads=self._threads)
                self._compiled[key] = _Variant(executable, graph.inputs, graph.requirements)
                if len(self._compiled) > MAX_VARIANTS:
                    self._compiled.popitem(last=False)
            self._compiled.move_to_end(key)
            return self._compiled[key]


def _shape_of(value: Any) -> tuple[int, ...]:
    try:
        return tuple(np.shape(value))
    except ValueError:  # a ragged list, which the run itself will explain
        return ()
