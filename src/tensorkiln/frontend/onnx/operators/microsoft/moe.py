"""Mixtures of experts: each token goes through the few small networks that a router picks for it.

A loop visits the experts that some token picked. Weights stay as the model stores them, and a trip
reads only those of its own expert. For several tokens it widens them once, and for one, as it goes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tensorkiln import dtypes, ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.operators.activations import relu, swish
from tensorkiln.frontend.onnx.operators.common import check_float, check_rank, shaped
from tensorkiln.frontend.onnx.operators.registry import converts, forwards_attributes
from tensorkiln.frontend.onnx.operators.widening import narrowed, widened
from tensorkiln.graph import Node
from tensorkiln.ops.type_rules import check
from tensorkiln.symbolic import Dim, Symbol, ceil_div, maximum, product

ActivationName = Literal["relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu"]
Bits = Literal[2, 3, 4, 8]

# ONNX Runtime skips an expert whose share is no more than this, even a negative one.
MIN_SHARE = 1e-8

_UNARY: dict[str, Callable[[Node], Node]] = {
    "gelu": lambda x: ops.gelu(x, approximate=True),
    "geglu": lambda x: ops.gelu(x, approximate=True),
    "identity": lambda x: x,
    "relu": relu,
    "relu2": lambda x: relu(x) * relu(x),
    "silu": swish,
}


@dataclass(frozen=True)
class _Activation:
    name: ActivationName
    fusion: int
    alpha: float
    beta: float
    limit: float
    limits_after: int

    @property
    def is_fused(self) -> bool:
        """Whether the first layer makes both a gate and what it multiplies."""
        return self.name in ("swiglu", "geglu") and self.fusion != 0

    def __call__(self, gate: Node, linear: Node | None) -> Node:
        if self.is_fused:
            half = gate.shape[1] // 2
            starts, step = ((0, 1), 2) if self.fusion == 1 else ((0, half), 1)
            gate, linear = (ops.narrow(gate, 1, start, half, step) for start in starts)
        if linear is None:
            check(self.name not in ("swiglu", "geglu"), f"{self.name} needs swiglu_fusion or fc3")
            return _UNARY[self.name](gate)
        if self.name != "swiglu":
            return _UNARY[self.name](gate) * linear
        if self.limits_after:
            gate = ops.minimum(swish(gate, alpha=self.alpha), self.limit)
        else:
            gate = swish(ops.minimum(gate, self.limit), alpha=self.alpha)
        return gate * (ops.clip(linear, -self.limit, self.limit) + self.beta)


@dataclass(frozen=True)
class _Layer:
    """A linear layer of every expert. With `scales`, its weights are codes of `bits` bits."""

    weights: Node
    bias: Node | None
    scales: Node | None = None
    zero_points: Node | None = None
    bits: int = 8
    block_size: int = 0

    def of_expert(self, experts: Dim, depth: Dim, width: Dim) -> Callable[[Dim, Node], Node]:
        """The function of an expert's number and some rows, from `depth` features to `width`."""

        def stack(x: Node | None, rows: Dim, columns: Dim, what: str) -> _Stack | None:
            return None if x is None else _Stack(x, experts, rows, columns, what)

        bits, row_size = self.bits, depth * self.bits // 8
        is_blocked = self.block_size > 0 and self.scales is not None and self.scales.rank == 3
        blocks = depth // self.block_size if is_blocked else 1
        # Early files give the last two sizes in the other order, but have the same bytes.
        weights = ops.fold(ops.reshape(self.weights, (experts, width, row_size)))
        codes = _Stack(weights, experts, width, row_size, "weights")
        bias = stack(self.bias, width, 1, "biases")
        scales = stack(self.scales, width, blocks, "scales")
        zero_rows, zero_count = (width, blocks) if is_blocked else (1, width)
        zeros = stack(self.zero_points, zero_rows, ceil_div(zero_count * bits, 8), "zero points")

        def matrix(expert: Dim) -> Node:
            if scales is None:
                return widened(codes[expert])
            size = self.block_size if is_blocked else depth
            steps = ops.reshape(_fields(codes[expert], bits, depth), (blocks, size, width))
            zero: Node | int = 1 << (bits - 1)
            if zeros is not None:
                zero = ops.reshape(_fields(zeros[expert], bits, zero_count), (blocks, 1, width))
            scale = ops.unsqueeze(widened(scales[expert]), [1])
            return ops.reshape(ops.cast(steps - zero, scale.dtype) * scale, (depth, width))

        def apply(expert: Dim, x: Node) -> Node:
            y = ops.matmul(x, matrix(expert))
            return y if bias is None else y + widened(bias[expert])

        return apply


