"""Lets converters that do arithmetic ignore the narrow floats: they work in float32.

A result is narrowed again with a cast that is marked `implied`. The next operator reaches behind
such a cast, so a float16 model rounds only at its outputs and at its own Cast nodes, and otherwise
has the graph of a float32 one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.graph import Node

# These operators only move elements, or see to their operands' dtypes themselves.
_NOT_WIDENED = frozenset(
    {
        *("BitCast", "Cast", "CastLike", "DequantizeLinear", "QuantizeLinear", "Shape", "Size"),
        *("Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze"),
        *("DepthToSpace", "SpaceToDepth", "Tile", "Transpose", "Unsqueeze", "Where"),
        *("Compress", "Gather", "GatherElements", "GatherND", "ReverseSequence", "TensorScatter"),
        *("Crop", "DynamicSlice", "MemcpyFromHost", "MemcpyToHost"),
        *("If", "Loop", "Scan", "Optional", "OptionalGetElement", "OptionalHasElement"),
        *("SequenceConstruct", "SequenceInsert", "SequenceMap", "SplitToSequence"),
        "com.microsoft.DequantizeLinear",
        "com.microsoft.EmbedLayerNormalization",
        "com.microsoft.GatherBlockQuantized",
        "com.microsoft.QuantizeLinear",
        *("LinearAttention", "com.microsoft.LinearAttention"),
        *("com.microsoft.MoE", "com.microsoft.QMoE"),
    }
)

# The least change to an operand can change the answer of these, so they get the rounded one.
_DISCONTINUOUS = frozenset(
    {
        *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf"),
        *("Ceil", "Floor", "Round", "Mod"),
    }
)

# A result has the dtype of the first float operand, except with these. For each result, this is
# the position of the operand that it takes after, or None if it has a dtype of its own.
_TYPED_LIKE: dict[str, tuple[int | None, ...]] = {
    "Attention": (0, 0, 2, 0),
    "BatchNormalization": (0, 3, 4, 3, 4),
    "LayerNormalization": (0, None, None),
    "MelWeightMatrix": (None,),
    "OneHot": (2,),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1, None),
    "com.microsoft.SkipLayerNormalization": (0, None, None, 0),
    "com.microsoft.SkipSimplifiedLayerNormalization": (0, None, None, 0),
}


def call_widened(
    op_type: str,
    convert: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    attributes: Mapping[str, Any],
) -> Sequence[Any]:
    if op_type in _NOT_WIDENED or not any(map(_is_narrow, operands)):
        return convert(*operands)
    widen = _as_rounded if op_type in _DISCONTINUOUS else widened
    results = convert(*(widen(x) if _is_narrow(x) else x for x in operands))
    if attributes.get("dtype"):
        return results
    first = next(
        n for n, x in enumerate(operands) if isinstance(x, Node) and dtypes.is_float(x.dtype)
    )
    models = _TYPED_LIKE.get(op_type, (first,) * len(results))
    return [
        y if y is None or model is None else narrowed(y, operands[model].dtype)
        for y, model in zip(results, models, strict=False)
    ]


def narrowed(x: Node, dtype: DType) -> Node:
    """The float32 result of an operator, in the dtype that the model gives it."""
    if x.dtype == dtypes.float32 and dtype in dtypes.NARROW_FLOATS:
        return ops.CAST(x, dtype=dtype, implied=True)
    return x


def widened(x: Node) -> Node:
    """A narrow float as float32. What has only been moved since it was `narrowed` is unrounded."""
    if not _is_narrow(x):
        return x
    behind = [x]
    seen = {x}
    for node in behind:
        fresh = [operand for operand in dict.fromkeys(_moved_by(node)) if operand not in seen]
        behind += fresh
        seen.update(fresh)
    wide: dict[Node, Node] = {}
    for node in sorted(behind, key=lambda node: node.serial):
        moved = _moved_by(node)
        if node.op is ops.CAST and node.attrs.get("implied"):
            wide[node] = node.inputs[0]
        elif any(operand in wide for operand in moved):
            operands = [wide.get(y) or _as_rounded(y) if y in moved else y for y in node.inputs]
            wide[node] = node.with_inputs(operands)
    return wide.get(x) or _as_rounded(x)


def _moved_by(node: Node) -> list[Node]:
    """The operands whose elements are the node's own."""
    if node.op.kind == "view" or node.op in (ops.CONCAT, ops.GATHER, ops.WHERE):
        return [operand for operand in node.inputs if operand.dtype == node.dtype]
    return []


def _as_rounded(x: Node) -> Node:
    return ops.cast(x, dtypes.float32)


def _is_narrow(value: object) -> bool:
    return isinstance(value, Node) and value.dtype in dtypes.NARROW_FLOATS
