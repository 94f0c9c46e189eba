"""Tells which of a model's tensors are weights that training may change."""

from collections import defaultdict
from typing import Any

from tensorkiln.frontend.onnx.protos import GraphProto, TensorProto, text
from tensorkiln.frontend.onnx.toposort import reads

FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)

# From this position on, an operator's operands are settings or statistics, which aren't trained.
SETTINGS = {
    "BatchNormalization": 3,
    **dict.fromkeys(("Clip", "Dropout", "OneHot", "Pad", "Pow", "Resize", "Upsample"), 1),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "MatMulNBits", "STFT"), 1),
    **dict.fromkeys(("Range", "NonMaxSuppression", "QLinearConv", "QLinearMatMul"), 0),
}


def trainable_weights(graph: GraphProto) -> dict[str, list[str]]:
    """The float initializers that have axes and are no settings, with the nodes that read each."""
    readers: dict[Any, list[str]] = defaultdict(list)
    originals: dict[str, str] = {}  # exporters keep one of equal tensors, and copy it with Identity
    for node in graph.node:
        if node.op_type == "Identity" and node.input and node.output:
            originals[node.output[0]] = originals.get(node.input[0], node.input[0])
            continue
        first = SETTINGS.get(node.op_type)
        for name in reads(node) if first is None else node.input[:first]:
            readers[originals.get(name, name)].append(text(node.name))
    floats = (x.name for x in graph.initializer if x.data_type in FLOATS and x.dims)
    return {text(name): readers[name] for name in floats if name in readers}
