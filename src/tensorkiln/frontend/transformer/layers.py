"""The layers that the decoder and the encoder share. Each takes a matrix with a row for a token."""

from collections.abc import Callable, Sequence
from functools import partial

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array, DType
from tensorkiln.frontend.transformer.checkpoint import Checkpoint
from tensorkiln.frontend.transformer.settings import Activation
from tensorkiln.graph import Graph, Node, topological
from tensorkiln.ops.activations import swish
from tensorkiln.signature import Port
from tensorkiln.symbolic import Dim

ACTIVATIONS: dict[Activation, Callable[[Node], Node]] = {
    "gelu": ops.gelu,
    "gelu_new": partial(ops.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(ops.gelu, approximate=True),
    "relu": lambda x: ops.maximum(x, 0),
    "silu": swish,
    "swish": swish,
}


def matrix(values: Array) -> Node:
    """A narrow dtype stays narrow, and the values stay where they are."""
    return ops.constant(values) if values.dtype == dtypes.float32 else ops.decode(values)


def linear(x: Node, module: Checkpoint, size: int, *, has_bias: bool = True) -> Node:
    y = project(x, module.array("weight", size, x.shape[1]), module)
    return y + module.vector("bias", size) if has_bias else y


def project(x: Node, weight: Array, module: Checkpoint) -> Node:
    """`weight` has a row for each output."""
    y = ops.matmul(x, matrix(weight.T))
    y.origin = module.prefix.rstrip(".")
    return y


def look_up(table: Array, rows: Node) -> Node:
    return ops.gather(matrix(table), [rows])


def tensor(name: str, *shape: Dim, dtype: DType = dtypes.int32) -> Node:
    return ops.graph_input(name, dtype, shape)


def graph_of(outputs: dict[str, Node], also: Sequence[Node] = ()) -> Graph:
    """Its inputs are those that the outputs need, and any that it `also` takes."""
    inputs = (x for x in topological([*outputs.values(), *also]) if x.op is ops.INPUT)
    return Graph.of((Port(x.attrs["name"], x.dtype, x.shape) for x in inputs), outputs)
