"""The types of a builder's values, and of what its subgraphs are given."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import TypeProto, helper

from tensorkiln import dtypes, ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx import packed_sequences, values
from tensorkiln.frontend.onnx.element_types import code_of
from tensorkiln.graph import Measured, Node
from tensorkiln.symbolic import Dim, Symbol


def type_proto(value: values.Value, *, with_sizes: bool = True) -> TypeProto:
    match value:
        case Node():
            sizes = [_declared(size) if with_sizes else None for size in value.shape]
            return helper.make_tensor_type_proto(code_of(value.dtype), sizes)
        case values.Maybe():
            return helper.make_optional_type_proto(type_proto(value.content, with_sizes=False))
        case values.Rows():
            key = dtypes.string if isinstance(value.keys[0], str) else dtypes.int64
            item = helper.make_tensor_type_proto(code_of(value.matrix.dtype), None)
            return helper.make_sequence_type_proto(helper.make_map_type_proto(code_of(key), item))
        case values.Map():
            item = helper.make_tensor_type_proto(code_of(value.values.dtype), None)
            return helper.make_map_type_proto(code_of(value.keys.dtype), item)
    tensor = helper.make_tensor_type_proto(code_of(value.dtype), None)
    return tensor if isinstance(value, values.Unranked) else helper.make_sequence_type_proto(tensor)


def _declared(size: Dim) -> int | str | None:
    if isinstance(size, Symbol) and not isinstance(size, Measured):
        return size.name
    return size if isinstance(size, int) else None


def parameters(
    op_type: str, operands: Sequence[values.Value | None], attributes: Mapping[str, Any]
) -> list[values.Value]:
    """Stand-ins for what an operator gives its body. A loop's have the first trip's shapes."""
    given = [operand for operand in operands if operand is not None]
    match op_type:
        case "Loop":
            state = [_like(operand) for operand in operands[2:] if operand is not None]
            return [_tensor(dtypes.int64, ()), _tensor(dtypes.bool_, ()), *state]
        case "Scan":
            count = attributes.get("num_scan_inputs", 0)
            if not 0 < count <= len(given):
                raise ModelError(f"Scan's num_scan_inputs must be from 1 to {len(given)}.")
            axes = [*attributes.get("scan_input_axes", ()), *[0] * count]
            slices = (_slice(x, axis) for x, axis in zip(given[-count:], axes, strict=False))
            return [*map(_like, given[:-count]), *slices]
        case "SequenceMap":
            return list(map(_item, given))
    return []


def _tensor(dtype: dtypes.DType, shape: Sequence[Dim]) -> Node:
    return ops.graph_input("a body's input", dtype, shape)


def _like(value: values.Value) -> values.Value:
    general = packed_sequences.pack(value) if isinstance(value, values.Listed) else value
    like: values.Value = values.map_nodes(general, lambda node: _tensor(node.dtype, node.shape))
    return like


def _slice(value: values.Value, axis: int) -> Node:
    if not isinstance(value, Node):
        raise ModelError(f"Scan takes tensors, not {values.describe_type(value)}.")
    axis = ops.normalize_axis(axis, value.rank)
    return _tensor(value.dtype, (*value.shape[:axis], *value.shape[axis + 1 :]))


def _item(value: values.Value) -> values.Value:
    if not isinstance(value, values.Listed | values.Packed):
        return _like(value)
    outlines = values.outlines_of(value)
    if not outlines or len(outlines) > 1:
        raise UnsupportedError("A function can't take tensors of unknown rank. Give a GraphProto.")
    return _tensor(value.dtype, [Measured.fresh() if n is None else n for n in outlines[0]])
