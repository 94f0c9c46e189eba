"""Decides whether a model's requests can be joined, and joins them along axis 0."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime.arguments import converted, unknown_name
from tensorkiln.runtime.engine import Shapes
from tensorkiln.runtime.image import Image
from tensorkiln.signature import Port, with_rows
from tensorkiln.symbolic import Atom, Dim, Symbol, substitute

_ROWS = Symbol("rows")


class Batching:
    """`limit` is the most rows in one run. A model with a `fixed` batch takes exactly that many.

    `inputs` and `outputs` are the ports as requests see them, with any number of rows.
    """

    def __init__(
        self, image: Image, max_batch: int, pad: Mapping[str, Any], allow_row_mixing: bool
    ) -> None:
        if image.row_mixing and not allow_row_mixing:
            raise InputError(
                f"max_batch could change this model's results: {image.row_mixing}.\n"
                "  Leave it out, or accept that with allow_row_mixing=True."
            )
        batched = with_rows(image.inputs)
        size = _batch_size(image, batched)
        self.fixed = size if isinstance(size, int) else None
        self.limit = min(max_batch, self.fixed or max_batch)
        self._has_rows = [port in batched for port in image.inputs]
        self.inputs = tuple(self._as_seen(x) if x in batched else x for x in image.inputs)
        self.outputs = tuple(map(self._as_seen, image.outputs))
        self._fills = _fills(image, batched, pad)

    def _as_seen(self, port: Port) -> Port:
        return replace(port, shape=(_ROWS, *port.shape[1:])) if self.fixed else port

    def rows(self, shapes: Shapes) -> int:
        return next(compress(shapes, self._has_rows))[0]

    def key(self, shapes: Shapes) -> Hashable:
        """Requests that are joined must have equal keys. None means that one must run as it is."""
        rows = self.rows(shapes)
        if rows == 0 or any(shape[0] != rows for shape in compress(shapes, self._has_rows)):
            return None
        return tuple(
            shape[1:] for shape, fill in zip(shapes, self._fills, strict=True) if fill is None
        )

    def shared_values(self, inputs: Sequence[Array]) -> Hashable:
        """The inputs that have no rows. Requests that are joined must agree on these too."""
        shared = (x for x, has_rows in zip(inputs, self._has_rows, strict=True) if not has_rows)
        return tuple([tuple(x.flat) if x.dtype.hasobject else x.tobytes() for x in shared])

    def as_run(self, shapes: Shapes) -> Shapes:
        """The shapes that the model is given for a request that is alone."""
        rows = self.fixed or min(self.rows(shapes), self.limit)
        pairs = zip(shapes, self._has_rows, strict=True)
        return tuple((rows, *shape[1:]) if has_rows else shape for shape, has_rows in pairs)

    def part(self, inputs: Sequence[Array], rows: slice) -> list[Array]:
        pairs = zip(inputs, self._has_rows, strict=True)
        return [array[rows] if has_rows else array for array, has_rows in pairs]

    def join(self, requests: Sequence[Sequence[Array]]) -> list[Array]:
        """One array for each input, given each request's."""
        columns = zip(zip(*requests, strict=True), self._fills, self._has_rows, strict=True)
        return [
            self._joined(list(pieces), fill) if has_rows else pieces[0]
            for pieces, fill, has_rows in columns
        ]

    def _joined(self, pieces: list[Array], fill: Array | None) -> Array:
        if self.fixed and (missing := self.fixed - sum(map(len, pieces))):
            # A real row is sure to be valid. Zeros might be a bad index or a bad length.
            pieces.append(np.broadcast_to(pieces[0][:1], (missing, *pieces[0].shape[1:])))
        if len(pieces) == 1:
            return pieces[0]
        if fill is None:
            return np.concatenate(pieces)
        largest = map(max, zip(*(piece.shape[1:] for piece in pieces), strict=True))
        joined, start = np.full((sum(map(len, pieces)), *largest), fill, fill.dtype), 0
        for piece in pieces:
            joined[start:][tuple(map(slice, piece.shape))] = piece
            start += len(piece)
        return joined


def _batch_size(image: Image, batched: Sequence[Port]) -> Dim:
    """The size of axis 0, which those inputs and every output must have."""
    slots = (*image.interface.inputs, *image.interface.outputs) if image.interface else ()
    for slot in slots:
        if slot.presence or slot.encoding not in ("tensor", "listed", "rows"):
            raise InputError(f"max_batch needs tensors with rows, and '{slot.name}' isn't one.")
    firsts = [port.shape[0] for port in batched]
    if not firsts or firsts[0] == 0:
        raise InputError("max_batch needs inputs with rows, and this model has none.")
    size = firsts[0]
    # Exporters may name the batch anew for each input.
    names: dict[Atom, Dim] = {x: size for x in firsts if isinstance(x, Symbol)}
    for port in (*batched, *image.outputs):
        first = port.shape[0] if port.shape else None
        if first is None or (first if isinstance(size, int) else substitute(first, names)) != size:
            raise InputError(
                "max_batch needs the rows along axis 0 of every input and output.\n"
                f"  The model has {batched[0].spec}, but {port.spec}."
            )
    return size


def _fills(image: Image, batched: Sequence[Port], pad: Mapping[str, Any]) -> list[Array | None]:
    if not isinstance(pad, Mapping):
        raise InputError(f"pad must be a dict from names to values, not a {type(pad).__name__}.")
    fills: dict[str, Array | None] = {port.name: None for port in image.inputs}
    appends = [x for x in image.aliases if x.axis is not None and not x.is_late]
    for name, value in pad.items():
        if name not in fills:
            raise InputError(f"pad: {unknown_name('input', name, list(fills))}")
        dtype = next((port.dtype for port in batched if port.name == name), None)
        if dtype is None:
            raise InputError(f"pad: '{name}' has no rows, so it is never joined.")
        if grown := [x.output for x in appends if x.input == name]:
            raise InputError(f"pad: '{grown[0]}' appends to '{name}', and would hold its padding.")
        number = value.item() if isinstance(value, np.generic) else value
        if dtype == np.bool_ and isinstance(number, int) and number in (0, 1):
            number = bool(number)
        fill = fills[name] = converted(Port(f"pad[{name}]", dtype, ()), number)
        if fill.ndim:
            raise InputError(f"pad['{name}'] must be one value, but has shape {fill.shape}.")
    return list(fills.values())
