"""Single operators at the sizes that matter on a GPU, each as ONNX and as PyTorch spells it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import tensorkiln as kiln
from benchmarks.zoo import Feeds

MATMUL = "matmul"


class Operator(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]  # of the inputs. Only the first axis of the first is symbolic
    onnx: Callable  # of the builder's operators, and then of the inputs and weights
    torch: Callable  # of `torch.nn.functional`, and then the same
    weights: list[tuple[int, ...]] = []  # noqa: RUF012
    flops: int = 0

    def arrays(self) -> tuple[Feeds, list[np.ndarray]]:
        rng = np.random.default_rng(0)
        inputs, weights = (
            [rng.standard_normal(shape, np.float32) for shape in shapes]
            for shapes in (self.shapes, self.weights)
        )
        return {f"x{n}": x for n, x in enumerate(inputs)}, weights

    def program(self) -> kiln.Program:
        b, (feeds, weights) = kiln.Builder(opset=23), self.arrays()
        inputs = [
            b.input(name, "float32", ("rows", *x.shape[1:]) if name == "x0" else x.shape)
            for name, x in feeds.items()
        ]
        return b.finish({"y": self.onnx(b.op, *inputs, *map(b.constant, weights))})


def operators(shrink: int) -> Iterator[Operator]:
    """Every large size is divided by `shrink`."""
    small, medium, large = (size // shrink for size in (1024, 2048, 4096))
    for n in (small, medium, large):
        yield Operator(
            f"{MATMUL} {n} x {n} x {n}",
            [(n, n), (n, n)],
            lambda op, a, b: op.MatMul(a, b),
            lambda _, a, b: a @ b,
            flops=2 * n**3,
        )
    for rows in (1, medium + 1):
        yield Operator(
            f"linear and GELU, {rows} x {small} x {large}",
            [(rows, small)],
            lambda op, x, w, bias: op.Gelu(op.Gemm(x, w, bias, transB=1)),
            lambda f, x, w, bias: f.gelu(f.linear(x, w, bias)),
            [(large, small), (large,)],
            2 * rows * small * large,
        )
    batch, channels = max(32 // shrink, 1), 256 // shrink
    yield Operator(
        f"3 x 3 conv and ReLU, {channels} channels",
        [(batch, channels, 28, 28)],
        lambda op, x, w: op.Relu(op.Conv(x, w, pads=[1] * 4)),
        lambda f, x, w: f.conv2d(x, w, padding=1).relu(),
        [(channels, channels, 3, 3)],
        2 * batch * 28 * 28 * 9 * channels**2,
    )
    yield Operator(
        f"attention, {small} tokens",
        [(batch, 12, small, 64)] * 3,
        lambda op, q, k, v: op.Attention(q, k, v),
        lambda f, q, k, v: f.scaled_dot_product_attention(q, k, v),
        flops=4 * batch * 12 * small**2 * 64,
    )
    square = [(large, large)]
    yield Operator("softmax", square, lambda op, x: op.Softmax(x), lambda _, x: x.softmax(-1))
    yield Operator(
        "layer norm",
        square,
        lambda op, x, scale: op.LayerNormalization(x, scale),
        lambda f, x, scale: f.layer_norm(x, scale.shape, scale),
        [(large,)],
    )
    yield Operator("add", square * 2, lambda op, a, b: op.Add(a, b), lambda _, a, b: a + b)
