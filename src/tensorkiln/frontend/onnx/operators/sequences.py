"""Operators on sequences and optionals. A sequence stays a list while its length is known."""

import itertools
from collections.abc import Sequence

from tensorkiln import dtypes, ops
from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx import flow, packed_sequences
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.operators import dynamic, shapes, static
from tensorkiln.frontend.onnx.operators.common import as_scalar
from tensorkiln.frontend.onnx.operators.registry import Subgraph, converts
from tensorkiln.frontend.onnx.values import (
    Listed,
    Maybe,
    Packed,
    Tensor,
    Tensors,
    Unranked,
    Value,
    describe_type,
)
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.signature import ROW_LENGTH, SIZES, START
from tensorkiln.symbolic import Dim, Shape, Symbol, ceil_div, clamp, minimum, product

# A list has a node for each tensor, and mapping over it copies the body as often.
MAX_LIST_LENGTH = 64


def _length(sequence: Tensors) -> Dim:
    return len(sequence.items) if isinstance(sequence, Listed) else sequence.length


def _fixed(position: Node) -> int | None:
    is_index = dtypes.is_integer(position.dtype) and position.size == 1
    check(is_index, f"a position can't be {position.type}")
    value = ops.known(position)
    return None if value is None or value.dtype == object else int(value.item())


def _place_of(position: Node, length: Dim) -> Dim:
    """Where an existing tensor is, counted from the front."""
    if (fixed := _fixed(position)) is None:
        return ops.measure(ops.gather(ops.iota(length), [as_scalar(position)]), low=0)[0]
    if isinstance(length, int):
        check(-length <= fixed < length, f"position {fixed} is out of range for {length} tensors")
    return fixed + length if fixed < 0 else fixed


def _item(sequence: Tensors, place: Dim) -> Tensor:
    if isinstance(sequence, Listed) and isinstance(place, int):
        return sequence.items[place]
    packed = packed_sequences.pack(sequence)
    check(packed.outlines != (), "the sequence is empty")
    return packed_sequences.settled(Unranked(packed_sequences.cut(packed, place, place + 1)))


@converts("SequenceEmpty")
def empty(*, dtype: int = 1) -> Listed:
    return Listed(dtype_of(dtype), ())


@converts("SequenceConstruct")
def construct(*items: Tensor) -> Tensors:
    check(len({item.dtype for item in items}) == 1, "its tensors must have one dtype")
    plain = tuple(item for item in items if isinstance(item, Node))
    if len(plain) == len(items):
        return Listed(plain[0].dtype, plain)
    return packed_sequences.joined(*map(packed_sequences.pack, items))


@converts("SequenceLength")
def length(sequence: Tensors) -> Node:
    return ops.dims(_length(sequence))


@converts("SequenceAt")
def at(sequence: Tensors, position: Node) -> Tensor:
    return _item(sequence, _place_of(position, _length(sequence)))


@converts("SequenceInsert")
def insert(sequence: Tensors, item: Tensor, position: Node | None = None) -> Tensors:
    check(item.dtype == sequence.dtype, f"{describe_type(sequence)} can't hold {item.dtype}")
    place = count = _length(sequence)
    if position is not None:
        fixed = _fixed(position)
        given = ops.measure(position)[0] if fixed is None else fixed
        place = given + clamp(-given, 0, 1) * count
    if isinstance(sequence, Listed) and isinstance(item, Node) and isinstance(place, int):
        items = sequence.items
        check(0 <= place <= len(items), f"the position is out of range for {count} tensors")
        return Listed(item.dtype, (*items[:place], item, *items[place:]))
    packed = packed_sequences.pack(sequence)
    before = packed_sequences.cut(packed, 0, place)
    after = packed_sequences.cut(packed, place, count)
    return packed_sequences.joined(before, packed_sequences.pack(item), after)


@converts("SequenceErase")
def erase(sequence: Tensors, position: Node | None = None) -> Tensors:
    count = _length(sequence)
    place = _place_of(ops.dims(-1) if position is None else position, count)
    if isinstance(sequence, Listed) and isinstance(place, int):
        return Listed(sequence.dtype, sequence.items[:place] + sequence.items[place + 1 :])
    packed = packed_sequences.pack(sequence)
    return packed_sequences.joined(
        packed_sequences.cut(packed, 0, place), packed_sequences.cut(packed, place + 1, count)
    )