class _Stack:
    """A matrix for each expert. Indexing gives one transposed, which is how products read it."""

    def __init__(self, x: Node, experts: Dim, rows: Dim, columns: Dim, what: str) -> None:
        shape = (experts, rows, columns)
        given = shape if x.rank == 3 else (experts, rows * columns)
        if x.shape != given:
            x = shaped(x, given, f"the experts' {what}")
        self._matrices = ops.fold(ops.reshape(x, shape))
        if self._matrices.op is ops.CONSTANT:  # compiling copies it anyway, in any order
            self._matrices = ops.fold(ops.swap_last(self._matrices))

    def __getitem__(self, expert: Dim) -> Node:
        matrix = ops.squeeze(ops.narrow(self._matrices, 0, expert, 1), [0])
        return matrix if self._matrices.op is ops.CONSTANT else ops.swap_last(matrix)


def _fields(packed: Node, bits: int, count: Dim) -> Node:
    """The first `count` fields down each column of bytes, lowest bits first, as int32."""
    check(packed.dtype == dtypes.uint8, f"packed values can't be {packed.dtype}")
    span = math.lcm(bits, 8) // 8  # the bytes in which a whole number of fields end
    groups, columns, each = ceil_div(packed.shape[0], span), packed.shape[1], 8 * span // bits
    if spare := groups * span - packed.shape[0]:
        packed = ops.pad(packed, [(0, spare), (0, 0)])
    word = ops.reshape(packed, (groups, span, columns))
    if span > 1:
        places = ops.constant([[1 << 8 * n] for n in range(span)], dtypes.int32)
        word = ops.reduce(ops.cast(word, dtypes.int32) * places, "add", [1])
    shifts = ops.constant([[n * bits] for n in range(each)], word.dtype)
    fields = ops.cast(ops.bit_and(ops.shift_right(word, shifts), (1 << bits) - 1), dtypes.int32)
    return ops.narrow(ops.reshape(fields, (groups * each, columns)), 0, 0, count)


def _routes(logits: Node, k: int, shares: Node | None, *, normalize: int) -> Node:
    """Each expert's share in each token: 0 but for the `k` best. A tie goes to the later expert."""
    check(k > 0, f"k can't be {k}")
    best = ops.dims(logits.shape[1] - 1) - ops.argsort(
        ops.flip(logits, 1), 1, count=k, descending=True
    )
    index = [ops.positions(best.shape, 0), best]
    picked = ops.gather(ops.softmax(logits, 1) if shares is None else shares, index)
    if normalize:
        total = ops.reduce(picked, "add", [1])
        picked = ops.where(ops.equal(total, 0), 0, picked / total)
    picked = ops.where(ops.less_equal(picked, MIN_SHARE), 0, picked)
    return ops.scatter(ops.full(logits.shape, 0, picked.dtype), index, picked)


