"""What operators meant before opset 7, in terms of what they mean from then on."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Literal

from tensorkiln import dtypes, ops
from tensorkiln.frontend.onnx.operators import (
    activations,
    arithmetic,
    casts,
    dynamic,
    resize,
    shapes,
    slicing,
    static,
)
from tensorkiln.frontend.onnx.operators.common import along
from tensorkiln.frontend.onnx.operators.padding import pad_by_attributes
from tensorkiln.frontend.onnx.operators.registry import (
    FIRST_MODERN_OPSET,
    Converter,
    Floats,
    Function,
    Ints,
)
from tensorkiln.frontend.onnx.protos import TensorProto
from tensorkiln.graph import Node
from tensorkiln.ops.nn.padding import Mode
from tensorkiln.ops.type_rules import check

# Attributes that don't change what inference gives. Any operator may have `consumed_inputs`, a
# hint for working in place.
_IGNORED = {
    "BatchNormalization": ("is_test",),
    "Dropout": ("is_test",),
    "Gemm": ("broadcast",),
    "GRU": ("output_sequence",),
    "LSTM": ("output_sequence",),
    "RNN": ("output_sequence",),
}

_SUPERSEDED: dict[str, tuple[int, Converter]] = {}  # each with the opset that replaced it


@cache
def converter_at(opset: int, modern: Converter) -> Converter:
    """The converter for an old opset, given the operator's first modern one."""
    replaced_in, old = _SUPERSEDED.get(modern.op_type, (0, modern))
    ignored = ("consumed_inputs", *_IGNORED.get(modern.op_type, ()))
    return replace(old if opset < replaced_in else modern, ignored=ignored)


def _converts(op_type: str, *, before: int = FIRST_MODERN_OPSET) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _SUPERSEDED[op_type] = before, Converter(op_type, 1, function)
        return function

    return register


def _register_broadcasting(op_type: str, function: Callable[[Node, Node], Node]) -> None:
    @_converts(op_type)
    def binary(a: Node, b: Node, *, axis: int = -1, broadcast: int = 0) -> Node:
        """The axes of `b` line up with those of `a` from `axis` on, or by default with its last."""
        if broadcast and axis != -1 and b.size != 1:
            trailing = a.rank - ops.normalize_axis(axis, a.rank) - b.rank
            check(trailing >= 0, f"{b.rank} dimensions don't fit in {a.rank} from axis {axis} on")
            b = ops.reshape(b, b.shape + (1,) * trailing)
        return function(a, b)


for _op_type in ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Sub", "Xor"):
    _register_broadcasting(_op_type, arithmetic.BINARY[_op_type])
_register_broadcasting("Pow", arithmetic.power)


@_converts("PRelu")
def parametric_relu(x: Node, slope: Node) -> Node:
    """A list of slopes has one for each channel."""
    is_by_channel = slope.rank == 1 and x.rank > 2
    return activations.parametric_relu(x, along(slope, 1, x.rank) if is_by_channel else slope)


@_converts("Selu", before=6)
def selu(x: Node, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Node:
    return activations.selu(x, alpha=alpha, gamma=gamma)


@_converts("Cast", before=6)
def cast(x: Node, *, to: str | int) -> Node:
    if isinstance(to, str):
        codes = dict(TensorProto.DataType.items())
        check(to.upper() in codes, f"'{to}' is no type of element")
        return casts.cast(x, to=codes[to.upper()])
    return casts.cast(x, to=to)


@_converts("Concat", before=4)
def concat(*pieces: Node, axis: int = 1) -> Node:
    return shapes.concat(*pieces, axis=axis)


@_converts("Reshape", before=5)
def reshape(x: Node, *, shape: Ints = ()) -> Node:
    return shapes.reshape(x, ops.dims(shape))


@_converts("Pad", before=2)
def pad(x: Node, *, mode: Mode = "constant", paddings: Ints, value: float = 0.0) -> Node:
    return pad_by_attributes(x, mode=mode, pads=paddings, value=value)


def _as_int64(x: Node) -> Node:
    """Counts and axes once had the dtype of the data."""
    return ops.fold(ops.cast(x, dtypes.int64))


@_converts("Split", before=2)
def split(
    x: Node, lengths: Node | None = None, *, axis: int = 0, split: Ints = (), output_count: int
) -> list[Node]:
    lengths = ops.dims(split) if lengths is None else _as_int64(lengths)
    return list(slicing.split(x, lengths, axis=axis, output_count=output_count))


@_converts("Tile", before=6)
def tile(x: Node, copies: Node, axis: Node) -> Node:
    copies, axis = (dynamic.as_integers(_as_int64(n), "Tile's operands") for n in (copies, axis))
    check(copies.size == axis.size == 1, "it needs one count and one axis")
    if fixed := static.integers_if_fixed(axis, "Tile's axis"):
        counts = [ops.dims([1])] * x.rank
        counts[ops.normalize_axis(fixed[0], x.rank)] = copies
        return shapes.tile(x, ops.concat(counts, 0))
    return shapes.tile(x, dynamic.spread(copies, dynamic.axis_table(axis, x.rank, "the axis"), 1))


@_converts("Upsample")
def upsample(
    x: Node,
    *,
    height_scale: float | None = None,
    mode: Literal["nearest", "bilinear", "linear"] = "nearest",
    scales: Floats = (),
    width_scale: float | None = None,
) -> Node:
    """Some exporters wrote opset 7's `scales` before it was released."""
    if height_scale is not None and width_scale is not None:
        scales = (1.0, 1.0, height_scale, width_scale)
    check(len(scales) > 0, "it needs a height_scale and a width_scale")
    return resize.upsample_by_attribute(
        x, mode="nearest" if mode == "nearest" else "linear", scales=scales
    )
