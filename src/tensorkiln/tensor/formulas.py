"""What NumPy's operators mean, where that is more than one primitive."""

from collections.abc import Callable, Sequence

from tensorkiln import dtypes, ops
from tensorkiln.graph import Node
from tensorkiln.symbolic import product

POWERS: dict[float, Callable[[Node], Node]] = {
    0.5: ops.sqrt,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def add(a: Node, b: Node) -> Node:
    return ops.bit_or(a, b) if a.dtype == dtypes.bool_ else a + b


def multiply(a: Node, b: Node) -> Node:
    return ops.bit_and(a, b) if a.dtype == dtypes.bool_ else a * b


def floor_divide(a: Node, b: Node) -> Node:
    """Taking the remainder off first is what makes `1 // 0.1` nine."""
    remainder = ops.rem(a, b)
    is_past = ops.bit_xor(ops.less(remainder, 0), ops.less(b, 0))
    down = ops.cast(ops.bit_and(is_past, ops.bit_not(ops.equal(remainder, 0))), a.dtype)
    if not dtypes.is_float(a.dtype):
        return a / b - down
    return ops.where(ops.equal(b, 0), a / b, ops.rint((a - remainder) / b) - down)


def truncate(x: Node) -> Node:
    return ops.where(ops.less(x, 0), ops.ceil(x), ops.floor(x))


def sign(x: Node) -> Node:
    signs = ops.cast(ops.less(0, x), x.dtype) - ops.cast(ops.less(x, 0), x.dtype)
    return ops.where(ops.is_nan(x), x, signs)


def at_least(x: Node, low: Node) -> Node:
    return ops.where(ops.less(x, low), low, x)


def at_most(x: Node, high: Node) -> Node:
    return ops.where(ops.less(high, x), high, x)


def matmul(a: Node, b: Node) -> Node:
    if a.dtype != dtypes.bool_:
        return ops.matmul(a, b)
    return ops.cast(ops.matmul(ops.cast(a, dtypes.int32), ops.cast(b, dtypes.int32)), a.dtype)


def variance(x: Node, axes: Sequence[int], correction: float, keepdims: bool) -> Node:
    offset = x - ops.mean(x, axes)
    count = ops.cast(ops.dims(product(x.shape[axis] for axis in axes)), x.dtype)
    total = ops.reduce(offset * offset, "add", axes, keepdims=keepdims)
    return total / ops.maximum(count - correction, 0)


def deviation(variance: Node) -> Node:
    """Equal elements get a gradient of 0, as in PyTorch, where a plain root would give NaN."""
    return ops.sqrt(ops.where(ops.equal(variance, 0), 0, variance))


def take_along(x: Node, indices: Node, axis: int) -> Node:
    """PyTorch's `gather`."""
    places = [indices if n == axis else ops.positions(indices.shape, n) for n in range(x.rank)]
    return ops.gather(x, places)
