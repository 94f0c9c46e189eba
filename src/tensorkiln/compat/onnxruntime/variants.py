"""Compiles a model again for the few inputs that ONNX Runtime takes and one executable can't.

ONNX Runtime treats the names of dimensions as comments, and learns every rank and size as it runs.
So an input need not declare its rank, a list of any length may decide one, and a size that turns
out to be 0 gets the meaning that Reshape and Concat give it.
"""

import threading
from collections import OrderedDict
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from tensorkiln import api
from tensorkiln.api.compilation import compile_on
from tensorkiln.binding import UnmetSizeError, bind_sizes
from tensorkiln.compat.onnxruntime.description import Description, Size
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.runtime.outputs import Outputs
from tensorkiln.snapshots import Snapshot
from tensorkiln.symbolic import Symbol, symbols_of

# Each variant holds its own packed weights. The one that was used longest ago makes way.
MAX_VARIANTS = 32

Feeds = Mapping[str, Any]
Shapes = Mapping[str, tuple[int | None, ...]]


def _may_blame_free_sizes(failed: api.Executable, error: InputError, feeds: Feeds) -> bool:
    """Whether a run broke something that the operators require of sizes, and some are free."""
    ports = failed._image.inputs
    if isinstance(error, UnmetSizeError):
        return any(isinstance(size, Symbol) for port in ports for size in port.shape)
    given = [port for port in ports if port.name in feeds]
    known = symbols_of(*(size for port in given for size in port.shape))
    requirements = [x for x in failed._image.requirements if x.symbols <= known]
    try:
        bind_sizes(given, [_shape_of(feeds[port.name]) for port in given], requirements)
    except InputError:
        return True
    return False


class Variants:
    """`usual` is compiled at once, if the file tells all the ranks. The rest wait for a run."""

    def __init__(
        self, source: Snapshot, model: Description, threads: int | None, gpu: str | None
    ) -> None:
        self._source, self._unranked, self._threads = source, model.unranked, threads
        self._gpu = gpu
        self._declared = {each.name: tuple(each.shape) for each in model.inputs if each.shape}
        # A size that the options have overridden is a number here, and so gets pinned.
        self._shapes = {
            name: tuple(size if isinstance(size, int) else None for size in shape)
            for name, shape in self._declared.items()
        }
        # With no shapes to give, the cache entry is the one that `kiln.compile` has.
        self._as_in_file = None if model.is_overridden else self._shapes
        # Each branch of a merged decoder is given dummies for the inputs that only the other reads.
        self._ties_names = not model.is_merged
        self._pinned: frozenset[tuple[str, int]] = frozenset()  # input axes that decide a rank
        self._compiled: OrderedDict[object, api.Executable] = OrderedDict()
        self._lock = threading.RLock()
        self.usual = None
        if not self._unranked:
            try:
                self.usual = self._variant(self._shapes, share_dim_names=self._ties_names)
            except UnsupportedError as error:
                self._pinned = _axes_to_pin(error)

    def run(self, feeds: Feeds, out: Feeds | None) -> Outputs:
        """Each retry assumes less: first that names tie sizes, and then that no size is special."""
        variant = None
        try:
            variant = self.usual or self._variant_for(feeds, share_dim_names=self._ties_names)
            return variant.run(feeds, out=out)
        except InputError as error:
            if not (self._ties_names and self._gives_a_name_two_sizes(feeds)):
                return self._run_pinned(variant, error, feeds, out)
        variant = self._variant_for(feeds, share_dim_names=False)
        try:
            return variant.run(feeds, out=out)
        except InputError as error:
            return self._run_pinned(variant, error, feeds, out)

    def _run_pinned(
        self, failed: api.Executable | None, error: InputError, feeds: Feeds, out: Feeds | None
    ) -> Outputs:
        """Run with every size a number if that may avoid the error, and otherwise raise it."""
        if not failed or not _may_blame_free_sizes(failed, error, feeds):
            raise error
        every_axis = {(x.name, n) for x in failed._image.inputs for n in range(len(x.shape))}
        try:
            shapes = self._shapes_for(feeds, every_axis)
            if any(shape != _shape_of(feeds[name]) for name, shape in shapes.items()):
                raise error  # a size that the file fixes is wrong
            variant = self._variant(shapes, share_dim_names=False)
        except (InputError, ModelError, UnsupportedError):
            # Shapes that are really wrong fail in the importer, before any compiling.
            self._source.check_unchanged()
            raise error from None
        return variant.run(feeds, out=out)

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

    def _variant_for(self, feeds: Feeds, *, share_dim_names: bool) -> api.Executable:
        """Pinning one size lets the importer go further, where it may need another."""
        with self._lock:
            while True:
                shapes = self._shapes_for(feeds, self._pinned)
                try:
                    return self._variant(shapes, share_dim_names=share_dim_names)
                except UnsupportedError as error:
                    if (axes := _axes_to_pin(error)) <= self._pinned:
                        raise
                    self._pinned |= axes

    def _variant(self, shapes: Shapes, *, share_dim_names: bool) -> api.Executable:
        key = *shapes.values(), share_dim_names
        with self._lock:
            if key not in self._compiled:
                self._compiled[key] = compile_on(
                    self._gpu,
                    self._source,
                    threads=self._threads,
                    shapes=None if shapes == self._as_in_file else shapes,
                    share_dim_names=share_dim_names,
                )
                if len(self._compiled) > MAX_VARIANTS:
                    self._compiled.popitem(last=False)
            self._compiled.move_to_end(key)
            return self._compiled[key]


def _axes_to_pin(error: UnsupportedError) -> frozenset[tuple[str, int]]:
    """Raises the error if no pinning would help. A warm start doesn't load the importer."""
    from tensorkiln.frontend.onnx.unsupported import UnpinnedError

    if not isinstance(error, UnpinnedError):
        raise error
    return error.axes


def _shape_of(value: Any) -> tuple[int, ...]:
    try:
        return tuple(np.shape(value))
    except ValueError:  # a ragged list, which the run itself will explain
        return ()
