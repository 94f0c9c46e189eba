"""Standard operators that an optimizer has joined. They are spelled apart, and fuse again later."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.onnx.operators import activations, conv_pool, gemm
from tensorkiln.frontend.onnx.operators.common import check_rank, like, shaped
from tensorkiln.frontend.onnx.operators.registry import Floats, converts, forwards_attributes
from tensorkiln.graph import Node
from tensorkiln.ops.activations import softplus
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import maximum


def _activation(name: str) -> tuple[Callable[..., Node], tuple[str, ...]]:
    if name and name not in activations.BY_NAME.keys() - {"Affine", "ScaledTanh"}:
        raise UnsupportedError(f"the fused activation {name}")
    return activations.BY_NAME[name] if name else (lambda x: x, ())


def biased(x: Node, bias: Node | None) -> Node:
    return x if bias is None else x + like(x, bias)


@converts("com.microsoft.Gelu")
def gelu(x: Node) -> Node:
    return ops.gelu(x)


@converts("com.microsoft.BiasGelu")
def bias_gelu(x: Node, bias: Node) -> Node:
    return ops.gelu(biased(x, bias))


@converts("com.microsoft.FastGelu")
def fast_gelu(x: Node, bias: Node | None = None) -> Node:
    return ops.gelu(biased(x, bias), approximate=True)


@converts("com.microsoft.QuickGelu")
def quick_gelu(x: Node, *, alpha: float = 1.702) -> Node:
    return activations.swish(x, alpha=alpha)


@converts("com.microsoft.BiasSplitGelu")
def bias_split_gelu(x: Node, bias: Node) -> Node:
    """The second half of the features gates the first."""
    check_rank(x, at_least=1)
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    halves = ops.reshape(biased(x, bias), (*shape[:-1], 2, shape[-1]))
    return ops.reshape(ops.narrow(halves, -2, 0, 1) * ops.gelu(ops.narrow(halves, -2, 1, 1)), shape)


@converts("com.microsoft.BiasAdd")
def bias_add(x: Node, bias: Node, skip: Node) -> Node:
    return biased(biased(x, bias), skip)


@converts("com.microsoft.FusedConv")
@forwards_attributes(conv_pool.conv)
def fused_conv(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    skip: Node | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    **attributes: Any,
) -> Node:
    function, names = _activation(activation)
    check(len(activation_params) >= len(names), f"{activation} needs {len(names)} parameters")
    y = conv_pool.conv(x, weights, bias, **attributes)
    return function(biased(y, skip), **dict(zip(names, activation_params, strict=False)))


@converts("com.microsoft.FusedGemm")
@forwards_attributes(gemm.gemm)
def fused_gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Node:
    check(activation != "Clip", "it has no attributes for the bounds of a Clip")
    function, names = _activation(activation)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = gemm.gemm(a, b, c, **attributes)
    return function(y, **{name: given[name] for name in names if given[name] is not None})


@converts("com.microsoft.FusedMatMul")
@converts("com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Node,
    b: Node,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    y = ops.matmul(_arranged(a, transBatchA, transA), _arranged(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


def _arranged(x: Node, rows_come_first: int, is_transposed: int) -> Node:
    if x.rank < 2:
        return x
    if rows_come_first:
        x = ops.transpose(x, (*range(1, x.rank - 1), 0, x.rank - 1))
    return ops.swap_last(x) if is_transposed else x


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
    gate = ops.sigmoid(gate) if activation == "sigmoid" else activations.swish(gate)
    y = ops.divide_by_rms(groups, [-1], epsilon) * like(groups, scale) * gate
    return ops.reshape(y, x.shape)


@converts("com.microsoft.GatedAdd")
def gated_add(x: Node, y: Node, gate: Node, gate_weights: Node | None = None) -> Node:
    if gate_weights is not None:
        gate = ops.sigmoid(ops.matmul(gate, gate_weights))
    return x + shaped(y, x.shape, "Y") * shaped(gate, (*x.shape[:-1], 1), "the gate")
