"""Copies each weight, once, from the model into the layout that its kernel reads."""

import mmap
from collections.abc import Iterator

import numpy as np

from tensorkiln.compiler.memory import MemoryPlan
from tensorkiln.dtypes import Array
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.arrays import ArrayWriter, Packed
from tensorkiln.formats.graphs import encode_graph
from tensorkiln.graph import Graph, Layout
from tensorkiln.runtime import system
from tensorkiln.runtime.image import Encoded
from tensorkiln.symbolic import hint


def pack_weights(plan: MemoryPlan, program: Graph) -> tuple[memoryview, Encoded | str]:
    """The weights, and the program as it is saved. It refers to them for whatever they hold."""
    memory = memoryview(system.allocate(plan.weight_bytes, "the weights"))[: plan.weight_bytes or 1]
    packed = []
    for node, layout, offset in plan.weights:
        value = node.attrs["value"]
        shape = tuple(map(hint, layout.stored_shape(node.shape)))
        parts = list(
            _parts(value, layout, np.ndarray(shape, layout.dtype or node.dtype, memory, offset))
        )
        for part, stored in parts:
            _copy(part, stored)
        packed.append(Packed(value, parts))
        forget_source(value)
    try:
        return memory, encode_graph(program, ArrayWriter(memory, packed, forget_source))
    except UnsupportedError as error:  # it can still be run
        return memory, str(error)


def _copy(source: Array, destination: Array) -> None:
    if (source.dtype.name, destination.dtype.name) == ("float32", "bfloat16"):
        # Rounding each element would take several times as long, and none needs it.
        destination.view(np.uint16)[...] = source.view([("low", "<u2"), ("high", "<u2")])["high"]
    else:
        destination[...] = source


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


def forget_source(value: Array) -> None:
    """A weight that is a view of the model's file would otherwise be held in memory twice."""
    owner: object = value
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and value.size and memoryview(owner).readonly:
        start, end = np.lib.array_utils.byte_bounds(value)
        system.forget_file_pages(owner, start - system.address_of(owner), end - start)
