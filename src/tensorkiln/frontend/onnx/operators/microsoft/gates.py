"""The gates around linear attention and shared experts."""

from collections.abc import Sequence
from typing import Literal

from tensorkiln import ops
from tensorkiln.frontend.onnx.operators.activations import softplus, swish
from tensorkiln.frontend.onnx.operators.common import check_rank, like
from tensorkiln.frontend.onnx.operators.expectations import shaped
from tensorkiln.frontend.onnx.operators.registry import converts
from tensorkiln.graph import Node
from tensorkiln.symbolic import maximum


@converts("com.microsoft.LinearAttentionGate")
def linear_attention_gate(
    a: Node, bias: Node, decay_scale: Node, b: Node | None = None
) -> Sequence[Node]:
    decay = like(a, decay_scale) * softplus(a + like(a, bias))
    return [decay] if b is None else [decay, ops.sigmoid(shaped(b, a.shape, "b"))]


@converts("com.microsoft.GatedRMSNorm")
def gated_rms_norm(
    x: Node,
    scale: Node,
    gate: Node,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Node:
    """The features are normalized in groups that are as long as `scale`."""
    check_rank(x, at_least=1)
    shape = (*x.shape[:-1], x.shape[-1] // maximum(scale.size, 1), scale.size)
    groups, gate = ops.reshape(x, shape), ops.reshape(shaped(gate, x.shape, "the gate"), shape)
    gate = ops.sigmoid(gate) if activation == "sigmoid" else swish(gate)
    y = ops.divide_by_rms(groups, [-1], epsilon) * like(groups, scale) * gate
    return ops.reshape(y, x.shape)


@converts("com.microsoft.GatedAdd")
def gated_add(x: Node, y: Node, gate: Node, gate_weights: Node | None = None) -> Node:
    if gate_weights is not None:
        gate = ops.sigmoid(ops.matmul(gate, gate_weights))
    return x + shaped(y, x.shape, "Y") * shaped(gate, (*x.shape[:-1], 1), "the gate")