@converts("SequenceMap")
def sequence_map(first: Tensors, *others: Tensor | Tensors, body: Subgraph) -> Sequence[Value]:
    count = _length(first)
    operands = [first, *(_with_length(x, count) if isinstance(x, Tensors) else x for x in others)]

    def call(place: Dim, *, may_run_never: bool) -> list[Tensor]:
        arguments = [_item(x, place) if isinstance(x, Tensors) else x for x in operands]
        results = (body.trace if may_run_never else body.inline)(arguments)
        tensors = [x for x in results if isinstance(x, Tensor)]
        check(len(tensors) == len(results), "its body must give tensors")
        return tensors

    if isinstance(count, int) and 0 < count <= MAX_LIST_LENGTH:
        rows = [call(place, may_run_never=False) for place in range(count)]
        return list(itertools.starmap(construct, zip(*rows, strict=True)))

    def step(trip: Symbol, state: list[Value]) -> list[Value]:
        grown = zip(state, call(trip, may_run_never=True), strict=True)
        return [insert(sequence, x) for sequence, x in grown if isinstance(sequence, Tensors)]

    nothing: list[Value] = [packed_sequences.empty(dtype_of(code)) for code in body.output_types]
    if count == 0:
        return nothing
    return flow.repeat(step, nothing, limit=count, appended=range(len(nothing)))


def _with_length(sequence: Tensors, count: Dim) -> Tensors:
    if _length(sequence) == count:
        return sequence
    packed = packed_sequences.pack(sequence)
    table = ops.reshape(packed.table, ops.with_size(packed.table.shape, 0, count))
    return Packed(packed.elements, table, packed.outlines)