def _mixture(
    x: Node,
    router: Node,
    layers: Sequence[_Layer],
    shares: Node | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: ActivationName = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: Literal[0] = 0,
) -> Node:
    """`layers` are the first, the second, and any third, which stands beside the first."""
    check(router.rank == 2, f"router_probs must have 2 dimensions, not {router.rank}")
    routes = _routes(widened(router), k, shares, normalize=normalize_routing_weights)
    swiglu = activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    activation = _Activation(activation_type, swiglu_fusion, *swiglu)
    check_float(x)
    check_rank(x, at_least=2)
    check(not activation.is_fused or len(layers) == 2, "with swiglu_fusion there can be no fc3")
    tokens = ops.reshape(widened(x), (product(x.shape[:-1]), x.shape[-1]))
    experts, hidden = routes.shape[1], x.shape[-1]
    routes = shaped(routes, (tokens.shape[0], experts), "router_probs")
    inner = layers[1].weights.size * 8 // maximum(layers[1].bits * experts * hidden, 1)
    first = layers[0].of_expert(experts, hidden, inner * (1 + activation.is_fused))
    second = layers[1].of_expert(experts, inner, hidden)
    third = layers[2].of_expert(experts, hidden, inner) if layers[2:] else None
    is_routed = ops.cast(ops.cast(routes, dtypes.bool_), dtypes.int32)
    chosen = ops.flat_nonzero(ops.reduce(is_routed, "add", [0]))

    def add_expert(trip: Symbol, state: list[Node]) -> list[Node]:
        [expert] = ops.measure(ops.narrow(chosen, 0, trip, 1), low=0)
        shares = ops.narrow(routes, 1, expert, 1)
        rows = ops.flat_nonzero(shares)
        mine = ops.gather(tokens, [rows])

        def network(x: Node) -> list[Node]:
            y = second(expert, activation(first(expert, x), third and third(expert, x)))
            return [ops.broadcast_to(y, mine.shape)]

        # A product that is known to have one row reads its weights in place, with the same bits.
        is_lone = ops.equal(ops.dims(rows.size), 1)
        [y] = ops.branch(is_lone, lambda: network(ops.narrow(mine, 0, 0, 1)), lambda: network(mine))
        return [ops.scatter(state[0], [rows], y * ops.gather(shares, [rows]), combine="add")]

    [y] = ops.loop(add_expert, [ops.full(tokens.shape, 0, tokens.dtype)], limit=chosen.size)
    parameters = (p for layer in layers for p in vars(layer).values() if isinstance(p, Node))
    if all(p.op is ops.CONSTANT for p in parameters):
        y = ops.rowwise(y, ops.concat([tokens, routes], 1))
    return narrowed(ops.reshape(y, x.shape), x.dtype)


@converts("com.microsoft.MoE")
@forwards_attributes(_mixture)
def mixture_of_experts(
    x: Node,
    router: Node,
    weights_1: Node,
    bias_1: Node | None,
    weights_2: Node,
    bias_2: Node | None = None,
    weights_3: Node | None = None,
    bias_3: Node | None = None,
    **attributes: Any,
) -> Node:
    check(bool(weights_3 or not bias_3), "fc3 has a bias but no weights")
    pairs = ((weights_1, bias_1), (weights_2, bias_2), (weights_3, bias_3))
    layers = [_Layer(weights, bias) for weights, bias in pairs if weights]
    return _mixture(x, router, layers, **attributes)


@converts("com.microsoft.QMoE")
@forwards_attributes(_mixture)
def quantized_mixture_of_experts(
    x: Node,
    router: Node,
    weights_1: Node,
    scales_1: Node | None,
    bias_1: Node | None,
    weights_2: Node,
    scales_2: Node | None = None,
    bias_2: Node | None = None,
    weights_3: Node | None = None,
    scales_3: Node | None = None,
    bias_3: Node | None = None,
    zeros_1: Node | None = None,
    zeros_2: Node | None = None,
    zeros_3: Node | None = None,
    shares: Node | None = None,
    *float_format_scales: Node | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: Bits = 4,
    fc1_expert_weight_bits: Bits | None = None,
    fc2_expert_weight_bits: Bits | None = None,
    fc3_expert_weight_bits: Bits | None = None,
    quant_type: Literal["int"] = "int",
    weights_prepacked: Literal[-1, 0] = -1,
    **attributes: Any,
) -> Node:
    if any(float_format_scales):
        raise UnsupportedError("QMoE with global scales or scales of activations")
    check(bool(weights_3 or not (scales_3 or bias_3 or zeros_3)), "fc3 has no weights")
    layers: list[_Layer] = []
    for weights, bias, scales, zeros, bits in (
        (weights_1, bias_1, scales_1, zeros_1, fc1_expert_weight_bits),
        (weights_2, bias_2, scales_2, zeros_2, fc2_expert_weight_bits),
        (weights_3, bias_3, scales_3, zeros_3, fc3_expert_weight_bits),
    ):
        if weights and not scales:
            raise ModelError(f"fc{len(layers) + 1} has no scales")
        if weights:
            bits = bits or expert_weight_bits
            layers.append(_Layer(weights, bias, scales, zeros, bits, block_size))
    shares = shares and shaped(widened(shares), router.shape, "router_weights")
    # Whatever the attribute says, ONNX Runtime normalizes the router's shares, except with 3 bits.
    if shares is None and all(layer.bits != 3 for layer in layers):
        attributes["normalize_routing_weights"] = 1
    return _mixture(x, router, layers, shares, **attributes)
