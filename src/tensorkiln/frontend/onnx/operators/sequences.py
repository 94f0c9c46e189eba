"""Operators on sequences. A sequence stays a Python list for as long as its length is known."""

import itertools
from collections.abc import Sequence

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx import flow, packed_sequences
from tensorkiln.frontend.onnx.element_types import dtype_of
from tensorkiln.frontend.onnx.operators.common import as_scalar
from tensorkiln.frontend.onnx.operators.registry import Subgraph, converts
from tensorkiln.frontend.onnx.values import (
    Listed,
    Packed,
    Tensor,
    Tensors,
    Unranked,
    Value,
    describe_type,
)
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, Symbol, clamp

# A list has a node for each tensor, and mapping over it copies the body as often.
LONGEST_LIST = 64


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
    before, after = (
        packed_sequences.cut(packed, 0, place),
        packed_sequences.cut(packed, place, count),
    )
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

    if isinstance(count, int) and 0 < count <= LONGEST_LIST:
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
