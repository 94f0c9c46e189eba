"""Copies each weight, once, from the model into the layout that its kernel reads."""

import mmap

import numpy as np

from tensorkiln.compiler.memory import MemoryPlan
from tensorkiln.dtypes import Array
from tensorkiln.graph import Layout
from tensorkiln.runtime import system
from tensorkiln.symbolic import hint


def pack_weights(plan: MemoryPlan) -> mmap.mmap:
    memory = system.allocate(plan.weight_bytes, "the weights")
    for node, layout, offset in plan.weights:
        value = node.attrs["value"]
        shape = tuple(map(hint, layout.stored_shape(node.shape)))
        _pack(value, layout, np.ndarray(shape, node.dtype, memory, offset))
        _forget_source(value)
    return memory


def _pack(value: Array, layout: Layout, packed: Array) -> None:
    ordered = value.transpose(layout.order)
    if layout.panels is None:
        packed[...] = ordered
        return
    axis, width = layout.order.index(layout.panels.axis), layout.panels.width
    columns = np.moveaxis(ordered, axis, -1)
    panels = np.moveaxis(packed, axis, -2)
    whole, rest = divmod(columns.shape[-1], width)
    panels[..., :whole, :] = columns[..., : whole * width].reshape(
        *columns.shape[:-1], whole, width
    )
    if rest:
        panels[..., whole, :rest] = columns[..., whole * width :]


def _forget_source(value: Array) -> None:
    """A weight that is a view of the model's file would otherwise be held in memory twice."""
    owner: object = value
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and value.size and memoryview(owner).readonly:
        start, end = np.lib.array_utils.byte_bounds(value)
        system.forget_file_pages(owner, start - system.address_of(owner), end - start)
