"""Decides whether a model's requests can be joined, and joins them along axis 0."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime.arguments import converted, unknown_name
from tensorkiln.runtime.image import Image
from tensorkiln.signature import Port
from tensorkiln.symbolic import Atom, Dim, Symbol, substitute

Shapes = tuple[tuple[int, ...], ...]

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
        size = _batch_size(image)
        self.fixed = size if isinstance(size, int) else None
        self.limit = min(max_batch, self.fixed or max_batch)
        self.inputs, self.outputs = (
            tuple(replace(x, shape=(_ROWS, *x.shape[1:])) if self.fixed else x for x in ports)
            for ports in (image.inputs, image.outputs)
        )
        self._fills = _fills(image.inputs, pad)

    def key(self, shapes: Shapes) -> Hashable:
        """Requests can be joined if their keys are equal. None means that one must run as it is."""
        rows = shapes[0][0]
        if rows == 0 or any(shape[0] != rows for shape in shapes):
            return None
        return tuple(
            shape[1:] for shape, fill in zip(shapes, self._fills, strict=True) if fill is None
        )

    def join(self, requests: Sequence[Sequence[Array]]) -> list[Array]:
        """One array for each input, given each request's."""
        columns = zip(zip(*requests, strict=True), self._fills, strict=True)
        return [self._joined(list(pieces), fill) for pieces, fill in columns]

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


def _batch_size(image: Image) -> Dim:
    """The size of axis 0, which every input and output must have."""
    slots = (*image.interface.inputs, *image.interface.outputs) if image.interface else ()
    for slot in slots:
        if slot.presence or slot.encoding not in ("tensor", "listed", "rows"):
            raise InputError(f"max_batch needs tensors with rows, and '{slot.name}' isn't one.")
    firsts = [size for port in image.inputs for size in port.shape[:1]]
    if not firsts or firsts[0] == 0:
        raise InputError("max_batch needs inputs with rows, and this model has none.")
    size = firsts[0]
    # Exporters may name the batch anew for each input.
    names: dict[Atom, Dim] = {x: size for x in firsts if isinstance(x, Symbol)}
    for port in (*image.inputs, *image.outputs):
        first = port.shape[0] if port.shape else None
        if first is None or (first if isinstance(size, int) else substitute(first, names)) != size:
            raise InputError(
                "max_batch needs the rows along axis 0 of every input and output.\n"
                f"  The model has {image.inputs[0].spec}, but {port.spec}."
            )
    return size


def _fills(ports: Sequence[Port], pad: Mapping[str, Any]) -> list[Array | None]:
    if not isinstance(pad, Mapping):
        raise InputError(f"pad must be a dict from names to values, not a {type(pad).__name__}.")
    fills: dict[str, Array | None] = {port.name: None for port in ports}
    for name, value in pad.items():
        if name not in fills:
            raise InputError(f"pad: {unknown_name('input', name, list(fills))}")
        dtype = next(port.dtype for port in ports if port.name == name)
        number = value.item() if isinstance(value, np.generic) else value
        if dtype == np.bool_ and isinstance(number, int) and number in (0, 1):
            number = bool(number)
        fill = fills[name] = converted(Port(f"pad[{name}]", dtype, ()), number)
        if fill.ndim:
            raise InputError(f"pad['{name}'] must be one value, but has shape {fill.shape}.")
    return list(fills.values())