@converts("SplitToSequence")
def split_to_sequence(
    x: Node, lengths: Node | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    axis = ops.normalize_axis(axis, x.rank)
    if lengths is None:
        return _slices(x, axis, keepdims=bool(keepdims))
    check(lengths.rank <= 1 and dtypes.is_integer(lengths.dtype), f"{lengths.type} are no lengths")
    if lengths.rank == 1:
        if isinstance(lengths.size, int) and lengths.size <= MAX_LIST_LENGTH:
            return _listed_pieces(x, axis, ops.measure(lengths, low=0))
        if ops.uniform_value(lengths) == 1:  # as in PyTorch's repeat_interleave
            x = ops.reshape(x, ops.with_size(x.shape, axis, lengths.size))
            return _slices(x, axis, keepdims=True)
        return _packed_pieces(x, axis, ops.cast(lengths, dtypes.int64))
    size, [each] = x.shape[axis], ops.measure(lengths, low=1)
    check(not isinstance(each, int) or each > 0, f"pieces can't have the length {each}")
    if each == 1:  # unlike the standard, ONNX Runtime heeds keepdims here, and PyTorch relies on it
        return _slices(x, axis, keepdims=bool(keepdims))
    count = ceil_div(size, each)
    if isinstance(count, int) and count <= MAX_LIST_LENGTH:
        return _listed_pieces(x, axis, [minimum(each, size - n * each) for n in range(count)])
    left = ops.dims(size) - ops.iota(count) * ops.dims(each)
    return _packed_pieces(x, axis, ops.minimum(left, ops.dims(each)))


def _slices(x: Node, axis: int, *, keepdims: bool) -> Tensors:
    count = x.shape[axis]
    shape = x.shape[:axis] + (1,) * keepdims + x.shape[axis + 1 :]
    if isinstance(count, int) and count <= MAX_LIST_LENGTH:
        slices = (ops.reshape(ops.narrow(x, axis, n, 1), shape) for n in range(count))
        return Listed(x.dtype, tuple(slices))
    in_order = ops.transpose(x, (axis, *range(axis), *range(axis + 1, x.rank)))
    return packed_sequences.slices(ops.reshape(in_order, (count, *shape)))


def _listed_pieces(x: Node, axis: int, lengths: Sequence[Dim]) -> Listed:
    *starts, total = itertools.accumulate(lengths, initial=0)
    x = ops.reshape(x, ops.with_size(x.shape, axis, total))  # the lengths must add up
    pieces = (ops.narrow(x, axis, *piece) for piece in zip(starts, lengths, strict=True))
    return Listed(x.dtype, tuple(pieces))


def _packed_pieces(x: Node, axis: int, lengths: Node) -> Packed:
    """Seen as (outer, length, inner), `x` has its pieces' rows of `inner`, in another order."""
    outer, size, inner = _around(x.shape, axis)
    add_up = ops.equal(ops.reduce(lengths, "add", [0]), ops.dims(size))
    are_valid = ops.bit_and(add_up, ops.reduce(ops.less_equal(0, lengths), "minimum", [0]))
    lengths = dynamic.checked(
        lengths, are_valid, "the lengths of the pieces must add up to the axis"
    )
    rows = ops.reshape(x, (outer * size, inner))
    places = _packed_places(lengths, outer, size)
    elements = ops.scatter(rows, [ops.reshape(places, [outer * size])], rows)

    starts = (ops.scan(lengths, "add", 0) - lengths) * ops.dims(outer * inner)
    table = packed_sequences.with_column(
        ops.dims(packed_sequences.table_row(0, x.shape)), START, starts
    )
    return Packed(
        ops.reshape(elements, [x.size]),
        packed_sequences.with_column(table, SIZES + axis, lengths),
        ((*x.shape[:axis], None, *x.shape[axis + 1 :]),),
    )


@converts("ConcatFromSequence")
def concat_from_sequence(sequence: Tensors, *, axis: int, new_axis: int = 0) -> Sequence[Value]:
    if isinstance(sequence, Listed):
        pieces = [ops.unsqueeze(x, [axis]) if new_axis else x for x in sequence.items]
        return [ops.concat(pieces, axis) if new_axis else shapes.concat(*pieces, axis=axis)]
    join = _stack if new_axis else _concat
    return flow.for_each_rank(at(sequence, ops.dims(0)), lambda x: [join(sequence, x, axis)])


def _stack(sequence: Packed, first: Node, axis: int) -> Node:
    axis = ops.normalize_axis(axis, first.rank + 1)
    elements = sequence.elements
    if packed_sequences.common_shape(sequence) is None:
        elements = _if_alike(sequence, first.shape, _columns(START))
    stacked = ops.reshape(elements, (sequence.length, *first.shape))
    return ops.transpose(stacked, (*range(1, axis + 1), 0, *range(axis + 1, stacked.rank)))


def _concat(sequence: Packed, first: Node, axis: int) -> Node:
    axis = ops.normalize_axis(axis, first.rank)
    lengths = packed_sequences.column(sequence.table, SIZES + axis)
    if packed_sequences.common_shape(sequence) is not None:
        size = sequence.length * first.shape[axis]
        return ops.reshape(_stack(sequence, first, axis), ops.with_size(first.shape, axis, size))
    # As with Concat, a tensor of length 0 need only have the right rank.
    is_filled = ops.less(0, lengths)
    shape = _shape_of_first(sequence, is_filled, first.rank, axis)
    is_size = ops.less_equal(SIZES, ops.iota(ROW_LENGTH))
    is_idle = ops.bit_and(ops.unsqueeze(ops.bit_not(is_filled), [1]), is_size)
    elements = _if_alike(sequence, shape, ops.bit_or(is_idle, _columns(START, SIZES + axis)))
    [size] = ops.measure(ops.reduce(lengths, "add", [0]), low=0)
    outer, _, inner = _around(shape, axis)
    rows = ops.reshape(elements, (outer * size, inner))
    if outer != 1:
        rows = ops.gather(rows, [_packed_places(lengths, outer, size)])
    return ops.reshape(rows, ops.with_size(shape, axis, size))


def _shape_of_first(sequence: Packed, is_eligible: Node, rank: int, axis: int) -> Shape:
    """The shape of the first eligible tensor, or else of the very first, with 0 for its `axis`."""
    outline = next((x for x in sequence.outlines or () if len(x) == rank), (None,) * rank)
    known = (*outline[:axis], 0, *outline[axis + 1 :])
    if None not in known:
        return tuple(size for size in known if size is not None)
    position = ops.arg_extreme(ops.cast(is_eligible, dtypes.int64), "maximum", 0)
    sizes = ops.narrow(ops.gather(sequence.table, [position]), 1, SIZES, rank)
    return static.completed(known, sizes, low=0)


def _columns(*numbers: int) -> Node:
    return ops.constant([number in numbers for number in range(ROW_LENGTH)])


def _if_alike(sequence: Packed, shape: Shape, is_free: Node) -> Node:
    """The elements, checked to be those of tensors of `shape`, except in `is_free` columns."""
    matches = ops.equal(sequence.table, ops.dims(packed_sequences.table_row(0, shape)))
    return dynamic.checked(
        sequence.elements, ops.bit_or(matches, is_free), "joined tensors must fit"
    )


def _packed_places(lengths: Node, outer: Dim, size: Dim) -> Node:
    """For each of (outer, size) rows of the whole tensor, its place among the packed rows."""
    ends = ops.scan(lengths, "add", 0)
    zeros, one = ops.full((size + 1,), 0, dtypes.int64), ops.constant(1, dtypes.int64)
    borders = ops.scatter(zeros, [ends], one, combine="add")
    piece = ops.narrow(ops.scan(borders, "add", 0), 0, 0, size)
    start, length = ops.gather(ends - lengths, [piece]), ops.gather(lengths, [piece])
    within = ops.positions((outer, size), 0) * length + (ops.iota(size) - start)
    return start * ops.dims(outer) + within


def _around(shape: Shape, axis: int) -> tuple[Dim, Dim, Dim]:
    return product(shape[:axis]), shape[axis], product(shape[axis + 1 :])


@converts("Optional")
def optional(content: Tensor | Tensors | None = None, *, type: Maybe | None = None) -> Maybe:
    """The attribute comes as an empty optional of its type."""
    if content is not None:
        return Maybe(ops.constant(True), content)
    if type is None:
        raise ModelError("it needs an input or a type")
    return type


@converts("OptionalHasElement")
def has_element(x: Value | None = None) -> Node:
    return x.present if isinstance(x, Maybe) else ops.constant(x is not None)


@converts("OptionalGetElement")
def get_element(x: Value) -> Value:
    return flow.unwrap(x) if isinstance(x, Maybe) else x
