"""The steps that grow a random model. Each adds a node or a few to a value, or raises `Unfit`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper

from fuzzing.operands import DTYPES, MAX_MULTIPLICATIONS, Operands
from fuzzing.recording import JUMPS, MOVES, Rounding, Unfit, Value, is_fixed, port, smooth, sums

Step = Callable[[Operands, Value], Value]
STEPS: list[Step] = []
WINOGRAD_ULPS = 64  # its transforms divide, so even whole numbers round


def step(weight: int) -> Callable[[Step], Step]:
    def register(function: Step) -> Step:
        STEPS.extend([function] * weight)
        return function

    return register


def add(g: Operands, x: Value, y: Value, op: str = "Add") -> Value:
    return g.emit(op, sums(2, max(x.peak, y.peak)), x, y)


def multiply(g: Operands, x: Value, y: Value) -> Value:
    return g.emit("Mul", sums(1, x.peak * y.peak), x, y)


def product(g: Operands, a: Value, b: Value) -> Value:
    if a.elements * max(b.shape[-1] if b.rank > 1 else [1]) > 2 * MAX_MULTIPLICATIONS:
        raise Unfit
    return g.emit("MatMul", sums(max(*a.shape[-1], 1), a.peak * b.peak), a, b)


def swapped(g: Operands, x: Value) -> Value:
    return g.emit("Transpose", MOVES, x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def matrix(g: Operands, x: Value, min_rank: int = 2) -> Value:
    """The left operand of a product, which often sums along its longest axis."""
    x = g.ranked(x, max(x.rank, min_rank))
    return g.longest_last(x) if g.one_in(2) else x


@step(8)
def binary(g: Operands, x: Value) -> Value:
    x = g.tamed(x)
    a, b = g.random.sample([x, g.partner(x)], 2)
    match g.pick(("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Div")):
        case "Add" | "Sub" as op:
            return add(g, a, b, op)
        case "Mul":
            return multiply(g, a, b)
        case "Div":
            divisor = g.fresh(x.shape[-1:], x.dtype)
            return g.emit("Div", smooth() if x.dtype.kind == "f" else JUMPS, x, divisor)
        case op:
            return g.emit(op, MOVES, a, b)


@step(3)
def piecewise(g: Operands, x: Value) -> Value:
    op = g.pick(("Relu", "Relu", "Neg", "Abs", "Clip", "Sign", "Floor", "Ceil", "Round"))
    if op == "Clip":
        return g.emit(op, MOVES, x, g.constant(0, x.dtype), g.constant(6, x.dtype))
    return g.emit(op, MOVES if op in ("Relu", "Neg", "Abs") else JUMPS, x)


@step(3)
def activation(g: Operands, x: Value) -> Value:
    ops = "Tanh Sigmoid Erf Gelu Softplus Softsign Elu LeakyRelu HardSwish Mish Sin Cos Atan Exp"
    return g.emit(g.pick(ops.split()), smooth(), g.floating(x))


@step(2)
def where(g: Operands, x: Value) -> Value:
    tested = x if x.is_exact else g.fresh(x.shape[-2:], x.dtype)
    op = g.pick(("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"))
    condition = g.emit(op, JUMPS, tested, g.partner(tested))
    if g.one_in(4):
        condition = g.emit("Not", MOVES, condition)
    return g.emit("Where", MOVES, condition, *g.random.sample([x, g.partner(x)], 2))


@step(2)
def cast(g: Operands, x: Value) -> Value:
    return g.cast(x, g.pick(DTYPES))


@step(8)
def matmul(g: Operands, x: Value) -> Value:
    x = g.tamed(x) if x.dtype.kind == "f" else g.wide(x)
    x = matrix(g, x, 1)
    is_right = x.rank >= 2 and g.one_in(4)
    depth = x.shape[-2 if is_right else -1]
    size = g.size(g.columns(x, max(depth)), is_long=g.one_in(3))
    batch = [g.pick((n, n, 1)) for n in x.shape[:-2]] if g.one_in(3) else []
    if is_right:
        return product(g, g.fresh([*batch, size, depth], x.dtype), x)
    if g.one_in(4):
        return product(g, x, swapped(g, g.fresh([*batch, size, depth], x.dtype)))
    return product(g, x, g.fresh([depth] if g.one_in(10) else [*batch, depth, size], x.dtype))


@step(3)
def gemm(g: Operands, x: Value) -> Value:
    x, flip_a, flip_b = g.ranked(g.floating(x), 2), g.between(0, 1), g.between(0, 1)
    depth = x.shape[1 - flip_a]
    size = g.size(g.columns(x, max(depth)), is_long=g.one_in(3))
    w = g.fresh([size, depth] if flip_b else [depth, size], x.dtype)
    bias = g.fresh(g.pick(([size], [1, size], [x.shape[flip_a], 1], [])), x.dtype)
    scales = {"alpha": g.pick((1.0, 1.0, 2.0)), "beta": g.pick((1.0, 1.0, -2.0))}
    rounding = sums(max(depth) + 1, 2 * max(x.peak * w.peak, bias.peak))
    return g.emit(
        "Gemm", rounding, x, w, g.pick((bias, None)), transA=flip_a, transB=flip_b, **scales
    )


def quantized(g: Operands, x: Value, dtype: Any) -> tuple[Value, Value]:
    zero = g.constant(g.pick((0, 3, 128) if dtype == np.uint8 else (0, 0, -5)), dtype)
    scale = g.constant(g.pick((1, 2, 1 / 32)), np.float32)
    return g.emit("QuantizeLinear", JUMPS, g.single(x), scale, zero), zero


def byte_weights(g: Operands, shape: list[Any]) -> tuple[Value, Value]:
    """Signed ones have 7 bits, or ONNX Runtime's pairs of products saturate without VNNI."""
    if g.one_in(3):
        return g.integers(shape, 0, 256, np.uint8), g.constant(g.pick((0, 128, 77)), np.uint8)
    return g.integers(shape, -64, 64, np.int8), g.constant(g.pick((0, 0, 3)), np.int8)


