"""Copies each weight, once, from the model into the layout that its kernel reads."""

from collections.abc import Iterator

import numpy as np

from tensorkiln.backends.driver.memory_plan import MemoryPlan
from tensorkiln.compiler.originals import Originals
from tensorkiln.dtypes import Array
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.array_blobs import ArrayWriter, Packed
from tensorkiln.formats.graphs import encode_graph
from tensorkiln.formats.mapped_arrays import forget_source, pieces_of
from tensorkiln.graph import Graph, Layout
from tensorkiln.runtime import system
from tensorkiln.runtime.image import Encoded
from tensorkiln.symbolic import hint


def pack_weights(plan: MemoryPlan, program: Graph) -> tuple[memoryview, Encoded | str]:
    """The weights, and the program as it is saved. It refers to them for whatever they hold."""
    memory = memoryview(system.allocate(plan.weight_bytes, "the weights"))[: plan.weight_bytes or 1]
    packed, originals = [], Originals(program)
    for node, layout, offset in plan.weights:
        value = node.attrs["value"]
        shape = tuple(map(hint, layout.stored_shape(node.shape)))
        destination = np.ndarray(shape, layout.dtype or node.dtype, memory, offset)
        parts = list(_parts(value, layout, destination))
        for part, stored in parts:
            _copy(part, stored)
        packed.append(Packed(value, parts))
        for original in originals.candidates(value):
            parts = list(_parts(original, layout, destination))
            if all(_gives_back(part, stored) for part, stored in parts):
                packed.append(Packed(original, parts))
    try:
        return memory, encode_graph(program, ArrayWriter(memory, packed, forget_source))
    except UnsupportedError as error:  # it can still be run
        return memory, str(error)


def _copy(source: Array, destination: Array) -> None:
    """A piece at a time, so that a huge weight is never in memory twice."""
    for piece in pieces_of(source):
        if (source.dtype.name, destination.dtype.name) == ("float32", "bfloat16"):
            # Rounding each element would take several times as long, and none needs it.
            halves = source[piece].view([("low", "<u2"), ("high", "<u2")])
            destination[piece].view(np.uint16)[...] = halves["high"]
        else:
            destination[piece] = source[piece]


def _gives_back(source: Array, stored: Array) -> bool:
    bits = f"u{source.itemsize}"
    with np.errstate(all="ignore"):
        return all(
            np.array_equal(
                stored[n].astype(source.dtype, copy=False).view(bits), source[n].view(bits)
            )
            for n in pieces_of(source)
        )


def _parts(value: Array, layout: Layout, packed: Array) -> Iterator[tuple[Array, Array]]:
    """Views of the value, each with the view of `packed` that it goes to."""
    ordered = value.transpose(layout.order)
    if layout.panels is None:
        yield ordered, packed
        return
    axis, width = layout.order.index(layout.panels.axis), layout.panels.width
    columns = np.moveaxis(ordered, axis, -1)
    panels = np.moveaxis(packed, axis, -2)
    whole, rest = divmod(columns.shape[-1], width)
    if whole:
        split = columns[..., : whole * width].reshape(*columns.shape[:-1], whole, width)
        yield split, panels[..., :whole, :]
    if rest:
        yield columns[..., whole * width :], panels[..., whole, :rest]
