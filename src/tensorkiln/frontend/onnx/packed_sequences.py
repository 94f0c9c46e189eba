"""Builds and cuts packed sequences with tensor operators. `signature` describes their table."""

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.onnx.values import (
    Listed,
    Outline,
    Outlines,
    Packed,
    Tensor,
    Tensors,
    Unranked,
    merged,
    outlines_of,
)
from tensorkiln.graph import Node
from tensorkiln.signature import MAX_PACKED_AXES, ROW_LENGTH, SIZES, START
from tensorkiln.symbolic import Dim, Shape, minimum, product


def empty(dtype: DType) -> Packed:
    table = ops.constant(np.empty((0, ROW_LENGTH), np.int64))
    return Packed(ops.constant(np.empty(0, dtype)), table, ())


def pack(value: Tensor | Tensors) -> Packed:
    """A tensor becomes a sequence of one."""
    if isinstance(value, Packed):
        return value
    if isinstance(value, Unranked):
        return value.alone
    items = value.items if isinstance(value, Listed) else (value,)
    if not items:
        return empty(value.dtype)
    start: Dim = 0
    rows = []
    for item in items:
        rows.append(table_row(start, item.shape))
        start += item.size
    elements = ops.concat([ops.reshape(item, [item.size]) for item in items], 0)
    return Packed(elements, ops.dims(np.array(rows, object)), outlines_of(value))


def slices(stack: Node) -> Packed:
    """The tensors along the first axis."""
    count, shape = stack.shape[0], stack.shape[1:]
    starts = ops.iota(count) * ops.dims(product(shape))
    table = with_column(ops.dims(table_row(0, shape)), START, starts)
    return Packed(ops.reshape(stack, [stack.size]), table, (shape,))


def as_vectors(sequence: Packed) -> list[Node]:
    return [sequence.elements, ops.reshape(sequence.table, [sequence.table.size])]


def from_vectors(elements: Node, rows: Node, outlines: Outlines) -> Packed:
    """One sequence from several `as_vectors`, end to end. Their starts are counted again."""
    table = ops.reshape(rows, (rows.size // ROW_LENGTH, ROW_LENGTH))
    counts = ops.reduce(ops.narrow(table, 1, SIZES, MAX_PACKED_AXES), "mul", [1], keepdims=False)
    starts = ops.scan(counts, "add", 0) - counts
    return Packed(elements, with_column(table, START, starts), outlines)


def table_row(start: Dim, shape: Shape) -> Shape:
    if len(shape) > MAX_PACKED_AXES:
        raise UnsupportedError(
            f"more than {MAX_PACKED_AXES} dimensions in a tensor whose rank, or the length of "
            "whose sequence, varies"
        )
    return (start, len(shape), *shape, *(1,) * (MAX_PACKED_AXES - len(shape)))


def column(table: Node, number: int) -> Node:
    return ops.squeeze(ops.narrow(table, 1, number, 1), [1])


def with_column(table: Node, number: int, values: Node) -> Node:
    return ops.where(ops.equal(ops.iota(ROW_LENGTH), number), ops.unsqueeze(values, [1]), table)


def joined(*parts: Packed) -> Packed:
    filled = [part for part in parts if part.length != 0] or [parts[0]]
    start: Dim = 0
    tables = []
    for part in filled:
        tables.append(_shifted(part.table, start))
        start += part.elements.size
    return Packed(
        ops.concat([part.elements for part in filled], 0),
        ops.concat(tables, 0),
        merged(*(part.outlines for part in parts)),
    )


def cut(sequence: Packed, first: Dim, stop: Dim) -> Packed:
    """Python's `sequence[first:stop]`, for positions from 0 to its length."""
    table = ops.narrow(sequence.table, 0, first, stop - first)
    if first == stop:
        return empty(sequence.dtype)
    begin, end = _start_of(sequence, first), _start_of(sequence, stop)
    elements = ops.narrow(sequence.elements, 0, begin, end - begin)
    return Packed(elements, _shifted(table, -begin), sequence.outlines)


def _shifted(table: Node, distance: Dim) -> Node:
    if distance == 0:
        return table
    return with_column(table, START, column(table, START) + ops.dims(distance))


def _start_of(sequence: Packed, position: Dim) -> Dim:
    total = sequence.elements.size
    if position in (0, sequence.length):
        return 0 if position == 0 else total
    if (shape := common_shape(sequence)) is not None:
        return position * product(shape)
    # Only one row is read, or none at the very end, so a loop over the tensors takes linear time.
    row = ops.narrow(sequence.table, 0, position, minimum(sequence.length - position, 1))
    starts = ops.concat([column(row, START), ops.dims([total])], 0)
    return ops.measure(ops.narrow(starts, 0, 0, 1), low=0)[0]


def common_shape(sequence: Packed) -> Shape | None:
    """The shape of all of its tensors, if they are known to have just one."""
    if sequence.outlines is None or len(sequence.outlines) != 1:
        return None
    known = tuple(size for size in sequence.outlines[0] if size is not None)
    return known if len(known) == len(sequence.outlines[0]) else None


def as_ranked(x: Unranked, outline: Outline) -> Node:
    """The tensor, in runs where it has the outline's rank."""
    shape = [size for size in outline if size is not None]
    if len(shape) < len(outline):
        measured = ops.measure(ops.narrow(x.alone.table, 1, SIZES, len(outline)), low=0)
        shape = [a if a is not None else b for a, b in zip(outline, measured, strict=True)]
    return ops.reshape(x.alone.elements, shape)


def settled(x: Unranked) -> Tensor:
    """A plain tensor, if only one rank is possible."""
    outlines = x.alone.outlines
    return as_ranked(x, outlines[0]) if outlines and len(outlines) == 1 else x


def no_tensor(dtype: DType) -> Unranked:
    """The content of an empty optional. It has no outline, so it can stand beside any tensor."""
    table = ops.constant([table_row(0, (0,))], dtypes.int64)
    return Unranked(Packed(empty(dtype).elements, table, ()))
