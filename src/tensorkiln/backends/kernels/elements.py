"""Emits the code for one element of any node of a group, given its index.

If the index holds a lane symbol, the same code gives a vector of elements. Templates use this as
their load hook and their epilogue, so elementwise neighbours fuse with no code of their own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln import dtypes, ops
from tensorkiln.abi import WorkspaceHeader
from tensorkiln.backends.kernels.decoding import level_of, widened
from tensorkiln.backends.kernels.index_maps import Index, counted_axis, source_index
from tensorkiln.backends.kernels.scalar_functions import SCALARS
from tensorkiln.graph import Layout, Node, Region, flatten
from tensorkiln.loops import Builder, Value
from tensorkiln.symbolic import Dim, Expr, Shape, prove_at_most, total


@dataclass(frozen=True)
class Buffer:
    pointer: Value
    shape: Shape
    layout: Layout

    def offset(self, index: Sequence[Dim]) -> Dim:
        return self.layout.offset(self.shape, index)


class Elements:
    """What it has computed is remembered, so use a new one for each block of code.

    The `given` nodes already have a value, which stands whatever index they are asked for at.
    """

    def __init__(
        self,
        b: Builder,
        buffers: Mapping[Node, Buffer],
        report: Callable[[Node], tuple[Value, int]],
        given: Mapping[Node, Value],
    ) -> None:
        self.b, self.buffers, self.report, self.given = b, buffers, report, given
        self._known: dict[tuple[Node, Index], Value] = {}

    def at(self, node: Node, index: Index) -> Value:
        if node in self.given:
            return self.given[node]
        if (node, index) not in self._known:
            self._known[node, index] = self._compute(node, index)
        return self._known[node, index]

    def _compute(self, node: Node, index: Index) -> Value:
        if node in self.buffers:
            buffer = self.buffers[node]
            value, stored = self.b.load(buffer.pointer, buffer.offset(index)), buffer.layout.dtype
            is_narrowed = stored is not None and stored != node.dtype == dtypes.float32
            return widened(value, stored.name, node.dtype) if stored and is_narrowed else value
        if node.op.kind == "view":
            return self.at(node.inputs[0], source_index(self.b, node, index))
        if node.op.kind == "elementwise":
            return SCALARS[node.op.name](*(self.at(x, index) for x in node.inputs), **node.attrs)
        return _READERS[node.op](self, node, index)

    def apply(self, region: Region, first: Value, extras: Sequence[Node], index: Index) -> Value:
        """A scalar function of `first`, and of those extras' elements that it has a use for."""
        given = {region.parameters[0]: first}
        for parameter, extra in zip(region.parameters[1:], extras, strict=True):
            if parameter in region.nodes:
                given[parameter] = self.at(extra, index)
        return Elements(self.b, {}, self.report, given).at(region.result, ())

    def _constant(self, node: Node, _: Index) -> Value:
        return self.b.constant(node.attrs["value"].item(), node.dtype)

    def _iota(self, _: Node, index: Index) -> Value:
        return self.b.index(index[0])

    def _dims(self, node: Node, index: Index) -> Value:
        position = self.b.index(flatten(index, node.shape))
        result, *others = map(self.b.index, node.attrs["values"])
        for number, other in enumerate(others, 1):
            result = self.b.select(position.equals(number), other, result)
        return self.b.convert(result, node.dtype)

    def _decode(self, node: Node, index: Index) -> Value:
        b, (codes, *parameters), encoding = self.b, node.inputs, node.attrs["encoding"]
        if not encoding.block:
            stored = self.buffers[codes].layout.dtype if codes in self.buffers else None
            if (value := self.at(codes, index)).dtype != node.dtype:
                value = widened(value, (stored or codes.dtype).name, node.dtype)
            for scales in parameters:
                sizes = zip(index, scales.shape, strict=True)
                value *= self.at(scales, tuple(0 if size == 1 else i for i, size in sizes))
            return value
        axis, count = encoding.axis, encoding.codes_per_byte
        byte = b.convert(
            self.at(codes, ops.with_size(index, axis, index[axis] // count)), dtypes.int32
        )
        shift = b.convert(b.index(index[axis] % count * encoding.bits), dtypes.int32)
        block = ops.with_size(index, axis, index[axis] // encoding.block)
        scale, *zeros = (widened(self.at(x, block), x.dtype.name, node.dtype) for x in parameters)
        value = level_of(byte, shift, encoding)
        return (value - zeros[0] if zeros else value) * scale

    def _gather(self, node: Node, index: Index) -> Value:
        return self.at(node.inputs[0], self.picked(node, node.inputs[1:], index))

    def picked(self, node: Node, indices: Sequence[Node], index: Index) -> Index:
        """The element of its first operand that a gather or a scatter pairs with `index`."""
        axis = node.attrs["axis"]
        end = axis + indices[0].rank
        positions = []
        for picker, size in zip(indices, node.inputs[0].shape[axis:], strict=False):
            along = counted_axis(picker)
            if along is not None and prove_at_most(picker.shape[along], size):
                positions.append(index[axis + along])
            else:
                positions.append(self.checked(node, self.at(picker, index[axis:end]), size))
        return (*index[:axis], *positions, *index[end:])

    def checked(self, node: Node, wanted: Value, size: Dim) -> Dim:
        """A position that is safe to read. If the wanted one isn't, the run will fail."""
        b = self.b
        is_signed = wanted.dtype.kind == "i"
        wanted = b.convert(wanted, dtypes.int64)
        position = b.select(wanted < 0, wanted + size, wanted) if is_signed else wanted
        bad = (position < 0) | (position >= size)
        with b.when(b.any(b.active(bad))):
            record, check = self.report(node)
            with b.when(b.compare_swap(record, WorkspaceHeader.CHECK, 0, 1 + check)):
                b.store(record, WorkspaceHeader.SIZE, b.index(size))
                culprits, flags = b.splat(wanted, b.active(bad).lanes), b.active(bad)
                for lane in reversed(range(flags.lanes)):
                    with b.when(b.extract(flags, lane)):
                        b.store(record, WorkspaceHeader.INDEX, b.extract(culprits, lane))
        return b.let("position", b.select(bad, 0, position), limit=size)

    def _pad(self, node: Node, index: Index) -> Value:
        (source,) = node.inputs
        pads = node.attrs["pads"]
        inner = tuple(i - before for i, (before, _) in zip(index, pads, strict=True))
        inside = self.b.constant(True, dtypes.bool_)
        for i, size, (before, after) in zip(inner, source.shape, pads, strict=True):
            inside = inside if before == 0 else _both(inside, self.b.below(-1, i))
            inside = inside if after == 0 else _both(inside, self.b.below(i, size))
        filler = self.b.constant(node.attrs["value"], node.dtype)
        return self._where(inside, index, lambda elements: elements.at(source, inner), filler)

    def _concat(self, node: Node, index: Index) -> Value:
        return self._among(node.inputs, node.attrs["axis"], index)

    def _among(self, pieces: Sequence[Node], axis: int, index: Index) -> Value:
        """Finds the piece by halving."""
        if len(pieces) == 1:
            return self.at(pieces[0], index)
        front, back = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
        boundary = total(piece.shape[axis] for piece in front)
        if len(front) > 1 and isinstance(boundary, Expr):  # or each index would list every length
            boundary = self.b.let("boundary", boundary)
        in_front = self.b.below(index[axis], boundary)
        later = ops.with_size(index, axis, index[axis] - boundary)
        result = self.b.constant(0, pieces[0].dtype)
        result = self._where(in_front, index, lambda e: e._among(front, axis, index), result)
        return self._where(
            self.b.below(boundary - 1, index[axis]),
            index,
            lambda e: e._among(back, axis, later),
            result,
        )

    def _where(
        self, condition: Value, index: Index, compute: Callable[["Elements"], Value], other: Value
    ) -> Value:
        """Like a select, but memory is only read for the lanes in which the condition holds."""
        b = self.b
        if condition.op == "constant":
            return compute(self) if condition.detail else other
        lanes = max(condition.lanes, other.lanes, b.lanes_in(*index))
        result = b.variable(b.splat(other, lanes))
        inner = Elements(b, self.buffers, self.report, self.given)
        if condition.lanes == 1:
            with b.when(condition):
                result.set(compute(inner))
        else:
            with b.when(b.any(b.active(condition))), b.masked(condition):
                result.set(b.select(condition, compute(inner), other))
        return result.get()


def _both(a: Value, b: Value) -> Value:
    """`a & b`, which is a constant if either settles it."""
    if a.op == "constant":
        return b if a.detail else a
    return _both(b, a) if b.op == "constant" else a & b


_READERS: dict[object, Callable[[Elements, Node, Index], Value]] = {
    ops.CONSTANT: Elements._constant,
    ops.IOTA: Elements._iota,
    ops.DIMS: Elements._dims,
    ops.DECODE: Elements._decode,
    ops.MAY_ALIAS: lambda elements, node, index: elements.at(node.inputs[0], index),
    ops.GATHER: Elements._gather,
    ops.PAD: Elements._pad,
    ops.CONCAT: Elements._concat,
}
