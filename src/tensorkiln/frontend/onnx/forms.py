"""Branches and loops carry only tensors of fixed ranks. A form says how those make up a value.

Where values meet, they are given the least form that can hold all of them: a list of two tensors
and a list of three are both packed, for example.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tensorkiln import ops
from tensorkiln.dtypes import DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.onnx.packed_sequences import pack, settled
from tensorkiln.frontend.onnx.values import (
    Listed,
    Map,
    Maybe,
    Outlines,
    Packed,
    Rows,
    Tensor,
    Tensors,
    Unranked,
    Value,
    merged,
    nodes_in,
    outlines_of,
)
from tensorkiln.graph import Measured, Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, symbols_of


@dataclass(frozen=True)
class Form:
    dtype: DType
    is_sequence: bool
    ranks: tuple[int, ...] | None  # of its tensors, or None if it must be packed
    outlines: Outlines
    is_optional: bool = False

    @staticmethod
    def of(value: Value, since: int) -> "Form":
        """Sizes that were measured since that serial number mean nothing outside their body."""
        if isinstance(value, Map | Rows):
            raise UnsupportedError("maps that come out of a branch or a loop")
        if isinstance(value, Maybe):
            return replace(Form.of(value.content, since), is_optional=True)
        ranks = tuple(x.rank for x in nodes_in([value]))
        outlines = outlines_of(value)
        return Form(
            value.dtype,
            isinstance(value, Tensors),
            ranks if isinstance(value, Node | Listed) else None,
            outlines and tuple(tuple(_lasting(n, since) for n in sizes) for sizes in outlines),
        )

    def join(self, other: "Form") -> "Form":
        check(
            (self.dtype, self.is_sequence) == (other.dtype, other.is_sequence),
            f"a value can't be both {self} and {other}",
        )
        return replace(
            self,
            ranks=self.ranks if self.ranks == other.ranks else None,
            outlines=merged(self.outlines, other.outlines),
            is_optional=self.is_optional or other.is_optional,
        )

    def holds(self, other: "Form") -> bool:
        """Tensors that aren't packed carry their own sizes, so their outlines don't matter."""
        both = self.join(other)
        return self == (both if both.ranks is None else replace(both, outlines=self.outlines))

    def __str__(self) -> str:
        return f"a sequence of {self.dtype}" if self.is_sequence else str(self.dtype)


def _lasting(size: Dim | None, since: int) -> Dim | None:
    symbols = () if size is None else symbols_of(size)
    return None if any(isinstance(s, Measured) and s.serial >= since for s in symbols) else size


def flatten(values: Sequence[Value], forms: Sequence[Form]) -> list[Node]:
    nodes = []
    for value, form in zip(values, forms, strict=True):
        content = value.content if isinstance(value, Maybe) else value
        assert isinstance(content, Tensor | Tensors)
        if form.is_optional:
            nodes.append(value.present if isinstance(value, Maybe) else ops.constant(True))
        nodes += nodes_in([pack(content) if form.ranks is None else content])
    return nodes


def rebuild(nodes: Iterable[Node], forms: Sequence[Form]) -> list[Value]:
    """If `nodes` is an iterator, what the forms don't need is left in it."""
    remaining = iter(nodes)
    values: list[Value] = []
    for form in forms:
        if form.is_optional:
            values.append(Maybe(next(remaining), _content(remaining, form)))
        else:
            content = _content(remaining, form)
            values.append(settled(content) if isinstance(content, Unranked) else content)
    return values


def _content(nodes: Iterator[Node], form: Form) -> Tensor | Tensors:
    if form.ranks is None:
        packed = Packed(next(nodes), next(nodes), form.outlines)
        return packed if form.is_sequence else Unranked(packed)
    items = tuple(next(nodes) for _ in form.ranks)
    return Listed(form.dtype, items) if form.is_sequence else items[0]