@step(3)
def integer_matmul(g: Operands, x: Value) -> Value:
    x, x_zero = quantized(g, matrix(g, x), g.pick((np.uint8, np.uint8, np.int8)))
    depth = x.shape[-1]
    w, w_zero = byte_weights(g, [depth, g.size(g.columns(x, max(depth)) // 2, g.one_in(3))])
    if g.one_in(2):
        return g.emit("MatMulInteger", sums(max(depth), 255 * 255), x, w, x_zero, w_zero)
    one = g.constant(1, np.float32)
    pairs = (x, x_zero), (w, w_zero)
    return product(g, *(g.emit("DequantizeLinear", JUMPS, q, one, zero) for q, zero in pairs))


@step(3)
def block_quantized_matmul(g: Operands, x: Value) -> Value:
    x = matrix(g, g.single(x))
    if not is_fixed(x.shape[-1]):
        x = swapped(g, x)
    depth, bits, block = x.shape[-1][0], g.pick((4, 4, 8, 2)), g.pick((16, 32, 32, 64, 128))
    if not is_fixed(x.shape[-1]) or not depth:
        raise Unfit
    blocks = -(-depth // block)
    size = g.length(g.columns(x, blocks * block), g.one_in(3))
    packed = g.constant(g.generator.integers(0, 256, (size, blocks, block * bits // 8)), np.uint8)
    scales = g.constant(g.generator.integers(1, 3, (size, blocks)), np.float32)
    zeros = g.constant(g.generator.integers(0, 256, (size, -(-blocks * bits // 8))), np.uint8)
    attributes = {"K": depth, "N": size, "bits": bits, "block_size": block}
    rounding = sums(depth, x.peak * 2 * 2**bits)
    operands = x, packed, scales, g.pick((zeros, None))
    return g.emit("MatMulNBits", rounding, *operands, domain="com.microsoft", **attributes)


def window(g: Operands, x: Value, dilates: bool = True) -> dict[str, Any]:
    """Its pads are below its size, and it fits the padded image at every binding."""
    axes, is_plain = [], g.one_in(3)
    for size in x.shape[2:]:
        kernel = 3 if is_plain else g.pick((1, 1, 2, 3, 3, 4, 5, 7, 33 if x.rank == 3 else 2))
        stride = 1 if is_plain else g.pick((1, 1, 2, 2, 3))
        dilation = g.pick((1, 1, 2, 3)) if dilates and not is_plain else 1
        pads = (1, 1) if is_plain else (g.between(0, kernel - 1), g.between(0, kernel - 1))
        if min(size) < dilation or min(size) + sum(pads) <= (kernel - 1) * dilation:
            kernel, dilation, pads = 1, 1, (0, 0)
        axes.append((kernel, stride, dilation, *pads))
    kernels, strides, dilations, before, after = zip(*axes, strict=True)
    attributes = {"kernel_shape": kernels, "strides": strides, "pads": before + after}
    return attributes | ({"dilations": dilations} if dilates else {})


def filters(g: Operands, x: Value, kernel: tuple[int, ...]) -> tuple[int, int, int]:
    """The number of groups, and the channels into and out of each."""
    channels = x.shape[1][0]
    groups = g.pick([n for n in (1, 1, 1, 2, 3, 4, channels, channels) if channels % n == 0])
    limit = g.columns(x, channels) // (math.prod(kernel) * groups)
    is_depthwise = groups == channels > 1 and not g.one_in(4)
    return groups, channels // groups, 1 if is_depthwise else g.length(limit, g.one_in(4))


@step(8)
def conv(g: Operands, x: Value) -> Value:
    x = g.single(g.image(x))
    attributes = window(g, x)
    kernel = attributes["kernel_shape"]
    groups, depth, size = filters(g, x, kernel)
    shape, terms = [groups * size, depth, *kernel], depth * math.prod(kernel) + 1
    if g.one_in(5):
        (x, x_zero), (w, w_zero) = quantized(g, x, np.uint8), byte_weights(g, shape)
        rounding = sums(terms, 255 * 255)
        return g.emit("ConvInteger", rounding, x, w, x_zero, w_zero, group=groups, **attributes)
    w, bias = g.fresh(shape, x.dtype), g.fresh(shape[:1], x.dtype)
    ulps = WINOGRAD_ULPS if kernel == (3, 3) and attributes["strides"] == (1, 1) else 0
    rounding = sums(terms, max(x.peak * w.peak, bias.peak), ulps)
    return g.emit("Conv", rounding, x, w, g.pick((bias, None)), group=groups, **attributes)


@step(3)
def conv_transpose(g: Operands, x: Value) -> Value:
    x = g.single(g.image(x))
    attributes = window(g, x)
    kernel, strides = attributes["kernel_shape"], attributes["strides"]
    groups, depth, size = filters(g, x, kernel + strides)
    attributes["output_padding"] = [g.between(0, stride - 1) for stride in strides]
    w, bias = g.fresh([groups * depth, size, *kernel], x.dtype), g.fresh([groups * size], x.dtype)
    ulps = WINOGRAD_ULPS if kernel == (3, 3) and strides == (1, 1) else 0
    rounding = sums(depth * math.prod(kernel) + 1, max(x.peak * w.peak, bias.peak), ulps)
    return g.emit("ConvTranspose", rounding, x, w, g.pick((bias, None)), group=groups, **attributes)


@step(4)
def pool(g: Operands, x: Value) -> Value:
    x = g.single(g.image(x))
    op = g.pick(("MaxPool", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"))
    if op.startswith("Global"):
        terms = math.prod(map(max, x.shape[2:]))
        return g.emit(op, MOVES if op == "GlobalMaxPool" else mean_of(x, terms), x)
    attributes = window(g, x)
    if op == "MaxPool":
        return g.emit(op, MOVES, x, ceil_mode=int(g.one_in(4)), **attributes)
    rounding = mean_of(x, math.prod(attributes["kernel_shape"]))
    return g.emit(op, rounding, x, count_include_pad=g.between(0, 1), **attributes)


def mean_of(x: Value, terms: int) -> Rounding:
    """The sum of whole numbers is exact, which leaves only the division to round."""
    terms = 1 if x.is_whole else max(terms, 1)
    return sums(terms, x.peak / terms, ulps=2)


@step(4)
def attention(g: Operands, x: Value) -> Value:
    q = g.single(x if 3 <= x.rank <= 4 else g.ranked(x, g.pick((3, 4))))
    if max(q.shape[-1]) > 300:
        q = swapped(g, q)
    *batch, length, depth = q.shape
    heads = math.prod(map(max, batch))
    limit = min(g.columns(q, max(depth)), 300_000 // max(heads * max(depth), 1))
    memory = g.size(limit, is_long=g.one_in(2))
    shared = [*batch[:-1], g.pick((batch[-1], batch[-1], 1))]
    k = g.fresh([*shared, memory, depth], q.dtype, is_input=True)
    v = g.fresh([*shared, memory, g.pick((depth, g.length(32, False)))], q.dtype, is_input=True)
    scores = product(g, q, swapped(g, k))
    scale = g.constant(g.pick((1, 4)) / max(scores.peak, 1), q.dtype)
    scores = multiply(g, scores, scale)
    mask = g.pick(([length, memory], [memory], [batch[0], *[1] * len(batch), memory]))
    if g.one_in(3):
        scores = add(g, scores, g.fresh(mask, q.dtype))
    elif g.one_in(2):
        keeps = g.integers(mask, 0, 2, np.bool_)
        scores = g.emit("Where", MOVES, keeps, scores, g.constant(-30, q.dtype))
    return product(g, g.emit("Softmax", smooth(max(*memory, 1)), scores, axis=-1), v)


@step(3)
def softmax(g: Operands, x: Value) -> Value:
    x, axis = g.floating(x), g.axis(x)
    op = g.pick(("Softmax", "Softmax", "LogSoftmax"))
    return g.emit(op, smooth(max(*x.shape[axis], 1)), x, axis=axis)


@step(4)
def norm(g: Operands, x: Value) -> Value:
    """Epsilon is large, as ONNX Runtime's variance of a nearly constant row is mostly noise."""
    x, kind = g.single(x), g.pick(("layer", "layer", "spelled", "spelled", "instance", "batch"))
    epsilon = max(x.peak**2 / 16, 0.25)
    if kind == "layer":
        axis = g.pick((-1, -1, g.axis(x)))
        scale, bias = (g.fresh(x.shape[axis:], x.dtype) for _ in range(2))
        rounding = smooth(max(scale.elements, 1))
        return g.emit("LayerNormalization", rounding, x, scale, bias, axis=axis, epsilon=epsilon)
    if kind == "spelled":
        axis = g.axis(x)
        terms, axes = max(x.shape[axis]), g.constant([axis])
        if g.one_in(2):
            x = add(g, x, g.emit("ReduceMean", mean_of(x, terms), x, axes), "Sub")
        squares = multiply(g, x, x)
        variance = g.emit("ReduceMean", mean_of(squares, terms), squares, axes)
        deviation = g.emit("Sqrt", smooth(), add(g, variance, g.constant(epsilon, x.dtype)))
        return g.emit("Div", smooth(), x, deviation)
    x = g.single(g.image(x))
    scale, bias, mean = (g.fresh(x.shape[1:2], x.dtype) for _ in range(3))
    if kind == "instance":
        rounding = smooth(max(math.prod(map(max, x.shape[2:])), 1))
        return g.emit("InstanceNormalization", rounding, x, scale, bias, epsilon=epsilon)
    variance = g.integers(x.shape[1:2], 1, 5, x.dtype)
    rounding = sums(2, (x.peak + mean.peak) * scale.peak + bias.peak, ulps=4)
    return g.emit("BatchNormalization", rounding, x, scale, bias, mean, variance)


@step(7)
def reduce(g: Operands, x: Value) -> Value:
    x, keepdims = g.wide(x), g.between(0, 1)
    axes = sorted({g.axis(x) % x.rank for _ in range(g.pick((1, 1, 2, 3)))})
    terms = max(math.prod(max(x.shape[axis]) for axis in axes), 1)
    op = g.pick(("Sum", "Sum", "Sum", "Max", "Min", "Mean", "L1", "SumSquare", "L2", "LogSumExp"))
    if op in ("Mean", "L2", "LogSumExp"):
        x = g.floating(x)
    rounding = {
        **dict.fromkeys(("Sum", "L1"), sums(terms, x.peak)),
        **dict.fromkeys(("Max", "Min"), MOVES),
        "SumSquare": sums(terms, x.peak**2),
        "Mean": mean_of(x, terms),
    }.get(op, smooth(terms))
    y = g.emit(f"Reduce{op}", rounding, x, g.constant(axes), keepdims=keepdims)
    return add(g, x, y, "Sub") if keepdims and g.one_in(2) else y


@step(2)
def cumsum(g: Operands, x: Value) -> Value:
    x, axis = g.wide(x), g.axis(x)
    rounding = sums(max(*x.shape[axis], 1), x.peak)
    flags = {"exclusive": g.between(0, 1), "reverse": g.between(0, 1)}
    return g.emit("CumSum", rounding, x, g.constant(axis), **flags)


@step(3)
def select(g: Operands, x: Value) -> Value:
    axis = g.axis(x)
    if g.one_in(3):
        flags = {"keepdims": g.between(0, 1), "select_last_index": g.between(0, 1)}
        return g.emit(g.pick(("ArgMax", "ArgMin")), JUMPS, x, axis=axis, **flags)
    count = g.constant([min(g.length(min(x.shape[axis]), g.one_in(4)), *x.shape[axis])])
    both = g.emit_many("TopK", JUMPS, 2, x, count, axis=axis, largest=g.between(0, 1))
    g.results += both
    return g.pick(both)


@step(4)
def reshape(g: Operands, x: Value) -> Value:
    axis = g.axis(x) % x.rank
    factors = [n for n in (2, 3, 4, 5, 8, 16) if all(size % n == 0 for size in x.shape[axis])]
    if g.one_in(5):
        return g.emit("Flatten", MOVES, x, axis=axis)
    if g.one_in(5):
        return g.ranked(x, g.between(1, 5))
    if factors and not g.one_in(3):
        middle, end = g.random.sample([g.pick(factors), -1], 2), axis + 1
    else:
        middle, end = [-1], axis + 2
    if all(is_fixed(size) and size[0] for size in x.shape[end:]):
        shape = g.constant([0] * axis + middle + [size[0] for size in x.shape[end:]])
    else:
        rest = g.emit("Shape", MOVES, x, start=end)
        shape = g.emit("Concat", MOVES, g.constant([0] * axis + middle), rest, axis=0)
    return g.emit("Reshape", MOVES, x, shape)


@step(5)
def transpose(g: Operands, x: Value) -> Value:
    if x.rank < 2:
        raise Unfit
    return g.emit("Transpose", MOVES, x, perm=g.random.sample(range(x.rank), x.rank))


@step(3)
def slice_(g: Operands, x: Value) -> Value:
    axis, stride = g.axis(x), g.pick((1, 1, 1, 2, 3, 17, -1, -2))
    cut = g.between(0, max(x.shape[axis]) // 3)
    start, end = g.pick((0, 1, cut)), g.pick((2**62, 2**62, -1, -cut - 1, 2 * cut + 1))
    if stride < 0:
        start, end = -1 - start, -1 - end
    y = g.emit("Slice", MOVES, x, *(g.constant([n]) for n in (start, end, axis, stride)))
    if not y.arrays[0].size:
        raise Unfit
    return y


@step(3)
def pad(g: Operands, x: Value) -> Value:
    mode = g.pick(("constant", "constant", "edge", "reflect", "wrap"))
    amounts = (0, 0, 0, 1, 2, 9, -1) if mode == "constant" else (0, 0, 1, 2, 9)
    pads = [min(g.pick(amounts), max(min(size) - 1, 0)) for size in x.shape * 2]
    if not x.rank or any(n < 0 and min(s) < 3 for n, s in zip(pads, x.shape * 2, strict=True)):
        raise Unfit
    return g.emit(
        "Pad", MOVES, x, g.constant(pads), g.constant(g.between(0, 1), x.dtype), mode=mode
    )


@step(3)
def concat(g: Operands, x: Value) -> Value:
    axis, shape = g.axis(x), x.shape
    pieces = [x]
    for _ in range(g.between(1, 3)):
        shape[axis] = g.size(max(x.shape[axis]) + 3, is_long=g.one_in(3))
        pieces.append(x if g.one_in(4) else g.fresh(shape, x.dtype))
    return g.emit("Concat", MOVES, *g.random.sample(pieces, len(pieces)), axis=axis)


@step(2)
def split(g: Operands, x: Value) -> Value:
    axis, count = g.axis(x), g.between(2, 3)
    pieces = g.emit_many("Split", MOVES, count, x, axis=axis, num_outputs=count)
    g.results += pieces
    return g.pick(pieces)


@step(2)
def repeat(g: Operands, x: Value) -> Value:
    if x.rank and g.one_in(2):
        return g.emit("Tile", MOVES, x, g.constant([g.pick((1, 1, 2, 3)) for _ in x.shape]))
    x = g.ranked(x, x.rank + 1)
    shape = [1] * x.rank
    axis = g.pick([axis for axis, size in enumerate(x.shape) if size == g.fixed(1)])
    shape[axis] = g.length(300_000 // max(x.elements, 1), g.one_in(3))
    return g.emit("Expand", MOVES, x, g.constant(shape))


@step(1)
def triangle(g: Operands, x: Value) -> Value:
    return g.emit("Trilu", MOVES, x, g.constant(g.between(-2, 2)), upper=g.between(0, 1))


@step(4)
def gather(g: Operands, x: Value) -> Value:
    axis, shape = g.axis(x), x.shape
    size = shape[axis]
    count = g.size(300_000 * max(size) // max(x.elements, 1), is_long=g.one_in(3))
    match g.pick(("Gather", "Gather", "GatherElements", "GatherND")):
        case "Gather":
            indices = g.indices(g.pick(([], [count], [count], [2, count])), size)
            return g.emit("Gather", MOVES, x, indices, axis=axis)
        case "GatherElements":
            shape[axis] = count
            return g.emit("GatherElements", MOVES, x, g.indices(shape, size), axis=axis)
    depth = g.between(1, x.rank)
    indices = g.indices([g.size(9), depth], min(shape[:depth], key=min))
    return g.emit("GatherND", MOVES, x, indices)


@step(3)
def scatter(g: Operands, x: Value) -> Value:
    """Indices repeat only under a reduction, since which plain write wins is undefined."""
    x, reduction = g.wide(x), g.pick(("none", "add", "add", "max", "min"))
    axis = g.pick((0, g.axis(x) % x.rank))
    size, shape = x.shape[axis], x.shape
    count = shape[axis] = g.size(min(size) if reduction == "none" else 2 * max(size), g.one_in(2))
    if reduction == "none":
        rows = g.input([g.generator.permutation(max(min(size), n))[:n] for n in count])
    else:
        rows = g.indices([count], size)
    updates = g.fresh(shape, x.dtype)
    rounding = sums(max(count) + 1, max(x.peak, updates.peak)) if reduction == "add" else MOVES
    if axis == 0 and g.one_in(2):
        indices = g.emit("Unsqueeze", MOVES, rows, g.constant([1]))
        return g.emit("ScatterND", rounding, x, indices, updates, reduction=reduction)
    if reduction == "none":
        along = [-1 if n == axis else 1 for n in range(x.rank)]
        pairs = zip(rows.arrays, updates.arrays, strict=True)
        indices = g.input([np.broadcast_to(r.reshape(along), u.shape).copy() for r, u in pairs])
    else:
        indices = g.indices(shape, size)
    return g.emit("ScatterElements", rounding, x, indices, updates, axis=axis, reduction=reduction)


@step(2)
def resize(g: Operands, x: Value) -> Value:
    """Scales are powers of two, so that no coordinate depends on how it is rounded."""
    x, mode = g.single(g.image(x)), g.pick(("nearest", "linear", "linear", "cubic"))
    scales = [1, 1, *(g.pick((1, 2, 2, 4, 0.5) if min(n) > 1 else (1, 2)) for n in x.shape[2:])]
    attributes = {
        "coordinate_transformation_mode": g.pick(("half_pixel", "asymmetric")),
        "nearest_mode": g.pick(("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
    }
    rounding = MOVES if mode == "nearest" else sums(4, x.peak, ulps=4)
    return g.emit(
        "Resize", rounding, x, None, g.constant(scales, np.float32), mode=mode, **attributes
    )


@step(1)
def compress(g: Operands, x: Value) -> Value:
    axis = g.axis(x)
    return g.emit("Compress", MOVES, x, g.integers([x.shape[axis]], 0, 2, np.bool_), axis=axis)


def subgraph(
    g: Operands, grow: Callable[[], list[Value]], *inputs: Value
) -> tuple[Any, list[Value]]:
    """What `grow` adds goes into a graph of its own."""
    outer = g.nodes, g.results
    g.nodes, g.results = [], list(g.results)
    try:
        outputs = [g.emit("Identity", MOVES, y) for y in grow()]
        ports = [port(x, None if x.rank else []) for x in inputs]
        return helper.make_graph(g.nodes, "body", ports, [*map(port, outputs)]), outputs
    finally:
        g.nodes, g.results = outer


@step(2)
def branch(g: Operands, x: Value) -> Value:
    def side() -> list[Value]:
        return [g.cast(g.ranked(g.pick(STEPS)(g, x), max(x.rank, 1)), x.dtype)]

    (first, (a,)), (second, (b,)) = subgraph(g, side), subgraph(g, side)
    condition = g.input([np.array(g.one_in(2)) for _ in range(g.bindings)])
    y = g.emit("If", MOVES, condition, then_branch=first, else_branch=second)
    return g.with_errors(y, [*map(max, a.errors, b.errors)])


@step(2)
def loop(g: Operands, x: Value) -> Value:
    """Every trip starts from small whole numbers, so that the later ones are exact too."""
    x = g.single(x)
    if not x.is_whole or not x.rank:
        raise Unfit
    trip, going = (g.value([np.array(n)] * g.bindings) for n in (0, True))
    state, axis = g.value(x.arrays), g.axis(x)

    def body() -> list[Value]:
        match g.pick(("add", "product", "cumsum", "append")):
            case "add":
                y = add(g, add(g, state, x), g.cast(trip, x.dtype))
            case "product":
                y = product(g, state, g.integers([x.shape[-1]] * 2, -4, 5, x.dtype))
            case "cumsum":
                y = g.emit("CumSum", sums(max(x.shape[axis]), x.peak), state, g.constant(axis))
            case _:
                y = g.emit("Concat", MOVES, state, x, axis=axis)
        y = g.emit("Mod", JUMPS, y, g.constant(7, x.dtype), fmod=1)
        return [going, y, g.emit("ReduceSum", sums(y.elements, 6), y, keepdims=0)]

    graph, _ = subgraph(g, body, trip, going, state)
    trips = g.integers([], 1, 4, np.int64)
    last, totals = g.emit_many("Loop", JUMPS, 2, trips, g.constant(True, np.bool_), x, body=graph)
    g.results.append(totals)
    return last
